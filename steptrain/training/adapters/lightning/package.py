"""Finding the Lightning that a class is written for. steptrain does not depend on either package."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from steptrain.training.adapters.unsupported import unsupported_in

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")

unsupported = functools.partial(unsupported_in, "Lightning")


def package_of(kind: object) -> Any:
    """None unless it is a subclass of LightningModule."""
    for base in kind.__mro__ if isinstance(kind, type) else ():
        if base.__name__ == "LightningModule" and base.__module__.startswith(_PACKAGES):
            return importlib.import_module(base.__module__.removesuffix(".core.module"))
    return None


def defines(holder: object, name: str) -> bool:
    """True if a module, data module or callback has more under that name than Lightning's empty default."""
    method = getattr(holder, name, None)
    if "<locals>" in getattr(method, "__qualname__", ""):  # as LightningDataModule.from_datasets makes them
        return True
    defaults = tuple(f"{package}.{part}" for package in _PACKAGES for part in ("core.", "callbacks.callback"))
    return method is not None and not (getattr(method, "__module__", None) or "").startswith(defaults)


def call_step(method: Callable[..., Any], *arguments: Any) -> Any:
    """A step may leave out its last arguments, such as batch_idx."""
    parameters = inspect.signature(method).parameters.values()
    if "dataloader_iter" in [each.name for each in parameters]:
        raise unsupported(f"{method.__name__}(dataloader_iter)")
    takes_all = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    places = sum(each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
    return method(*arguments[: None if takes_all else places])
