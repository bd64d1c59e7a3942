"""An array in an IDX, npy or npz file, read a block of samples at a time."""

import hashlib
import io
import math
import tokenize
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from steptrain.data import idx, unpacking
from steptrain.data.names import is_hidden
from steptrain.errors import DataError

Opener = Callable[[], AbstractContextManager[IO[bytes]]]

MAX_SAMPLE_VALUES = 2**26
MAX_COLUMN_MAJOR_BYTES = 2**31
_BLOCK_BYTES = 2**22


@dataclass(frozen=True)
class StoredArray:
    file: str
    key: str
    """Its name within an npz file, else empty."""
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    column_major: bool
    opener: Opener
    header_bytes: int

    @property
    def name(self) -> str:
        return f"{self.file} {self.key}".rstrip()

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def blocks(self) -> Iterator[NDArray[Any]]:
        """Yield the samples in order, a few megabytes at a time."""
        self._check_readable()
        count, *sample_shape = self.shape
        sample_bytes = self.size_bytes // count
        step = max(1, _BLOCK_BYTES // sample_bytes)
        with self.opener() as file:
            file.read(self.header_bytes)
            if self.column_major:
                whole = self._take(file, self.size_bytes).reshape(self.shape, order="F")
                yield from (whole[start : start + step] for start in range(0, count, step))
            else:
                for start in range(0, count, step):
                    yield self._take(file, min(step, count - start) * sample_bytes).reshape(-1, *sample_shape)
            # Reading to the end also makes gzip and zip check their checksums.
            if file.read(1):
                raise DataError(f"{self.name} holds more than its shape {list(self.shape)} needs, so it is damaged")

    def digest(self) -> bytes:
        digest = hashlib.sha256(f"{self.dtype}{self.shape}".encode())
        for block in self.blocks():
            digest.update(block.tobytes())
        return digest.digest()

    def _check_readable(self) -> None:
        if self.dtype.hasobject:
            raise DataError(
                f"{self.name} holds Python objects, which are never loaded because a pickle can run code. "
                "Save it as numbers or text, such as array.astype('float32') or array.astype(str)."
            )
        if not self.shape or self.size_bytes == 0:
            raise DataError(f"{self.name} holds no samples: its shape is {list(self.shape)}")
        if math.prod(self.shape[1:]) > MAX_SAMPLE_VALUES:
            raise DataError(f"{self.name} has samples of more than {MAX_SAMPLE_VALUES:,} values: {list(self.shape)}")
        if self.column_major and self.size_bytes > MAX_COLUMN_MAJOR_BYTES:
            raise DataError(
                f"{self.name} is in Fortran order, which is read only up to {MAX_COLUMN_MAJOR_BYTES:,} bytes. "
                "Save numpy.ascontiguousarray(array) instead."
            )

    def _take(self, file: IO[bytes], size: int) -> NDArray[Any]:
        if len(content := file.read(size)) < size:
            raise _cut_short(self)
        return np.frombuffer(content, self.dtype)


def stored_arrays(path: Path, name: str) -> list[StoredArray]:
    """List a file's arrays, reading only their headers. The content decides the format."""
    start, opener = unpacking.first_bytes(path, 512), partial(unpacking.open_unpacked, path)
    if start.startswith(b"PK"):
        return _npz_arrays(path, name)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        array = _npy_array(opener, name, "")
    elif idx.starts_as_idx(start):
        with unpacking.open_unpacked(path) as file:
            dtype, shape = idx.read_header(file, name)
        array = StoredArray(name, "", dtype, shape, False, opener, 4 + 4 * len(shape))
    else:
        unpacking.check_download(start, name)
        raise DataError(f"{name} is not an IDX, npz or npy file")
    if unpacking.is_gzipped(path):
        unpacking.check_unpacked_size(array.size_bytes, path.stat().st_size, name)
    elif not array.dtype.hasobject and array.header_bytes + array.size_bytes > path.stat().st_size:
        raise _cut_short(array)
    return [array]


def _cut_short(array: StoredArray) -> DataError:
    return DataError(
        f"{array.name} is cut short: its shape {list(array.shape)} needs {array.size_bytes:,} bytes. "
        "Copy or download it again."
    )


def _npz_arrays(path: Path, name: str) -> list[StoredArray]:
    with unpacking.reporting_damage(name), zipfile.ZipFile(path) as archive:
        visible = (member for member in archive.namelist() if not any(map(is_hidden, member.split("/"))))
        members = [member for member in visible if member.endswith(".npy")]
    arrays = [_npy_array(partial(_open_member, path, member), name, member.removesuffix(".npy")) for member in members]
    if not arrays:
        raise DataError(f"{name} holds no NumPy arrays")
    unpacking.check_unpacked_size(sum(array.size_bytes for array in arrays), path.stat().st_size, name)
    return arrays


@contextmanager
def _open_member(path: Path, member: str) -> Iterator[IO[bytes]]:
    with unpacking.reporting_damage(path.name), zipfile.ZipFile(path) as archive:
        try:
            file = archive.open(member)
        except RuntimeError as error:
            raise DataError(f"{path.name} is encrypted, or packed in a way that NumPy does not use") from error
        with file:
            yield file


def _npy_array(opener: Opener, file_name: str, key: str) -> StoredArray:
    with opener() as file:
        # A header states its own length, so it is parsed from a bounded copy.
        start = io.BytesIO(file.read(2**14))
    try:
        major, _ = np.lib.format.read_magic(start)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, column_major, dtype = read_header(start)
        if min(shape, default=0) < 0:
            raise ValueError("negative size")
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise DataError(f"{file_name} has a damaged array header. Copy or download it again.") from error
    return StoredArray(file_name, key, dtype, shape, column_major, opener, start.tell())
