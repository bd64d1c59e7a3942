"""The interface of a store, and the rules for keys, prefixes and cursors that all stores share."""

import base64
import re
import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass

from steptrain.errors import InputError

# Lower case only, so that a store means the same on a case-insensitive disk. No segment starts or ends
# with a dot, which rules out "..", and leaves hidden names to the stores themselves.
_SEGMENT = r"[a-z0-9_-](?:[a-z0-9_.-]{0,198}[a-z0-9_-])?"
_KEY = re.compile(rf"{_SEGMENT}(?:/{_SEGMENT}){{0,7}}")


@dataclass(frozen=True)
class KeyInfo:
    key: str
    size: int
    modified: float
    """Seconds since the Unix epoch."""


@dataclass(frozen=True)
class Page:
    keys: list[str]
    cursor: str | None
    """Opaque. None on the last page."""


class Store(ABC):
    """Bytes under keys, shared by threads, processes and machines.

    A write is atomic, and durable once it returns: after a crash a reader sees the old bytes or the new.
    A prefix is a key followed by "/". Every method raises UnavailableError, within seconds and naming the
    store and the cause, when the store cannot be reached or is full, and InputError for a malformed key.
    """

    is_remote = False
    """True if it is reached over a network, so that a copy on this machine's disk is worth keeping."""

    @abstractmethod
    def read(self, key: str) -> bytes | None:
        """Return the bytes, or None if the key is absent."""

    @abstractmethod
    def read_range(self, key: str, offset: int, size: int) -> bytes | None:
        """Like `read`, but fetch only `size` bytes (1 or more) from `offset`: fewer, or none, at the end."""

    @abstractmethod
    def write(self, key: str, data: bytes) -> None:
        """Create or replace."""

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Write only if the key is absent. Of racing callers with different bytes, exactly one gets True."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove the key. An absent key is no error."""

    @abstractmethod
    def entries(self, prefix: str) -> list[KeyInfo]:
        """List everything under the prefix, at any depth, in key order."""

    def page(self, prefix: str, limit: int, cursor: str | None = None) -> Page:
        """List up to `limit` keys under the prefix, in key order. A bad cursor raises InputError."""
        check_prefix(prefix)
        if limit < 1:
            raise InputError(f"limit must be at least 1, not {limit}", field="limit")
        keys, position = self._page(prefix, limit, None if cursor is None else _decode_cursor(prefix, cursor))
        return Page(keys, _encode_cursor(prefix, position) if position else None)

    @abstractmethod
    def _page(self, prefix: str, limit: int, position: str | None) -> tuple[list[str], str | None]:
        """List keys from a position that this method returned. Return them, and the next position if there is one."""

    @abstractmethod
    def clear(self, prefix: str) -> None:
        """Remove everything under the prefix."""

    @abstractmethod
    def sweep(self, prefix: str, older_than: float) -> None:
        """Remove what unfinished writes left under the prefix before that time. Keys are not touched."""


def is_key(name: str) -> bool:
    """Whether `name` is a valid key. False for what other programs leave in a store, such as .DS_Store."""
    return _KEY.fullmatch(name) is not None


def check_key(key: str) -> str:
    if not is_key(key):
        raise InputError(f"{key[:80]!r} is not a store key")
    return key


def check_prefix(prefix: str) -> str:
    if not prefix.endswith("/"):
        raise InputError(f'{prefix[:80]!r} is not a store prefix: it must end with "/"')
    check_key(prefix[:-1])
    return prefix


def _encode_cursor(prefix: str, position: str) -> str:
    """Wrap a store's position in URL-safe text, with a checksum that ties it to the prefix."""
    checksum = zlib.crc32(f"{prefix}\n{position}".encode()).to_bytes(4)
    return base64.urlsafe_b64encode(checksum + position.encode()).decode().rstrip("=")


def _decode_cursor(prefix: str, cursor: str) -> str:
    try:
        position = base64.urlsafe_b64decode(cursor + "==")[4:].decode()
    except ValueError:
        position = ""
    if not position or _encode_cursor(prefix, position) != cursor:
        raise InputError("cursor is not one that this listing returned; start again without it", field="cursor")
    return position
