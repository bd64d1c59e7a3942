"""Opens files that may be compressed, limits what they unpack to, and reports damaged downloads."""

import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from steptrain.data.idx import GZIP_MAGIC
from steptrain.errors import DataError

ALWAYS_ALLOWED_BYTES = 2**28
# MNIST as CSV packs 8 to 1, and a gzip bomb 1,000 to 1.
MAX_RATIO = 200


def check_unpacked_size(size: int, packed_size: int, name: str) -> None:
    if size > (limit := max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * packed_size)):
        raise DataError(
            f"{name} unpacks to more than {limit:,} bytes, the limit for a file of its size. "
            "If it really holds that much, save it without compression."
        )


@contextmanager
def reporting_damage(name: str) -> Iterator[None]:
    """Turn read errors into DataError. zipfile raises NotImplementedError for a damaged version number."""
    try:
        yield
    except (gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError) as error:
        raise DataError(f"{name} is damaged or cut short ({error}). Copy or download it again.") from error
    except OSError as error:
        raise DataError(f"{name} cannot be read ({error.strerror or error})") from error


def is_gzipped(path: Path) -> bool:
    """Check the content, because browsers unpack a download and keep its suffix."""
    with reporting_damage(path.name), path.open("rb") as file:
        return file.read(len(GZIP_MAGIC)) == GZIP_MAGIC


@contextmanager
def open_unpacked(path: Path) -> Iterator[IO[bytes]]:
    with reporting_damage(path.name), path.open("rb") as file:
        yield io.BufferedReader(_LimitedGzip(file, path)) if is_gzipped(path) else file


def first_bytes(path: Path, count: int) -> bytes:
    with open_unpacked(path) as file:
        return file.read(count)


class _LimitedGzip(io.RawIOBase):
    """Counts the unpacked bytes, because the size that a gzip file states is modulo 4 GiB and may be false."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._gzip = gzip.GzipFile(fileobj=file)
        self._name = path.name
        self._packed_size = path.stat().st_size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._gzip.readinto(buffer)
        check_unpacked_size(self._gzip.tell(), self._packed_size, self._name)
        return count


def check_download(start: bytes, name: str) -> None:
    """Raise if a file that starts with these bytes is what a failed download leaves."""
    text = start.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        raise DataError(f"{name} is a web page (HTML or XML), not data. Download it again.")
    if text.startswith(b"version https://git-lfs"):
        raise DataError(f"{name} is a Git LFS pointer, not data. Run `git lfs pull`.")
    if not start:
        raise DataError(f"{name} is empty")
