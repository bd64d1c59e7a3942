"""Makes `import determined` work for a trial, and only while a process runs one."""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NoReturn

from steptrain.training.adapters.determined import api, mnist
from steptrain.training.adapters.determined.context import PyTorchTrialContext
from steptrain.training.recipes.context import RecipeContext


class _Module(ModuleType):
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else api.unsupported(f"{self.__name__}.{name}")


@functools.cache
def _modules() -> dict[str, ModuleType]:
    top, pytorch = _Module("determined"), _Module("determined.pytorch")
    classes = (api.PyTorchTrial, api.PyTorchCallback, api.DataLoader, api.LRScheduler, api.Reducer)
    offered: dict[str, Any] = {kind.__name__: kind for kind in (*classes, PyTorchTrialContext)}
    vars(pytorch).update(offered, TorchData=Any, __path__=[])
    vars(top).update(pytorch=pytorch, InvalidHP=api.InvalidHP, LOG_FORMAT=logging.BASIC_FORMAT, __path__=[])
    vars(top).update(TrialContext=PyTorchTrialContext)
    return {module.__name__: module for module in (top, pytorch)}


@contextlib.contextmanager
def provided(context: RecipeContext) -> Iterator[None]:
    """A real Determined that the process has imported is put aside meanwhile."""

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "determined"}

    theirs = take_out()
    sys.modules.update(_modules())
    try:
        with mnist.from_the_data_folder(context):
            yield
    finally:
        take_out()
        sys.modules.update(theirs)


@contextlib.contextmanager
def explaining_missing_imports() -> Iterator[None]:
    """Python's own words would suggest that something is wrongly installed."""
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "determined":
            raise
        member = "" if isinstance(error, ModuleNotFoundError) else f".{str(error).split(chr(39))[1]}"
        raise api.unsupported(f"{error.name}{member}") from None
