"""The orchestrators' inputs, which are also all that they carry through continue_as_new.

Orchestrators import this module, so it must not reach the store. Orchestrations in flight hold these fields by name.
"""

from typing import Any, Self

from pydantic import BaseModel, ValidationError

Json = dict[str, Any]


class _Input(BaseModel):
    run: Json
    max_failures: int
    failures: int = 0
    """Attempts that have failed in a row, without progress."""

    @classmethod
    def from_json(cls, value: object) -> Self:
        try:
            return cls.model_validate(value)
        except ValidationError:
            raise ValueError("this orchestrator takes no input of users' own. Use POST /api/runs") from None

    def to_json(self, *, defaults: bool = True) -> Json:
        """Without `defaults`, only the fields that have been set."""
        return self.model_dump(exclude_unset=not defaults)


class Plan(_Input):
    """What TrainingOrchestrator is to train, and how far it has got."""

    epochs: int
    step_epochs: int | None
    step_batches: int | None
    progress: Json = {"epoch": 0, "batches_done": 0}
    model_state: Json | None = None
    optimizer_state: Json | None = None
    trained: bool = False
    evaluated_batches: int = 0
    failed_at: list[int] | None = None
    """How far the run had got at the last failure."""
    failure_code: str | None = None
    """The error code of those failures, if all had the same."""
    raised_at: str | None = None
    trial: bool = False
    job: int = 0

    def to_json(self, *, defaults: bool = True) -> Json:
        """Without `failure_code` while there is none, so that histories of the first release replay unchanged."""
        fields = super().to_json(defaults=defaults)
        return {name: value for name, value in fields.items() if name != "failure_code" or value is not None}

    def advance(self, reply: Json) -> None:
        """Apply a successful activity's result. Progress resets the count of failures."""
        # After a failed evaluation, a step that finds nothing to train repeats its earlier result.
        repeated = not self.trained and reply["status"] == "done" and reply["progress"] == self.progress
        if self.trained:
            self.evaluated_batches = reply["evaluated_batches"]
        else:
            self.model_state, self.optimizer_state = reply["model_state"], reply["optimizer_state"]
            self.progress, self.trained = reply["progress"], reply["status"] == "done"
        if not repeated:
            self.failures, self.failed_at, self.raised_at = 0, None, None

    def train_payload(self) -> Json:
        """TrainActivity's input. The target is absolute, so a repeated step ends in the same place."""
        epoch, batch = self.progress["epoch"], self.progress["batches_done"]
        last_epoch = min(self.epochs, epoch + (self.step_epochs or self.epochs))
        target = {"epoch": last_epoch, "batch": batch + self.step_batches if self.step_batches else None}
        return self.evaluate_payload() | {"optimizer_state": self.optimizer_state, "target": target}

    def evaluate_payload(self) -> Json:
        return {"model_state": self.model_state, "run": self.run, "raised_at": self.raised_at, "job": self.job}

    def custom_status(self, retrying: str | None = None) -> Json:
        status = {"phase": "evaluating" if self.trained else "training", "epochs": self.epochs, **self.progress}
        if retrying:
            status |= {"retrying": retrying[:500], "failures": self.failures}
        return status


class WavePlan(_Input):
    """SearchOrchestrator's input. The store says which trials train next, so this holds only what went wrong."""

    standing: dict[str, int] | None = None
    """The custom status."""
    gave_up: list[Json] = []
    """The trials of the last wave whose orchestrations failed."""
