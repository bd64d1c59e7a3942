"""Calling a recipe's build methods, in a fixed order and under fixed seeds, and checking what they give."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from steptrain.errors import InputError
from steptrain.training import seeds
from steptrain.training.adapters.determined.adapter import TrialRecipe
from steptrain.training.recipes import project
from steptrain.training.recipes.materials import Materials
from steptrain.training.recipes.recipe import Recipe, overrides
from steptrain.training.samples import in_memory
from steptrain.training.samples.samples import DatasetSamples, Samples, hold_out
from steptrain.training.samples.shards import ShardedSamples

_SPLITS = {"train": "train", "validation": "validation", "val": "validation", "valid": "validation", "test": "test"}


def open_recipe(materials: Materials, device: torch.device, default: type[Recipe] = Recipe) -> Recipe:
    """The spec's recipe, in a project that has been entered."""
    spec = materials.spec
    project.check_requirements(spec.requirements)
    kind = TrialRecipe if spec.determined else project.resolve(materials, "recipe.name") if spec.recipe else default
    if not (isinstance(kind, type) and issubclass(kind, Recipe)):
        hint = " Name a model under `model`." if isinstance(kind, type) and issubclass(kind, nn.Module) else ""
        raise InputError(f"recipe.name: {spec.entries['recipe.name']} must be a subclass of steptrain.Recipe.{hint}")
    # The attributes come before __init__, so that a recipe's own can use them.
    recipe = kind.__new__(kind)
    recipe._materials, recipe.device = materials, device
    recipe.args = copy.deepcopy(spec.recipe.args) if spec.recipe else {}
    recipe.files = {name: materials.path(reference) for name, reference in spec.files.items()}
    seeds.reseed(spec.seed, "build", 2)
    kind.__init__(recipe)
    if overrides(recipe, "state_dict") != overrides(recipe, "load_state_dict"):
        raise InputError("recipe: state_dict and load_state_dict go together. Define both")
    return recipe


def build_splits(recipe: Recipe) -> dict[str, Samples]:
    materials = recipe._materials
    spec = materials.spec
    seeds.reseed(spec.seed, "build", 0)
    built: Any = recipe.build_datasets()
    if not isinstance(built, Mapping) or "train" not in built or not built.keys() <= _SPLITS.keys():
        shown = f"the keys {list(built)}" if isinstance(built, Mapping) else f"a {type(built).__name__}"
        raise InputError(
            f"build_datasets must return a dict with train, and optionally validation and test: not {shown}"
        )
    splits = {_SPLITS[name]: _as_samples(recipe, name, data) for name, data in built.items() if data is not None}
    if spec.data.source is None and isinstance(spec.data.test, float) and "test" not in splits:
        splits["train"], splits["test"] = hold_out(splits["train"], spec.data.test, "data.test")
    if spec.validation_fraction is not None and "validation" not in splits:
        splits["train"], splits["validation"] = hold_out(splits["train"], spec.validation_fraction)
        materials.warn_of_implied_validation()
    given = materials.train_samples
    if isinstance(given, ShardedSamples) and given.streamed and len(splits["train"]) != len(given):
        materials.warnings.append(
            "The training data is too large to keep in memory, and the recipe picks from it in an order of its own, "
            "so most samples cost a read from the store. Keep one sample for each, or pack only what is wanted."
        )
    return splits


def build_model(recipe: Recipe) -> nn.Module:
    seeds.reseed(recipe._materials.spec.seed, "build", 1)
    model = recipe.build_model()
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    return model


def _as_samples(recipe: Recipe, name: str, data: Any) -> Samples:
    if isinstance(data, DataLoader):
        raise InputError(f"build_datasets: {name} is a DataLoader. Return its .dataset: steptrain makes the batches")
    if isinstance(data, IterableDataset) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise InputError(
            f"build_datasets: {name} is an iterable data set, which cannot be resumed at a batch. Give it __len__ "
            "and __getitem__, for example over a list of its records or of their offsets in the file"
        )
    if len(data) == 0:
        raise InputError(f"build_datasets: {name} holds no samples")
    if not overrides(recipe, "collate") and (
        quick := data if isinstance(data, Samples) else in_memory.as_samples(data)
    ):
        return quick
    given = recipe._materials.train_samples if name == "train" else None
    return DatasetSamples(data, recipe.collate, given if given is not None and len(given) == len(data) else None)
