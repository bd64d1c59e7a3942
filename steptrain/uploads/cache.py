"""This machine's copies of the chunks that it has fetched from a remote store, shared by the user's processes.

Each chunk is a file, and the time of its last change is that of its last use. A reader checks the hash, so a file
that is half written or damaged is only a miss. Writers take a lock, so that together they keep the bound.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from filelock import FileLock

from steptrain.runs.records import sha256
from steptrain.system import scratch

FOLDER_SETTING = "STEPTRAIN_CACHE_DIR"
# For the chunks and the unpacked uploads together. Flex Consumption has 0.8 GB of temporary disk.
MAX_BYTES = 512 * 2**20

# The cache never takes the last of a disk: built-in data and users' code need some.
_SPARE_BYTES = 128 * 2**20
# What a small chunk counts as, which bounds the number of files.
_MIN_FILE_BYTES = 64 * 2**10
_LOCK_SECONDS = 2


class ChunkCache:
    """One reader's access to the cache. A disk that is full or cannot be written only makes it miss.

    The least recently used chunks go first, but never those that this reader has used. So epochs over more data than
    fits keep a part of it, where each chunk would otherwise be gone just before it is needed again.
    """

    def __init__(self, origin: str) -> None:
        """`origin` names the store, so that a chunk which one store lacks is not supplied from another."""
        self._prefix = sha256(origin.encode())[:16]
        self._used: set[str] = set()

    def get(self, digest: str) -> bytes | None:
        with contextlib.suppress(OSError):
            file = _folder() / self._name(digest)
            if sha256(data := file.read_bytes()) == digest:
                self._used.add(file.name)
                os.utime(file)
                return data
        return None

    def put(self, digest: str, data: bytes) -> None:
        with contextlib.suppress(OSError), _locked() as folder:
            file = folder / self._name(digest)
            file.unlink(missing_ok=True)
            if _make_room(folder, max(len(data), _MIN_FILE_BYTES), spared=self._used):
                try:
                    file.write_bytes(data)
                except OSError:
                    file.unlink()
                else:
                    self._used.add(file.name)

    def _name(self, digest: str) -> str:
        return f"{self._prefix}-{digest}.chunk"


def reserve(size_bytes: int) -> None:
    """Note that this process's unpacked uploads take this much from now on, and have the cache make way."""
    with contextlib.suppress(OSError):
        scratch.reserve(size_bytes)
    with contextlib.suppress(OSError):
        if _path().exists():
            with _locked() as folder:
                _make_room(folder, 0)


def _make_room(folder: Path, size_bytes: int, spared: Collection[str] = ()) -> bool:
    """Remove chunks until `size_bytes` more fit. If they cannot, remove only what is over the bound."""
    stats = {file: file.stat() for file in folder.glob("*.chunk")}
    sizes = {file: max(status.st_size, _MIN_FILE_BYTES) for file, status in stats.items()}
    total = sum(sizes.values())
    room = min(MAX_BYTES, total + shutil.disk_usage(folder).free - _SPARE_BYTES) - scratch.reserved_bytes()
    fits = size_bytes + sum(size for file, size in sizes.items() if file.name in spared) <= room
    for file in sorted(stats, key=lambda file: (file.name in spared, stats[file].st_mtime_ns)):
        if total + (size_bytes if fits else 0) <= room:
            break
        file.unlink(missing_ok=True)
        total -= sizes[file]
    return fits


@contextlib.contextmanager
def _locked() -> Iterator[Path]:
    folder = _folder()
    with FileLock(folder / "lock", timeout=_LOCK_SECONDS):  # its Timeout is an OSError
        yield folder


def _folder() -> Path:
    folder = _path()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if sys.platform != "win32" and (status.st_uid != os.getuid() or status.st_mode & 0o077):
        raise PermissionError(f"{folder} is not this user's alone")
    return folder


def _path() -> Path:
    user = 0 if sys.platform == "win32" else os.getuid()
    return Path(os.environ.get(FOLDER_SETTING) or tempfile.gettempdir(), f"steptrain-chunks-{user}")
