"""What a recipe is built and trained with."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from steptrain.spec import Spec
from steptrain.training.conditions import Conditions
from steptrain.training.cursor import Cursor
from steptrain.training.loose.generators import Generators
from steptrain.training.recipes.logbook import Logbook
from steptrain.training.samples.base import CPU
from steptrain.training.samples.preprocessing import Preprocessing
from steptrain.training.samples.sources import Sources, SpecData
from steptrain.training.workers import Team


@dataclass(frozen=True)
class RecipeContext:
    """Complete before the recipe exists. The defaults suit a client that rebuilds a trained model."""

    spec: Spec
    sources: Sources
    saved_preprocessing: Preprocessing | None = None
    """A checkpoint's. With it, a model can be built without reading the data."""
    device: torch.device = CPU
    conditions: Conditions = field(default_factory=dict)
    cursor: Cursor = field(default_factory=Cursor)
    team: Team = field(default_factory=Team)
    warnings: list[str] = field(default_factory=list)
    setting_up: Callable[[str], AbstractContextManager[object]] = nullcontext
    """Wraps the call of a hook that builds something, given its name. It gets limits.setup_seconds."""
    import_listeners: list[Callable[[ModuleType], None]] = field(default_factory=list)
    """Each is given every module of the user's that is imported from now on."""
    datasets: dict[str, Any] = field(default_factory=dict)
    """The training data before any was held out: as the recipe built it under "train", as samples under "whole"."""
    generators: Generators = field(default_factory=Generators)
    """The random generators that the user's code keeps for itself."""
    used_sections: set[str] = field(default_factory=set)
    """The sections of the spec that Recipe's default methods have read, to warn of those that have no effect."""

    _reported: set[str] = field(default_factory=set)

    @functools.cached_property
    def data(self) -> SpecData:
        return SpecData(self.spec, self.sources, self.saved_preprocessing, self.warn, self.team.place.local_size)

    @functools.cached_property
    def logbook(self) -> Logbook:
        return Logbook(self.cursor, self.warn)

    @property
    def keeps_loose_state(self) -> bool:
        """False for a run of the first release, which must end with the weights that it would have had there."""
        return self.conditions.get("loose_state") == "saved"

    @property
    def began_in_first_release(self) -> bool:
        """Such a run gets none of the later rules that would change its weights."""
        return not self.keeps_loose_state

    def path(self, reference: str) -> Path:
        """An upload as a local file or folder."""
        return self.sources.path(reference, self.spec)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def new_warnings(self) -> Iterator[str]:
        """Those that have not been reported yet. One counts as reported once the next is asked for."""
        for warning in self.warnings:
            if warning not in self._reported:
                yield warning
                self._reported.add(warning)
