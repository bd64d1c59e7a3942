"""What an attempt notes about itself for the run's timeline."""

import functools
import platform
from collections.abc import Mapping

import steptrain
from steptrain.runs import events
from steptrain.runs.checkpoints import Standing
from steptrain.runs.events import AttemptKind, Event
from steptrain.runs.heartbeat import Heartbeat
from steptrain.runs.records import timestamp


class Trace:
    """It travels in the heartbeat, so that the next attempt can record one that died."""

    def __init__(self, kind: AttemptKind, earlier: Heartbeat | None) -> None:
        # First, so that it is dated before the attempt.
        self.redelivery = events.new("retry", "The host delivered the step again.")
        self._event = events.new(kind)
        self.lost_before = earlier.attempt.lost(earlier.at) if earlier and earlier.working and earlier.attempt else None
        self._furthest, self._repeated = (earlier.furthest_batch, earlier.repeated_batches) if earlier else (0, 0)
        self._environment = earlier.environment if earlier else {}
        self.breakpoint: str | None = None
        self.failure: str | None = None

    def trains_from(self, step: int, batch: int) -> None:
        self._event = self._event.model_copy(update={"step": step, "from_batch": batch})

    def runs_under(self, conditions: Mapping[str, str | int]) -> None:
        self._environment = {**conditions, **_software()}

    def added_to(self, beat: Heartbeat) -> Heartbeat:
        event = self._at(beat.standing)
        return beat.model_copy(
            update={
                "attempt": event,
                "furthest_batch": max(self._furthest, event.to_batch or 0),
                "repeated_batches": self._repeated + event.repeated_batches,
                "environment": self._environment,
            }
        )

    def ended(self, standing: Standing, *, stopped: bool) -> Event | None:
        """None for a step that found nothing to train."""
        event, failure = self._at(standing), self.failure and events.brief(self.failure)
        if event.kind == "step" and event.from_batch is None and failure is None:
            return None
        outcome = "failed" if failure is not None else "stopped" if stopped else "finished"
        return event.model_copy(update={"until": timestamp(), "outcome": outcome, "message": failure})

    def _at(self, standing: Standing) -> Event:
        event = self._event.model_copy(update={"outcome": "running", "breakpoint": self.breakpoint})
        if event.from_batch is None:
            return event
        batch = standing.position.batch
        repeated = max(0, min(batch, self._furthest) - event.from_batch)
        return event.model_copy(update={"to_batch": batch, "repeated_batches": repeated})


@functools.cache
def _software() -> dict[str, str]:
    system = f"{platform.system()} {platform.machine()}"
    return {"python": platform.python_version(), "steptrain": steptrain.__version__, "system": system}
