"""What torch does for every batch, without the Python around it. For a small model that is a fifth of the time.

Each shortcut is taken only where torch would do exactly the same, so no result depends on one.
"""

import importlib
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from steptrain.training.speed import uncompiled

_GLOBAL_HOOKS = [
    getattr(importlib.import_module("torch.optim.optimizer"), f"_global_optimizer_{when}_hooks", True)
    for when in ("pre", "post")
]
_TORCH_FOLDER = str(Path(torch.__file__).parent / "_")[:-1]
_TRAIN = nn.Module.train
_ADAMS = (torch.optim.Adam, torch.optim.AdamW)


def train(module: nn.Module) -> None:
    """`module.train()`, which spends its time on setting attributes that are already set."""
    if getattr(module.train, "__func__", None) is not _TRAIN:
        module.train()
        return
    if not module.training:
        module.training = True
    for child in module._modules.values():
        if child is not None:
            train(child)


def zero_grad(optimizer: Optimizer) -> None:
    if uncompiled.original_class(optimizer) not in _ADAMS or not _is_torchs(optimizer.zero_grad):
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def step(optimizer: Optimizer) -> bool:
    """Call fused Adam's kernel directly. False if that is not all that `optimizer.step()` would do, and nothing is."""
    is_adam = uncompiled.original_class(optimizer) in _ADAMS and _is_torchs(optimizer.step)
    if not is_adam or _has_foreign_hooks(optimizer):
        return False
    operands = [_operands(optimizer, group) for group in optimizer.param_groups]
    if not all(operands):
        return False
    with torch.no_grad():
        for group, (parameters, gradients, means, squares, steps) in zip(optimizer.param_groups, operands, strict=True):
            kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
            settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
            settings["beta1"], settings["beta2"] = group["betas"]
            torch._foreach_add_(steps, 1)
            kernel(parameters, gradients, means, squares, [], steps, **settings)
    return True


def _is_torchs(method: Any) -> bool:
    """False if anyone else has replaced or wrapped it, on the object or on its class."""
    if not (hasattr(method, "__code__") and method.__code__.co_filename.startswith(_TORCH_FOLDER)):
        return False
    return not hasattr(method, "__wrapped__") or _is_torchs(method.__wrapped__)


def _has_foreign_hooks(optimizer: Optimizer) -> bool:
    """steptrain's own need not be called: one checks what `_operands` does, and the loop does the other's work."""
    if any(_GLOBAL_HOOKS) or getattr(optimizer, "_optimizer_step_post_hooks", True):
        return True
    hooks = optimizer._optimizer_step_pre_hooks.values()
    return not all(getattr(hook, "__module__", "").startswith("steptrain.training.") for hook in hooks)


def _operands(optimizer: Optimizer, group: dict[str, Any]) -> list[list[torch.Tensor]]:
    """The kernel's five lists, or none. It walks each tensor in memory order, and checks nothing."""
    has_numbers = all(type(each) is float for each in (group["lr"], *group["betas"]))
    if not (group["fused"] and has_numbers and "decoupled_weight_decay" in group) or group["amsgrad"]:
        return []
    rows = []
    for parameter in group["params"]:
        if (gradient := parameter.grad) is None:
            continue
        state = optimizer.state.get(parameter)
        is_plain = type(parameter) is nn.Parameter and parameter.dtype is torch.float32 and parameter.is_cpu
        if not (state and is_plain) or gradient.is_sparse:
            return []
        row = parameter, gradient, state["exp_avg"], state["exp_avg_sq"], state["step"]
        if not all(map(torch.Tensor.is_contiguous, row)):
            return []
        rows.append(row)
    return [list(column) for column in zip(*rows, strict=True)]
