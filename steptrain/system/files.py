"""Files that appear whole or not at all, and that outlive a power cut once they have appeared."""

import errno
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

DRAFT_PREFIX = ".draft-"

_WINDOWS = sys.platform == "win32"
_BUSY_FILE_SECONDS = 3.0
_LOCK_SECONDS = 5.0
# What link() answers on FAT, exFAT, SMB shares and FUSE mounts.
_NO_HARD_LINKS = {errno.EPERM, errno.EACCES, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL}


def replace_file(path: Path, data: bytes) -> None:
    """Create or replace a file in a folder that exists."""
    with _draft(path.parent, data) as draft:
        when_not_busy(lambda: draft.replace(path))
    sync_folder(path.parent)


def create_file(path: Path, data: bytes, lock_path: Path) -> bool:
    """Write a file unless it exists. Racing callers share `lock_path`, used where hard links are missing."""
    with _draft(path.parent, data) as draft:
        try:
            _claim(draft, path, lock_path)
        except FileExistsError:
            return False
    sync_folder(path.parent)
    return True


def make_folders(folder: Path) -> None:
    """Create a folder and its parents, durably. FileExistsError means that a file is in the way."""
    if folder.is_dir():
        return
    if folder.parent != folder:
        make_folders(folder.parent)
    try:
        folder.mkdir()
    except FileExistsError:
        if folder.is_file():
            raise
    sync_folder(folder.parent)


def sync_folder(folder: Path) -> None:
    """Make a folder's list of names durable, where the system can: Windows and some mounts cannot."""
    if _WINDOWS:
        return
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except (FileNotFoundError, PermissionError):
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):
            raise
    finally:
        os.close(descriptor)


def when_not_busy(action: Callable[[], T]) -> T:
    """Run a file operation, waiting out Windows' refusal to touch a file that someone else has open."""
    deadline = time.monotonic() + _BUSY_FILE_SECONDS
    while True:
        try:
            return action()
        except PermissionError:
            if not _WINDOWS or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


@contextmanager
def _draft(folder: Path, data: bytes) -> Iterator[Path]:
    draft = folder / f"{DRAFT_PREFIX}{secrets.token_hex(8)}"
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    finally:
        with suppress(OSError):
            draft.unlink()


def _claim(draft: Path, path: Path, lock_path: Path) -> None:
    if _WINDOWS:
        # There a rename refuses an existing name, on every file system.
        when_not_busy(lambda: draft.rename(path))
        return
    try:
        os.link(draft, path)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        # Imported here because it loads asyncio, which most disks never need.
        from filelock import FileLock

        with FileLock(lock_path, timeout=_LOCK_SECONDS):
            if path.exists():
                raise FileExistsError(path) from None
            draft.rename(path)


def write_private(path: Path, text: str) -> None:
    """Replace `path` in one move with a file that only its owner can read."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}-")  # made with mode 0600
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
