"""A loop as two states, and back.

The model state holds all that using the model needs: the weights, the spec, the preprocessing and the recipe's
own state. The optimizer state holds the rest: moments, schedulers, the loss scaler, the cursor, and the recipe's
state on other workers where it differs.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import nn

from steptrain.errors import InputError
from steptrain.spec import Spec, parse_spec
from steptrain.training import codec
from steptrain.training.conditions import Conditions, establish
from steptrain.training.cursor import Cursor
from steptrain.training.learner import fine_tuning
from steptrain.training.learner.learner import Learner
from steptrain.training.learner.scorer import Scorer
from steptrain.training.loop import Loop
from steptrain.training.recipes import guards
from steptrain.training.recipes.recipe import Recipe
from steptrain.training.samples.preprocessing import Preprocessing
from steptrain.training.speed.layout import Choice

_CURSOR = TypeAdapter(Cursor)

OpenRecipe = Callable[[Spec, torch.device, Preprocessing | None], Recipe]


@dataclass(frozen=True)
class SavedModel:
    spec: Spec
    conditions: Conditions
    weights: dict[str, Any]
    preprocessing: Preprocessing | None
    loose_buffers: dict[str, torch.Tensor]
    """Those that a state_dict leaves out. Training may change them all the same."""
    recipe: Any
    tables: dict[str, str]
    """Hashes of what the recipe built, to notice if it builds something else next time."""
    layout: Choice | None

    @classmethod
    def decode(cls, data: bytes) -> "SavedModel":
        state = _decode(data, "model_state", "weights")
        preprocessing = state["preprocessing"] and Preprocessing.model_validate_json(state["preprocessing"])
        spec, weights = parse_spec(state["spec"]), state["weights"]
        extras = state["loose_buffers"], state["recipe"], state["tables"], state.get("layout")
        return cls(spec, state["conditions"], weights, preprocessing, *extras)

    def load_into(self, recipe: Recipe, model: nn.Module) -> None:
        model.load_state_dict(self.weights)
        for name, saved in self.loose_buffers.items():
            holder, _, leaf = name.rpartition(".")
            buffers = dict(model.named_modules()).get(holder, nn.Module())._buffers
            if leaf in buffers:
                now = buffers[leaf]
                if now is None or (now.shape, now.dtype) != (saved.shape, saved.dtype):
                    buffers[leaf] = saved.to(recipe.device)
                elif not torch.equal(now.cpu(), saved):
                    buffers[leaf] = torch.empty_like(now).copy_(saved)
        if self.recipe is not None:
            recipe.load_state_dict(self.recipe)


@dataclass(frozen=True)
class Snapshot:
    model: bytes
    optimizer: bytes
    weights_sha256: str


def snapshot(loop: Loop, conditions: Conditions) -> Snapshot:
    return freeze(loop, conditions)()


def freeze(loop: Loop, conditions: Conditions) -> Callable[[], Snapshot]:
    """Copy the loop's state. The function that is returned does the rest, on any thread."""
    learner = loop.learner
    loop.read_losses()
    learner.check_weights(loop.cursor.batch)
    weights, preprocessing = learner.model.state_dict(), learner.materials.preprocessing
    model = {
        "weights": weights,
        "spec": loop.spec.model_dump(mode="json", exclude={"name", "tags"}),
        "conditions": conditions,
        "preprocessing": preprocessing and preprocessing.model_dump_json(),
        "loose_buffers": {name: buffer for name, buffer in learner.model.named_buffers() if name not in weights},
        "recipe": learner.recipe.state_dict(),
        "tables": learner.tables,
        "layout": learner.layout.choice,
    }
    rest = {**learner.tuning.state_dict(), "scaler": learner.scaler.state_dict(), "cursor": asdict(loop.cursor)}
    if loop.own_states:
        rest["workers"] = {"count": learner.team.size, "own": loop.own_states}
    frozen_model, frozen_rest = codec.Frozen(model), codec.Frozen(rest)

    def finish() -> Snapshot:
        digest = codec.weights_sha256(fine_tuning.plain_names(frozen_model.peek()["weights"]))
        return Snapshot(frozen_model.to_bytes(), frozen_rest.to_bytes(), digest)

    return finish


def restore_scorer(open_recipe: OpenRecipe, spec: Spec, model: SavedModel) -> Scorer:
    device, conditions = establish(spec.resources, model.conditions)
    scorer = Scorer(open_recipe(spec, device, model.preprocessing), model.layout)
    model.load_into(scorer.recipe, scorer.model)
    establish(spec.resources, conditions)
    return scorer


def restore_loop(
    open_recipe: OpenRecipe, spec: Spec, model: SavedModel | None, optimizer: bytes | None
) -> tuple[Loop, Conditions]:
    """What is not given starts afresh."""
    device, conditions = establish(spec.resources, model.conditions if model else None)
    state = None if optimizer is None else _decode(optimizer, "optimizer_state", "cursor")
    cursor = Cursor() if state is None else _CURSOR.validate_python(state["cursor"])
    recipe = open_recipe(spec, device, model.preprocessing if model else None)
    # Other code, after a resume that mends a bug, has to be tried out anew.
    layout = model.layout if model and model.spec.project == spec.project else None
    learner = Learner(recipe, cursor, model is None, layout)
    if model is not None:
        learner.materials.warnings += guards.changed_tables(model.tables, learner.tables)
        model.load_into(learner.recipe, learner.model)
    if state is not None:
        learner.tuning.load_state_dict(state, cursor)
        if state["scaler"] and learner.scaler.is_enabled():
            learner.scaler.load_state_dict(state["scaler"])
        # With another number of workers, all go on from the leader's state.
        team, saved = learner.team, state.get("workers")
        if learner.replica is not None and saved and saved["count"] == team.size and team.rank in saved["own"]:
            learner.replica.load_own_state(saved["own"][team.rank])
    if learner.tuning.guess:
        learner.materials.warnings.append(learner.tuning.guess)
    # Again, since users' code may set the thread count when it is imported, which only a process's first step does.
    establish(spec.resources, conditions)
    return Loop(learner, cursor), conditions


def _decode(data: bytes, name: str, expected_key: str) -> dict[str, Any]:
    state = codec.decode(data)
    if not isinstance(state, dict) or expected_key not in state:
        raise InputError(f"{name}: this is another kind of state. Were the two swapped?", field=name)
    return state
