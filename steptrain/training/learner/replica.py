"""Keeping one worker's copy of a model the same as the others'."""

from typing import Any

import torch
from torch import distributed, nn

from steptrain.errors import InputError
from steptrain.runs.records import sha256
from steptrain.training import codec, workers
from steptrain.training.learner.optimizers import Optimizers
from steptrain.training.learner.reduction import Reduction
from steptrain.training.learner.scorer import Scorer
from steptrain.training.recipes.recipe import overrides

_VOTES = 4
_DRIFTED = (
    "The workers' weights have drifted apart, so the result will depend on where steps end. The code probably writes "
    "to a parameter through .data: write to the parameter itself, under torch.no_grad()."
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
    """Gradients are averaged. Buffers follow the leader's, as under DDP. A recipe's own state stays each worker's."""

    def __init__(self, scorer: Scorer, optimizers: Optimizers) -> None:
        workers.calm_gloo()
        self._scorer, self._team = scorer, scorer.team
        self._parameters: list[torch.Tensor] = [*scorer.model.parameters(), *optimizers.outside]
        parts = [part for whole in (scorer.model, *optimizers.companions.values()) for part in whole.modules()]
        self._parts = list(dict.fromkeys(parts))
        self._extras = [part for part in self._parts if type(part).get_extra_state is not nn.Module.get_extra_state]
        self._reduction: Reduction | None = None
        self._form: object = None
        self._trainable: list[bool] = []
        self._versions = 0

    def begin_batch(self) -> None:
        if self._reduction is None:
            self._take_form()
            with self._team.in_touch():
                self._reduction = Reduction(self._parameters, _VOTES, self._scorer.device)
        self._team.end_streak, self._team.convened = self._end_streak, False
        self._versions = self._version_sum()

    def before_last_backward(self) -> None:
        assert self._reduction is not None
        self._reduction.arm()

    def average(self, loss: torch.Tensor | float) -> float:
        """Finish averaging the gradients, and return the whole batch's loss."""
        team, reduction = self._team, self._reduction
        assert reduction is not None
        votes = [False, team.wants_a_word(), self._has_changed_form(), self._versions != self._version_sum()]
        with team.in_touch():
            mean, (left, team.convened, reformed, rewritten) = reduction.finish(loss, votes)
        if left or team.convened:
            team.end_streak = None
        if left:
            team.exchange()  # raises if it left because it had failed
            raise LayoutAbandoned
        if reformed:
            self._take_form()
        elif not self._scorer.ours:  # our models have only BatchNorm's statistics, which training never reads
            self._take(self._buffers())
        if rewritten:  # by the forward pass, as an embedding with max_norm does
            self._take(self._parameters)
        return mean

    def align_buffers(self) -> None:
        """Around scoring, which must see the model that a checkpoint would hold."""
        if any(self._team.exchange(self._has_changed_form())):
            self._take_form()
        else:
            self._take(self._buffers())

    def gather_own_states(self) -> dict[int, Any]:
        """For the leader's checkpoint: by rank, the states that differ from its own."""
        team, own = self._team, codec.encode(self._own_state())
        sums = codec.encode([parameter.detach().sum() for parameter in self._parameters])
        heard = team.exchange([sha256(own), sha256(sums)])
        differing = {rank: team.share(own, rank) for rank, each in enumerate(heard) if each[0] != heard[0][0]}
        if any(each[1] != heard[0][1] for each in heard) and _DRIFTED not in self._scorer.materials.warnings:
            self._scorer.materials.warnings.append(_DRIFTED)
        return {rank: codec.decode(data) for rank, data in differing.items() if team.rank == 0}

    def load_own_state(self, state: Any) -> None:
        if state["recipe"] is not None:
            self._scorer.recipe.load_state_dict(state["recipe"])
        for part, extra in zip(self._extras, state["extras"], strict=False):
            part.set_extra_state(extra)

    def _own_state(self) -> dict[str, Any]:
        return {"recipe": self._scorer.recipe.state_dict(), "extras": [part.get_extra_state() for part in self._extras]}

    def _end_streak(self) -> None:
        assert self._reduction is not None
        self._team.end_streak = None
        for parameter in self._parameters:
            parameter.grad = None
        with self._team.in_touch():
            self._reduction.finish(0.0, [True, *[False] * (_VOTES - 1)])

    def _version_sum(self) -> int:
        return 0 if self._scorer.ours else sum(parameter._version for parameter in self._parameters)

    def _buffers(self) -> list[torch.Tensor]:
        return [buffer for part in self._parts for buffer in part._buffers.values() if buffer is not None]

    def _present_form(self) -> object:
        """What must agree before tensors can be sent as they are."""
        if self._scorer.ours:
            return None
        buffers = [(buffer.shape, buffer.dtype) for buffer in self._buffers()]
        return self._scorer.layout.choice, buffers, [parameter.requires_grad for parameter in self._parameters]

    def _has_changed_form(self) -> bool:
        return self._present_form() != self._form

    def _take_form(self) -> None:
        """The slow way to follow the leader: its layout, its buffers of whatever shape, and what it has frozen."""
        scorer, trainable = self._scorer, [parameter.requires_grad for parameter in self._parameters]
        form = [scorer.layout.choice, [dict(part._buffers) for part in self._parts], trainable]
        data = self._team.share(codec.encode(form) if self._team.rank == 0 else b"")
        if self._team.rank > 0:
            scorer.layout.choice, buffers, trainable = codec.decode(data)
            for part, given in zip(self._parts, buffers, strict=True):
                for name, new in given.items():
                    part._buffers[name] = _refilled(part._buffers.get(name), new, scorer.device)
            for parameter, wanted in zip(self._parameters, trainable, strict=True):
                parameter.requires_grad_(wanted)
        if self._reduction is not None and trainable != self._trainable:
            self._reduce_anew()
        self._form, self._trainable = self._present_form(), trainable

    def _reduce_anew(self) -> None:
        """DDP knows only the parameters that were trained when it was built. The others are averaged here, once."""
        assert self._reduction is not None
        self._reduction.close()
        gradients = [parameter.grad for parameter in self._parameters]
        with self._team.in_touch():
            for number, parameter in enumerate(self._parameters):
                if parameter.requires_grad and not self._trainable[number]:
                    own = gradients[number]
                    total = torch.zeros_like(parameter) if own is None else own / self._team.size
                    users = torch.tensor([int(own is not None)], device=parameter.device)
                    distributed.all_reduce(total)
                    distributed.all_reduce(users)
                    gradients[number] = total if users else None
                parameter.grad = None
            self._reduction = Reduction(self._parameters, _VOTES, self._scorer.device)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient

    def _take(self, tensors: list[torch.Tensor]) -> None:
        """The leader's values, in one broadcast. The widest types come first, which keeps each aligned."""
        tensors = sorted((each.detach() for each in tensors if not each.is_sparse), key=lambda each: -each.itemsize)
        if not tensors:
            return
        pieces = [each.contiguous().view(-1).view(torch.uint8) for each in tensors]
        with self._team.in_touch():
            joined = torch.cat(pieces)
            distributed.broadcast(joined, 0)
        if self._team.rank > 0:
            for tensor, piece in zip(tensors, torch.split(joined, [len(piece) for piece in pieces]), strict=True):
                _overwrite(tensor, piece.view(tensor.dtype).view(tensor.shape))


def _refilled(old: torch.Tensor | None, new: torch.Tensor | None, device: torch.device) -> torch.Tensor | None:
    if new is None or old is None or new.is_sparse or (old.shape, old.dtype) != (new.shape, new.dtype):
        return None if new is None else new.to(device)
    _overwrite(old.detach(), new)
    return old


def _overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """An expanded tensor, as position ids often are, can be written to only through one of its repeats."""
    once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())
    tensor[once] = values[once]
