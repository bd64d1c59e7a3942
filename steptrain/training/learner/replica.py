"""Keeping one worker's copy of a model the same as the others'."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import distributed, nn

from steptrain.errors import InputError
from steptrain.runs.records import sha256
from steptrain.training import codec
from steptrain.training.learner.optimizers import Optimizers
from steptrain.training.learner.scorer import Scorer
from steptrain.training.loose.changes import overwrite
from steptrain.training.recipes.recipe import overrides
from steptrain.training.speed import gloo_threads

# From three workers up, the rounding of a sum depends on its place in its buffer. These are DistributedDataParallel's
# bucket sizes, with which format 1 trained, so changing them or the order below would change paused runs' weights.
_FIRST_BUCKET_BYTES = 2**20
_BUCKET_BYTES = 25 * 2**20
_VOTES = 4
_DRIFTED = (
    "The workers' weights have drifted apart, so the result will depend on where steps end. The code probably writes "
    "to a parameter through .data: write to the parameter itself, under torch.no_grad()."
)
_ADDED = (
    "The model has gained parameters while training, and their gradients are not averaged over the workers. Build "
    "them with the model and freeze them until they are needed, or use one worker."
)


class LayoutAbandoned(Exception):
    """Channels-last has made the batch fail on another worker."""


def check_replicable(scorer: Scorer) -> None:
    def refusal(problem: str, remedy: str) -> InputError:
        message = f"resources.workers: {problem}. {remedy}, or use one worker"
        return InputError(message, field="resources.workers")

    if overrides(scorer.recipe, "train_batch"):
        raise refusal(
            "the recipe's train_batch makes the update itself, so the workers' gradients cannot be averaged before it",
            "Define loss instead",
        )
    for name, part in scorer.model.named_modules():
        if isinstance(part, nn.modules.lazy.LazyModuleMixin) and part.has_uninitialized_params():  # type: ignore[misc]
            raise refusal(f"the layer {name} is lazy, and each worker would fill it differently", "Give its sizes")
        if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse and part.weight.requires_grad:
            raise refusal(f"the layer {name} has sparse gradients", "Build it with sparse=False")


class Replica:
    """Gradients are averaged, and buffers follow the leader's. A recipe's own state stays each worker's.

    With one worker, every method returns at once.
    """

    def __init__(self, scorer: Scorer, optimizers: Optimizers) -> None:
        self._scorer, self._team = scorer, scorer.team
        self._parameters: list[torch.Tensor] = [*scorer.model.parameters(), *optimizers.outside]
        parts = [part for whole in (scorer.model, *optimizers.companions.values()) for part in whole.modules()]
        self._parts = list(dict.fromkeys(parts))
        self._extras = [part for part in self._parts if type(part).get_extra_state is not nn.Module.get_extra_state]
        self._reduction: Reduction | None = None
        self._structure: object = None
        self._trainable: list[bool] = []
        self._versions = 0
        self.own_states: dict[int, Any] = {}
        """On the leader, by rank: the workers' own states that differed from its own at the last `gather`."""

    def begin_batch(self) -> None:
        if self._team.size == 1:
            return
        if self._reduction is None:
            gloo_threads.lower_priority()
            self._copy_structure()
            self._begin_reductions()
        self._team.leave_reductions, self._team.awaiting_order = self._leave_reductions, False
        self._versions = self._version_sum()

    def average(self, loss: torch.Tensor | float, weight: float) -> tuple[torch.Tensor | float, float]:
        """Average the gradients over the workers. Returns the mean of their losses, and the sum of their weights."""
        team, reduction = self._team, self._reduction
        if reduction is None:
            return loss, weight
        votes = [False, team.needs_sync(), self._structure_has_changed(), self._versions != self._version_sum()]
        with team.collective():
            mean, weight, (left, team.awaiting_order, restructured, rewritten) = reduction.average(loss, weight, votes)
        if left or team.awaiting_order:
            team.leave_reductions = None
        if left:
            team.exchange()  # raises if it left because it had failed
            raise LayoutAbandoned
        if restructured:
            self._copy_structure()
        elif not self._scorer.built_in:  # our models have only BatchNorm's statistics, which training never reads
            self._broadcast(self._buffers())
        if rewritten:  # by the forward pass, as an embedding with max_norm does
            self._broadcast(self._parameters)
        return mean, weight

    @contextlib.contextmanager
    def scoring(self, *, first: bool) -> Iterator[None]:
        """Wrap each round of a validation in this, so that all score the model that a checkpoint would hold."""
        if first:
            self.copy_buffers()
        yield
        if not self._scorer.built_in:  # users' code may change buffers while it scores
            self.copy_buffers()

    def gather(self) -> None:
        """All workers call this before the leader takes a checkpoint."""
        if self._team.size == 1:
            return
        team, own = self._team, codec.encode(self._own_state())
        sums = codec.encode([parameter.detach().sum() for parameter in self._parameters])
        hashes = team.exchange([sha256(own), sha256(sums)])
        differing = {rank: team.share(own, rank) for rank, each in enumerate(hashes) if each[0] != hashes[0][0]}
        if any(each[1] != hashes[0][1] for each in hashes):
            self._scorer.context.warn(_DRIFTED)
        if not set(map(id, self._parameters)).issuperset(map(id, self._scorer.model.parameters())):
            self._scorer.context.warn(_ADDED)
        self.own_states = {rank: codec.decode(data) for rank, data in differing.items() if team.rank == 0}

    def load_own_state(self, state: Any) -> None:
        codec.return_to_gpu(state.get("on_gpu", []), self._scorer.device)
        if state["recipe"] is not None:
            self._scorer.recipe.load_state_dict(state["recipe"])
        for part, extra in zip(self._extras, state["extras"], strict=False):
            part.set_extra_state(extra)

    def _own_state(self) -> dict[str, Any]:
        loose = self._scorer.loose.capture()
        own = {"recipe": self._scorer.recipe.state_dict(), "extras": [part.get_extra_state() for part in self._extras]}
        return own | {"on_gpu": codec.gpu_tensors(own), "loose": [loose.for_model, loose.for_training]}

    def _begin_reductions(self) -> None:
        self._broadcast(self._parameters)
        self._reduction = Reduction(
            self._parameters, self._scorer.device, weighted=self._scorer.hooks.defines("loss_weight")
        )

    def copy_buffers(self) -> None:
        if self._team.size == 1:
            return
        if any(self._team.exchange(self._structure_has_changed())):
            self._copy_structure()
        else:
            self._broadcast(self._buffers())

    def _leave_reductions(self) -> None:
        assert self._reduction is not None
        self._team.leave_reductions = None
        for parameter in self._parameters:
            parameter.grad = None
        with self._team.collective():
            self._reduction.average(0.0, 0.0, [True, *[False] * (_VOTES - 1)])

    def _version_sum(self) -> int:
        return 0 if self._scorer.built_in else sum(parameter._version for parameter in self._parameters)

    def _buffers(self) -> list[torch.Tensor]:
        return [buffer for part in self._parts for buffer in part._buffers.values() if buffer is not None]

    def _current_structure(self) -> object:
        """What must agree before tensors can be sent as they are."""
        if self._scorer.built_in:
            return None
        buffers = [(buffer.shape, buffer.dtype) for buffer in self._buffers()]
        return self._scorer.layout.choice, buffers, [parameter.requires_grad for parameter in self._parameters]

    def _structure_has_changed(self) -> bool:
        return self._current_structure() != self._structure

    def _copy_structure(self) -> None:
        """Copy the leader's layout, its buffers of whatever shape, and what it has frozen. This is slow."""
        scorer, trainable = self._scorer, [parameter.requires_grad for parameter in self._parameters]
        structure = [scorer.layout.choice, [dict(part._buffers) for part in self._parts], trainable]
        data = self._team.share(codec.encode(structure) if self._team.rank == 0 else b"")
        if self._team.rank > 0:
            scorer.layout.choice, buffers, trainable = codec.decode(data)
            for part, given in zip(self._parts, buffers, strict=True):
                for name, new in given.items():
                    part._buffers[name] = _refilled(part._buffers.get(name), new, scorer.device)
            for parameter, wanted in zip(self._parameters, trainable, strict=True):
                parameter.requires_grad_(wanted)
        if self._reduction is not None and trainable != self._trainable:
            self._rebuild_reduction()
        self._structure, self._trainable = self._current_structure(), trainable

    def _rebuild_reduction(self) -> None:
        """Parameters that were unfrozen in this batch were not in its reduction, so they are averaged here."""
        for parameter, was_trainable in zip(self._parameters, self._trainable, strict=True):
            if parameter.requires_grad and not was_trainable:
                own = parameter.grad
                total = torch.zeros_like(parameter) if own is None else own / self._team.size
                users = torch.tensor([int(own is not None)], device=parameter.device)
                with self._team.collective():
                    distributed.all_reduce(total)
                    distributed.all_reduce(users)
                parameter.grad = total if users else None
        self._begin_reductions()

    def _broadcast(self, tensors: list[torch.Tensor]) -> None:
        """Copy the leader's values in one message. The widest types come first, which keeps each aligned."""
        tensors = sorted((each.detach() for each in tensors if not each.is_sparse), key=lambda each: -each.itemsize)
        if not tensors:
            return
        pieces = [each.contiguous().view(-1).view(torch.uint8) for each in tensors]
        with self._team.collective():
            joined = torch.cat(pieces)
            distributed.broadcast(joined, 0)
        if self._team.rank > 0:
            for tensor, piece in zip(tensors, torch.split(joined, [len(piece) for piece in pieces]), strict=True):
                overwrite(tensor, piece.view(tensor.dtype).view(tensor.shape))


def _refilled(old: torch.Tensor | None, new: torch.Tensor | None, device: torch.device) -> torch.Tensor | None:
    if new is None or old is None or new.is_sparse or (old.shape, old.dtype) != (new.shape, new.dtype):
        return None if new is None else new.to(device)
    overwrite(old.detach(), new)
    return old


class Reduction:
    """Copies the gradients into flat buffers, in a fixed order, and all-reduces those.

    It runs after the backward pass, so a worker can also take part with a pass that raised or never began.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], device: torch.device, *, weighted: bool) -> None:
        self._trained = [parameter for parameter in parameters if parameter.requires_grad]
        self._weighted = weighted
        # The loss, the votes, for each parameter whether it has a gradient, and the loss's weight if it has one.
        ballot = torch.empty(weighted + 1 + _VOTES + len(self._trained), dtype=torch.float32, device=device)
        self._buffers: list[torch.Tensor] = []
        views = {}
        for bucket in _buckets([*reversed(self._trained), ballot]):
            self._buffers.append(bucket[0].new_empty(sum(tensor.numel() for tensor in bucket)))
            pieces = torch.split(self._buffers[-1], [tensor.numel() for tensor in bucket])
            for tensor, piece in zip(bucket, pieces, strict=True):
                views[tensor] = piece.as_strided(tensor.shape, torch.empty_like(tensor).stride())
        self._ballot, self._gradients = views[ballot], [views[parameter] for parameter in self._trained]

    @torch.no_grad()
    def average(
        self, loss: torch.Tensor | float, weight: float, votes: Sequence[bool]
    ) -> tuple[float, float, list[bool]]:
        """Give each parameter the mean gradient.

        Returns the mean loss, the sum of the weights, and for each vote whether anyone cast it.
        """
        share = 1 / distributed.get_world_size()
        for parameter, gradient in zip(self._trained, self._gradients, strict=True):
            if parameter.grad is None:
                gradient.zero_()
            else:
                torch.mul(parameter.grad, share, out=gradient)
        used = (parameter.grad is not None for parameter in self._trained)
        self._ballot.copy_(torch.tensor([0.0, *votes, *used, *([weight / share] if self._weighted else [])]))
        self._ballot[0] = loss
        self._ballot.mul_(share)
        for work in [distributed.all_reduce(buffer, async_op=True) for buffer in self._buffers]:
            work.wait()
        mean, *counts = self._ballot.tolist()
        weight = counts.pop() if self._weighted else weight
        for parameter, gradient, users in zip(self._trained, self._gradients, counts[len(votes) :], strict=True):
            parameter.grad = gradient if users else None  # as with one worker, the optimizer skips an unused one
        return mean, weight, [count > 0 for count in counts[: len(votes)]]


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
