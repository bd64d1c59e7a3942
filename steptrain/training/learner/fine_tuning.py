"""Starting from given weights, and freezing layers."""

import fnmatch
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import safetensors.torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from steptrain.errors import InputError
from steptrain.spec.validation import suggestion

BACKBONE = "backbone"

Value = TypeVar("Value")


def plain_name(name: str) -> str:
    """Without what torch.compile puts into the names of the modules that it wraps."""
    return name.replace("_orig_mod.", "")


def plain_names(weights: Mapping[str, Value]) -> dict[str, Value]:
    return {plain_name(name): value for name, value in weights.items()}


def load_initial_weights(model: nn.Module, file: Path, warnings: list[str]) -> str | None:
    """Load all but a head that does not fit, which keeps its fresh values. Returns that head's name."""
    given = plain_names(safetensors.torch.load(file.read_bytes()))
    own = model.state_dict(keep_vars=True)
    if all(name.startswith("module.") for name in given) and not all(name.startswith("module.") for name in own):
        given = {name.removeprefix("module."): tensor for name, tensor in given.items()}  # saved from DataParallel
    fitting = {
        name: given[plain_name(name)]
        for name, tensor in own.items()
        if plain_name(name) in given and given[plain_name(name)].shape == tensor.shape
    }
    loaded = {id(own[name]) for name in fitting}  # a file may hold tied weights once
    left = [name for name in own if id(own[name]) not in loaded and not name.endswith("num_batches_tracked")]
    head = _head(model)
    misfits = [name for name in left if name.rpartition(".")[0] != head]
    if misfits or not fitting:
        name = (misfits or left)[0]
        there = f"has shape {list(given[name].shape)}" if name in given else "is missing"
        raise InputError(
            f"model.weights: they do not fit the model. {name} should have shape {list(own[name].shape)} and "
            f"{there} ({len(misfits or left)} tensors in all)",
            field="model.weights",
        )
    spare = sorted(given.keys() - plain_names(own).keys())
    if len({name.rpartition(".")[0] for name in spare}) > 1:  # one spare layer is just another head
        warnings.append(
            f"model.weights holds {len(spare)} tensors that the model has no place for, such as {spare[0]}. "
            "Are they another network's?"
        )
    model.load_state_dict(fitting, strict=False)
    return head if left else None


def freeze(model: nn.Module, patterns: list[str]) -> list[nn.Module]:
    """Returns the frozen BatchNorm layers, which must stay in evaluation mode or their statistics would move."""
    named = plain_names(dict(model.named_parameters(remove_duplicate=False)))
    layers = {name.partition(".")[0] for name in named}
    for pattern in patterns:
        if pattern == BACKBONE and BACKBONE not in layers:
            head = plain_name(_head(model) + ".")
            matches = [name for name in named if not name.startswith(head)]
        else:
            matches = [name for name in named if any(fnmatch.fnmatchcase(name, p) for p in (pattern, f"{pattern}.*"))]
        if not matches:
            hint = suggestion(pattern, [*sorted(layers), BACKBONE])
            raise InputError(f"model.freeze: {pattern!r} names no layer. {hint}", field="model.freeze")
        for name in matches:
            named[name].requires_grad_(False)
    if not patterns:
        return []
    if not any(parameter.requires_grad for parameter in named.values()):
        raise InputError("model.freeze: that leaves nothing to train", field="model.freeze")
    return [
        part
        for part in model.modules()
        if isinstance(part, _BatchNorm) and part.affine and not part.weight.requires_grad
    ]


def norms_in_eval(model: nn.Module) -> list[tuple[nn.Module, list[nn.Parameter]]]:
    """The layers with running statistics that were left in evaluation mode, each with the parameters that freeze it.

    Those are its own or, if it has none, those of the smallest part around it that has.
    """
    found: list[tuple[nn.Module, list[nn.Parameter]]] = []
    for name, part in model.named_modules():
        if isinstance(part, _NormBase) and not part.training:
            holder = name
            while holder and not any(True for _ in model.get_submodule(holder).parameters()):
                holder = holder.rpartition(".")[0]
            found.append((part, list(model.get_submodule(holder).parameters())))
    return found


def _head(model: nn.Module) -> str:
    """The last layer that has parameters."""
    return [name for name, _ in model.named_parameters(remove_duplicate=False)][-1].rpartition(".")[0]
