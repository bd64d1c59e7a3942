"""Train PyTorch models on machines that can vanish at any moment."""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from steptrain.errors import ConflictError, ForbiddenError, InputError, NotFoundError, SteptrainError, UnavailableError

if TYPE_CHECKING:
    from steptrain.client import Client, Run
    from steptrain.training.recipes.recipe import Recipe

    __version__: str

__all__ = [
    "Client",
    "ConflictError",
    "ForbiddenError",
    "InputError",
    "NotFoundError",
    "Recipe",
    "Run",
    "SteptrainError",
    "UnavailableError",
    "__version__",
]


@cache  # each step asks, and looking it up lists every folder on the import path
def _version() -> str:
    from importlib import metadata

    try:
        return metadata.version("steptrain")
    except metadata.PackageNotFoundError:  # a deployed app is a copy of the checkout, never installed
        return "unknown"


def __getattr__(name: str) -> object:
    # The function app and every step process import this package, and need none of these.
    if name in ("Client", "Run"):
        return getattr(import_module("steptrain.client"), name)
    if name == "Recipe":
        return import_module("steptrain.training.recipes.recipe").Recipe
    if name == "__version__":
        return _version()
    raise AttributeError(f"module 'steptrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
