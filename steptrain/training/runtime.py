"""Setting a step process up for a spec: its device, its project's code, and its recipe."""

import contextlib
import functools
import os
from dataclasses import dataclass, field

from steptrain.errors import InputError
from steptrain.spec import Spec
from steptrain.steps import limits
from steptrain.steps.attempt import StepContext
from steptrain.training import conditions
from steptrain.training.adapters import adapter_for
from steptrain.training.cursor import Cursor
from steptrain.training.recipes import assembly, project
from steptrain.training.recipes.context import RecipeContext
from steptrain.training.recipes.recipe import Recipe
from steptrain.training.samples.sources import Sources, remove_other_uploads
from steptrain.training.state import SavedModel
from steptrain.training.workers import Team
from steptrain.uploads.chunks import store_fetch


@dataclass
class Runtime:
    """This process's part in an activity, and in those that go on with the same objects."""

    step: StepContext
    """Of the present activity."""
    team: Team = field(default_factory=Team)
    default_recipe: type[Recipe] = Recipe
    """For a spec that names none."""
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    _entered: set[str | None] = field(default_factory=set)

    def begin(self, step: StepContext, *, in_run: bool) -> None:
        """Outside a run, this process works alone."""
        self.step, step.handover = step, self.step.handover
        self.team.begin(step if in_run else None)

    def close(self) -> None:
        """Leave the project, and put torch's settings back."""
        self._entered.clear()
        self.cleanup.close()

    def recipe_context(self, spec: Spec, model: SavedModel | None, cursor: Cursor) -> RecipeContext:
        """Check that this process may run the spec, and choose its device and threads."""
        settings = self.step.settings
        self.cleanup.enter_context(conditions.restoring_torch_settings())
        earlier, warnings = model.conditions if model else None, list[str]()
        device, established = conditions.establish(spec.resources, earlier, self.step.missing_kernel, warnings.append)
        limits.check_allowed(spec, settings)
        for key in spec.local_paths():
            raise InputError(f"{key}: the host opens no paths. Prepare the spec with Client.upload", field=key)
        if spec.project != self.step.project:
            raise InputError("model_state: it was trained with other code than its `project` says")
        remove_other_uploads(spec)
        sources = Sources(store_fetch(settings.store), settings.data_dir, settings.data_mirror, self._tick)
        preprocessing = model.preprocessing if model else None
        setting_up = functools.partial(self._setting_up, spec.limits.setup_seconds)
        return RecipeContext(spec, sources, preprocessing, device, established, cursor, self.team, warnings, setting_up)

    def open_recipe(self, context: RecipeContext) -> Recipe:
        """From here on, the process may serve only the spec's project."""
        if context.spec.project is not None:
            for name in self.step.settings.secrets.keys() - context.spec.secrets:
                os.environ.pop(name, None)
        with context.setting_up("importing the code or the recipe's __init__"):
            if context.spec.project not in self._entered:  # a dry run builds the recipe twice
                self._entered.add(context.spec.project)
                self.cleanup.enter_context(project.entered(context))
            opened = assembly.open_recipe(context, adapter_for, self.default_recipe)
            return self.cleanup.enter_context(opened)

    def _tick(self) -> None:
        self.step.tick()

    def _setting_up(self, seconds: float, what: str) -> contextlib.AbstractContextManager[None]:
        return self.step.setting_up(seconds, what)
