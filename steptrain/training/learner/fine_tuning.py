"""Starting from given weights, and freezing layers."""

from pathlib import Path

import safetensors.torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from steptrain.errors import InputError
from steptrain.training.recipes.layers import head_of, plain_name, plain_names, switch_off_gradients


def load_initial_weights(model: nn.Module, file: Path, warnings: list[str]) -> str | None:
    """Load all but a head that does not fit, which keeps its fresh values. Returns that head's name."""
    given = plain_names(safetensors.torch.load_file(file))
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
    head = head_of(model)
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
    switch_off_gradients(model, patterns)
    if not patterns:
        return []
    if not any(parameter.requires_grad for parameter in model.parameters()):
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
