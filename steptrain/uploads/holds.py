"""Keeping garbage collection away from uploads that no run refers to yet.

Whoever is about to rely on a chunk holds it first, then waits for the sweeps that are under way. A sweep
announces itself first, then reads the holds. So either the sweep sees the hold, or the holder sees what the
sweep has left.
"""

import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from steptrain.errors import UnavailableError
from steptrain.runs.records import in_parallel
from steptrain.store import KeyInfo, Store

HOLD_SECONDS = 24 * 3600

_HOLDS = "holds/"
_SWEEPS = "sweeps/"
# Longer than an HTTP function may take, so a sweep that was announced this long ago has died.
_DEAD_SWEEP_SECONDS = 300
_MAX_WAIT_SECONDS = 20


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


def expired(store: Store) -> list[KeyInfo]:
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
