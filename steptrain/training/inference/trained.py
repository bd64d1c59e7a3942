"""A checkpoint's model, rebuilt in the caller's own process, which is left as it was found."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from steptrain.errors import SteptrainError
from steptrain.spec import Spec
from steptrain.training import conditions, failures, seeds
from steptrain.training.adapters import adapter_for
from steptrain.training.learner.for_scoring import build_the_rest
from steptrain.training.recipes import assembly, guards, project
from steptrain.training.recipes.context import RecipeContext
from steptrain.training.recipes.hooks import Hooks
from steptrain.training.recipes.recipe import Recipe, overrides
from steptrain.training.samples.base import CPU, Samples
from steptrain.training.samples.sources import Sources
from steptrain.training.state import SavedModel
from steptrain.uploads.chunks import Fetch

Module = nn.Module
"""For the client's annotations, since it may not import torch."""


class Rebuilt:
    """A recipe and its plain model, in evaluation mode on the CPU."""

    def __init__(self, recipe: Recipe, context: RecipeContext, saved: SavedModel) -> None:
        self.recipe, self._context = recipe, context
        # A recipe's own build_datasets may set up what build_model needs, such as a vocabulary.
        self._splits = assembly.build_splits(recipe, context) if overrides(recipe, "build_datasets") else None
        model = assembly.build_model(recipe, context).to(CPU)
        hooks, loose = Hooks(recipe), assembly.reach_loose_state(recipe, context, model, self._splits or {})
        has_hooks = hooks.defines("scored_model") or hooks.defines("predict")
        if has_hooks or overrides(recipe, "load_state_dict") or overrides(recipe, "export"):
            build_the_rest(recipe, model, loose, self._splits["train"] if self._splits else None, saved.lengths)
        self.hooks, tables = hooks, guards.tables(recipe)
        saved.load_for_scoring(recipe, model, loose)
        for warning in guards.changed_tables(saved.tables, tables):
            warnings.warn(warning, stacklevel=1)
        with torch.no_grad():
            self.model = _uncompiled(hooks.scored_model(model))
        self.model.eval()
        self.weights = self.model.state_dict() if hooks.defines("scored_model") else saved.weights

    @property
    def has_own_inputs(self) -> bool:
        """Whether the recipe can change a sample on its way to the model."""
        return overrides(self.recipe, "build_datasets") or overrides(self.recipe, "collate")

    def training_samples(self) -> Samples:
        return (self._splits or assembly.build_splits(self.recipe, self._context))["train"]


class Trained:
    def __init__(self, model_state: bytes, fetch: Fetch) -> None:
        self.saved = SavedModel.decode(model_state)
        data_dir = Path(os.environ.get("STEPTRAIN_DATA_DIR") or "data").expanduser().absolute()
        mirror = os.environ.get("STEPTRAIN_DATA_MIRROR") or None
        self.sources = Sources(fetch, data_dir, mirror)

    def load_model(self) -> nn.Module:
        with self.rebuilt() as built:
            return built.model

    @contextlib.contextmanager
    def rebuilt(self) -> Iterator[Rebuilt]:
        with self.opened(self.saved.spec, self.sources) as (recipe, context):
            with own_traceback("the model could not be rebuilt"):
                built = Rebuilt(recipe, context, self.saved)
            yield built

    @contextlib.contextmanager
    def opened(self, spec: Spec, sources: Sources) -> Iterator[tuple[Recipe, RecipeContext]]:
        """Inside, the working folder and the modules are those of the run's own code."""
        context = RecipeContext(spec, sources, self.saved.preprocessing, CPU, self.saved.conditions)
        with _as_in_a_step(), project.visiting(context), contextlib.ExitStack() as cleanup:
            with own_traceback("the model could not be rebuilt"):
                recipe = cleanup.enter_context(assembly.open_recipe(context, adapter_for))
            yield recipe, context


@contextlib.contextmanager
def own_traceback(problem: str) -> Iterator[None]:
    """Report what the run's code raises as a step would: from the user's first frame, under their file names."""
    try:
        yield
    except SteptrainError:
        raise
    except (Exception, SystemExit) as error:
        raise SteptrainError(f"{problem}:\n{failures.judge(error, None, str)[1]}") from error


@contextlib.contextmanager
def _as_in_a_step() -> Iterator[None]:
    """Building draws random numbers, and the caller may work in another dtype."""
    with conditions.restoring_torch_settings(), seeds.fixed():
        torch.set_default_dtype(torch.float32)
        yield


def _uncompiled(module: nn.Module) -> nn.Module:
    """Without torch.compile's wrappers, which change the weights' names and need a compiler on this machine."""
    while inner := [child for name, child in module.named_children() if name == "_orig_mod"]:
        module = inner[0]
    if isinstance(module, torch.jit.ScriptModule):
        return module
    module._compiled_call_impl = None  # what Module.compile sets
    for name, child in module._modules.items():
        if child is not None:
            module._modules[name] = _uncompiled(child)
    return module
