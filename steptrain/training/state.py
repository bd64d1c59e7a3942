"""What a checkpoint holds, as two states.

The model state holds all that using the model needs: the weights, the spec, the preprocessing, the recipe's own state
and the loose state. The optimizer state holds the rest of training: moments, schedulers, the loss scaler, the cursor,
the loose state of optimizers and data sets, and the other workers' state where it differs.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch
from pydantic import TypeAdapter
from torch import nn
from torch.nn.parameter import is_lazy

from steptrain.errors import InputError
from steptrain.runs.checkpoints import Checkpoint
from steptrain.runs.records import RunFolder
from steptrain.spec import Spec, parse_spec
from steptrain.store import Store
from steptrain.training import codec, conditions
from steptrain.training.conditions import Conditions
from steptrain.training.cursor import Cursor
from steptrain.training.frozen import ChangedError, ChangeDetector
from steptrain.training.learner.epochs import Lengths
from steptrain.training.learner.learner import Learner
from steptrain.training.loose.tracker import LooseState, list_names
from steptrain.training.recipes import guards, project
from steptrain.training.recipes.layers import plain_names
from steptrain.training.recipes.recipe import Recipe
from steptrain.training.samples.preprocessing import Preprocessing
from steptrain.training.speed.layout import Choice
from steptrain.training.workers import Team
from steptrain.uploads import frozen

_CURSOR = TypeAdapter(Cursor)


class Capture:
    """A copy of a learner's state. Only the copying holds up training: the methods may run on any thread."""

    def __init__(self, learner: Learner, detector: ChangeDetector | None = None) -> None:
        """With `detector`, the tensors that it finds unchanged are kept apart, in `frozen`."""
        weights, preprocessing = learner.model.state_dict(), learner.context.data.preprocessing
        loose, cursor = learner.loose.capture(), learner.context.cursor
        model: dict[str, Any] = {
            "weights": weights,
            "spec": learner.spec.model_dump(mode="json", exclude={"name", "tags"}),
            "conditions": learner.context.conditions,
            "preprocessing": preprocessing and preprocessing.model_dump_json(),
            "loose_buffers": {name: buffer for name, buffer in learner.model.named_buffers() if name not in weights},
            "recipe": learner.recipe.state_dict(),
            "tables": learner.tables,
            "layout": learner.layout.choice,
            "lengths": [learner.batches_per_epoch, learner.total_batches],
            "progress": [cursor.epoch, cursor.batch, cursor.batch_in_epoch],
        }
        extras = [value for value in weights.values() if not isinstance(value, torch.Tensor)]
        model |= {"on_gpu": codec.gpu_tensors([model["recipe"], extras]), "loose": loose.for_model}
        training = learner.schedules.state_dict()
        training |= {"on_gpu": codec.gpu_tensors(training["schedulers"]), "loose": loose.for_training}
        training |= {"scaler": learner.scaler.state_dict(), "cursor": asdict(learner.context.cursor)}
        if own_states := learner.replica.own_states:
            training["workers"] = {"count": learner.team.size, "own": own_states}
        self.frozen = detector.unchanged([weights, model["loose_buffers"]]) if detector else None
        trained = (each for each in learner.trained_parameters if each.requires_grad and not is_lazy(each))
        learner.heap.before_copy(self, sum(parameter.numel() * parameter.itemsize for parameter in trained))
        self._model = codec.Staged(model, self.frozen.tensors if self.frozen else ())
        self._training = codec.Staged(training)

    def weights_sha256(self, store: Store) -> str:
        """It is one hash over all the weights, so it reads frozen ones too: live, unless one has since changed."""
        weights = plain_names(self._model.peek()["weights"])
        if self.frozen is None:
            return codec.weights_sha256(weights)
        with contextlib.suppress(ChangedError):
            return self.frozen.weights_sha256(weights)
        del weights  # while there are views of the copy, its bytes would be copied again
        whole = itertools.chain([self._model.to_bytes()], self.frozen.stream(store))
        return weights_sha256(codec.decode(whole)["weights"])

    def to_bytes(self) -> tuple[bytes, bytes]:
        """The model state, but for `frozen`, and the optimizer state."""
        return self._model.to_bytes(), self._training.to_bytes()


@dataclass(frozen=True)
class SavedModel:
    """A decoded model state."""

    spec: Spec
    conditions: Conditions
    weights: dict[str, Any]
    preprocessing: Preprocessing | None
    loose_buffers: dict[str, torch.Tensor]
    """The buffers that a state_dict leaves out. Training may still change them."""
    recipe: Any
    tables: dict[str, str]
    """Hashes of the vocabularies and the like that the recipe built, to notice if it builds others next time."""
    layout: Choice | None
    loose: Any
    on_gpu: list[torch.Tensor]
    lengths: list[int]
    """The recipe's batches_per_epoch and total_batches."""
    progress: list[int]
    """The epochs, batches, and batches of the last epoch, that were finished."""

    @classmethod
    def decode(cls, data: bytes | Iterator[bytes]) -> Self:
        state = _decode(data, "model_state", "weights")
        preprocessing = state["preprocessing"] and Preprocessing.model_validate_json(state["preprocessing"])
        spec, weights = parse_spec(state["spec"]), state["weights"]
        extras = state["loose_buffers"], state["recipe"], state["tables"], state.get("layout")
        later = state.get("loose"), state.get("on_gpu", []), state.get("lengths", [1, spec.length])
        return cls(spec, state["conditions"], weights, preprocessing, *extras, *later, state.get("progress", [0, 0, 0]))

    def layout_for(self, spec: Spec) -> Choice | None:
        """None if the code has changed, as in a resume that fixes a bug: the layout is then chosen again."""
        return self.layout if self.spec.project == spec.project else None

    def is_built_like(self, spec: Spec) -> bool:
        """False if the code, or what it is given, has changed. What it cached before may then be out of date."""
        return all(getattr(self.spec, key) == getattr(spec, key) for key in ("code", "recipe", "files")) and (
            self.spec.data.augment == spec.data.augment
        )

    def lengths_for(self, spec: Spec) -> Lengths | None:
        """None if the data may have another length."""
        return Lengths(self.spec, *self.lengths) if self.is_built_like(spec) else None

    def load_for_scoring(self, recipe: Recipe, model: nn.Module, loose: LooseState) -> None:
        """Load it where nothing trains. The recipe's `progress` is then that of the checkpoint."""
        self.load_into(recipe, model, loose, will_train=False)
        cursor = recipe._recipe_context.cursor
        cursor.epoch, cursor.batch, cursor.batch_in_epoch = self.progress

    def load_into(self, recipe: Recipe, model: nn.Module, loose: LooseState, *, will_train: bool = True) -> None:
        context = recipe._recipe_context
        codec.return_to_gpu(self.on_gpu, recipe.device)
        project.import_own(context, self.loose["modules"] if self.loose else [])
        is_unchanged = self.is_built_like(context.spec)
        names = loose.restore(self.loose, with_data=is_unchanged, load=lambda: self._load_weights(recipe, model))
        if names and not is_unchanged and will_train:
            context.warn(
                f"The code or its arguments have changed, and these keep what training put there before: "
                f"{list_names(names)}. If one is a cache of what the old code computed, rename it or start a new run."
            )

    def _load_weights(self, recipe: Recipe, model: nn.Module) -> None:
        model.load_state_dict(self.weights)
        for name, saved in self.loose_buffers.items():
            holder, _, leaf = name.rpartition(".")
            buffers = dict(model.named_modules()).get(holder, nn.Module())._buffers
            if leaf in buffers:
                built = buffers[leaf]
                if built is None or (built.shape, built.dtype) != (saved.shape, saved.dtype):
                    buffers[leaf] = saved.to(recipe.device)
                elif not torch.equal(built.cpu(), saved):
                    buffers[leaf] = torch.empty_like(built).copy_(saved)
        if self.recipe is not None:
            recipe.load_state_dict(self.recipe)


@dataclass(frozen=True)
class SavedTraining:
    """A decoded optimizer state."""

    cursor: Cursor
    _state: dict[str, Any]

    @classmethod
    def decode(cls, data: bytes | Iterator[bytes]) -> Self:
        state = _decode(data, "optimizer_state", "cursor")
        return cls(_CURSOR.validate_python(state["cursor"]), state)

    def own_state(self, team: Team) -> Any:
        """This worker's, if it differed. With another number of workers, all continue from the leader's state."""
        workers = self._state.get("workers")
        return workers["own"].get(team.rank) if workers and workers["count"] == team.size else None

    def load_into(self, learner: Learner, *, with_data: bool) -> None:
        state, own = self._state, self.own_state(learner.team)
        codec.return_to_gpu(state.get("on_gpu", []), learner.device)
        with learner.loose.keeping_links() if learner.context.keeps_loose_state else contextlib.nullcontext():
            learner.schedules.load_state_dict(state)
        if state["scaler"] and learner.scaler.is_enabled():
            learner.scaler.load_state_dict(state["scaler"])
        learner.loose.restore(own["loose"][1] if own and "loose" in own else state.get("loose"), with_data=with_data)
        if own:
            learner.replica.load_own_state(own)


def read_checkpoint(run: RunFolder, checkpoint: Checkpoint) -> tuple[SavedModel, SavedTraining]:
    """Stream both states from the store into tensors. Let go of them once they are restored."""
    model = itertools.chain(checkpoint.stream(run, "model"), frozen.stream(run.store, checkpoint.manifest.frozen))
    return SavedModel.decode(model), SavedTraining.decode(checkpoint.stream(run, "optimizer"))


def restore(learner: Learner, model: SavedModel | None, training: SavedTraining | None) -> None:
    """Load the states that are given into a learner that has just been built."""
    context = learner.context
    if model is not None:
        for warning in guards.changed_tables(model.tables, learner.tables):
            context.warn(warning)
        if training is not None and (own := training.own_state(learner.team)) and "loose" in own:
            model = replace(model, loose=own["loose"][0])
        model.load_into(learner.recipe, learner.model, learner.loose)
    if training is not None:
        training.load_into(learner, with_data=model is None or model.is_built_like(context.spec))
    if learner.schedules.interval_warning:
        context.warn(learner.schedules.interval_warning)
    conditions.reassert(context.conditions)


def weights_sha256(weights: dict[str, Any]) -> str:
    return codec.weights_sha256(plain_names(weights))


def _decode(data: bytes | Iterator[bytes], name: str, expected_key: str) -> dict[str, Any]:
    state = codec.decode(data)
    if not isinstance(state, dict) or expected_key not in state:
        raise InputError(f"{name}: this is another kind of state. Were the two swapped?", field=name)
    return state
