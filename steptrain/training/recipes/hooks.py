"""Calling the hooks that came after the first release, whose recipes may use the same names for their own ends."""

import inspect
import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from steptrain.errors import InputError
from steptrain.training.recipes.later import is_used_by_other_methods
from steptrain.training.recipes.recipe import Recipe

_SAFE_TO_CALL_AGAIN = ("loss_weight", "scored_model", "predict")
_OTHERS = (
    "build_sampler",
    "on_epoch_start",
    "before_update",
    "after_update",
    "on_epoch_end",
    "on_train_end",
    "collect",
    "reduce",
)


class Hooks:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._defined = {name: hook for name in (*_SAFE_TO_CALL_AGAIN, *_OTHERS) if (hook := _find(recipe, name))}

    def defines(self, name: str) -> bool:
        return name in self._defined

    def call(self, name: str, *arguments: Any) -> Any:
        """Call the recipe's hook, or else Recipe's own."""
        hook = self._defined.get(name)
        return hook(*arguments) if hook else getattr(Recipe, name)(self._recipe, *arguments)

    def loss_weight(self, batch: Any, samples: int) -> float:
        if (hook := self._defined.get("loss_weight")) is None:
            return samples
        weight = hook(batch)
        try:
            number = float(weight)
        except (TypeError, ValueError, RuntimeError):
            number = math.nan
        if not 0 <= number < math.inf:
            shown = f"shape {list(weight.shape)}" if torch.is_tensor(weight) and weight.numel() != 1 else repr(weight)
            raise InputError(f"the recipe's loss_weight must return one number, 0 or more: not {shown[:100]}")
        return number

    def scored_model(self, model: nn.Module) -> nn.Module:
        if (hook := self._defined.get("scored_model")) is None:
            return model
        scored = hook(model)
        if not isinstance(scored, nn.Module):
            raise InputError(f"the recipe's scored_model must return a torch.nn.Module, not a {type(scored).__name__}")
        # Without the wrapper, an export has the model's own names.
        return scored.module if isinstance(scored, AveragedModel) else scored


def _find(recipe: Recipe, name: str) -> Callable[..., Any] | None:
    """The class's method of that name, bound, unless the recipe has it for a purpose of its own."""
    context, kind = recipe._recipe_context, type(recipe)
    member = inspect.getattr_static(kind, name)
    if not isinstance(member, FunctionType | staticmethod | classmethod):
        return None
    method: Callable[..., Any] = member.__get__(recipe, kind)
    signature, expected = inspect.signature(method), list(inspect.signature(getattr(Recipe, name)).parameters)[1:]
    try:
        signature.bind(*expected)
        reason = "the run began under a release that had no such hook" if context.began_in_first_release else None
    except TypeError:
        reason = f"it is not {name}(self, {', '.join(expected)})"
    if is_used_by_other_methods(kind, name):
        if reason or list(signature.parameters) != expected:
            return None
        reason = None if name in _SAFE_TO_CALL_AGAIN else "the recipe calls it itself"
    if reason and not kind.__module__.startswith("steptrain."):  # an adapter's hooks are not the user's
        context.warn(f"steptrain does not call the recipe's {name}, since {reason}.")
    return None if reason else method
