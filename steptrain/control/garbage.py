"""Garbage collection: finding and removing what nothing needs. Each method does as much as fits one request."""

import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from steptrain.control.verbs import REMOVAL_SECONDS, lost_checkpoint
from steptrain.errors import DamagedError, NewerFormatError
from steptrain.runs import catalog, checkpoints, features, heartbeat, lifecycle
from steptrain.runs.catalog import IndexEntry, RunRecord
from steptrain.runs.records import Record, RunFolder, in_parallel
from steptrain.search.trial_runs import all_trials
from steptrain.spec.materials import is_reference
from steptrain.store import KeyInfo, Store
from steptrain.uploads import chunks, frozen
from steptrain.uploads.chunks import HOLD_SECONDS, Manifest, read_manifest, store_fetch

_REPAIR = "Run `steptrain doctor --repair`"
_ENDED = ("completed", "failed", "cancelled")
_BATCH_KEYS = 100


class Collected(Record):
    """What garbage collection has removed, or would."""

    runs: list[str] = []
    drafts: int = 0
    """What a crash left of runs that were being created or deleted."""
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

    def is_expired(self, record: RunRecord) -> bool:
        """Raises DamagedError if a record of the run is lost: a restore may be under way, so it is left alone."""
        transition = lifecycle.checked(RunFolder(self.store, record.nonce), record.spec)
        if record.damage is not None:
            raise DamagedError(f"{record.damage}. {_REPAIR}")
        if transition is None or transition.state not in _ENDED:
            return False
        if transition.error and not lifecycle.is_stored(RunFolder(self.store, record.nonce), transition):
            raise DamagedError(transition.error.message)
        return max(0, time.time() - datetime.fromisoformat(transition.at).timestamp()) >= self.older_than_seconds

    def collect_run(self, record: RunRecord) -> Collected:
        """Mark an expired run for the caller to remove. In any other ended run, remove unfinished commits."""
        run = RunFolder(self.store, record.nonce)
        if self._claim_if_expired(record):
            folders = [run, *(trial.folder for trial in all_trials(self.store, record))]
            size_bytes = sum(_size(self.store.entries(folder.prefix)) for folder in folders)
            return Collected(runs=[record.id], freed_bytes=size_bytes)
        if (transition := lifecycle.current(run)) is None or transition.state not in _ENDED:  # its steps clean up
            return Collected()
        newest = _last_checkpoint(run, transition)
        best = {score.position for score in newest.standing.best} if newest else set()
        lost = best - {checkpoints.parse_id(name)[0] for name in checkpoints.counted_ids(run, transition)}
        leftovers = checkpoints.sweep(run, time.time() - HOLD_SECONDS, spare=lost, dry_run=self.dry_run)
        return Collected(leftovers=len(leftovers), freed_bytes=_size(leftovers))

    def collect_unlisted(self, entry: IndexEntry) -> Collected:
        """Remove an abandoned draft, or finish a removal. Anything else that has no id is kept, with a warning."""
        run, removal = RunFolder(self.store, entry.nonce), catalog.removal_began(self.store, entry)
        is_old = (removal or entry.created) < time.time() - catalog.ABANDONED_SECONDS
        if removal is None and (catalog.holds_work(run) if is_old else catalog.has_worked(run)):
            return Collected(
                warnings=[f"A run that was called {entry.name} has lost its id, and was left alone. {_REPAIR}."]
            )
        if not is_old:
            return Collected()
        size_bytes = _size(self.store.entries(run.prefix))
        if not self.dry_run:
            catalog.clear(self.store, entry)
        return Collected(drafts=1, freed_bytes=size_bytes)

    def clear_states(self) -> tuple[Collected, bool]:
        """Remove the states of activities that were called outside a run. Also returns whether that was all."""
        cutoff = time.time() - max(self.older_than_seconds, HOLD_SECONDS)
        old = [entry for entry in self.store.entries("states/") if entry.modified < cutoff]
        removed = self._remove(old)
        self._clear_drafts("states/")
        return Collected(states=len(removed), freed_bytes=_size(removed)), len(removed) == len(old)

    def clear_features(self) -> tuple[Collected, bool]:
        """Remove the kept features that no run can train on again. Also returns whether that was all."""
        unneeded = features.unneeded(self.store)
        removed = self._remove(unneeded)
        self._clear_drafts(features.PREFIX)
        return Collected(leftovers=len(removed), freed_bytes=_size(removed)), len(removed) == len(unneeded)

    def clear_uploads(self) -> tuple[Collected, bool]:
        """Remove the chunks that no run refers to and nobody holds. Also returns whether that was all."""
        cutoff, shared = time.time() - HOLD_SECONDS, self.store.entries(frozen.PREFIX)
        if not (stored := [*self.store.entries("uploads/"), *shared]):
            return Collected(), True
        try:
            index = catalog.index(self.store)
            references = in_parallel(lambda entry: set(self._references_of(entry)), index)
            needed = self._chunks_of(set().union(*references))
            needed.update(*in_parallel(self._frozen_chunks_of, index if shared else []))
        except (DamagedError, NewerFormatError) as error:
            why = f"No uploads were removed, because what some run needs is unknown: {error.message}"
            return Collected(warnings=[why]), True
        unneeded = [entry for entry in stored if _name(entry) not in needed]
        with nullcontext() if self.dry_run else chunks.sweeping(self.store):
            held = chunks.held_since(self.store, cutoff)
            held |= self._chunks_of(set(filter(is_reference, held)), must_exist=False)
            doomed = [entry for entry in unneeded if entry.modified < cutoff and _name(entry) not in held]
            removed = self._remove(doomed)
        self._clear_drafts("uploads/")
        self._clear_drafts(frozen.PREFIX)
        collected = Collected(chunks=len(removed), freed_bytes=_size(removed))
        if len(removed) < len(doomed):
            return collected, False
        return collected + Collected(recent_chunks=len(unneeded) - len(doomed)), True

    def clear_holds(self) -> bool:
        expired = chunks.expired_holds(self.store)
        return len(self._remove(expired)) == len(expired)

    def _claim_if_expired(self, record: RunRecord) -> bool:
        """Mark the run, then look again. A resume does the reverse, so one of the two sees the other."""
        entry = IndexEntry.of(record)
        if self.dry_run:
            return self.is_expired(record)
        if (catalog.removal_began(self.store, entry) or math.inf) < time.time() - REMOVAL_SECONDS:
            catalog.unmark_removal(self.store, entry)
        if not (self.is_expired(record) and catalog.mark_removal(self.store, entry)):
            return False
        if not (is_expired := self.is_expired(record)):
            catalog.unmark_removal(self.store, entry)
        return is_expired

    def _references_of(self, entry: IndexEntry) -> Iterator[str]:
        """Yield a run's uploads, even if it is not yet published or has lost its id."""
        run, record = RunFolder(self.store, entry.nonce), catalog.listed(self.store, entry)
        try:
            # It raises if the newest transition is lost, which may have named other uploads.
            if record is not None and self.is_expired(record) and self.dry_run:
                return
            transitions = [lifecycle.read(run, int(name)) for name in run.names("transitions")]
        except (DamagedError, NewerFormatError) as error:
            raise type(error)(f"run {record.id}: {error.message}" if record else error.message) from None
        specs = [spec for each in transitions if each for spec in (each.spec, each.next_spec) if spec]
        record = record or catalog.indexed(self.store, entry, entry.name)
        for spec in [*specs, record.spec] if record else specs:
            yield from spec.uploads().values()

    def _frozen_chunks_of(self, entry: IndexEntry) -> set[str]:
        """What the checkpoints of a run, or of a search's trials, share. A commit holds any that it adds."""
        record = catalog.listed(self.store, entry)
        if record is not None and self.dry_run and self.is_expired(record):
            return set()
        record = record or catalog.indexed(self.store, entry, entry.name)
        trials = all_trials(self.store, record) if record and record.spec.search else []
        folders = [RunFolder(self.store, entry.nonce), *(trial.folder for trial in trials)]
        for run in folders:
            if transition := lifecycle.current(run):
                _last_checkpoint(run, transition)
        return set().union(*map(checkpoints.frozen_chunks, folders))

    def _chunks_of(self, references: set[str], *, must_exist: bool = True) -> set[str]:
        def listed(reference: str) -> list[str]:
            own = reference.removeprefix("sha256:")
            try:
                return [own, *read_manifest(Manifest, reference, store_fetch(self.store, cached=False)).chunks]
            except (DamagedError, NewerFormatError):
                if must_exist:
                    raise
                return [own]  # anyone can ask for a run on an upload that does not exist

        return set().union(*in_parallel(listed, references))

    def _remove(self, entries: list[KeyInfo]) -> list[KeyInfo]:
        if self.dry_run:
            return entries
        deadline = time.monotonic() + self.removal_seconds
        for start in range(0, len(entries), _BATCH_KEYS):
            in_parallel(self.store.delete, (entry.key for entry in entries[start : start + _BATCH_KEYS]))
            if time.monotonic() > deadline:
                return entries[: start + _BATCH_KEYS]
        return entries

    def _clear_drafts(self, prefix: str) -> None:
        if not self.dry_run:
            self.store.sweep(prefix, time.time() - HOLD_SECONDS)


def _last_checkpoint(run: RunFolder, transition: lifecycle.Transition) -> checkpoints.Manifest | None:
    """Raises DamagedError if its manifest is lost, since the files that it leads to would look like garbage."""
    beat, newest = heartbeat.read(run), checkpoints.newest_manifest(run, transition)
    if lost := lost_checkpoint(transition, newest, beat):
        raise DamagedError(f"{lost} in {run.prefix}. Put it back, or resume, extend or delete its run")
    return newest


def _name(entry: KeyInfo) -> str:
    return entry.key.rpartition("/")[2]


def _size(entries: list[KeyInfo]) -> int:
    return sum(entry.size for entry in entries)
