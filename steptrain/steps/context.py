"""One activity's work, as the process that computes it sees it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from steptrain.settings import Settings

# The share of functionTimeout that is kept for the last batch, the commit and the reply.
_TIMEOUT_RESERVE = 0.2


@dataclass
class StepContext:
    settings: Settings
    clock: Callable[[], float] = time.monotonic
    waited_seconds: float = 0.0
    """How long the activity had been running when the work began."""
    project: str | None = None
    """The users' code that this process is meant for."""
    printed: Callable[[], str] = str
    """Returns what that code has printed since the last call."""
    interruption: str | None = None
    """Set from a signal handler or another thread: why the process must stop at the next batch boundary."""
    spoilt: bool = False
    """The process has lost the other workers, and cannot be reused."""
    ticks: int = 0
    started: float = field(init=False)

    def __post_init__(self) -> None:
        self.started = self.clock()

    def tick(self) -> None:
        """Report progress. Without a tick for limits.stall_seconds, the process is killed."""
        self.ticks += 1

    @property
    def elapsed_seconds(self) -> float:
        return self.clock() - self.started

    @property
    def seconds_left(self) -> float:
        """The time left until the work must stop, to end safely within functionTimeout."""
        timeout = self.settings.function_timeout_seconds or math.inf
        return timeout * (1 - _TIMEOUT_RESERVE) - self.waited_seconds - self.elapsed_seconds
