"""Atomic, durable file writes. Data goes to a draft file, which is synced and then moved into place."""

import errno
import os
import secrets
import sys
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


def replace_file(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Create or replace a file in a folder that exists."""
    with _draft(path.parent, data, mode) as draft:
        when_not_busy(lambda: draft.replace(path))
    sync_folder(path.parent)


def write_private(path: Path, text: str) -> None:
    """Create or replace a text file that only its owner can read. Its readers need `when_not_busy`."""
    replace_file(path, text.encode(), 0o600)


def create_file(path: Path, data: bytes, lock_path: Path) -> bool:
    """Write a file unless it exists. Racing callers share `lock_path`, used where hard links are missing."""
    with _draft(path.parent, data) as draft:
        try:
            _move_if_absent(draft, path, lock_path)
        except FileExistsError:
            return False
    sync_folder(path.parent)
    return True


def file_start(path: Path, count: int) -> bytes:
    """Return a file's first bytes, or none if it is not a readable plain file."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(count)
    return b""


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
    """Run a file operation. Windows refuses it while another process uses the file, so there it is retried."""
    if not _WINDOWS:
        return action()
    from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

    busy = retry_if_exception_type(PermissionError)
    return Retrying(retry=busy, wait=wait_fixed(0.01), stop=stop_after_delay(_BUSY_FILE_SECONDS), reraise=True)(action)


@contextmanager
def _draft(folder: Path, data: bytes, mode: int = 0o666) -> Iterator[Path]:
    draft = folder / f"{DRAFT_PREFIX}{secrets.token_hex(8)}"
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    finally:
        with suppress(OSError):
            draft.unlink()


def _move_if_absent(draft: Path, path: Path, lock_path: Path) -> None:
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
