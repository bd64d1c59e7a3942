"""Which runs exist: their ids, the claim on each id, and an index that lists them newest first."""

import re
import secrets
import time
from datetime import datetime

from pydantic import Field

from steptrain.errors import DamagedError, NewerFormatError, NotFoundError
from steptrain.runs.records import Record, RunFolder, read_record, seal, sha256, timestamp
from steptrain.spec import Spec
from steptrain.spec.validation import field_error
from steptrain.store import Store

RUN_ID = r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}"
MAX_SEARCH_ID = 90

# Longer than any HTTP function may take, so whoever began a run this long ago has died.
_ABANDONED_SECONDS = 3600
_LAST_MICROSECOND = 10**17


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
    spec: Spec
    """As it was posted. The spec in force is the newest transition's."""
    search: str | None = None
    """The id of the search whose trial this is. A trial has no entry in the index."""


def draft(store: Store, run_id: str, spec: Spec, owner: str | None, parent: Parent | None) -> RunRecord:
    """Begin a run that nobody can see until it is published. If it never is, listing clears it away."""
    record = RunRecord(id=run_id, nonce=secrets.token_hex(12), owner=owner, parent=parent, spec=spec)
    store.write(_index_key(record), b"")
    return record


def publish(store: Store, record: RunRecord) -> bool:
    """Claim the id. False if another run has it."""
    return store.create(_id_key(_slug(record.id)), seal(record))


def find(store: Store, run_id: str) -> RunRecord | None:
    return read_record(store, RunRecord, _id_key(_slug(run_id)))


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


def remove(store: Store, record: RunRecord) -> None:
    """Remove a run or a draft. The index entry goes last, so that what a crash leaves can still be found."""
    run = RunFolder(store, record.nonce)
    if owns_id(run, record.id):
        release(store, record.id)
    run.clear()
    store.delete(_index_key(record))


def release(store: Store, run_id: str) -> None:
    """Free the id. What the run had in the store is then abandoned, and listing clears it away."""
    store.delete(_id_key(_slug(run_id)))


def listed(store: Store, index_key: str) -> RunRecord | None:
    """Return the run that an index key names, if it is published and readable."""
    try:
        countdown, nonce, slug = index_key.removeprefix("index/").split(".")
        created = (_LAST_MICROSECOND - int(countdown)) / 1e6
        record = read_record(store, RunRecord, _id_key(slug))
    except (ValueError, DamagedError, NewerFormatError):
        return None
    if record is not None and record.nonce == nonce:
        return record
    if created < time.time() - _ABANDONED_SECONDS:
        RunFolder(store, nonce).clear()
        store.delete(index_key)
    return None


def listed_nonce(index_key: str) -> str:
    return index_key.partition(".")[2].partition(".")[0]


def _slug(run_id: str) -> str:
    """A readable file name, distinct for "a" and "A" on disks that ignore case."""
    return f"{run_id.lower()[:40]}-{sha256(run_id.encode())[:16]}"


def _id_key(slug: str) -> str:
    return f"ids/{slug}.json"


def _index_key(record: RunRecord) -> str:
    countdown = _LAST_MICROSECOND - round(datetime.fromisoformat(record.created_at).timestamp() * 1e6)
    return f"index/{countdown:017}.{record.nonce}.{_slug(record.id)}"
