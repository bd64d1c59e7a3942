"""Reads IDX, the format of MNIST: a type code, big-endian dimensions, then big-endian values."""

import gzip
import io
import math
import struct
import zlib
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from steptrain.errors import DataError

GZIP_MAGIC = b"\x1f\x8b"
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
# The most that NumPy 1.x allows.
_MAX_DIMENSIONS = 32


def unpack(content: bytes, source: str, max_bytes: int) -> bytes:
    """Decompress the content if it is gzipped. The suffix is unreliable: browsers unpack a file and keep it."""
    if content.startswith(GZIP_MAGIC):
        try:
            with gzip.GzipFile(fileobj=io.BytesIO(content)) as file:
                content = file.read(max_bytes + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise DataError(f"{source} is a damaged gzip file ({error})") from error
    if len(content) > max_bytes:
        raise DataError(f"{source} holds more than {max_bytes:,} bytes")
    return content


def starts_as_idx(content: bytes) -> bool:
    return len(content) >= 4 and content[:2] == b"\0\0" and content[2] in _DTYPES


def read_header(file: IO[bytes], source: str) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """Return type and shape, and leave the file at the first value."""
    magic = file.read(4)
    if not starts_as_idx(magic):
        raise DataError(f"{source} is not an IDX file")
    rank = magic[3]
    if not 1 <= rank <= _MAX_DIMENSIONS or len(sizes := file.read(4 * rank)) < 4 * rank:
        raise DataError(f"{source} has a damaged IDX header")
    shape = struct.unpack(f">{rank}I", sizes)
    if 0 in shape:
        raise DataError(f"{source} holds no values: its shape is {list(shape)}")
    return np.dtype(_DTYPES[magic[2]]), shape


def parse_idx(content: bytes, source: str) -> NDArray[Any]:
    """Return a writable array in this machine's byte order. `source` names the content in errors."""
    file = io.BytesIO(content)
    dtype, shape = read_header(file, source)
    header_bytes = file.tell()
    expected_bytes = header_bytes + math.prod(shape) * dtype.itemsize
    if len(content) != expected_bytes:
        raise DataError(f"{source} holds {len(content):,} bytes, but its shape {list(shape)} needs {expected_bytes:,}")
    return np.frombuffer(content, dtype, offset=header_bytes).reshape(shape).astype(dtype.newbyteorder("="))
