"""Tracks whether the host has work, and for how long it has been idle. Safe to use from any thread."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Idleness:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._has_work = False
        self._activities = 0
        self._requests = 0
        self._last_active = time.monotonic()

    def busy(self) -> bool:
        with self._lock:
            return self._has_work or self._activities > 0

    def idle_seconds(self) -> float:
        with self._lock:
            if self._has_work or self._activities or self._requests:
                return 0.0
            return time.monotonic() - self._last_active

    def set_has_work(self, has_work: bool) -> None:
        with self._lock:
            self._has_work = has_work
            self._last_active = time.monotonic()

    @contextmanager
    def during(self, *, activities: int = 0, requests: int = 0) -> Iterator[None]:
        self._add(activities, requests)
        try:
            yield
        finally:
            self._add(-activities, -requests)

    def _add(self, activities: int, requests: int) -> None:
        with self._lock:
            self._activities += activities
            self._requests += requests
            self._last_active = time.monotonic()
