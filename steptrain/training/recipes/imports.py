"""Making imports repeatable, so that a step behaves the same in a warm process as in a new one."""

import contextlib
import gc
import importlib
import logging
import sys
import threading
import typing
import weakref
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from unittest import mock

from steptrain.training import seeds
from steptrain.training.failures import NeedsNewProcessError

_entered: list[Path] = []
"""The folder that was last worked in."""
_forgotten_files: set[str] = set()
_importing_own: list[bool] = []
"""For each import under way, outermost first: whether it is of the user's code."""


def modules_in(folder: Path) -> dict[str, ModuleType]:
    """The loaded modules and packages whose Python source is in the folder. A compiled one cannot be imported again."""
    found, prefix = {}, str(folder / "_")[:-1]
    for name, module in list(sys.modules.items()):
        contents = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        if isinstance(file := contents.get("__file__"), str):
            if file.startswith(prefix) and file.endswith(".py"):
                found[name] = module
        elif "__path__" in contents and (folder / name.replace(".", "/")).is_dir():  # a package without __init__.py
            with contextlib.suppress(KeyError, TypeError):
                if any(place.startswith(prefix) for place in contents["__path__"]):
                    found[name] = module
    return found


class _Marker:
    """Put among a module's globals, it lives as long as any function that the module has defined."""


def begin(folder: Path) -> None:
    """From now on the project's modules are imported again, with none of an earlier step's state."""
    forget()
    _entered.append(folder)
    importlib.invalidate_caches()


def forget() -> bool:
    """Drop the project's modules. False if a library still holds some of their code.

    It has then been patched, or given a hook, and importing the project again would do that a second time.
    """
    markers = weakref.WeakSet[_Marker]()
    for name in [name for folder in _entered for name in modules_in(folder)]:
        _forgotten_files.add(vars(sys.modules[name]).get("__file__") or "")
        markers.add(vars(sys.modules.pop(name)).setdefault("__steptrain_marker__", _Marker()))
    _entered.clear()
    if markers:
        for clear_cache in getattr(typing, "_cleanups", ()):  # which hold every class that an annotation has named
            clear_cache()
        gc.collect()
    return not markers


@contextlib.contextmanager
def isolated(*, own: bool) -> Iterator[None]:
    """Wrap an import in this, so that what it draws does not depend on when it happens, or shift what follows."""
    continues = bool(_importing_own) and (own or not _importing_own[-1])
    _importing_own.append(own)
    try:
        with contextlib.nullcontext() if continues else seeds.fixed():
            yield
    finally:
        _importing_own.pop()


@contextlib.contextmanager
def watched(folder: Path, listeners: list[Callable[[ModuleType], None]], *, isolating: bool) -> Iterator[None]:
    """Watch this thread's imports. With `isolating`, each is `isolated`. The listeners get the user's modules."""
    execute, thread = SourceFileLoader.exec_module, threading.get_ident()

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        is_own, is_here = Path(loader.path).is_relative_to(folder), threading.get_ident() == thread
        with contextlib.ExitStack() as stack:
            if isolating and is_here:
                stack.enter_context(isolated(own=is_own))
            if loader.path in _forgotten_files:
                stack.enter_context(_importing_again())
            execute(loader, module)
        for listener in listeners if is_own and is_here else ():
            listener(module)

    with mock.patch.object(SourceFileLoader, "exec_module", exec_module):
        yield


@contextlib.contextmanager
def _importing_again() -> Iterator[None]:
    """A module's first import may have left things in libraries: log handlers, or names in a registry."""
    loggers = [
        logging.root,
        *(each for each in logging.root.manager.loggerDict.values() if isinstance(each, logging.Logger)),
    ]
    before = [(logger, list(logger.handlers)) for logger in loggers if logger.handlers]
    try:
        yield
    except Exception as error:
        raise NeedsNewProcessError(f"the code cannot be imported twice in one process: {error}") from error
    for logger, handlers in before:
        added = {type(handler) for handler in logger.handlers if handler not in handlers}
        for handler in handlers:
            if type(handler) in added:  # or each step would repeat every line once more
                logger.removeHandler(handler)
