"""The running step's progress, written about once a second. It is advisory: only checkpoints are authoritative."""

import time

from pydantic import Field

from steptrain.runs import lifecycle
from steptrain.runs.checkpoints import Row, Standing
from steptrain.runs.logs import Event
from steptrain.runs.records import Record, RunFolder

INTERVAL_SECONDS = 1.0
_SILENCE_SECONDS = 5.0
GRACE_SECONDS = 20.0
"""How long a step that was told to stop may take over its batch."""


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

    @property
    def alive(self) -> bool:
        return self.working and self.at > time.time() - _SILENCE_SECONDS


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
