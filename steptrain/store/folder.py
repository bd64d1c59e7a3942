"""A store in a folder: one file per key, with no absolute paths, so that the folder can be moved."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

from steptrain.errors import InputError, UnavailableError
from steptrain.store.base import KeyInfo, Store, check_key, check_prefix, is_key
from steptrain.system.files import DRAFT_PREFIX, create_file, make_folders, replace_file, sync_folder, when_not_busy

T = TypeVar("T")

# Windows treats these as devices. They are escaped on every system, so that a store can move to it.
_DEVICE_NAME = re.compile(r"(?:con|prn|aux|nul|com\d|lpt\d)(?:\..*)?")
_WRITE_ATTEMPTS = 100
# A draft that was written to this recently may belong to a live writer.
_LIVE_DRAFT_SECONDS = 60


class FolderStore(Store):
    """Unlike a Blob container, a folder cannot hold both `a` and `a/b`: the second write is refused."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()

    def __str__(self) -> str:
        return f"folder {self.root}"

    def read(self, key: str) -> bytes | None:
        path = self._path(check_key(key))
        with self._translating_errors(), self._ignoring_missing():
            return None if path.is_dir() else when_not_busy(path.read_bytes)
        return None

    def read_range(self, key: str, offset: int, size: int) -> bytes | None:
        path = self._path(check_key(key))
        with self._translating_errors(), self._ignoring_missing():
            if not path.is_dir():
                with when_not_busy(lambda: path.open("rb")) as file:
                    file.seek(min(offset, file.seek(0, os.SEEK_END)))  # a disk refuses an offset beyond its own limit
                    return file.read(size)
        return None

    def write(self, key: str, data: bytes) -> None:
        self._put(key, lambda path: replace_file(path, data))

    def create(self, key: str, data: bytes) -> bool:
        return self._put(key, lambda path: create_file(path, data, self.root / ".lock"))

    def delete(self, key: str) -> None:
        path = self._path(check_key(key))
        with self._translating_errors(), self._ignoring_missing():
            if not path.is_dir():
                when_not_busy(path.unlink)
                self._prune(path.parent)

    def entries(self, prefix: str) -> list[KeyInfo]:
        entries = []
        with self._translating_errors():
            for key in self._keys(check_prefix(prefix)):
                with self._ignoring_missing():
                    status = when_not_busy(self._path(key).stat)
                    entries.append(KeyInfo(key, status.st_size, status.st_mtime))
        return entries

    def _page(self, prefix: str, limit: int, position: str | None) -> tuple[list[str], str | None]:
        with self._translating_errors():
            keys = list(islice(self._keys(prefix, position or ""), limit + 1))
        return keys[:limit], keys[limit - 1] if len(keys) > limit else None

    def clear(self, prefix: str) -> None:
        folder, live_since = self._path(check_prefix(prefix)), time.time() - _LIVE_DRAFT_SECONDS
        self._remove(folder, lambda file: not _is_draft(file) or file.stat().st_mtime < live_since)

    def sweep(self, prefix: str, older_than: float) -> None:
        folder = self._path(check_prefix(prefix))
        self._remove(folder, lambda file: _is_draft(file) and file.stat().st_mtime < older_than)

    def _path(self, key: str) -> Path:
        return self.root.joinpath(*map(_file_name, key.split("/")))

    def _put(self, key: str, put: Callable[[Path], T]) -> T:
        from tenacity import Retrying, retry_if_exception_type, stop_after_attempt  # slow to load, and reads need none

        def attempt(path: Path) -> T:
            try:
                make_folders(path.parent)
                if path.is_dir():
                    raise IsADirectoryError
                return put(path)
            except (FileExistsError, IsADirectoryError, NotADirectoryError):
                if not self.root.is_dir():
                    raise
                raise InputError(f"{key!r} clashes with a key above or below it in {self}") from None

        path = self._path(check_key(key))
        pruned = retry_if_exception_type(FileNotFoundError)  # a deletion removed the folder while it was still empty
        with self._translating_errors():
            make_folders(self.root)
            return Retrying(retry=pruned, stop=stop_after_attempt(_WRITE_ATTEMPTS), reraise=True)(attempt, path)

    def _keys(self, prefix: str, after: str = "") -> Iterator[str]:
        """Yield keys in order, reading only the folders that the caller reaches."""
        children = []
        for child in self._scan(self._path(prefix)):
            segment = child.name.removeprefix("+")
            if _file_name(segment) == child.name and is_key(prefix + segment):
                # With its slash, a folder sorts where the keys inside it do.
                children.append(prefix + segment + ("/" if child.is_dir() else ""))
        for name in sorted(children):
            if not name.endswith("/"):
                if name > after:
                    yield name
            elif name > after or after.startswith(name):
                yield from self._keys(name, after)

    def _remove(self, folder: Path, should_remove: Callable[[Path], bool]) -> None:
        changed = False
        with self._translating_errors():
            for child in self._scan(folder):
                path = Path(child.path)
                with self._ignoring_missing():
                    if child.is_dir(follow_symlinks=False):
                        self._remove(path, should_remove)
                    elif when_not_busy(partial(should_remove, path)):
                        when_not_busy(path.unlink)
                        changed = True
            if changed:
                self._prune(folder)

    def _prune(self, folder: Path) -> None:
        """Remove the folders that a deletion left empty, and make the deletion durable."""
        with suppress(OSError):
            while folder != self.root:
                folder.rmdir()
                folder = folder.parent
        sync_folder(folder)

    def _scan(self, folder: Path) -> list[os.DirEntry[str]]:
        with self._ignoring_missing(), when_not_busy(lambda: os.scandir(folder)) as children:
            return list(children)
        return []

    @contextmanager
    def _ignoring_missing(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            if self.root.is_file():
                raise

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = "a file is in its place" if isinstance(error, FileExistsError) else error.strerror or error
            raise UnavailableError(
                f"Cannot use the store in {self}: {cause}. Check the disk, or STEPTRAIN_STORE."
            ) from error


def _file_name(segment: str) -> str:
    return f"+{segment}" if _DEVICE_NAME.fullmatch(segment) else segment


def _is_draft(file: Path) -> bool:
    return file.name.startswith(DRAFT_PREFIX)
