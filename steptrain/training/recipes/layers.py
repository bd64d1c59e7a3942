"""Finding a model's layers by name."""

import fnmatch
from collections.abc import Mapping
from typing import TypeVar

from torch import nn

from steptrain.errors import InputError
from steptrain.spec.validation import suggestion

BACKBONE = "backbone"

Value = TypeVar("Value")


def plain_name(name: str) -> str:
    """Without what torch.compile puts into the names of the modules that it wraps."""
    return name.replace("_orig_mod.", "")


def plain_names(weights: Mapping[str, Value]) -> dict[str, Value]:
    return {plain_name(name): value for name, value in weights.items()}


def head_of(model: nn.Module) -> str:
    """The last layer that has parameters."""
    return [name for name, _ in model.named_parameters(remove_duplicate=False)][-1].rpartition(".")[0]


def switch_off_gradients(model: nn.Module, patterns: list[str]) -> None:
    """For the parameters that the patterns of `model.freeze` name."""
    named = plain_names(dict(model.named_parameters(remove_duplicate=False)))
    layers = {name.partition(".")[0] for name in named}
    for pattern in patterns:
        if pattern == BACKBONE and BACKBONE not in layers:
            head = plain_name(head_of(model) + ".")
            matches = [name for name in named if not name.startswith(head)]
        else:
            matches = [name for name in named if any(fnmatch.fnmatchcase(name, p) for p in (pattern, f"{pattern}.*"))]
        if not matches:
            hint = suggestion(pattern, [*sorted(layers), BACKBONE])
            raise InputError(f"model.freeze: {pattern!r} names no layer. {hint}", field="model.freeze")
        for name in matches:
            named[name].requires_grad_(False)
