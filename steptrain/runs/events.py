"""The events on a run's timeline. They are only for display: no decision depends on them."""

import secrets
import time
from typing import Literal

from steptrain.runs.records import Record, RunFolder, timestamp

AttemptKind = Literal["step", "evaluation"]
Outcome = Literal["running", "finished", "stopped", "failed", "lost"]

_MAX_MESSAGE = 500


class Event(Record):
    id: str
    """An attempt may be recorded twice under its id. The later record wins."""
    kind: AttemptKind | Literal["start", "retry", "pause", "resume", "cancel", "complete", "fail"]
    at: str
    until: str | None = None
    step: int | None = None
    from_batch: int | None = None
    to_batch: int | None = None
    repeated_batches: int = 0
    """Batches that an earlier attempt had trained and lost. The count may be up to one heartbeat short."""
    outcome: Outcome | None = None
    breakpoint: str | None = None
    """The cause of the breakpoint checkpoint that it ended with."""
    message: str | None = None

    def lost(self, last_heard: float) -> "Event":
        return self.model_copy(update={"outcome": "lost", "until": timestamp(last_heard)})


def new(kind: AttemptKind | Literal["retry"], message: str | None = None) -> Event:
    return Event(id=secrets.token_hex(6), kind=kind, at=timestamp(), message=message and brief(message))


def brief(message: str) -> str:
    return message.encode(errors="replace").decode().strip().partition("\n")[0][:_MAX_MESSAGE]


def write(run: RunFolder, event: Event) -> None:
    """Write an event. Its name holds the time and the kind, so that readers can page and count by listing."""
    run.write(f"events/{time.time_ns():020}-{event.kind}", event)


def retried_since(run: RunFolder, attempt: Event) -> bool:
    """Whether the newest retry came after the attempt began."""
    retries = [name for name in run.names("events") if name.endswith("-retry")]
    newest = run.read(Event, f"events/{retries[-1]}") if retries else None
    return newest is not None and newest.at > attempt.at
