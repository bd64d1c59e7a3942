"""A bundle: one file or a folder, byte for byte, as a list of names and a stream cut into chunks."""

import io
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

from pydantic import Field, FiniteFloat, NonNegativeInt

from steptrain.errors import DamagedError, DataError, InputError, TooLargeError
from steptrain.runs.records import Record
from steptrain.spec.materials import MAX_IMAGE_SIDE
from steptrain.uploads.chunks import CHUNK_BYTES, Fetch, Manifest, Put, read_manifest

_Side = Annotated[int, Field(gt=0, le=MAX_IMAGE_SIDE)]

WEIGHTS_FILE = "model.safetensors"
PREPROCESSING_FILE = "preprocessing.json"

# A file of this size gets chunks of its own, which stay the same whatever changes around it.
_ALIGNED_BYTES = 2**20
_MAX_PATH_CHARACTERS = 1000
_UNSAFE_ANYWHERE = re.compile(r"[\x00-\x1f\\\ud800-\udfff]|^[A-Za-z]:")
_UNSAFE_ON_WINDOWS = re.compile(r'[<>:"|?*]|[. ]$|^(?:con|prn|aux|nul|con(?:in|out)\$|(?:com|lpt)\w) *(?:\.|$)', re.I)

Content = Path | bytes


class WeightsPreprocessing(Record):
    """How images were prepared for a bundle's weights: the content of its preprocessing.json."""

    mean: Annotated[list[FiniteFloat], Field(min_length=1)]
    std: Annotated[list[Annotated[FiniteFloat, Field(gt=0)]], Field(min_length=1)]
    image_size: tuple[_Side, _Side]
    crop_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"


@dataclass(frozen=True)
class Limits:
    files: int
    size_bytes: int

    def check(self, files: int, size_bytes: int) -> None:
        if files > self.files:
            raise TooLargeError(f"it has more than {self.files:,} files, which is the limit")
        if size_bytes > self.size_bytes:
            raise TooLargeError(f"it has more than {self.size_bytes // 2**20:,} MiB, which is the limit")


CODE_LIMITS = Limits(files=10_000, size_bytes=100 * 2**20)
FILE_LIMITS = Limits(files=200_000, size_bytes=100 * 2**30)


class Member(Record):
    path: str
    size: NonNegativeInt


class Bundle(Manifest):
    """The chunks, joined in order, are the files, joined in order. Nothing is compressed, and there are no links."""

    kind: Literal["files"] = "files"
    files: list[Member]
    single: bool = False
    """True if the upload is its one file, and not a folder that holds it."""
    left_out: list[str] = []
    """Of a code snapshot: the paths in the project that are uploaded as data, files or weights."""

    @property
    def size_bytes(self) -> int:
        return sum(member.size for member in self.files)

    def check(self, limits: Limits = FILE_LIMITS) -> None:
        """Raise InputError unless it is safe to unpack. Anyone who may upload can write a manifest."""
        limits.check(len(self.files), self.size_bytes)
        check_paths([member.path for member in self.files])
        if self.single and (len(self.files) != 1 or "/" in self.files[0].path):
            raise InputError("it should hold one file and no folder")


def is_safe_path(path: str, *, windows: bool = False) -> bool:
    """Whether the path names a file inside the folder that it is joined to."""
    parts = path.split("/")
    return not (
        len(path) > _MAX_PATH_CHARACTERS
        or _UNSAFE_ANYWHERE.search(path)
        or {"", ".", ".."}.intersection(parts)
        or (windows and any(map(_UNSAFE_ON_WINDOWS.search, parts)))
    )


def check_paths(paths: Iterable[str], *, windows: bool = False) -> None:
    files: set[str] = set()
    folders: set[str] = set()
    where = " on Windows" if windows else ""
    for path in paths:
        if not is_safe_path(path, windows=windows):
            raise InputError(f"{path[:200]!r} cannot be a file's name{where}. Rename it")
        name = path.casefold() if windows else path
        above = [name[: slash.start()] for slash in re.finditer("/", name)]
        if name in files or name in folders or not files.isdisjoint(above):
            raise InputError(f"{path[:200]!r} clashes with another file's name{where}. Rename it")
        files.add(name)
        folders.update(above)


def put_bundle(
    files: Mapping[str, Content],
    put: Put,
    *,
    single: bool = False,
    left_out: Iterable[str] = (),
    on_progress: Callable[[int], None] = lambda size_bytes: None,
) -> str:
    """Pack files, given by their paths inside the bundle, and return the reference.

    It depends on names and bytes alone. At most one chunk is held in memory.
    """
    check_paths(files)
    members, chunks, pending = [], [], bytearray()

    def flush() -> None:
        if pending:
            chunks.append(put(bytes(pending)))
            pending.clear()

    for path, content in sorted(files.items()):
        aligned = size_of(content) >= _ALIGNED_BYTES
        if aligned:
            flush()
        size = 0
        with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as source:
            while piece := source.read(CHUNK_BYTES - len(pending)):
                pending += piece
                size += len(piece)
                on_progress(len(piece))
                if len(pending) == CHUNK_BYTES:
                    flush()
        if aligned:
            flush()
        members.append(Member(path=path, size=size))
    flush()
    return Bundle(chunks=chunks, files=members, single=single, left_out=sorted(left_out)).put(put)


def size_of(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def read_member(bundle: Bundle, path: str, fetch: Fetch) -> bytes | None:
    """Read one file, or return None if the bundle has no such file. All chunks before it are fetched too."""
    if all(member.path != path for member in bundle.files):
        return None
    stream = _Stream(bundle, fetch)
    for member in bundle.files:
        if member.path == path:
            break
        for _ in stream.take(member.size):
            pass
    return b"".join(stream.take(member.size))


def extract(reference: str, fetch: Fetch, target: Path) -> Path:
    """Unpack into the empty folder `target`. Returns the file of a single-file bundle, else the folder."""
    bundle = read_manifest(Bundle, reference, fetch)
    try:
        bundle.check()
        if sys.platform == "win32":
            check_paths((member.path for member in bundle.files), windows=True)
    except InputError as error:
        raise type(error)(f"the upload {reference[:19]} cannot be unpacked: {error.message}") from None
    target.mkdir(parents=True, exist_ok=True)
    if bundle.size_bytes > (free := shutil.disk_usage(target).free):
        raise DataError(
            f"the upload {reference[:19]} unpacks to {bundle.size_bytes / 2**20:,.0f} MiB, "
            f"and the disk of {target} has {free / 2**20:,.0f} MiB free"
        )
    stream = _Stream(bundle, fetch)
    for member in bundle.files:
        with _create(target, member.path) as file:
            file.writelines(stream.take(member.size))
    stream.check_ended()
    return target / bundle.files[0].path if bundle.single else target


def _create(target: Path, path: str) -> BinaryIO:
    file = target.joinpath(*path.split("/"))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        # Only the disk knows which spellings it takes for the same name, so nothing is ever written over.
        return file.open("xb")
    except (FileExistsError, IsADirectoryError, NotADirectoryError):
        raise InputError(f"{path!r} clashes with another file's name on this disk. Rename it") from None


class _Stream:
    def __init__(self, bundle: Bundle, fetch: Fetch) -> None:
        self._chunks = map(fetch, bundle.chunks)
        self._rest = memoryview(b"")

    def take(self, size: int) -> Iterator[memoryview]:
        while size:
            if not self._rest:
                if not (chunk := next(self._chunks, None)):
                    raise DamagedError("the upload holds fewer bytes than its manifest lists. Upload it again")
                self._rest = memoryview(chunk)
            piece, self._rest = self._rest[:size], self._rest[size:]
            size -= len(piece)
            yield piece

    def check_ended(self) -> None:
        if self._rest or next(self._chunks, None) is not None:
            raise DamagedError("the upload holds more bytes than its manifest lists. Upload it again")
