"""Averaging gradients with DistributedDataParallel, together with a few numbers that the workers vote with."""

import warnings
from collections.abc import Sequence

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel


class _Holder(nn.Module):
    """DDP is given the parameters and not the model, so that a recipe may call the model in any way that it likes."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._parameters.update({str(number): each for number, each in enumerate(parameters)})  # type: ignore[misc]

    def forward(self) -> None:
        pass


class Reduction:
    """`arm`, then a backward pass, during which DDP sends each bucket that is full, then `finish`.

    The votes are the gradient of one more parameter, so they travel in the last bucket and cost no collective. And
    since DDP waits for them, `finish` can complete a pass that left parameters out, raised, or never began.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], votes: int, device: torch.device) -> None:
        """A collective, which also gives every worker the first one's parameters."""
        # DDP says so of a convolution with one input channel, whose strides differ only where they mean nothing.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        self._trained = [parameter for parameter in parameters if parameter.requires_grad]
        self._votes = votes
        self._ballot = nn.Parameter(torch.zeros(1 + votes + len(self._trained), dtype=torch.float32, device=device))
        self._ddp = DistributedDataParallel(_Holder([self._ballot, *parameters]), gradient_as_bucket_view=True)
        self._edges = [get_gradient_edge(parameter) for parameter in self._trained]
        self._armed, self._arrived = False, set[int]()
        arrive = self._arrived.add
        self._hooks = [
            edge.node.register_hook(lambda *_, number=number: arrive(number)) for number, edge in enumerate(self._edges)
        ]
        self._fix_layout()

    def arm(self) -> None:
        """Call before a batch's last backward pass. Earlier ones only accumulate."""
        with torch.enable_grad():
            self._ddp()
        self._armed = True
        self._arrived.clear()

    def finish(self, loss: torch.Tensor | float, votes: Sequence[bool]) -> tuple[float, list[bool]]:
        """The workers' mean loss, and for each vote whether any of them cast it."""
        if not self._armed:
            self.arm()
        self._armed, self._ballot.grad = False, None
        used = [parameter.grad is not None for parameter in self._trained]
        ballot = torch.tensor([0.0, *votes, *used], dtype=torch.float32, device=self._ballot.device)
        ballot[0] = loss
        absent = [number for number in range(len(self._trained)) if number not in self._arrived]
        torch.autograd.backward(
            [*(self._edges[number] for number in absent), self._ballot],  # type: ignore[arg-type]
            [*(torch.zeros_like(self._trained[number]) for number in absent), ballot],
        )
        assert self._ballot.grad is not None
        mean, *cast = self._ballot.grad.tolist()
        for parameter, users in zip(self._trained, cast[self._votes :], strict=True):
            if not users:  # as with one worker, the optimizer passes over it
                parameter.grad = None
        return mean, [share > 0 for share in cast[: self._votes]]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._ddp._remove_autograd_hooks()  # type: ignore[no-untyped-call]

    def _fix_layout(self) -> None:
        """DDP lays its buckets out anew after its first pass, and from three workers up a sum depends on its place.

        So the first pass is a made-up one, which is the same wherever a step begins. The second one is for DDP to act.
        """
        for _ in range(2):
            self.arm()
            for parameter in reversed(self._trained):
                parameter.backward(torch.zeros_like(parameter))  # type: ignore[no-untyped-call]
            self.finish(0.0, [False] * self._votes)
        for parameter in self._trained:
            parameter.grad = None
