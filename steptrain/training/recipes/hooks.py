"""Calling the hooks that came after the first release, whose recipes may use the same names for their own ends."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from steptrain.errors import InputError
from steptrain.training.recipes.recipe import Recipe

LATER_HOOKS = ("loss_weight", "after_update", "scored_model")


class Hooks:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._defined = {name: hook for name in LATER_HOOKS if (hook := _find(recipe, name))}

    def defines(self, name: str) -> bool:
        return name in self._defined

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

    def after_update(self, model: nn.Module) -> None:
        if hook := self._defined.get("after_update"):
            with torch.no_grad():
                hook(self._recipe, model)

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
    if context.began_in_first_release or not inspect.isfunction(method) or method is getattr(Recipe, name):
        return None
    try:
        inspect.signature(method).bind(recipe, None)
    except TypeError:
        parameters = ", ".join(inspect.signature(getattr(Recipe, name)).parameters)
        context.warn(f"steptrain does not call the recipe's {name}, since it is not {name}({parameters}).")
        return None
    if name == "after_update" and _calls_itself(type(recipe), name):
        context.warn(f"steptrain does not call the recipe's {name}, since the recipe calls it itself.")
        return None
    return method


def _calls_itself(kind: type[Recipe], name: str) -> bool:
    others = (each for _, each in inspect.getmembers_static(kind, inspect.isfunction) if each.__name__ != name)
    return any(name in inspect.unwrap(each).__code__.co_names for each in others)
