"""Loads a built-in data set: finds its files on disk, or downloads them once. Only verified bytes are used."""

import hashlib
import io
import math
import os
import re
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from pathlib import Path, PurePosixPath

import numpy as np
from filelock import FileLock, Timeout
from tenacity import Retrying, retry_if_exception_type

from steptrain.data.builtin import catalog
from steptrain.data.builtin.catalog import CIFAR_ARCHIVE, FILE_NAMES, PUBLISHED, Dataset, Published, Split
from steptrain.data.builtin.download import InterruptedDownloadError, OfflineError, OnBytes, download, public_url
from steptrain.data.idx import parse_idx, unpack
from steptrain.data.packed import Form, Label
from steptrain.errors import DataError, SettingError
from steptrain.spec.materials import BUILTIN_DATA
from steptrain.system.files import DRAFT_PREFIX, create_file, make_folders

_BASE_URL = re.compile(r"https?://(?:[^\s/@\[\]]+@)?(?:[\w.-]+|\[[0-9a-f:]+\])(?::\d+)?(?:/[^\s?#]*)?", re.I)
# A machine that is offline should say so within seconds, which a step's retries would stretch to minutes.
OFFLINE_DELAYS_SECONDS = (1.0, 2.0, 4.0)
_LOCK_POLL_SECONDS = 0.5
_UNPACKED_FOLDERS = {"cifar-10-batches-bin", "cifar-10-binary"}
_PICKLED_COPIES = {"cifar-10-batches-py", "cifar-10-python.tar.gz"}


def load_builtin(
    name: str, data_dir: Path, on_progress: OnBytes = lambda: None, *, mirror: str | None = None
) -> Dataset:
    """Load a data set from `data_dir`, first downloading what is missing there.

    `on_progress` is called as bytes arrive, and while another process downloads them. An exception from it
    ends the download. `mirror` replaces the public mirrors, and holds files at <mirror>/<name>/<file>.
    The DataError for missing data is an UnavailableError too, if a later try may succeed.
    """
    if name == "mnist-sample":
        return _assemble(_read_sample, catalog.DIGITS)
    dataset = _published(name)
    if mirror and not _BASE_URL.fullmatch(mirror):
        setting = "STEPTRAIN_DATA_MIRROR"
        raise SettingError(f"{setting} must be an http:// or https:// URL with no query.", field=setting)
    mirrors = [f"{mirror.rstrip('/')}/{name}"] if mirror else dataset.mirrors
    if name == "cifar10":
        return CifarFiles(dataset, data_dir, mirrors, on_progress).load()
    return _assemble(PublishedFiles(dataset, data_dir, mirrors, on_progress).read, dataset.classes)


def builtin_form(name: str) -> Form:
    """Return the form of a built-in data set's samples, without reading any file."""
    dataset = _published("mnist" if name == "mnist-sample" else name)
    classes: list[Label] = [int(label) if label.isdecimal() else label for label in dataset.classes]
    return Form(kind="image", shape=list(dataset.shape), dtype="uint8", classes=classes)


def _published(name: str) -> Published:
    if name not in PUBLISHED:
        raise DataError(f"{name!r} is not a built-in data set. Choose one of {', '.join(BUILTIN_DATA)}.", field="data")
    return PUBLISHED[name]


def _read_sample(name: str) -> bytes:
    file = resources.files("steptrain.data.builtin") / "mnist_sample" / f"{name}.gz"
    return unpack(file.read_bytes(), str(file), catalog.MAX_FILE_BYTES)


def _assemble(read: Callable[[str], bytes], classes: tuple[str, ...]) -> Dataset:
    train_images, train_labels, test_images, test_labels = (parse_idx(read(name), name) for name in FILE_NAMES)
    return Dataset(
        train=Split(np.expand_dims(train_images, 1), train_labels.astype(np.int64)),
        test=Split(np.expand_dims(test_images, 1), test_labels.astype(np.int64)),
        classes=classes,
    )


class PublishedFiles:
    """Gets the four IDX files of MNIST or Fashion-MNIST, and keeps every failure for the error message."""

    _suffix = ".gz"
    _max_bytes = catalog.MAX_FILE_BYTES
    _fix = "Put its four IDX files in that folder"

    def __init__(self, dataset: Published, data_dir: Path, mirrors: Sequence[str], on_progress: OnBytes) -> None:
        self._dataset = dataset
        self._data_dir = data_dir.absolute()
        self._mirrors = list(mirrors)
        self._on_progress = on_progress
        self._rejected: set[Path] = set()
        self._problems: list[str] = []
        self._failed_mirrors: dict[str, DataError] = {}

    def read(self, name: str) -> bytes:
        """Return one file, unpacked."""
        if content := self._find(name):
            return content
        folder = self._writable_folder(name)
        lock = FileLock(folder / ".download.lock")
        until_free = Retrying(retry=retry_if_exception_type(Timeout), before_sleep=lambda _: self._on_progress())
        try:
            until_free(_acquire, lock)
            # The previous holder of the lock may have downloaded it.
            return self._find(name) or self._download(name, folder)
        finally:
            lock.release()

    def _inner_folders(self, own: list[Path]) -> list[Path]:
        return [child for folder in own for child in children_named(folder, {"raw"})]

    def _find(self, name: str) -> bytes | None:
        for path in self._candidates(name):
            if path in self._rejected:
                continue
            try:
                with path.open("rb") as file:
                    return self._verified(name, file.read(self._max_bytes + 1), str(path))
            except OSError as error:
                self._problems.append(f"{path} cannot be read ({error.strerror})")
            except DataError as error:
                self._problems.append(error.message)
            self._rejected.add(path)
        return None

    def _candidates(self, name: str) -> Iterator[Path]:
        for path in self._entries({name}):
            # Some archives unpack each file into a folder of the same name.
            yield from children_named(path, {name}) if path.is_dir() else [path]

    def _entries(self, names: set[str]) -> Iterator[Path]:
        own = children_named(self._data_dir, {self._dataset.name, self._dataset.torchvision_folder})
        cache = self._cache_folder(create=False)
        for folder in [*own, *self._inner_folders(own), self._data_dir, *([cache] if cache else [])]:
            yield from children_named(folder, names)

    def _verified(self, name: str, packed: bytes, source: str) -> bytes:
        content = unpack(packed, source, self._max_bytes)
        sha256 = hashlib.sha256(content).hexdigest()
        if sha256 == self._dataset.sha256[FILE_NAMES.index(name)]:
            return content
        for other in PUBLISHED.values():
            if other.name != self._dataset.name and sha256 in other.sha256:
                raise DataError(f"{source} belongs to {other.name}")
        raise DataError(f"{source} is damaged, or is another file: its SHA-256 is wrong")

    def _writable_folder(self, name: str) -> Path:
        folder = self._data_dir / self._dataset.name
        if (target := folder / (name + self._suffix)) in self._rejected:
            raise self._failure(f"Move {target} away, so that it can be downloaded again")
        if _can_write(folder):
            return folder
        if (cache := self._cache_folder(create=True)) and _can_write(cache):
            return cache
        self._problems.append("neither that folder nor the temporary folder can be written to")
        raise self._failure()

    def _cache_folder(self, *, create: bool) -> Path | None:
        """Return this user's cache in the shared temporary folder, or None if another user owns that path."""
        user = 0 if sys.platform == "win32" else os.getuid()
        try:
            root = Path(tempfile.gettempdir(), f"steptrain-data-{user}")
            if create:
                root.mkdir(mode=0o700, exist_ok=True)
            return root / self._dataset.name if root.lstat().st_uid == user else None
        except OSError:
            return None

    def _download(self, name: str, folder: Path) -> bytes:
        file_name = name + self._suffix
        for mirror in self._mirrors_to_try():
            url = f"{mirror}/{file_name}"
            try:
                packed = download(url, self._max_bytes, self._on_progress)
                content = self._verified(name, packed, public_url(url))
            except DataError as error:
                self._failed_mirrors[mirror] = error
                continue
            self._failed_mirrors.pop(mirror, None)
            try:
                create_file(folder / file_name, packed, folder / ".create.lock")
            except OSError as error:
                self._problems.append(f"{file_name} cannot be saved in {folder} ({error.strerror})")
                raise self._failure() from None
            return content
        raise self._failure(kind=InterruptedDownloadError if self._failed_with(InterruptedDownloadError) else DataError)

    def _mirrors_to_try(self) -> Iterator[str]:
        # A mirror that failed is skipped for the other files too, since each would cost a timeout.
        yield from [mirror for mirror in self._mirrors if mirror not in self._failed_mirrors]
        for delay in OFFLINE_DELAYS_SECONDS:
            if self._failed_with(InterruptedDownloadError) or not (unreached := self._failed_with(OfflineError)):
                return
            time.sleep(delay)
            self._on_progress()
            yield from unreached

    def _failed_with(self, kind: type[DataError]) -> list[str]:
        return [mirror for mirror, error in self._failed_mirrors.items() if isinstance(error, kind)]

    def _failure(self, fix: str | None = None, kind: type[DataError] = DataError) -> DataError:
        of_mirrors = (error.message for error in self._failed_mirrors.values())
        problems = "".join(f"\n  {problem}" for problem in (*self._problems, *of_mirrors))
        return kind(
            f"No usable copy of {self._dataset.name} is in {self._data_dir}, and none could be downloaded:"
            f"{problems}\n{fix or self._fix}, or set STEPTRAIN_DATA_DIR to a folder that has the data. "
            "The data set mnist-sample is built in and needs no network.",
            field="data",
        )


def children_named(folder: Path, names: set[str]) -> list[Path]:
    """List the children that have one of the names, whatever their case, separators and .gz suffix."""
    try:
        children = sorted(folder.iterdir())
    except OSError:
        return []
    wanted = {_plain(name) for name in names}
    return [path for path in children if _plain(path.name) in wanted]


def _acquire(lock: FileLock) -> None:
    try:
        lock.acquire(timeout=_LOCK_POLL_SECONDS)
    except Timeout:  # an OSError too
        raise
    except (OSError, NotImplementedError):
        pass  # the lock only saves bandwidth, so a file system that has no locks goes without


def _plain(name: str) -> str:
    return re.sub(r"[._]", "-", name.lower().removesuffix(".gz"))


def _can_write(folder: Path) -> bool:
    """Try a write, because permission bits do not show a read-only mount, such as an app's folder on Azure."""
    try:
        make_folders(folder)
        with tempfile.TemporaryFile(dir=folder, prefix=DRAFT_PREFIX):
            return True
    except OSError:
        return False


class CifarFiles(PublishedFiles):
    """Gets and reads CIFAR-10's binary version, in which a record is a label byte and then three colour planes."""

    _suffix = ""
    _max_bytes = catalog.MAX_CIFAR_BYTES
    _fix = f"Put {CIFAR_ARCHIVE}, or the folder that it unpacks to, in that folder"

    def load(self) -> Dataset:
        self._problems += [
            f"{path} is the Python version, which is never opened because a pickle can run code"
            for path in self._entries(_PICKLED_COPIES)
        ]
        *train, test = self._unpacked_batches() or _batches_in(self.read(CIFAR_ARCHIVE))
        return Dataset(train=self._split(train), test=self._split([test]), classes=self._dataset.classes)

    def _unpacked_batches(self) -> list[bytes] | None:
        found = {name: self._find(name) for name in catalog.CIFAR_BATCH_SHA1}
        missing = [name for name, batch in found.items() if batch is None]
        if 0 < len(missing) < len(found):
            self._problems.append(f"the unpacked copy has no good {', '.join(missing)}")
        return None if missing else [batch for batch in found.values() if batch]

    def _split(self, batches: list[bytes]) -> Split:
        shape = self._dataset.shape
        records = [np.frombuffer(batch, np.uint8).reshape(-1, 1 + math.prod(shape)) for batch in batches]
        pixels = np.concatenate([part[:, 1:] for part in records])
        return Split(pixels.reshape(-1, *shape), np.concatenate([part[:, 0] for part in records]).astype(np.int64))

    def _inner_folders(self, own: list[Path]) -> list[Path]:
        # Windows unpacks the archive's folder into one that is named after the archive.
        outer = [child for folder in (*own, self._data_dir) for child in children_named(folder, _UNPACKED_FOLDERS)]
        return [*outer, *(child for folder in outer for child in children_named(folder, _UNPACKED_FOLDERS))]

    def _verified(self, name: str, packed: bytes, source: str) -> bytes:
        if name == CIFAR_ARCHIVE:
            good = hashlib.sha256(packed).hexdigest() in self._dataset.sha256
        else:
            good = hashlib.sha1(packed, usedforsecurity=False).hexdigest() == catalog.CIFAR_BATCH_SHA1[name]
        if not good:
            raise DataError(f"{source} is damaged, or is another file: its checksum is wrong")
        return packed


def _batches_in(verified_archive: bytes) -> list[bytes]:
    """Read all batches in one pass over the archive, without extracting anything to disk."""
    with tarfile.open(fileobj=io.BytesIO(verified_archive)) as archive:
        files = {PurePosixPath(item.name).name: file.read() for item in archive if (file := archive.extractfile(item))}
    return [files[name] for name in catalog.CIFAR_BATCH_SHA1]
