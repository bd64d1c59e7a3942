"""Faster optimizers: fused kernels wherever they are safe, and no wait for torch's compiler."""

import functools
import inspect
import sys

import torch
from torch.optim import Optimizer

STOCK: dict[str, type[Optimizer]] = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}

_FUSED_DTYPES = (torch.float32, torch.float64)


def stock(name: str) -> type[Optimizer]:
    """The class for an optimizer that a spec names."""
    return STOCK[name] if "torch._dynamo" in sys.modules else _uncompiled(name)


@functools.cache
def _uncompiled(name: str) -> type[Optimizer]:
    """The same methods, without the wrappers that hide them from torch.compile.

    Those import the compiler, which takes almost as long as torch itself.
    """
    kind, names = STOCK[name], ("add_param_group", "zero_grad", "state_dict", "load_state_dict")
    methods = {method: inspect.unwrap(getattr(kind, method)) for method in names}
    methods["step"] = torch.no_grad()(inspect.unwrap(kind.step))
    methods["__reduce__"] = lambda optimizer: (object.__new__, (kind,), optimizer.__getstate__())  # as the stock one
    return type(kind.__name__, (kind,), methods)


def fuse(optimizer: Optimizer) -> None:
    """Use the fused kernel in each group that has not chosen one. A subclass may rely on another, and is left."""
    known = [*STOCK.values(), *map(_uncompiled, STOCK)]
    if type(optimizer) not in known or not all(map(_undecided, optimizer.param_groups)):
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
