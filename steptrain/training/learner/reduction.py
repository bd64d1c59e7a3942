"""Averaging the workers' gradients with all-reduce, together with the loss and a few votes."""

from collections.abc import Sequence

import torch
from torch import distributed

# From three workers up, the rounding of a sum depends on its place in its buffer. These are DistributedDataParallel's
# bucket sizes, with which format 1 trained, so changing them or the order below would change paused runs' weights.
_FIRST_BUCKET_BYTES = 2**20
_BUCKET_BYTES = 25 * 2**20


class Reduction:
    """Copies the gradients into flat buffers, in a fixed order, and all-reduces those.

    It runs after the backward pass, so a worker can also take part with a pass that raised or never began.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], votes: int, device: torch.device) -> None:
        self._trained = [parameter for parameter in parameters if parameter.requires_grad]
        # The loss, the votes, and for each parameter whether it has a gradient.
        ballot = torch.empty(1 + votes + len(self._trained), dtype=torch.float32, device=device)
        self._buffers: list[torch.Tensor] = []
        views = {}
        for bucket in _buckets([*reversed(self._trained), ballot]):
            self._buffers.append(bucket[0].new_empty(sum(tensor.numel() for tensor in bucket)))
            pieces = torch.split(self._buffers[-1], [tensor.numel() for tensor in bucket])
            for tensor, piece in zip(bucket, pieces, strict=True):
                views[tensor] = piece.as_strided(tensor.shape, torch.empty_like(tensor).stride())
        self._ballot, self._gradients = views[ballot], [views[parameter] for parameter in self._trained]

    @torch.no_grad()
    def average(self, loss: torch.Tensor | float, votes: Sequence[bool]) -> tuple[float, list[bool]]:
        """Give each parameter the mean gradient. Returns the mean loss, and for each vote whether anyone cast it."""
        share = 1 / distributed.get_world_size()
        for parameter, gradient in zip(self._trained, self._gradients, strict=True):
            if parameter.grad is None:
                gradient.zero_()
            else:
                torch.mul(parameter.grad, share, out=gradient)
        self._ballot.copy_(torch.tensor([0.0, *votes, *(parameter.grad is not None for parameter in self._trained)]))
        self._ballot[0] = loss
        self._ballot.mul_(share)
        for work in [distributed.all_reduce(buffer, async_op=True) for buffer in self._buffers]:
            work.wait()
        mean, *counts = self._ballot.tolist()
        for parameter, gradient, users in zip(self._trained, self._gradients, counts[len(votes) :], strict=True):
            parameter.grad = gradient if users else None  # as with one worker, the optimizer skips an unused one
        return mean, [count > 0 for count in counts[: len(votes)]]


def _buckets(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Each holds one dtype on one device, and is closed once it has reached its size."""
    buckets: dict[object, list[list[torch.Tensor]]] = {}
    filled_bytes: dict[object, int] = {}
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        own = buckets.setdefault(kind, [[]])
        own[-1].append(tensor)
        filled_bytes[kind] = filled_bytes.get(kind, 0) + tensor.nbytes
        if filled_bytes[kind] >= (_FIRST_BUCKET_BYTES if len(own) == 1 else _BUCKET_BYTES):
            own.append([])
            filled_bytes[kind] = 0
    return [bucket for own in buckets.values() for bucket in own if bucket]
