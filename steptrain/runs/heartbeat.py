"""The running step's progress, written every few seconds. It is advisory: only checkpoints are authoritative."""

import time
from typing import Self

from pydantic import Field

from steptrain.runs import lifecycle
from steptrain.runs.checkpoints import Books, Manifest, Row, RowList, Standing
from steptrain.runs.exactness import Exactness
from steptrain.runs.logs import Event
from steptrain.runs.records import Record, RunFolder

INTERVAL_SECONDS = 1.8
"""Between a step's looks for a pause, which must stop it within 2 s. It writes a heartbeat at every second one."""
_SILENCE_SECONDS = 8.0
GRACE_SECONDS = 20.0
"""How long a step that was told to stop may take over its batch."""


class Committed(Record):
    """What a run's status shows of its newest checkpoint and of its resumes."""

    standing: Standing
    steps: RowList
    exactness: Exactness

    @classmethod
    def of(cls, newest: Manifest | None, exactness: Exactness) -> Self:
        standing, books = (newest.standing, newest.books) if newest else (Standing(), Books())
        return cls(standing=standing, steps=books.steps, exactness=exactness)


class Heartbeat(Record):
    generation: int
    at: float = Field(default_factory=time.time)
    working: bool = False
    step: int
    standing: Standing = Standing()
    checkpoint: str | None = None
    seconds_left: float | None = None
    compute_seconds: float
    """Unlike a checkpoint's figure, this includes the attempts that died."""
    attempt: Event | None = None
    furthest_batch: int = 0
    """The furthest that any attempt has trained, committed or not."""
    repeated_batches: int = 0
    """By all attempts."""
    rows: list[Row] = []
    """The newest metrics that are not committed yet."""
    environment: dict[str, str | int] = {}
    committed: Committed | None = None
    """Set while the attempt is in force, so that a status poll need not read the records behind it."""

    @property
    def alive(self) -> bool:
        return self.working and self._is_recent

    @property
    def generation_at_work(self) -> int | None:
        """The generation, if a step has just reported that it is in force. That step may have ended since."""
        return self.generation if self.committed is not None and self._is_recent else None

    @property
    def _is_recent(self) -> bool:
        return self.at > time.time() - _SILENCE_SECONDS


def read(run: RunFolder) -> Heartbeat | None:
    return run.read_intact(Heartbeat, "heartbeat")


def write(run: RunFolder, heartbeat: Heartbeat) -> None:
    run.write("heartbeat", heartbeat)


def is_working(run: RunFolder) -> bool:
    heartbeat = read(run)
    return heartbeat is not None and heartbeat.alive


def wait_for_step(run: RunFolder) -> None:
    """Wait for a step that was told to stop to commit. This saves work, and exactness does not depend on it."""
    deadline = time.monotonic() + GRACE_SECONDS
    while (beat := read(run)) and beat.alive and time.monotonic() < deadline:
        transition = lifecycle.current(run)
        if transition is None or transition.state == "running":  # someone else has resumed the run meanwhile
            return
        time.sleep(0.1)
