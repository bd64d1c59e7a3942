"""Records: typed JSON in the store, with a format version and a checksum."""

import functools
import hashlib
import json
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TypeVar

from pydantic import BaseModel, ConfigDict

from steptrain.errors import DamagedError, NewerFormatError
from steptrain.store import KeyInfo, Store

FORMAT = 2
"""The latest that this release reads."""
# Concurrent store calls. Each is a round trip to Blob Storage.
READERS = 16


class Record(BaseModel):
    """Unknown keys are ignored and new keys need defaults, so releases can share a store within a format."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="null")

    def stored_format(self) -> int:
        """The earliest format whose readers understand it."""
        return 1


Kind = TypeVar("Kind", bound=Record)
In = TypeVar("In")
Out = TypeVar("Out")


@dataclass(frozen=True)
class RunFolder:
    """The part of a store that belongs to one run. A reused id has another nonce, so it shares nothing."""

    store: Store
    nonce: str
    appended: dict[str, int] = field(default_factory=dict, compare=False)
    """For each journal, the number of the last record that was appended through this object."""

    @property
    def prefix(self) -> str:
        return f"runs/{self.nonce}/"

    @property
    def announcements(self) -> str:
        """Where transitions are announced: outside the run's folder, so that one listing covers all runs."""
        return f"changes/{self.nonce}/"

    def key(self, name: str) -> str:
        return f"{self.prefix}{name}.json"

    def clear(self) -> None:
        self.store.clear(self.announcements)  # first, or the transitions would look lost
        self.store.clear(self.prefix)

    def names(self, folder: str) -> list[str]:
        """The names of the records in a folder, in order."""
        return list(self.listed(folder))

    def listed(self, folder: str) -> dict[str, KeyInfo]:
        """The records in a folder, by name and in order."""
        prefix = f"{self.prefix}{folder}/"
        records = (entry for entry in self.store.entries(prefix) if entry.key.endswith(".json"))
        return {entry.key[len(prefix) : -len(".json")]: entry for entry in records}

    def read_listed(self, kind: type[Kind], entry: KeyInfo) -> Kind | None:
        """Read a record that never changes. The store is asked again only if its size or its time has."""
        try:
            return _unseal(kind, entry.key, _intact_bytes(self.store, entry))
        except FileNotFoundError:
            return None

    def read(self, kind: type[Kind], name: str) -> Kind | None:
        return read_record(self.store, kind, self.key(name))

    def read_intact(self, kind: type[Kind], name: str) -> Kind | None:
        """Read a record that the run can do without. A damaged one counts as missing."""
        try:
            return self.read(kind, name)
        except DamagedError:
            return None

    def write(self, name: str, record: Record) -> None:
        self.store.write(self.key(name), seal(record))

    def create(self, name: str, record: Record) -> bool:
        return self.store.create(self.key(name), seal(record))

    def write_once(self, name: str, record: Record) -> None:
        """Write a record that can be derived again. The first one stays, unless it is damaged."""
        if not self.create(name, record) and self.read_intact(type(record), name) is None:
            self.write(name, record)


def in_parallel(function: Callable[[In], Out], items: Iterable[In], threads: int = READERS) -> list[Out]:
    """Map a function that calls the store over `items`, keeping their order."""
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def together(first: Callable[[], In], second: Callable[[], Out]) -> tuple[In, Out]:
    """Make two independent calls to the store at once."""
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(second)
        return first(), other.result()


def timestamp(unix_seconds: float | None = None) -> str:
    moment = datetime.fromtimestamp(time.time() if unix_seconds is None else unix_seconds, UTC)
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def seal(record: Record) -> bytes:
    body, version = json.loads(record.model_dump_json()), record.stored_format()
    return _compact({"format": version, "sha256": _checksum(version, body), "record": body})


def read_record(store: Store, kind: type[Kind], key: str) -> Kind | None:
    data = store.read(key)
    return None if data is None else _unseal(kind, key, data)


@functools.lru_cache(maxsize=256)
def _intact_bytes(store: Store, entry: KeyInfo) -> bytes:
    """It raises for a missing or damaged record, so that neither is remembered."""
    if (data := store.read(entry.key)) is None:
        raise FileNotFoundError(entry.key)
    _unseal(Record, entry.key, data)
    return data


def _unseal(kind: type[Kind], key: str, data: bytes) -> Kind:
    try:
        sealed = json.loads(data)
        if sealed["sha256"] != _checksum(sealed["format"], sealed["record"]):
            raise DamagedError(f"{key} is damaged: its checksum does not match")
        if sealed["format"] > FORMAT:
            raise NewerFormatError(
                f"{key} has format {sealed['format']}, and this release reads up to {FORMAT}. Upgrade steptrain"
            )
    except (ValueError, LookupError, TypeError, RecursionError):
        raise DamagedError(f"{key} is damaged: it is cut short, or is not a record") from None
    try:
        return kind.model_validate(sealed["record"])
    except ValueError as error:  # the checksum holds, so these are the bytes that were written
        raise NewerFormatError(f"{key} holds values that this release cannot read. Upgrade steptrain") from error


def _checksum(version: object, body: object) -> str:
    # The version is covered too, so that a flipped bit in it reads as damage and not as a later release.
    return sha256(_compact([version, body]))


def _compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
