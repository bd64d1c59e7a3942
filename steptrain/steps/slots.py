"""Which activities hold a slot just now, so that a run which waits for one can be told from a run whose step is lost.

A heartbeat begins only once torch is loaded, and stops while code holds the GIL. A lease covers the whole activity.
This process knows its own leases. Those of longer activities are also kept in the store, for other instances.
"""

import contextlib
import itertools
import secrets
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from steptrain.errors import SteptrainError
from steptrain.settings import Settings, current_settings
from steptrain.store import Store

NO_RUN = ""
_PREFIX = "leases/"
# A shorter activity costs no call to the store.
FIRST_WRITE_SECONDS = 2.0
# The first pauses between writes. While a step has no heartbeat yet, they tell `resume` that it is alive.
_EARLY_RENEWALS_SECONDS = (5.0,) * 12
# A slot that was freed this recently may be about to take the next activity.
_TURNOVER_SECONDS = 1.0
_ABANDONED_SECONDS = 600


@dataclass(frozen=True)
class Lease:
    nonce: str
    """Of the run that the activity works for. NO_RUN for work outside a run."""
    renewed_at: float
    in_this_process: bool = False


_held: dict[str, str] = {}
"""This process's leases: the nonce for each key."""
_before_last_release: tuple[float, list[str]] = 0.0, []


def silence_seconds(settings: Settings) -> float:
    """How long a run may show no life before its step can count as lost.

    By default it is longer than the queues' visibility timeout, after which Durable itself delivers a step again.
    """
    return min(max(10, (settings.function_timeout_seconds or 600) / 2), 90)


@contextlib.contextmanager
def holding(nonce: str = NO_RUN) -> Iterator[None]:
    global _before_last_release
    key, over = f"{_PREFIX}{nonce}-{secrets.token_hex(6)}", threading.Event()
    renewer = threading.Thread(target=_keep_in_store, args=(key, over), name="lease", daemon=True)
    _held[key] = nonce
    renewer.start()
    try:
        yield
    finally:
        over.set()
        renewer.join()
        _before_last_release = time.time(), list(_held.copy().values())
        del _held[key]


def leases(settings: Settings) -> list[Lease]:
    now, own = time.time(), _held.copy()
    found = [Lease(nonce, now, in_this_process=True) for nonce in own.values()]
    for entry in settings.store.entries(_PREFIX):
        if entry.key not in own and entry.modified > now - 1.5 * _renewal_seconds(settings):
            found.append(Lease(entry.key.removeprefix(_PREFIX).partition("-")[0], entry.modified))
    return found


def all_taken(settings: Settings, found: list[Lease], besides: set[str]) -> bool:
    """Whether other runs' activities are enough to fill an instance's slots."""
    released_at, just_now = _before_last_release
    holders = [[lease.nonce for lease in found], just_now if released_at > time.time() - _TURNOVER_SECONDS else []]
    return any(sum(nonce not in besides for nonce in nonces) >= settings.activity_slots for nonces in holders)


def clear_abandoned(store: Store) -> None:
    """Remove the leases of workers that were killed."""
    for entry in store.entries(_PREFIX):
        if entry.modified < time.time() - _ABANDONED_SECONDS:
            store.delete(entry.key)


def _renewal_seconds(settings: Settings) -> float:
    return silence_seconds(settings) / 3


def _keep_in_store(key: str, over: threading.Event) -> None:
    if over.wait(FIRST_WRITE_SECONDS):
        return
    with contextlib.suppress(SteptrainError):  # the activity itself reports a bad setting, or an outage
        settings = current_settings()
        usual = _renewal_seconds(settings)
        for seconds in itertools.chain(_EARLY_RENEWALS_SECONDS, itertools.repeat(usual)):
            with contextlib.suppress(SteptrainError):
                settings.store.write(key, b"")
            if over.wait(min(seconds, usual)):
                break
        settings.store.delete(key)
