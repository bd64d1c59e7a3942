"""Calling a recipe's build methods, in a fixed order and under fixed seeds, and checking what they give."""

import contextlib
import copy
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePath
from types import ModuleType
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from steptrain.errors import InputError
from steptrain.system.scratch import without_scratch
from steptrain.training import seeds
from steptrain.training.loose.tracker import LooseState
from steptrain.training.recipes import project
from steptrain.training.recipes.context import RecipeContext
from steptrain.training.recipes.recipe import Recipe, overrides
from steptrain.training.samples import in_memory
from steptrain.training.samples.base import DatasetSamples, Samples, Stream, dataset_of, hold_out
from steptrain.training.samples.shards import ShardedSamples

_SPLIT = re.compile(r"train|(?:val|valid|validation|test)(?:_[\w.-]{1,40})?")
_MAX_SPLITS = 20
# A stream that is scored is read into memory first.
_MAX_STREAMED_SAMPLES = 1_000_000


@contextlib.contextmanager
def open_recipe(
    context: RecipeContext, adapter_for: Callable[[RecipeContext], type[Recipe] | None], default: type[Recipe] = Recipe
) -> Iterator[Recipe]:
    """Build the spec's recipe. Its project must have been entered."""
    spec = context.spec
    project.check_requirements(spec.requirements)
    adapter = adapter_for(context)
    if spec.recipe and spec.recipe.datamodule and (adapter is None or spec.determined):
        raise InputError("recipe.datamodule: only a LightningModule takes one", field="recipe.datamodule")
    kind = adapter or (project.resolve(context, "recipe.name") if spec.recipe else default)
    if not (isinstance(kind, type) and issubclass(kind, Recipe)):
        hint = " Name a model under `model`." if isinstance(kind, type) and issubclass(kind, nn.Module) else ""
        wanted = "a subclass of steptrain.Recipe, or a LightningModule"
        raise InputError(f"recipe.name: {spec.entries['recipe.name']} must be {wanted}.{hint}")
    with (adapter or Recipe)._environment(context):
        # The attributes come before __init__, so that a recipe's own can use them.
        recipe = kind.__new__(kind)
        recipe._recipe_context, recipe.device = context, context.device
        recipe.args = copy.deepcopy(spec.recipe.args) if spec.recipe else {}
        recipe.files = {name: context.path(reference) for name, reference in spec.files.items()}
        seeds.reseed(spec.seed, "build", 2)
        kind.__init__(recipe)
        if overrides(recipe, "state_dict") != overrides(recipe, "load_state_dict"):
            raise InputError("recipe: state_dict and load_state_dict go together. Define both")
        yield recipe


def build_splits(recipe: Recipe, context: RecipeContext) -> dict[str, Samples]:
    spec = context.spec
    seeds.reseed(spec.seed, "build", 0)
    with context.setting_up("build_datasets"):
        built: Any = recipe.build_datasets()
    is_dict = isinstance(built, Mapping) and built.get("train") is not None and len(built) <= _MAX_SPLITS
    if not (is_dict and all(_SPLIT.fullmatch(str(name)) for name in built)):
        shown = f"the keys {list(built)}" if isinstance(built, Mapping) else f"a {type(built).__name__}"
        raise InputError(
            "build_datasets must return a dict with train, and optionally validation, test, validation_NAME and "
            f"test_NAME, up to {_MAX_SPLITS} in all: not {shown}"
        )
    given = context.data.train_samples
    splits = {
        re.sub(r"^val(?:id)?(?=_|$)", "validation", name): _as_samples(
            recipe, name, data, given if name == "train" else None
        )
        for name, data in built.items()
        if data is not None
    }
    context.datasets.update(train=built["train"], whole=splits["train"])
    held_out = isinstance(spec.data.test, float) and "test" not in splits
    if isinstance(splits["train"], Stream) and (held_out or (spec.validation_fraction and "validation" not in splits)):
        raise InputError("build_datasets: no share of a stream can be held out. Return the validation or test data too")
    if spec.data.source is None and isinstance(spec.data.test, float) and "test" not in splits:
        splits["train"], splits["test"] = hold_out(splits["train"], spec.data.test, "data.test")
    if (fraction := spec.validation_fraction) is not None and "validation" not in splits:
        splits["train"], splits["validation"] = context.data.hold_out_validation(splits["train"], fraction)
    if "validation" not in splits and (further := [name for name in splits if name.startswith("validation_")]):
        raise InputError(f"build_datasets: {further[0]} needs a split named validation beside it, which is monitored")
    if isinstance(given, ShardedSamples) and given.streamed and len(splits["train"]) != len(given):
        context.warn(
            "The training data is too large to keep in memory, and the recipe picks from it in an order of its own, "
            "so most samples cost a read from the store. Keep one sample for each, or pack only what is wanted."
        )
    return splits


def build_model(recipe: Recipe, context: RecipeContext) -> nn.Module:
    seeds.reseed(context.spec.seed, "build", 1)
    with context.setting_up("build_model"):
        model = recipe.build_model()
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    return model


def reach_loose_state(
    recipe: Recipe, context: RecipeContext, model: nn.Module, splits: Mapping[str, Samples], layout: object = None
) -> LooseState:
    """Call it as soon as the model is built. Without code of the user's there is none, and nothing is walked."""
    modules = project.own_modules(context)
    own = {name for name in (*modules, type(recipe).__module__) if not name.startswith("steptrain.")}
    loose = LooseState(own, recipe.device, context.generators, seeding=context.keeps_loose_state)
    if modules:
        loose.leave_model(model)
        datasets = {f"datasets[{name!r}]": dataset_of(samples) for name, samples in splits.items()}
        sources = {_root_name(each): each for _, each in sorted(modules.items()) if vars(each).get("__file__")}
        # A copy of the model refers to the layout, through its hooks.
        loose.reach({"model": model, **recipe._loose_roots(), **datasets, **sources, "layout": layout})
        context.import_listeners.append(lambda module: loose.reach_module(_root_name(module), module))
    return loose


def _root_name(module: ModuleType) -> str:
    """By its file, with the same separator on every system."""
    return f"<{PurePath(without_scratch(module.__file__ or '')).as_posix()}>"


def _as_samples(recipe: Recipe, name: str, data: Any, given: Samples | None) -> Samples:
    if isinstance(data, Stream):
        return data
    if isinstance(data, DataLoader):
        raise InputError(f"build_datasets: {name} is a DataLoader. Return its .dataset: steptrain makes the batches")
    if isinstance(data, IterableDataset) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        if not isinstance(data, Iterable) or isinstance(data, Iterator):
            raise InputError(
                f"build_datasets: {name} is a {type(data).__name__}, which cannot be read again after a resume. "
                "Return a data set with __len__ and __getitem__, or an IterableDataset"
            )
        if name == "train":
            return Stream(data, recipe.collate)
        with recipe._recipe_context.setting_up(f"reading the {name} stream"):
            data = list(itertools.islice(data, _MAX_STREAMED_SAMPLES + 1))
        if len(data) > _MAX_STREAMED_SAMPLES:
            raise InputError(f"build_datasets: the {name} stream has more than {_MAX_STREAMED_SAMPLES:,} samples")
    if len(data) == 0:
        raise InputError(f"build_datasets: {name} holds no samples")
    if not overrides(recipe, "collate") and (
        quick := data if isinstance(data, Samples) else in_memory.as_samples(data)
    ):
        return quick
    return DatasetSamples(data, recipe.collate, given if given is not None and len(given) == len(data) else None)
