"""Torch's optimizers, without the wrappers that hide their methods from torch.compile.

Those wrappers import the compiler, which takes almost as long as importing torch. A method that has no wrapper is
used as it is.
"""

import functools
import inspect
import sys

import torch
from torch.optim import Optimizer

STOCK: dict[str, type[Optimizer]] = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}


def optimizer_class(name: str) -> type[Optimizer]:
    """The class for an optimizer that a spec names."""
    return STOCK[name] if "torch._dynamo" in sys.modules else _subclass(name)


def is_stock(optimizer: Optimizer) -> bool:
    return type(optimizer) in (*STOCK.values(), *map(_subclass, STOCK))


@functools.cache
def _subclass(name: str) -> type[Optimizer]:
    kind, names = STOCK[name], ("add_param_group", "zero_grad", "state_dict", "load_state_dict")
    methods = {method: inspect.unwrap(getattr(kind, method)) for method in names}
    methods["step"] = torch.no_grad()(inspect.unwrap(kind.step))
    methods["__reduce__"] = lambda optimizer: (object.__new__, (kind,), optimizer.__getstate__())  # as the stock one
    return type(kind.__name__, (kind,), methods)
