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
from collections.abc import Callable, Iterator

import psutil

_POLL_SECONDS = 0.25
# The share of a core that other processes may take from torch's threads before these stop spinning.
_TOLERATED_CORES = 0.3


class Governor:
    def __init__(self, cpus: set[int], start_team: Callable[[int], None]) -> None:
        self.threads = 1
        self._cpus, self._start_team = cpus, start_team
        self._release: threading.Event | None = None
        self._others_cores, self._own_cores = 0.0, 0
        self._lock = threading.RLock()

    def watch(self) -> None:
        """Poll how busy the cores are, for as long as the process lives."""
        with contextlib.suppress(OSError, ValueError):
            then, before = time.monotonic(), self._others_seconds()
            while True:
                time.sleep(_POLL_SECONDS)
                now, used = time.monotonic(), self._others_seconds()
                self.adjust((used - before) / (now - then))
                then, before = now, used

    def adjust(self, others_cores: float) -> None:
        with self._lock:
            self._others_cores, spare = others_cores, len(self._cpus) - self.threads
            crowded = self.threads > 1 and others_cores + self._own_cores > spare + _TOLERATED_CORES
            if crowded and self._release is None:
                self._release = threading.Event()
                threading.Thread(target=self._keep_team, args=[self._release], name="idle-team", daemon=True).start()
            elif not crowded and self._release is not None:
                self._release.set()
                self._release = None

    def add_own(self, cores: int) -> None:
        """Count threads of this process that are not torch's, which polling does not see."""
        with self._lock:
            self._own_cores += cores
            self.adjust(self._others_cores)

    def _keep_team(self, release: threading.Event) -> None:
        """A team lasts as long as the thread that started it."""
        self._start_team(len(self._cpus) + 1)
        release.wait()

    def _others_seconds(self) -> float:
        """The time that other processes have had on our CPUs, give or take a constant."""
        times = [each for cpu, each in enumerate(psutil.cpu_times(percpu=True)) if cpu in self._cpus]
        return sum(each.user + each.nice + each.system for each in times) - time.process_time()


def govern(threads: int) -> None:
    """Say how many threads torch uses from now on."""
    if governor := _governor():
        governor.threads = threads


@contextlib.contextmanager
def taking_a_core() -> Iterator[None]:
    """For a thread that works beside training."""
    if governor := _governor():
        governor.add_own(1)
    try:
        yield
    finally:
        if governor:
            governor.add_own(-1)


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
