"""Storing, checking and fetching uploads: a manifest and the chunks that it lists, each under its own SHA-256."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from steptrain.errors import DamagedError, InputError, NewerFormatError, TooLargeError
from steptrain.runs.records import in_parallel, sha256
from steptrain.store import Store
from steptrain.uploads.holds import hold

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


class Part(BaseModel):
    model_config = ConfigDict(frozen=True)


class Manifest(Part):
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


def store_fetch(store: Store) -> Fetch:
    def fetch(digest: str) -> bytes:
        data = store.read(chunk_key(digest))
        if data is None or sha256(data) != digest:
            state = "missing from" if data is None else "damaged in"
            raise DamagedError(f"the upload {digest[:12]} is {state} the store. Upload the same files again")
        return data

    return fetch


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
