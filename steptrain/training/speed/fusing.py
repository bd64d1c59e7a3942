"""Switching Adam, AdamW and SGD to their fused kernels, wherever that is safe."""

import torch
from torch.optim import Optimizer

from steptrain.training.speed import uncompiled

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_FUSED_DTYPES = (torch.float32, torch.float64)


def fuse(optimizer: Optimizer) -> None:
    """Use the fused kernel in each group that has not chosen one. A subclass may rely on another, and is left."""
    if uncompiled.original_class(optimizer) not in _FUSABLE or not all(map(_undecided, optimizer.param_groups)):
        return
    for group in optimizer.param_groups:
        group["fused"] = True
    optimizer.register_step_pre_hook(_keep_safe)


def _undecided(group: dict[str, object]) -> bool:
    chosen = any(group.get(key) is not None for key in ("fused", "foreach"))
    return not (chosen or group.get("capturable") or group.get("differentiable") or torch.is_tensor(group["lr"]))


def _keep_safe(optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    """A group that once fails the test stays unfused. That is in its state, so a resumed run agrees."""
    unseen = any(map(callable, [*args[1:], *kwargs.values()]))  # a closure makes its gradients only after this
    for group in optimizer.param_groups:
        if group["fused"] and (unseen or not _fits(optimizer, group["params"])):
            group["fused"] = None
            for parameter in group["params"]:  # only the fused kernel counts steps on the GPU
                if "step" in (state := optimizer.state.get(parameter, {})):
                    state["step"] = state["step"].cpu()


def _fits(optimizer: Optimizer, parameters: list[torch.Tensor]) -> bool:
    """Fused kernels walk a parameter, its gradient and its moments in memory order, and check nothing."""
    unstarted = set()
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        state = optimizer.state.get(parameter, {})
        unstarted.add(state.get("momentum_buffer") is None)
        if gradient.is_sparse or parameter.dtype not in _FUSED_DTYPES or type(parameter.data) is not torch.Tensor:
            return False
        layout = torch.contiguous_format if parameter.is_contiguous() else torch.channels_last
        moments = (moment for name, moment in state.items() if name != "step" and moment is not None)
        if not all(tensor.is_contiguous(memory_format=layout) for tensor in (parameter, gradient, *moments)):
            return False
    return len(unstarted) < 2  # fused SGD cannot start one parameter's momentum later than the others'
