"""The frozen end of a model file: chunks that many checkpoints, forks and trials share.

They are held, swept and fetched like an upload's. Their folder is their own, because the first release's `gc` does
not know that checkpoints refer to chunks, and would remove them from `uploads/`.
"""

import hashlib
from collections.abc import Callable, Iterator

from steptrain.errors import DamagedError
from steptrain.runs.checkpoints import Digest, Frozen
from steptrain.runs.records import sha256
from steptrain.store import Store
from steptrain.uploads.chunks import store_fetch

PREFIX = "frozen/"


class LostChunkError(DamagedError):
    def __init__(self, digest: str) -> None:
        super().__init__(f"{key_of(digest)}, which holds frozen weights, is missing or damaged")


def key_of(digest: str) -> str:
    return PREFIX + digest


def stream(store: Store, frozen: Frozen | None, *, cached: bool = True) -> Iterator[bytes]:
    fetch = store_fetch(store, cached=cached, key_of=key_of)
    for digest in frozen.chunks if frozen else ():
        try:
            chunk = fetch(digest)
        except DamagedError:
            raise LostChunkError(digest) from None
        yield chunk


def read_range(store: Store, frozen: Frozen, offset: int, size: int) -> bytes:
    """Read without verifying. The range must be inside."""
    parts = []
    while size:
        number, start = divmod(offset, frozen.chunk_bytes)
        wanted = min(size, frozen.chunk_bytes - start)
        parts.append(store.read_range(key_of(frozen.chunks[number]), start, wanted) or b"")
        if len(parts[-1]) != wanted:
            raise LostChunkError(frozen.chunks[number])
        offset, size = offset + wanted, size - wanted
    return b"".join(parts)


def absent(store: Store, frozen: Frozen) -> list[str]:
    """The chunks that one listing shows to be missing or cut short."""
    sizes = {entry.key: entry.size for entry in store.entries(PREFIX)}
    return [
        digest
        for number, digest in enumerate(frozen.chunks)
        if sizes.get(key_of(digest)) != min(frozen.chunk_bytes, frozen.size - number * frozen.chunk_bytes)
    ]


def damaged(store: Store, frozen: Frozen, tick: Callable[[], None]) -> list[str]:
    """The chunks that are missing or damaged in the store itself, whatever this machine has kept."""
    found = []
    for digest in dict.fromkeys(frozen.chunks):
        if sha256(store.read(key_of(digest)) or b"") != digest:
            found.append(digest)
        tick()
    return found


def written_again(digests: list[str]) -> str:
    others = f" So were {len(digests) - 1:,} more." if len(digests) > 1 else ""
    return f"{key_of(digests[0])}, which holds frozen weights, was missing or damaged, and is written again.{others}"


def whole_digest(store: Store, payload: Iterator[bytes], frozen: Frozen | None) -> Digest:
    """Of the model file that a download gives. No commit computes it, since it takes all the frozen bytes."""
    digest, size = hashlib.sha256(), 0
    for source in (payload, stream(store, frozen, cached=False)):
        for piece in source:
            digest.update(piece)
            size += len(piece)
    return Digest(size=size, sha256=digest.hexdigest())
