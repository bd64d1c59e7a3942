"""Temporary folders that last as long as this process, and are removed even if it is killed."""

import atexit
import contextlib
import functools
import re
import shutil
import tempfile
import time
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

SCRATCH_PREFIX = "steptrain-scratch-"
_RESERVED = "reserved"
# It matches only from the start of a word. Trying each position within one would take quadratic time.
_SCRATCH_PATH = re.compile(rf"""(?<![^\s"'(])[^\s"'(]*{SCRATCH_PREFIX}\w++[/\\]++\w++[/\\]+""")


def new_scratch_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=_own_folder())).resolve()


def reserve(size_bytes: int) -> None:
    """Tell the user's other processes how much of the disk this one keeps in its folders."""
    (_own_folder() / _RESERVED).write_text(str(size_bytes))


def reserved_bytes() -> int:
    """What all of the user's processes have reserved."""
    total = 0
    for note in Path(tempfile.gettempdir()).glob(f"{SCRATCH_PREFIX}*/{_RESERVED}"):
        with contextlib.suppress(OSError, ValueError):  # it is being written or removed
            total += int(note.read_text())
    return total


def without_scratch(text: str) -> str:
    """Make paths in scratch folders relative, since those folders' names differ between processes."""
    return _SCRATCH_PATH.sub("", text) if SCRATCH_PREFIX in text else text


def remove_scratch() -> None:
    if _claim.cache_info().currsize:
        shutil.rmtree(_claim()[0], ignore_errors=True)


def _own_folder() -> Path:
    if not _claim()[0].is_dir():  # the system removes old temporary files, and a host may run for months
        _claim.cache_clear()
    return _claim()[0]


@functools.cache
def _claim() -> tuple[Path, BaseFileLock]:
    """Create and lock this process's folder. Folders whose lock is free belong to dead processes, and are removed."""
    for lock in Path(tempfile.gettempdir()).glob(f"{SCRATCH_PREFIX}*/lock"):
        with contextlib.suppress(OSError, Timeout):
            if lock.stat().st_mtime < time.time() - 2:  # a younger one may be about to be taken
                with FileLock(lock, timeout=0):
                    pass
                shutil.rmtree(lock.parent, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX))
    held = FileLock(folder / "lock", thread_local=False)
    held.acquire()
    atexit.register(remove_scratch)
    return folder, held
