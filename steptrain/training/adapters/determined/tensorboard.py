"""Determined's ways to TensorBoard, which lead to the run's curves and images."""

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar

from steptrain.training.adapters.tensorboard import SummaryWriter
from steptrain.training.recipes.context import RecipeContext


class TorchWriter:
    """It takes no context, so it writes to the run that the process is working on."""

    context: ClassVar[RecipeContext | None] = None
    is_muted: ClassVar[bool] = False
    """While a validation is repeated, as in the final evaluation."""

    def __init__(self) -> None:
        self.writer = SummaryWriter("Determined", _log, _log_image)

    def add_scalar(self, name: str, value: Any, step: int) -> None:
        self.writer.add_scalar(name, value)

    def reset(self) -> None:
        pass

    flush = reset


@contextlib.contextmanager
def writing_to(context: RecipeContext) -> Iterator[None]:
    before, TorchWriter.context = TorchWriter.context, context
    try:
        yield
    finally:
        TorchWriter.context = before


@contextlib.contextmanager
def muted() -> Iterator[None]:
    before, TorchWriter.is_muted = TorchWriter.is_muted, True
    try:
        yield
    finally:
        TorchWriter.is_muted = before


def _log(name: str, value: Any) -> None:
    if context := _recording(name):
        context.logbook.add_number(name, value)


def _log_image(name: str, image: Any) -> None:
    if context := _recording(name):
        context.logbook.add_image(name, image)


def _recording(name: str) -> RecipeContext | None:
    context = TorchWriter.context
    if context is None or TorchWriter.is_muted:
        return None
    if context.logbook.weight is None:
        context.warn(
            f"The TensorBoard writer's {name} is left out: it is kept only during training and validation, "
            "and not while the trial is built, saved or loaded."
        )
        return None
    return context
