"""Torch's optimizers, without the wrappers that hide their methods from torch.compile.

Those wrappers import the compiler, which takes almost as long as importing torch. A method that has no wrapper is
used as it is.
"""

import functools
import inspect
import sys

import torch
from torch.optim import Optimizer


def optimizer_class(kind: type[Optimizer]) -> type[Optimizer]:
    return kind if "torch._dynamo" in sys.modules else _subclass(kind)  # type: ignore[arg-type]


def original_class(optimizer: Optimizer) -> type[Optimizer]:
    kind = type(optimizer)
    return kind.__bases__[0] if kind.__module__ == __name__ else kind


@functools.cache
def _subclass(kind: type[Optimizer]) -> type[Optimizer]:
    names = ("add_param_group", "zero_grad", "state_dict", "load_state_dict")
    methods = {method: inspect.unwrap(getattr(kind, method)) for method in names}
    methods["step"] = torch.no_grad()(inspect.unwrap(kind.step))
    methods["__reduce__"] = lambda optimizer: (object.__new__, (kind,), optimizer.__getstate__())  # as the stock one
    return type(kind.__name__, (kind,), methods)
