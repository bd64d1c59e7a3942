"""Makes `import determined` work for a trial, and only while a process is given over to one."""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NoReturn

from steptrain.training.adapters.determined import api, context, mnist
from steptrain.training.recipes.materials import Materials


class _Module(ModuleType):
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else api.lacking(f"{self.__name__}.{name}")


@functools.cache
def _modules() -> dict[str, ModuleType]:
    top, pytorch = _Module("determined"), _Module("determined.pytorch")
    classes = (api.PyTorchTrial, api.PyTorchCallback, api.DataLoader, api.LRScheduler, api.Reducer)
    offered: dict[str, Any] = {kind.__name__: kind for kind in (*classes, context.PyTorchTrialContext)}
    vars(pytorch).update(offered, TorchData=Any, __path__=[])
    vars(top).update(pytorch=pytorch, InvalidHP=api.InvalidHP, LOG_FORMAT=logging.BASIC_FORMAT, __path__=[])
    vars(top).update(TrialContext=context.PyTorchTrialContext)
    return {module.__name__: module for module in (top, pytorch)}


@contextlib.contextmanager
def provided(materials: Materials) -> Iterator[None]:
    """A real Determined that the process has imported is put aside meanwhile."""

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "determined"}

    theirs = take_out()
    sys.modules.update(_modules())
    try:
        with mnist.from_the_data_folder(materials):
            yield
    finally:
        take_out()
        sys.modules.update(theirs)


@contextlib.contextmanager
def naming_what_lacks() -> Iterator[None]:
    """Python's own words would suggest that something is wrongly installed."""
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "determined":
            raise
        member = "" if isinstance(error, ModuleNotFoundError) else f".{str(error).split(chr(39))[1]}"
        raise api.lacking(f"{error.name}{member}") from None
