"""Storing and fetching uploads: a manifest and the chunks that it lists, each under its own SHA-256.

A hold keeps garbage collection away from chunks that no run refers to yet. Whoever will rely on a chunk holds it
first, then waits for the sweeps in progress. A sweep announces itself first, then reads the holds. So either the
sweep sees the hold, or the holder sees what the sweep has left.
"""

import itertools
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Literal, TypeVar

from pydantic import Field

from steptrain.errors import DamagedError, InputError, NewerFormatError, TooLargeError, UnavailableError
from steptrain.runs.records import Record, in_parallel, sha256
from steptrain.store import KeyInfo, Store

FORMAT = 1
CHUNK_BYTES = 8 * 2**20
"""The size of chunk that writers aim for."""
MAX_CHUNK_BYTES = 32 * 2**20

Hash = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]

Fetch = Callable[[str], bytes]
"""The verified bytes that have this hash, from the store or over HTTP."""
Put = Callable[[bytes], str]
"""Take a chunk, and return its hash."""

MAX_ASKED = 64
# Each holds a whole chunk in memory.
_READERS = 4

HOLD_SECONDS = 24 * 3600

_HOLDS = "holds/"
_SWEEPS = "sweeps/"
# Longer than an HTTP function may take, so a sweep that was announced this long ago has died.
_DEAD_SWEEP_SECONDS = 300
_MAX_WAIT_SECONDS = 20


class Manifest(Record):
    format: int = FORMAT
    kind: Literal["files", "data"]
    chunks: list[Hash]
    """Every chunk that the upload needs. Admission and garbage collection look at nothing else."""

    def put(self, put: Put) -> str:
        """Write the manifest, after its chunks. Returns the reference that a spec holds."""
        return f"sha256:{put(self.model_dump_json().encode())}"


Kind = TypeVar("Kind", bound=Manifest)


def chunk_key(digest: str) -> str:
    return f"uploads/{digest[:2]}/{digest}"


def store_fetch(store: Store, *, cached: bool = True, key_of: Callable[[str], str] = chunk_key) -> Fetch:
    """Chunks of a remote store are kept on this machine's disk. To learn what the store holds, turn `cached` off."""

    def fetch(digest: str) -> bytes:
        data = store.read(key_of(digest))
        if data is None or sha256(data) != digest:
            state = "missing from" if data is None else "damaged in"
            raise DamagedError(f"the upload {digest[:12]} is {state} the store. Upload the same files again")
        return data

    if not (cached and store.is_remote):
        return fetch
    from steptrain.uploads.cache import ChunkCache  # its lock loads asyncio, which the command line does without

    cache = ChunkCache(str(store))

    def fetch_once(digest: str) -> bytes:
        if (data := cache.get(digest)) is None:
            cache.put(digest, data := fetch(digest))
        return data

    return fetch_once


def read_manifest(kind: type[Kind], reference: str, fetch: Fetch) -> Kind:
    data = fetch(reference.removeprefix("sha256:"))
    try:
        if Manifest.model_validate_json(data).format > FORMAT:
            raise NewerFormatError(f"the upload {reference[:19]} was packed by a later release. Upgrade steptrain")
        return kind.model_validate_json(data)
    except ValueError:
        raise DamagedError(f"{reference[:19]} is not an upload of the kind that belongs here") from None


def check_hash(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", text):
        raise InputError(f"{text[:80]!r} is not a SHA-256 in lower-case hexadecimal", field="hash")
    return text


def missing_chunks(store: Store, digests: Sequence[str]) -> list[str]:
    """List the chunks that must be sent. The stored bytes are read, so that a damaged chunk is sent again."""

    def is_missing(digest: str) -> bool:
        data = store.read(chunk_key(digest))
        return data is None or sha256(data) != digest

    distinct = list(dict.fromkeys(digests))
    hold(store, distinct)
    return list(itertools.compress(distinct, in_parallel(is_missing, distinct, _READERS)))


def receive_chunk(store: Store, digest: str, data: bytes) -> None:
    if len(data) > MAX_CHUNK_BYTES:
        raise TooLargeError(f"the chunk has {len(data):,} bytes; the limit is {MAX_CHUNK_BYTES // 2**20} MiB")
    if (found := sha256(data)) != digest:
        raise InputError(f"the body's SHA-256 is {found}, and not the one in the address", field="hash")
    hold(store, [digest])
    store.write(chunk_key(digest), data)


def hold(store: Store, names: Iterable[str]) -> None:
    """Keep these for a day. A hash holds one chunk; a reference holds a manifest and all that it lists."""
    # Each day has a folder of its own, so an expired hold that is being removed is never one that is being renewed.
    keys = [f"{_HOLDS}{time.time() // HOLD_SECONDS:.0f}/{name.replace(':', '.')}" for name in names]
    in_parallel(lambda key: store.write(key, b""), keys)
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    earlier = _live_sweeps(store)
    while earlier:
        if time.monotonic() > deadline:
            raise UnavailableError("`steptrain gc` is removing uploads just now. Try again in a few minutes")
        time.sleep(0.1)
        earlier &= _live_sweeps(store)


def held_since(store: Store, since: float) -> set[str]:
    entries = store.entries(_HOLDS)
    return {entry.key.rpartition("/")[2].replace(".", ":") for entry in entries if entry.modified >= since}


def expired_holds(store: Store) -> list[KeyInfo]:
    """List the expired holds, and the announcements of sweeps that died."""
    cutoff = time.time() - HOLD_SECONDS
    return [entry for prefix in (_HOLDS, _SWEEPS) for entry in store.entries(prefix) if entry.modified < cutoff]


@contextmanager
def sweeping(store: Store) -> Iterator[None]:
    """Read the holds and remove chunks only inside this block."""
    key = _SWEEPS + secrets.token_hex(8)
    store.write(key, b"")
    try:
        yield
    finally:
        store.delete(key)


def _live_sweeps(store: Store) -> set[str]:
    return {entry.key for entry in store.entries(_SWEEPS) if entry.modified > time.time() - _DEAD_SWEEP_SECONDS}
