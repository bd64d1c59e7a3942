"""Giving the holes in glibc's heap back to the system.

A step process keeps large blocks on its heap, for speed. Torch asks for aligned ones, and glibc does not fit such a
block into a hole of just its size. So once something small is allocated beside a freed block, such as a batch's scores
for 10,000 classes, the next goes to the top, and the process grows by a block with every batch.
"""

import ctypes
import math
import platform
import time
import weakref

_GROWTH_BYTES = 64 * 2**20
# A look at the process's size takes about a thousandth of this.
_INTERVAL_SECONDS = 0.02
# The holes that smaller gradients leave matter less than the time that their pages take to come back.
_LARGE_GRADIENT_BYTES = 128 * 2**20


class Trimmer:
    """Trims only after the process has grown or beside a large copy, so steady batches keep their pages."""

    def __init__(self) -> None:
        import psutil

        self._process, self._is_glibc = psutil.Process(), platform.libc_ver()[0] == "glibc"
        self._looked_at = -math.inf
        self._steady_bytes: int | None = None
        self._large_copies = weakref.WeakSet[object]()

    def before_copy(self, holder: object, gradient_bytes: int) -> None:
        """A process is largest while it holds a checkpoint's copy, which lives as long as `holder`."""
        if gradient_bytes >= _LARGE_GRADIENT_BYTES:
            self._large_copies.add(holder)
            self._trim()

    def after_freeing_gradients(self) -> None:
        """The next ones may not fit where these were."""
        if self._large_copies:
            self._trim()

    def between_batches(self) -> None:
        if not self._is_glibc or (now := time.monotonic()) - self._looked_at < _INTERVAL_SECONDS:
            return
        self._looked_at, resident_bytes = now, self._process.memory_info().rss
        if self._steady_bytes is None:  # a batch has taken back what it needs
            self._steady_bytes = resident_bytes
        elif resident_bytes > self._steady_bytes + _GROWTH_BYTES:
            self._trim()

    def _trim(self) -> None:
        if self._is_glibc:
            ctypes.CDLL(None).malloc_trim(0)
        self._steady_bytes = None
