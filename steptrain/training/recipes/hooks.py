"""Calling the hooks that came after the first release, whose recipes may use the same names for their own ends."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from steptrain.errors import InputError
from steptrain.training.recipes.later import is_used_by_other_methods
from steptrain.training.recipes.recipe import Recipe

_EVENTS = ("on_epoch_start", "after_update", "on_epoch_end")
_OTHERS = ("build_sampler", "loss_weight", "scored_model", "collect", "reduce", "predict")


class Hooks:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._defined = {name: hook for name in (*_EVENTS, *_OTHERS) if (hook := _find(recipe, name))}

    def defines(self, name: str) -> bool:
        return name in self._defined

    def call(self, name: str, *arguments: Any) -> Any:
        """Call the recipe's hook, or else Recipe's own."""
        return self._defined.get(name, getattr(Recipe, name))(self._recipe, *arguments)

    def loss_weight(self, batch: Any, samples: int) -> float:
        if (hook := self._defined.get("loss_weight")) is None:
            return samples
        weight = hook(self._recipe, batch)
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
        scored = hook(self._recipe, model)
        if not isinstance(scored, nn.Module):
            raise InputError(f"the recipe's scored_model must return a torch.nn.Module, not a {type(scored).__name__}")
        # Without the wrapper, an export has the model's own names.
        return scored.module if isinstance(scored, AveragedModel) else scored


def _find(recipe: Recipe, name: str) -> Callable[..., Any] | None:
    """The class's method of that name, unless the recipe has it for a purpose of its own."""
    context, method = recipe._recipe_context, inspect.getattr_static(type(recipe), name)
    if context.began_in_first_release or not inspect.isfunction(method):
        return None
    parameters, is_used = (
        inspect.signature(getattr(Recipe, name)).parameters,
        is_used_by_other_methods(type(recipe), name),
    )
    try:
        inspect.signature(method).bind(*parameters)
    except TypeError:
        if not is_used:
            context.warn(f"steptrain does not call the recipe's {name}, which is not {name}({', '.join(parameters)}).")
        return None
    # A loss may well ask for its own weight. But `reduce` and the like are usual names for a recipe's own helpers.
    if is_used and name not in ("loss_weight", "scored_model", "predict"):
        context.warn(f"steptrain does not call the recipe's {name}, since the recipe calls it itself.")
        return None
    return method
