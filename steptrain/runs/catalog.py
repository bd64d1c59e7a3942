"""Which runs exist: their ids, the claim on each id, and an index that lists them newest first.

A claim and an index entry hold the same record, so a run that has lost one of them is still found. Looking a run up
never writes: `doctor --repair` stores what was recovered.
"""

import contextlib
import re
import secrets
import time
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple, Self

from pydantic import Field

from steptrain.errors import DamagedError, InputError, NewerFormatError, NotFoundError, UnavailableError
from steptrain.runs import lifecycle
from steptrain.runs.records import Record, RunFolder, in_parallel, read_record, seal, sha256, timestamp
from steptrain.spec import Spec
from steptrain.spec.validation import field_error
from steptrain.store import Store

RUN_ID = r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}"
MAX_SEARCH_ID = 90

# Longer than an HTTP function may take, so whoever began to create or remove a run this long ago has died.
ABANDONED_SECONDS = 3600

_LAST_MICROSECOND = 10**17
_INDEX_KEY = re.compile(r"index/([0-9]{17})\.([^.]+)\.([^.]+)")
# Ends the name of a file beside a run's index entry, while the run is being removed.
_REMOVING = ".removing"
_WORK = ("checkpoints", "payloads", "boards")


def check_run_id(text: str) -> str:
    if not re.fullmatch(RUN_ID, text):
        rule = "Use 1 to 100 letters, digits, '_' or '-', starting with a letter or digit"
        raise field_error("id", f"{text[:120]!r} is not a run id. {rule}")
    return text


def new_run_id() -> str:
    return secrets.token_hex(6)


class Parent(Record):
    id: str
    checkpoint: str


class RunRecord(Record):
    """What never changes about a run."""

    id: str
    nonce: str
    created_at: str = Field(default_factory=timestamp)
    owner: str | None
    parent: Parent | None = None
    forked_as: str | None = None
    """How a fork named its checkpoint: "latest", "best" or the id."""
    spec: Spec
    """As it was posted. The spec in force is the newest transition's."""
    search: str | None = None
    """The id of the search whose trial this is. A trial has no entry in the index."""
    damage: str | None = Field(default=None, exclude=True)
    """Not stored. Set on a record that was recovered: what is wrong with its claim."""


class IndexEntry(NamedTuple):
    """What the name of an index entry says. Entries sort newest first."""

    countdown: int
    nonce: str
    slug: str

    @classmethod
    def of(cls, record: RunRecord) -> Self:
        microseconds = round(datetime.fromisoformat(record.created_at).timestamp() * 1e6)
        return cls(_LAST_MICROSECOND - microseconds, record.nonce, _slug(record.id))

    @property
    def key(self) -> str:
        return f"index/{self.countdown:017}.{self.nonce}.{self.slug}"

    @property
    def cursor(self) -> str:
        return f"{self.countdown:017}-{self.nonce}"

    @property
    def created(self) -> float:
        return (_LAST_MICROSECOND - self.countdown) / 1e6

    @property
    def is_abandoned(self) -> bool:
        """If it is not published by now, it never will be."""
        return self.created < time.time() - ABANDONED_SECONDS

    @property
    def name(self) -> str:
        """The run's id, unless that has capitals or more than 40 characters."""
        return self.slug.rpartition("-")[0]


def trial_id(search_id: str, number: int) -> str:
    return f"{search_id}-t{number}"


def trial_nonce(search: RunRecord, number: int) -> str:
    """It is derived, so that a search needs no list of the trials it has begun."""
    return sha256(f"{search.nonce}/{number}".encode())[:24]


def draft(
    store: Store, run_id: str, spec: Spec, owner: str | None, parent: Parent | None, forked_as: str | None = None
) -> RunRecord:
    """Begin a run that nobody can see until it is published. If it never is, garbage collection removes it."""
    record = RunRecord(
        id=run_id, nonce=secrets.token_hex(12), owner=owner, parent=parent, forked_as=forked_as, spec=spec
    )
    store.write(IndexEntry.of(record).key, seal(record))
    return record


def publish(store: Store, record: RunRecord) -> bool:
    """Claim the id. False if another run has it."""
    return store.create(_claim_key(_slug(record.id)), seal(record))


def find(store: Store, run_id: str) -> RunRecord | None:
    claim, damage = _claim(store, _slug(run_id))
    record = claim or _recovered(store, _slug(run_id), run_id, damage) or _recovered_trial(store, run_id, damage)
    if record is None and damage is not None:
        raise DamagedError(f"{damage}, and nothing else is left of run {run_id}. Restore it from a copy, or delete it")
    return record


def get(store: Store, run_id: str) -> RunRecord:
    record = find(store, run_id)
    if record is None:
        raise no_such_run(run_id)
    return record


def no_such_run(run_id: str) -> NotFoundError:
    return NotFoundError(f"there is no run {run_id}. `steptrain list` shows the runs that exist", field="id")


def owns_id(run: RunFolder, run_id: str) -> bool:
    """False if the run was never published or is deleted, even if a new run has taken its id."""
    record = find(run.store, run_id)
    return record is not None and record.nonce == run.nonce


def index(store: Store, announced: Iterable[str] | None = None) -> list[IndexEntry]:
    """List all runs and drafts, newest first, and among them the runs whose index entry is lost.

    Finding those means reading every claim. Given the nonces of `lifecycle.announced`, that is done only if one of
    them has no entry. Without them, all of `runs/` is listed too, for the runs that have lost their claim as well.
    """
    entries = set(_stored_index(store))
    if announced is None or set(announced) - {entry.nonce for entry in entries}:
        slugs = [entry.key.removeprefix("ids/").removesuffix(".json") for entry in store.entries("ids/")]
        claims = in_parallel(lambda slug: _claim_if_readable(store, slug), slugs)
        entries |= {IndexEntry.of(claim) for claim in claims if claim and claim.search is None}
    if announced is None:
        firsts = (entry.key for entry in store.entries("runs/") if entry.key.endswith(f"/{lifecycle.name_of(1)}.json"))
        nonces = {key.split("/")[1] for key in firsts} - {entry.nonce for entry in entries}
        entries.update(filter(None, in_parallel(lambda nonce: _nameless(RunFolder(store, nonce)), nonces)))
    return sorted(entries)


def page(store: Store, limit: int, cursor: str | None) -> tuple[list[IndexEntry], str | None]:
    """List a part of the index, and return the cursor of the next part if there is one."""
    if cursor is not None and not re.fullmatch(r"[0-9]{17}-[a-z0-9_-]+", cursor):
        raise InputError("cursor is not one that this listing returned; start again without it", field="cursor")
    entries = [entry for entry in index(store, lifecycle.announced(store)) if entry.cursor > (cursor or "")]
    return entries[:limit], entries[limit - 1].cursor if len(entries) > limit else None


def listed(store: Store, entry: IndexEntry) -> RunRecord | None:
    """Return the run of an index entry. None for a draft, and for a run that has lost its id."""
    claim, damage = _claim(store, entry.slug)
    record = claim or _recovered(store, entry.slug, entry.name, damage)
    return record if record and record.nonce == entry.nonce and _slug(record.id) == entry.slug else None


def indexed(store: Store, entry: IndexEntry, run_id: str) -> RunRecord | None:
    """Read an index entry's record. If it is lost, or empty as in the first release, derive one for `run_id`."""
    with contextlib.suppress(DamagedError):
        if record := read_record(store, RunRecord, entry.key):
            return record
    if (first := _first_transition(RunFolder(store, entry.nonce))) is None:
        return None
    return RunRecord(id=run_id, nonce=entry.nonce, created_at=timestamp(entry.created), owner=None, spec=first.spec)


def holds_work(run: RunFolder) -> bool:
    """True if the folder must never be taken for a draft's: it has a checkpoint, or a part of one."""
    return has_worked(run) or any(run.store.page(f"{run.prefix}{part}/", 1).keys for part in _WORK)


def is_indexed(store: Store, record: RunRecord) -> bool:
    return record.search is not None or store.read(IndexEntry.of(record).key) is not None


def restore(store: Store, record: RunRecord) -> None:
    """Write a run's claim and index entry, where they are missing or damaged."""
    if record.search is None and store.read(key := IndexEntry.of(record).key) != seal(record):
        store.write(key, seal(record))
    if record.damage is not None and not publish(store, record) and _claim(store, _slug(record.id))[0] is None:
        store.write(_claim_key(_slug(record.id)), seal(record))


def mark_removal(store: Store, entry: IndexEntry) -> bool:
    """False if someone else has marked the run."""
    try:
        return store.create(entry.key + _REMOVING, secrets.token_bytes(8))
    except UnavailableError:  # a full disk still takes an empty file
        store.write(entry.key + _REMOVING, b"")
        return True


def unmark_if_claimed(store: Store, record: RunRecord) -> None:
    """Call off a removal that has not freed the id yet."""
    if _claim(store, _slug(record.id))[0] is not None:
        unmark_removal(store, IndexEntry.of(record))


def unmark_removal(store: Store, entry: IndexEntry) -> None:
    store.delete(entry.key + _REMOVING)


def removal_began(store: Store, entry: IndexEntry) -> float | None:
    """When the run was marked for removal, in Unix seconds, or None."""
    if store.read(key := entry.key + _REMOVING) is None:
        return None
    return next((each.modified for each in store.entries("index/") if each.key == key), None)


def remove(store: Store, record: RunRecord) -> None:
    """Remove a run or a draft. What a crash leaves is marked, so that it is collected and not recovered."""
    entry, owned = IndexEntry.of(record), owns_id(RunFolder(store, record.nonce), record.id)
    with contextlib.suppress(UnavailableError):  # deleting must work on a full disk
        mark_removal(store, entry)
    if owned:
        release(store, record.id)
    clear(store, entry)


def release(store: Store, run_id: str) -> None:
    store.delete(_claim_key(_slug(run_id)))


def clear(store: Store, entry: IndexEntry) -> None:
    """Remove all that is left of a run that has no claim."""
    RunFolder(store, entry.nonce).clear()
    store.delete(entry.key)
    unmark_removal(store, entry)


def namesakes(store: Store, record: RunRecord) -> list[IndexEntry]:
    """The entries of other runs and drafts that were made under the same id."""
    own = IndexEntry.of(record)
    return [entry for entry in _stored_index(store) if entry.slug == own.slug and entry != own]


def _claim(store: Store, slug: str) -> tuple[RunRecord | None, str | None]:
    """Return the claim, or else what damaged it. Both are None if it is absent."""
    try:
        return read_record(store, RunRecord, _claim_key(slug)), None
    except DamagedError as error:
        return None, error.message


def _claim_if_readable(store: Store, slug: str) -> RunRecord | None:
    with contextlib.suppress(NewerFormatError):
        return _claim(store, slug)[0]
    return None


def _stored_index(store: Store) -> list[IndexEntry]:
    matches = (_INDEX_KEY.fullmatch(entry.key) for entry in store.entries("index/"))
    return [IndexEntry(int(match[1]), match[2], match[3]) for match in matches if match]


def _recovered(store: Store, slug: str, run_id: str, damage: str | None) -> RunRecord | None:
    """Find the newest run that has been at work under this id. Without damage, any other entry is a mere draft."""
    entries = [entry for entry in _stored_index(store) if entry.slug == slug]
    at_work = [entry for entry in entries if has_worked(RunFolder(store, entry.nonce))]
    for entry in at_work or (entries if damage else []):
        # The record is read last, since a removal deletes it before its mark.
        if (damage or removal_began(store, entry) is None) and (record := indexed(store, entry, run_id)):
            return _damaged(record, damage)
    return None


def _recovered_trial(store: Store, run_id: str, damage: str | None) -> RunRecord | None:
    match = re.fullmatch(r"(.+)-t([1-9][0-9]{0,8})", run_id)
    if match is None or (search := find(store, match[1])) is None or search.spec.search is None:
        return None
    nonce = trial_nonce(search, int(match[2]))
    if (first := _first_transition(RunFolder(store, nonce))) is None:
        return None
    record = RunRecord(
        id=run_id, nonce=nonce, created_at=first.at, owner=search.owner, spec=first.spec, search=search.id
    )
    return _damaged(record, damage)


def _nameless(run: RunFolder) -> IndexEntry | None:
    """Make up an entry for a run's folder that no record names. A trial's belongs to its search."""
    if (first := _first_transition(run)) is None or first.leg is not None:
        return None
    return IndexEntry.of(RunRecord(id="recovered", nonce=run.nonce, created_at=first.at, owner=None, spec=first.spec))


def _damaged(record: RunRecord, damage: str | None) -> RunRecord:
    return record.model_copy(update={"damage": damage or f"{_claim_key(_slug(record.id))} is missing"})


def _first_transition(run: RunFolder) -> lifecycle.Transition | None:
    with contextlib.suppress(DamagedError):
        return lifecycle.read(run, 1)
    return None


def has_worked(run: RunFolder) -> bool:
    """True if the folder holds what only a published run writes."""
    trained = any(not name.startswith("g0-") for name in run.names("checkpoints"))
    return trained or len(run.names("transitions")) > 1 or run.store.read(run.key("heartbeat")) is not None


def _slug(run_id: str) -> str:
    """A readable file name, distinct for "a" and "A" on disks that ignore case."""
    return f"{run_id.lower()[:40]}-{sha256(run_id.encode())[:16]}"


def _claim_key(slug: str) -> str:
    return f"ids/{slug}.json"
