"""Where the outputs of frozen layers are stored, and which runs use them. Any that are lost are computed again."""

from collections import defaultdict

from steptrain.errors import DamagedError, NewerFormatError
from steptrain.runs import lifecycle
from steptrain.runs.records import RunFolder, in_parallel
from steptrain.store import KeyInfo, Store

PREFIX = "features/"


def blocks_prefix(key: str) -> str:
    return f"{PREFIX}{key}/blocks/"


def claim(run: RunFolder, key: str) -> None:
    """Keep this set from garbage collection until the run is completed or deleted."""
    run.store.write(f"{PREFIX}{key}/runs/{run.nonce}", b"")


def stored_bytes(store: Store, key: str) -> int:
    return sum(entry.size for entry in store.entries(blocks_prefix(key)))


def unneeded(store: Store) -> list[KeyInfo]:
    """All of each set that no run can train on again."""
    sets = defaultdict[str, list[KeyInfo]](list)
    for entry in store.entries(PREFIX):
        sets[entry.key.split("/")[1]].append(entry)

    def is_needed(entries: list[KeyInfo]) -> bool:
        nonces = (entry.key.rpartition("/")[2] for entry in entries if "/runs/" in entry.key)
        return any(_may_train(RunFolder(store, nonce)) for nonce in nonces)

    verdicts = zip(sets.values(), in_parallel(is_needed, sets.values()), strict=True)
    return [entry for entries, needed in verdicts if not needed for entry in entries]


def _may_train(run: RunFolder) -> bool:
    try:
        transition = lifecycle.current(run)
    except (DamagedError, NewerFormatError):
        return True
    return transition is not None and transition.state != "completed"
