"""The classes that a trial imports from `determined.pytorch`, other than its context."""

import enum
from typing import Any

from torch.utils import data

from steptrain.errors import UnsupportedError


class UnsupportedAttributeError(UnsupportedError, AttributeError):
    """Also an AttributeError, so that `hasattr` and `getattr` with a default still work."""


def unsupported(name: str) -> UnsupportedAttributeError:
    return UnsupportedAttributeError(
        f"{name} is a part of Determined that steptrain does not provide. docs/determined.md lists what it does"
    )


class InvalidHP(Exception):
    """A trial raises this to refuse its hyperparameters."""


class PyTorchTrial:
    def __init__(self, context: object = None) -> None:
        pass


class PyTorchCallback:
    def on_trial_startup(self, first_batch_idx: int, checkpoint_uuid: str | None) -> None: ...

    def on_training_start(self) -> None: ...

    def on_training_epoch_start(self, epoch_idx: int) -> None: ...

    def on_training_epoch_end(self, epoch_idx: int) -> None: ...

    def on_validation_start(self) -> None: ...

    def on_validation_epoch_start(self) -> None: ...

    def on_validation_end(self, metrics: dict[str, Any]) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class DataLoader(data.DataLoader[Any]):
    """Only read for what it was given. steptrain makes the batches."""


class Reducer(enum.Enum):
    AVG = 1
    SUM = 2
    MAX = 3
    MIN = 4


class LRScheduler:
    """A torch scheduler, and when to step it."""

    class StepMode(enum.Enum):
        STEP_EVERY_EPOCH = 1
        STEP_EVERY_BATCH = 2
        MANUAL_STEP = 3
        STEP_EVERY_OPTIMIZER_STEP = 4

    def __init__(self, scheduler: Any, step_mode: StepMode, frequency: int = 1) -> None:
        self.scheduler, self.mode, self.frequency = scheduler, self.StepMode(step_mode), frequency


class SchedulerAdapter:
    """Looks to the loop like a scheduler that moves after each batch, and steps the trial's as its mode says."""

    def __init__(self, wrapped: LRScheduler, per_epoch: int, per_update: int) -> None:
        self._wrapped, self._per_epoch, self._per_update = wrapped, per_epoch, per_update
        self._batches = 0

    def step(self) -> None:
        self._batches += 1
        if self._batches % self._per_update == 0:
            for _ in range(self._due()):
                self._wrapped.scheduler.step()

    def _due(self) -> int:
        """How many steps fall to the update that has just been made."""
        done, each, modes = self._batches, self._wrapped.frequency, LRScheduler.StepMode
        if self._wrapped.mode is modes.STEP_EVERY_BATCH:
            return done // each - (done - self._per_update) // each
        if self._wrapped.mode is modes.STEP_EVERY_EPOCH:  # before the update that reaches into the next epoch
            period = each * self._per_epoch
            return (done - 1 + self._per_update) // period - (done - 1) // period
        return int(self._wrapped.mode is modes.STEP_EVERY_OPTIMIZER_STEP and done % each == 0)

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self._batches, "scheduler": self._wrapped.scheduler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batches = state["batches"]
        self._wrapped.scheduler.load_state_dict(state["scheduler"])
