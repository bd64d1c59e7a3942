"""Garbage collection: finding and removing what nothing needs. Each method does as much as fits one request."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from steptrain.errors import DamagedError, NewerFormatError
from steptrain.runs import catalog, checkpoints, lifecycle
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import RunFolder
from steptrain.spec.materials import is_reference
from steptrain.store import KeyInfo, Store
from steptrain.uploads import holds
from steptrain.uploads.chunks import Manifest, Part, read_manifest, store_fetch
from steptrain.uploads.holds import HOLD_SECONDS, STORE_THREADS

_ENDED = ("completed", "failed", "cancelled")
_BATCH_KEYS = 100


class Collected(Part):
    runs: list[str] = []
    chunks: int = 0
    states: int = 0
    leftovers: int = 0
    freed_bytes: int = 0
    recent_chunks: int = 0
    """Chunks that no run refers to, kept because they were uploaded or asked about within a day."""
    warnings: list[str] = []

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: value + getattr(other, name) for name, value in self})


@dataclass(frozen=True)
class Collector:
    store: Store
    older_than_seconds: float
    dry_run: bool
    removal_seconds: float = 10
    """Far inside the time that Azure gives a request, and less than an upload will wait for a sweep."""

    def is_expired(self, run: RunFolder) -> bool:
        transition = lifecycle.current(run)
        return (
            transition is not None
            and transition.state in _ENDED
            and _age_seconds(transition) >= self.older_than_seconds
        )

    def run_bytes(self, run: RunFolder) -> int:
        return sum(entry.size for entry in self.store.entries(run.prefix))

    def clear_leftovers(self, run: RunFolder) -> Collected:
        """What attempts that died in mid-commit left in a run that has ended. A live run's steps see to their own."""
        transition, cutoff = lifecycle.current(run), time.time() - HOLD_SECONDS
        if transition is None or transition.state not in _ENDED:
            return Collected()
        payloads, named = self.store.entries(f"{run.prefix}payloads/"), set(checkpoints.stored_ids(run))
        unnamed = [entry for entry in payloads if _name(entry).partition(".")[0] not in named]
        leftovers = [entry for entry in unnamed if entry.modified < cutoff]
        if not self.dry_run:
            checkpoints.sweep(run, cutoff)
        return Collected(leftovers=len(leftovers), freed_bytes=sum(entry.size for entry in leftovers))

    def clear_states(self) -> tuple[Collected, bool]:
        """States of activities that were called outside a run. Also returns whether that was all of them."""
        cutoff = time.time() - max(self.older_than_seconds, HOLD_SECONDS)
        old = [entry for entry in self.store.entries("states/") if entry.modified < cutoff]
        removed = self._remove(old)
        self._clear_drafts("states/")
        return Collected(states=len(removed), freed_bytes=sum(entry.size for entry in removed)), len(removed) == len(
            old
        )

    def clear_uploads(self) -> tuple[Collected, bool]:
        """Chunks that no run refers to and nobody holds. Also returns whether that was all of them."""
        cutoff, stored = time.time() - HOLD_SECONDS, self.store.entries("uploads/")
        if not stored:
            return Collected(), True
        try:
            needed = self._chunks_of(self._references())
        except (DamagedError, NewerFormatError) as error:
            why = f"No uploads were removed, because what some run needs is unknown: {error.message}"
            return Collected(warnings=[why]), True
        unneeded = [entry for entry in stored if _name(entry) not in needed]
        with nullcontext() if self.dry_run else holds.sweeping(self.store):
            held = holds.held_since(self.store, cutoff)
            held |= self._chunks_of(set(filter(is_reference, held)), known_whole=False)
            doomed = [entry for entry in unneeded if entry.modified < cutoff and _name(entry) not in held]
            removed = self._remove(doomed)
        self._clear_drafts("uploads/")
        collected = Collected(chunks=len(removed), freed_bytes=sum(entry.size for entry in removed))
        if len(removed) < len(doomed):
            return collected, False
        return collected + Collected(recent_chunks=len(unneeded) - len(doomed)), True

    def clear_holds(self) -> bool:
        lapsed = holds.lapsed(self.store)
        return len(self._remove(lapsed)) == len(lapsed)

    def _references(self) -> set[str]:
        keys = [entry.key for entry in self.store.entries("index/")]
        with ThreadPoolExecutor(STORE_THREADS) as pool:
            return set().union(*pool.map(lambda key: set(self._references_of(key)), keys))

    def _references_of(self, index_key: str) -> Iterator[str]:
        """By its folder, which also finds a run that is not yet published or whose claim on its id is damaged."""
        if len(parts := index_key.split(".")) != 3:
            return
        run = RunFolder(self.store, parts[1])
        record = catalog.listed(self.store, index_key)
        try:
            if self.dry_run and record is not None and self.is_expired(run):
                return
            transitions = [run.read(Transition, f"transitions/{name}") for name in run.names("transitions")]
        except (DamagedError, NewerFormatError) as error:
            raise type(error)(f"run {record.id}: {error.message}" if record else error.message) from None
        specs = [spec for each in transitions if each for spec in (each.spec, each.next_spec) if spec]
        for spec in [*specs, record.spec] if record else specs:
            yield from spec.uploads().values()

    def _chunks_of(self, references: set[str], *, known_whole: bool = True) -> set[str]:
        def chunks(reference: str) -> list[str]:
            own = reference.removeprefix("sha256:")
            try:
                return [own, *read_manifest(Manifest, reference, store_fetch(self.store)).chunks]
            except (DamagedError, NewerFormatError):
                if known_whole:
                    raise
                return [own]  # anyone can ask for a run on an upload that does not exist

        with ThreadPoolExecutor(STORE_THREADS) as pool:
            return set().union(*pool.map(chunks, references))

    def _remove(self, entries: list[KeyInfo]) -> list[KeyInfo]:
        if self.dry_run:
            return entries
        deadline = time.monotonic() + self.removal_seconds
        with ThreadPoolExecutor(STORE_THREADS) as pool:
            for end in range(_BATCH_KEYS, len(entries) + _BATCH_KEYS, _BATCH_KEYS):
                list(pool.map(self.store.delete, (entry.key for entry in entries[end - _BATCH_KEYS : end])))
                if time.monotonic() > deadline:
                    return entries[:end]
        return entries

    def _clear_drafts(self, prefix: str) -> None:
        if not self.dry_run:
            self.store.sweep(prefix, time.time() - HOLD_SECONDS)


def _age_seconds(transition: Transition) -> float:
    return max(0, time.time() - datetime.fromisoformat(transition.at).timestamp())


def _name(entry: KeyInfo) -> str:
    return entry.key.rpartition("/")[2]
