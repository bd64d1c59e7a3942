"""Letting torch's threads spin only while the cores are theirs.

Between two operations OpenMP's threads spin. That makes a small model a third faster than sleeping does, but two
processes that spin on the same cores both crawl. GNU OpenMP reads its spin count only at start-up. It does, however,
all but stop spinning while it has more threads than there are CPUs, so a team of sleeping threads is a switch.
No result depends on it.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

_LOOK_SECONDS = 0.25
# The share of a core that other processes may take from torch's threads before these stop spinning.
_TOLERATED_CORES = 0.3


class Governor:
    def __init__(self, cpus: set[int], start_team: Callable[[int], None]) -> None:
        self.threads = 1
        self._cpus, self._start_team = cpus, start_team
        self._dismiss: threading.Event | None = None

    def watch(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            then, before = time.monotonic(), self._others_seconds()
            while True:
                time.sleep(_LOOK_SECONDS)
                now, used = time.monotonic(), self._others_seconds()
                self.adjust((used - before) / (now - then))
                then, before = now, used

    def adjust(self, others_cores: float) -> None:
        crowded = self.threads > 1 and others_cores > len(self._cpus) - self.threads + _TOLERATED_CORES
        if crowded and self._dismiss is None:
            self._dismiss = threading.Event()
            threading.Thread(target=self._keep_team, args=[self._dismiss], name="idle-team", daemon=True).start()
        elif not crowded and self._dismiss is not None:
            self._dismiss.set()
            self._dismiss = None

    def _keep_team(self, dismiss: threading.Event) -> None:
        """A team lasts as long as the thread that started it."""
        self._start_team(len(self._cpus) + 1)
        dismiss.wait()

    def _others_seconds(self) -> float:
        """The time that other processes have had on our CPUs, give or take a constant."""
        names = {f"cpu{number}" for number in self._cpus}
        rows = [line.split() for line in Path("/proc/stat").read_text().splitlines() if line.startswith("cpu")]
        ticks = sum(int(value) for row in rows if row[0] in names for value in row[1:4])  # user, nice, system
        return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def govern(threads: int) -> None:
    """Say how many threads torch uses from now on."""
    if governor := _governor():
        governor.threads = threads


def start_team(size: int) -> None:
    loaded = ctypes.CDLL(None)
    loaded.GOMP_parallel(loaded.getpid, None, size, 0)  # getpid, for a function that does nothing


@functools.cache
def _governor() -> Governor | None:
    if sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "GOMP_parallel"):
        return None
    governor = Governor(os.sched_getaffinity(0), start_team)
    threading.Thread(target=governor.watch, name="spin-governor", daemon=True).start()
    return governor
