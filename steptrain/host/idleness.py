"""Tracks whether the host has work, and for how long it has been idle."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal


class Idleness:
    """Any thread may read it. The time is updated before the rest, so a reader never sees an idle time too long."""

    def __init__(self) -> None:
        self._has_work = False
        self._open = {"activity": 0, "request": 0}  # changed only on the host's event loop
        self._last_active = time.monotonic()

    def busy(self) -> bool:
        return self._has_work or self._open["activity"] > 0

    def idle_seconds(self) -> float:
        return 0.0 if self._open["request"] or self.busy() else time.monotonic() - self._last_active

    def set_has_work(self, has_work: bool) -> None:
        self._last_active = time.monotonic()
        self._has_work = has_work

    @contextmanager
    def during(self, kind: Literal["activity", "request"]) -> Iterator[None]:
        self._open[kind] += 1
        try:
            yield
        finally:
            self._last_active = time.monotonic()
            self._open[kind] -= 1
