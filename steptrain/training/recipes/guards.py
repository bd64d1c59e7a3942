"""Noticing the mistakes in users' code that would otherwise pass in silence. Each gives a warning."""

import difflib
from collections.abc import Iterator

from steptrain.runs.records import sha256
from steptrain.spec.schema import OptimizerSpec
from steptrain.system.scratch import without_scratch
from steptrain.training.recipes.context import RecipeContext
from steptrain.training.recipes.later import is_used_by_other_methods
from steptrain.training.recipes.recipe import Recipe, overrides

_HOOKS = [name for name in vars(Recipe) if callable(getattr(Recipe, name)) and not name.startswith("_")]
_OTHERS_NAMES = {
    "build_dataset": "build_datasets",
    "collate_fn": "collate",
    "configure_optimizers": "build_optimizer",
    "training_step": "train_batch",
    "validation_step": "metrics",
    "test_step": "metrics",
    "evaluate_batch": "metrics",
    "compute_loss": "loss",
    "compute_metrics": "reduce",
    "create_optimizer": "build_optimizer",
    "create_scheduler": "build_scheduler",
    "train_dataloader": "build_datasets",
    "on_epoch_begin": "on_epoch_start",
    "on_train_epoch_start": "on_epoch_start",
    "on_train_epoch_end": "on_epoch_end",
    "on_validation_epoch_end": "reduce",
    "validation_epoch_end": "reduce",
    "on_train_batch_end": "after_update",
    "on_after_backward": "before_update",
    "on_before_optimizer_step": "before_update",
    "on_batch_end": "after_update",
    "on_step_end": "after_update",
    "predict_step": "predict",
}
_MAX_TABLE_ROWS = 500_000


def warn_of_unused(recipe: Recipe, context: RecipeContext) -> None:
    """Warn of methods that are nearly a hook, and of spec keys that the recipe's own hooks ignore."""
    for name in sorted({*dir(type(recipe))} - {*dir(Recipe)}):
        near = [_OTHERS_NAMES[name]] if name in _OTHERS_NAMES else difflib.get_close_matches(name, _HOOKS, 1, 0.9)
        is_stray = near and not name.startswith("_") and not overrides(recipe, near[0])
        if is_stray and not is_used_by_other_methods(type(recipe), name):
            context.warn(f"steptrain never calls the recipe's {name}. Did you mean {near[0]}?")
    spec = context.spec
    for key, given in {"optimizer": spec.optimizer != OptimizerSpec(), "model": not spec.model.is_default}.items():
        if given and key not in context.used_sections:
            context.warn(f"The spec's {key} has no effect, since the recipe has its own build_{key}. Use recipe.args.")


def tables(recipe: Recipe) -> dict[str, str]:
    """A hash of each list or dict of plain values that the recipe has built, such as a vocabulary."""
    found = {}
    for name, value in vars(recipe).items():
        if name != "args" and type(value) in (list, tuple, dict) and 0 < len(value) <= _MAX_TABLE_ROWS:
            items = [*value, *value.values()] if isinstance(value, dict) else value
            if all(type(item) in (str, int) for item in items):
                found[name] = sha256(without_scratch(ascii(value)).encode())[:16]
    return found


def changed_tables(before: dict[str, str], now: dict[str, str]) -> Iterator[str]:
    for name in before.keys() & now.keys():
        if before[name] != now[name]:
            yield (
                f"The recipe's self.{name} is not what it was when the checkpoint was made. If it comes from a set or "
                "a folder, sort it. Steps run with PYTHONHASHSEED=0."
            )
