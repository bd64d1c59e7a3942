from concurrent.futures import ThreadPoolExecutor

import pytest

from steptrain.control.admission import check_uploaded
from steptrain.control.garbage import Collector
from steptrain.runs import catalog, lifecycle
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import RunFolder, sha256, timestamp
from steptrain.spec import parse_spec
from steptrain.uploads.chunks import chunk_key, held_since, missing_chunks, sweeping
from tests.support.desk import until
from tests.support.shelf import backdate, read_tree

DAY = 86400
LONG_AGO = "2020-01-01T00:00:00.000000Z"


def with_code(shelf, text):
    return parse_spec({"model": "net.py:Net", "code": shelf.bundle({"net.py": text})})


def record_run(shelf, run_id, *specs, state="completed", at=None):
    record = catalog.draft(shelf.store, run_id, specs[0], None, None)
    run = RunFolder(shelf.store, record.nonce)
    for number, spec in enumerate(specs, 1):
        lifecycle.append(run, Transition(number=number, at=at or timestamp(), state=state, generation=1, spec=spec))
    catalog.publish(shelf.store, record)
    return run


def collector(shelf, *, dry_run=False, **more):
    return Collector(shelf.store, 30 * DAY, dry_run, **more)


@pytest.mark.parametrize("state", ["running", "restarting", "paused", "completed", "failed", "cancelled"])
def test_only_a_run_that_ended_long_ago_expires(shelf, state):
    for run_id, at in {"old": LONG_AGO, "new": None}.items():
        record_run(shelf, run_id, parse_spec({}), state=state, at=at)
    old, new = (catalog.get(shelf.store, run_id) for run_id in ("old", "new"))
    assert collector(shelf).is_expired(old) == (state in {"completed", "failed", "cancelled"})
    assert not collector(shelf).is_expired(new)


def test_the_uploads_of_every_transition_stay_and_the_rest_go(shelf):
    record_run(shelf, "r", *(with_code(shelf, text) for text in (b"first", b"second", b"third")))
    needed = shelf.digests()
    with_code(shelf, b"orphan")
    backdate(shelf.store.root, days=2)
    tally, done = collector(shelf).clear_uploads()
    assert (shelf.digests(), tally.chunks, done) == (needed, 2, True)


def test_what_was_uploaded_asked_about_or_checked_lately_stays(shelf):
    asked, checked = shelf.put(b"asked"), with_code(shelf, b"checked")
    forgotten = shelf.put(b"forgotten")
    missing_chunks(shelf.store, [forgotten])
    backdate(shelf.store.root, days=2)
    shelf.put(b"fresh")
    missing_chunks(shelf.store, [asked])
    check_uploaded(shelf.store, checked)
    before = shelf.digests()
    tally, _ = collector(shelf).clear_uploads()
    assert (before - shelf.digests(), tally.recent_chunks) == ({forgotten}, 4)
    assert collector(shelf).clear_holds() and len(shelf.store.entries("holds/")) == 2


def test_a_question_during_a_sweep_is_answered_after_it(shelf):
    digest = shelf.put(b"doomed")
    with ThreadPoolExecutor(1) as pool:
        with sweeping(shelf.store):
            answer = pool.submit(missing_chunks, shelf.store, [digest])
            until(lambda: held_since(shelf.store, 0))
            with pytest.raises(TimeoutError):
                answer.result(0.3)
            shelf.store.delete(chunk_key(digest))
        assert answer.result() == [digest]


@pytest.mark.parametrize("damaged", ["transition", "manifest"])
def test_no_upload_goes_while_a_runs_needs_are_unknown(shelf, damaged):
    spec = with_code(shelf, b"first")
    run = record_run(shelf, "r", spec, spec)
    key = f"{run.prefix}transitions/00000001.json" if damaged == "transition" else chunk_key(spec.code[7:])
    shelf.store.write(key, b"{")
    shelf.put(b"orphan")
    backdate(shelf.store.root, days=2)
    tally, _ = collector(shelf).clear_uploads()
    assert {sha256(b"first"), sha256(b"orphan")} <= shelf.digests()
    assert "No uploads were removed" in tally.warnings[0]


def test_a_dry_run_counts_the_uploads_of_expired_runs_and_changes_nothing(shelf):
    record_run(shelf, "r", with_code(shelf, b"code"), at=LONG_AGO)
    backdate(shelf.store.root, days=2)
    before = read_tree(shelf.store.root)
    assert collector(shelf, dry_run=True).clear_uploads()[0].chunks == 2
    assert read_tree(shelf.store.root) == before


def test_removal_goes_on_in_the_next_request_when_time_runs_out(shelf):
    for number in range(130):
        shelf.store.write(f"states/{number}", b"x")
    backdate(shelf.store.root, days=31)
    shelf.store.write("states/new", b"x")
    pages = [collector(shelf, removal_seconds=-1).clear_states() for _ in range(2)]
    assert [(tally.states, done) for tally, done in pages] == [(100, False), (30, True)]
    assert [entry.key for entry in shelf.store.entries("states/")] == ["states/new"]


@pytest.mark.parametrize(("state", "removed"), [("failed", 1), ("running", 0)])
def test_a_dead_attempts_payload_goes_once_its_run_has_ended(shelf, state, removed):
    run = record_run(shelf, "r", parse_spec({}), state=state)
    shelf.store.write(f"{run.prefix}payloads/g1-b5-00000000.model", b"half a commit")
    backdate(shelf.store.root, days=2)
    assert collector(shelf).collect_run(catalog.get(shelf.store, "r")).leftovers == removed
    assert len(shelf.store.entries(f"{run.prefix}payloads/")) == 1 - removed
