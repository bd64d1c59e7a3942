"""Whether a model's training fits this machine's memory, so that it is not killed again and again."""

import torch
from torch import nn

from steptrain.errors import InputError
from steptrain.system.machine import usable_memory_bytes
from steptrain.training.recipes.context import RecipeContext

# What a step process takes before it builds a model: Python, torch and the buffers of a transfer.
_PROCESS_BYTES = 600_000_000


def needed_bytes(model: nn.Module, moments: int, copies: int = 1) -> int:
    """A step's peak, without data and activations: `copies` of the live state and its gradients, and one staged."""
    parameters = [each for each in model.parameters() if not nn.parameter.is_lazy(each)]
    trained = sum(each.numel() * each.itemsize for each in parameters if each.requires_grad)
    state = sum(each.numel() * each.itemsize for each in parameters) + moments * trained
    return _PROCESS_BYTES + copies * (state + trained) + state


def check_fits(model: nn.Module, context: RecipeContext, optimizers: list[torch.optim.Optimizer] | None = None) -> None:
    """Call it once the layers are frozen. Users' code gets only a warning, since it may not train all that it could."""
    spec = context.spec
    built = [each.param_groups[0] for each in optimizers or () if each.param_groups]
    settings = built or [{"momentum": spec.optimizer.momentum} if spec.optimizer.name == "sgd" else {"betas": None}]
    moments = min(2 if "betas" in each else 1 if each.get("momentum") else 0 for each in settings)
    copies = context.team.place.local_size if context.device.type == "cpu" else 0
    if (needed := needed_bytes(model, moments, copies)) <= (available := usable_memory_bytes()):
        return
    message = (
        f"this model takes about {needed / 1e9:,.1f} GB, and the host has {available / 1e9:,.1f} GB. "
        "Use smaller layers or a larger host, or freeze more"
    )
    if spec.project is None:
        raise InputError(f"model.args: training {message}", field="model.args")
    context.warn(f"Training {message}.")
