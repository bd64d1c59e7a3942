"""Loader workers where processes are spawned and not forked, as on macOS and Windows.

A fork inherits all that the step has built. A spawned worker imports the user's modules as the step did, and is then
sent the data set and what those modules and their classes hold now. These pickles go only to the step's own children.
"""

# cloudpickle has no annotations.
# mypy: allow-untyped-calls

import contextlib
import copy
import enum
import io
import itertools
import multiprocessing
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import torch
from torch.utils.data import Dataset

from steptrain.settings import current_settings
from steptrain.store import FolderStore, Store
from steptrain.training import fingerprints
from steptrain.training.loose.generators import GLOBAL_GENERATORS
from steptrain.training.recipes import project
from steptrain.training.recipes.context import RecipeContext
from steptrain.training.recipes.recipe import Recipe
from steptrain.training.samples.batches import Batches, MicroBatches, in_workers
from steptrain.training.workers import Team


def is_needed() -> bool:
    return multiprocessing.get_start_method() != "fork"


def load(batches: Batches, recipe: Recipe, loader_workers: int) -> Iterator[MicroBatches] | None:
    """The batches from workers, if their first is the same as this process's. Otherwise None, with a warning."""
    context = recipe._recipe_context
    try:
        loaded = in_workers(_Parcel(batches, recipe), context.device, loader_workers)
        first = next(loaded)
        if fingerprints.of_value(first) == fingerprints.of_value(_first_of_a_copy(batches, context)):
            return itertools.chain([first], loaded)
        reason = "gives another batch in a new process"
    except Exception as error:  # one that the data set raises in any process is raised again, by the step's own fetch
        last_line = str(error).strip().rpartition("\n")[2]
        reason = f"cannot be sent to a new process ({last_line})"
    context.warn(
        "data.loader_workers has no effect, and the step fetches the batches itself: this system does not fork "
        f"processes, and the data set {reason}. Keep what it needs in its attributes, and open files in __getitem__."
    )
    return None


def _first_of_a_copy(batches: Batches, context: RecipeContext) -> MicroBatches:
    """Of a copy, since a data set may open a file or count when it is first used."""
    shared = [context, batches.generators, *batches.generators.seeded.values(), *GLOBAL_GENERATORS]
    return copy.deepcopy(batches, {id(each): each for each in shared})[0]


class _Parcel(Dataset[MicroBatches]):
    """The batches, packed. A worker unpacks them in its first fetch, from which an exception reaches the step."""

    def __init__(self, batches: Batches, recipe: Recipe) -> None:
        context = recipe._recipe_context
        # Recipe or an adapter, which may provide modules that the user's code imports.
        self._base: type[Recipe] = next(
            kind for kind in type(recipe).__mro__ if kind.__module__.startswith("steptrain.")
        )
        modules = project.own_modules(context)
        self._length, self._folder, self._dtype = len(batches), project.root(context), torch.get_default_dtype()
        self._files = {name: vars(module).get("__file__") for name, module in modules.items()}
        # In one pickle, so that a generator is one object for its module, the data set and whatever seeds it.
        self._context, self._contents = _pickled(context), _pickled((batches, list(_attributes(modules))))
        self._unpacked: tuple[Batches, contextlib.ExitStack] | None = None

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> MicroBatches:
        self._unpacked = self._unpacked or self._unpack()
        return self._unpacked[0][index]

    def _unpack(self) -> tuple[Batches, contextlib.ExitStack]:
        context, environment = cloudpickle.loads(self._context), contextlib.ExitStack()
        environment.enter_context(self._base._environment(context))
        if self._folder is not None:
            environment.enter_context(project.joined(context, self._folder, self._files))
        torch.set_default_dtype(self._dtype)
        batches, attributes = cloudpickle.loads(self._contents)
        self._contents = b""
        for owner, name, value in attributes:
            setattr(owner, name, value)
        return batches, environment


def _attributes(modules: dict[str, ModuleType]) -> Iterator[tuple[object, str, object]]:
    """What the modules and their classes hold. What cannot be sent, such as a lock, stays as the import makes it."""
    for module in modules.values():
        held: list[tuple[object, str, object]] = [(module, *item) for item in vars(module).items()]
        for kind in list(vars(module).values()):
            if isinstance(kind, type) and kind.__module__ == module.__name__ and not issubclass(kind, enum.Enum):
                held += [(kind, name, value) for name, value in vars(kind).items() if not hasattr(value, "__get__")]
        for owner, name, value in held:
            # A bare object is a marker, which counts by its identity.
            if not name.startswith("__") and type(value) is not object and _can_be_sent(value):
                yield owner, name, value


def _can_be_sent(value: object) -> bool:
    with contextlib.suppress(Exception), Path(os.devnull).open("wb") as nowhere:
        _Pickler(nowhere).dump(value)
        return True
    return False


def _pickled(value: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    """Unlike Python's own, it can send a lambda, or a class that is defined in a method."""

    def reducer_override(self, value: Any) -> Any:
        for place, generator in enumerate(GLOBAL_GENERATORS):
            if value is generator:  # as after `from random import uniform`. A copy would never be seeded
                return _global_generator, (place,)
        if isinstance(value, RecipeContext):
            sources = replace(value.sources, on_progress=lambda: None)
            return replace(
                value, sources=sources, import_listeners=[], datasets={}, setting_up=contextlib.nullcontext
            ).__reduce_ex__(self.proto)
        if isinstance(value, Team):
            return Team, (), {"place": value.place}
        if isinstance(value, Store) and not isinstance(value, FolderStore):  # it holds connections
            return _own_store, ()
        return super().reducer_override(value)


def _global_generator(place: int) -> object:
    return GLOBAL_GENERATORS[place]


def _own_store() -> Store:
    return current_settings().store
