"""One lost record costs no run, and reading never changes one."""

import contextlib
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from steptrain.cli.app import run_command
from steptrain.control import doctor
from steptrain.control.findings import Finding
from steptrain.control.garbage import Collector
from steptrain.errors import NotFoundError, UnavailableError
from steptrain.runs import catalog, checkpoints, lifecycle, records
from steptrain.search import board
from steptrain.store import FolderStore
from tests.support.desk import until
from tests.support.hosted import KEY, Hosted, without_training
from tests.support.rig import HookedStore, Rig, troubled
from tests.support.search_rig import SearchRig
from tests.support.shelf import NET, Shelf, backdate, read_tree
from triggers.web import OPERATIONS

pytestmark = pytest.mark.slow

DAYS = 3
READ = ("runs", "summaries", "uploads")
SEARCH = {"searcher": "grid", "space": {"optimizer.lr": {"type": "categorical", "vals": [0.01, 0.1]}}}
DAMAGES = {"missing": lambda data: None, "empty": lambda data: b"", "cut short": lambda data: data[: len(data) // 2]}


@contextlib.contextmanager
def days_ago():
    now = time.time
    with mock.patch.object(time, "time", lambda: now() - DAYS * 86400):
        yield


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A store with a completed run, a paused one and a search, all days old."""
    store = FolderStore(tmp_path_factory.mktemp("original"))
    with days_ago(), mock.patch.object(checkpoints, "SEGMENT_ROWS", 2):
        code = {"model": "net.py:Net", "code": Shelf(store).bundle({"net.py": NET.encode()})}
        Rig(store, code | {"step": {"batches": 4}}, run_id="done", allow_code=True).finish()
        paused = Rig(store, recipe=troubled({7: lambda *_: paused.pause()}), run_id="paused")
        paused.drive()
        SearchRig(store, {"epochs": 1, "search": SEARCH}, run_id="search").finish()
    return store


@pytest.fixture
def store(original, tmp_path, monkeypatch):
    shutil.copytree(original.root, tmp_path / "store")
    backdate(tmp_path / "store", DAYS)
    monkeypatch.setattr(checkpoints, "SEGMENT_ROWS", 2)
    monkeypatch.setattr(doctor, "check_torch", lambda: Finding(check="torch", status="ok", detail=""))
    return FolderStore(tmp_path / "store")


@pytest.fixture
def api(store, tmp_path):
    with without_training(store), Hosted(tmp_path / "host.db") as hosted:
        yield hosted


def put(store, key, data):
    store.delete(key) if data is None else store.write(key, data)
    checkpoints._segment.cache_clear()
    board._read_board.cache_clear()


def kept_files(store):
    return {key: data for key, data in read_tree(store.root).items() if not key.startswith(("overview/", "checkups/"))}


def key_of(store, run_id, pattern):
    """The last key that matches, of those that belong to the run."""
    entry = catalog.IndexEntry.of(catalog.get(store, run_id))
    return max(
        key for key in read_tree(store.root) if (entry.nonce in key or entry.slug in key) and re.search(pattern, key)
    )


def one_of_each_kind(store, run_id):
    """The newest and the oldest record of each kind that a run has, and an upload."""
    entry, kinds = catalog.IndexEntry.of(catalog.get(store, run_id)), {}
    for key in sorted(read_tree(store.root)):
        if entry.nonce in key or entry.slug in key or (key.startswith("uploads/") and run_id == "done"):
            kinds.setdefault(key.removeprefix(f"runs/{entry.nonce}/").partition("/")[0], []).append(key)
    twice = {"transitions", "checkpoints", "payloads"}
    return sorted(
        {key for kind, keys in kinds.items() for key in ([keys[0], keys[-1]] if kind in twice else keys[-1:])}
    )


def read_everything(api, store, run_id, checkpoint):
    """Call each route that only reads. Returns the statuses and the answers."""
    names = {"id": run_id, "checkpoint": checkpoint, "hash": max(Shelf(store).digests())}
    paths = [each.path for each in OPERATIONS.values() if each.method == "GET" and each.path.startswith(READ)]
    answers = {path: api.call("GET", path.format(**names) + "?trials=1,2") for path in paths}
    for cursor in ("runs", "uploads"):
        answers[cursor, "gc"] = api.call("POST", "gc", {"older_than_days": 0, "dry_run": True, "cursor": cursor})
    return {path: (answer.status_code, answer.content) for path, answer in answers.items()}


@pytest.mark.parametrize("run_id", ["done", "paused", "search", "search-t2"])
def test_no_read_fails_or_writes_whichever_record_is_lost_and_putting_it_back_restores_the_run(api, store, run_id):
    checkpoint = api.json("GET", f"runs/{run_id}/checkpoints/latest")["id"]
    expected, whole = read_everything(api, store, run_id, checkpoint), kept_files(store)
    keys = one_of_each_kind(store, run_id)
    assert len(expected) > 15 and len(keys) > 7
    for key in keys:
        for how, damage in DAMAGES.items():
            put(store, key, damage(whole[key]))
            store.delete("overview/runs.json")
            damaged = kept_files(store)
            answers = read_everything(api, store, run_id, checkpoint)
            assert [path for path, (status, _) in answers.items() if status >= 500] == [], (key, how)
            assert answers["runs/{id}"][0] == 200, (key, how)
            assert [run["id"] for run in api.json("GET", "runs")["runs"]] == ["search", "paused", "done"], (key, how)
            assert kept_files(store) == damaged, (key, how)
        put(store, key, whole[key])
        backdate(store.root / "uploads", DAYS)
        assert read_everything(api, store, run_id, checkpoint) == expected, key
    assert api.orchestrations() == {}


@pytest.mark.parametrize("pattern", ["^ids/", "^index/", "transitions/", "segments/", "checkpoints/", "heartbeat"])
@pytest.mark.parametrize("how", DAMAGES)
def test_no_command_that_only_reads_crashes_or_writes(api, store, tmp_path, pattern, how):
    key = key_of(store, "done", pattern)
    put(store, key, DAMAGES[how](store.read(key)))
    before = kept_files(store)
    for command in (
        *(["list"], ["doctor"], ["gc", "--dry-run", "--older-than", "0"]),
        *([name, "done"] for name in ("show", "logs", "checkpoints", "wait")),
        ["export", "done", "-o", str(tmp_path / "metrics.csv")],
    ):
        code = run_command([*command, "--host", api.host.url, "--key", KEY])
        assert code == (1 if (command[0], pattern) == ("wait", "transitions/") else 0), command
    assert kept_files(store) == before


def runs_finding(api, method, path):
    return next(finding for finding in api.json(method, path)["findings"] if finding["check"] == "runs")


def collect(api, days):
    pages, cursor = [], "runs"
    while cursor:
        pages.append(api.json("POST", "gc", {"older_than_days": days, "cursor": cursor}))
        cursor = pages[-1]["next"]
    return pages


@pytest.mark.parametrize(
    ("run_id", "pattern", "how"),
    [
        *((run_id, "^ids/", how) for run_id in ("done", "search-t2") for how in ("missing", "cut short")),
        ("done", "^index/", "missing"),
        ("search", "boards/", "cut short"),
    ],
)
def test_gc_keeps_all_of_a_run_with_a_lost_record_and_repair_rebuilds_it(api, store, run_id, pattern, how):
    def shown():
        return {key: value for key, value in api.json("GET", f"runs/{run_id}").items() if key != "created_at"}

    expected, key = shown(), key_of(store, run_id, pattern)
    put(store, key, DAMAGES[how](store.read(key)))
    before = {key: data for key, data in kept_files(store).items() if not key.startswith("holds/")}
    collect(api, days=30)
    assert kept_files(store) == before
    assert "--repair" in runs_finding(api, "GET", "health")["remedy"]
    assert pattern == "^index/" or "--repair" in shown()["warnings"][-1]
    assert runs_finding(api, "POST", "repair")["detail"].startswith("Repaired")
    assert runs_finding(api, "GET", "health")["detail"] == "The ids and states of 3 runs are in order."
    assert (shown(), store.read(key) is not None) == (expected, True)


def test_a_run_of_the_first_release_is_recovered_from_its_empty_index_entry(api, store):
    expected = api.json("GET", "runs/done")
    put(store, key_of(store, "done", "^index/"), b"")
    put(store, key_of(store, "done", "^ids/"), None)
    assert api.json("GET", "runs")["runs"][-1] | {"warnings": expected["warnings"]} == expected
    api.json("POST", "repair")
    assert api.json("GET", "runs/done") == expected


@pytest.mark.parametrize("run_id", ["done", "search"])
def test_a_newer_run_under_a_backup_that_reuses_its_id_is_kept_and_gets_another(api, store, original, run_id):
    api.json("DELETE", f"runs/{run_id}")
    with days_ago():
        changes = {"seed": 7} | ({"epochs": 1, "search": SEARCH} if run_id == "search" else {})
        newer = (SearchRig if run_id == "search" else Rig)(store, changes, run_id=run_id)
        newer.finish()
    shutil.copytree(original.root, store.root, dirs_exist_ok=True)
    assert len(api.json("GET", "runs")["runs"]) == 3
    assert "has lost its id" in collect(api, days=30)[0]["warnings"][0]
    api.json("POST", "repair")
    renamed = f"{run_id}-{newer.record.nonce[:6]}"
    assert api.json("GET", f"runs/{renamed}/checkpoints/latest")["weights_sha256"] == newer.now.result.weights_sha256
    assert len(api.json("GET", "runs")["runs"]) == 4
    assert runs_finding(api, "GET", "health")["status"] == "ok"


def test_lost_metrics_are_said_to_be_lost_and_the_rest_is_given(api, store):
    whole = api.json("GET", "runs/done/metrics")["metrics"]
    record = catalog.get(store, "done")
    run = records.RunFolder(store, record.nonce)
    first = checkpoints.newest_manifest(run, lifecycle.current(run)).books.metrics.segments[0]
    put(store, run.key(f"segments/{first}"), b"{")
    answer = api.json("GET", "runs/done/metrics")
    assert (answer["metrics"], answer["warnings"][0][:15]) == (whole[2:], "2 rows are lost")
    assert api.json("GET", "runs/done/curves")["warnings"] == answer["warnings"]
    assert api.call("GET", "runs/done/metrics.csv").text.splitlines()[-1].startswith("lost,")


def test_an_earlier_checkpoint_is_never_given_out_as_the_latest(api, store):
    latest = api.json("GET", "runs/done/checkpoints/latest")["id"]
    put(store, key_of(store, "done", f"checkpoints/{latest}"), None)
    refusal = api.call("GET", "runs/done/checkpoints/latest")
    assert (refusal.status_code, latest in refusal.json()["error"]["message"]) == (409, True)
    assert latest in api.json("GET", "runs/done")["warnings"][-1]


@pytest.mark.parametrize("how", ["missing", "cut short"])
def test_a_run_whose_state_is_lost_is_not_collected_and_resumes_to_the_same_result(api, store, how):
    record = catalog.get(store, "done")
    rig = Rig(store, record=record, allow_code=True)
    expected, key = rig.outcome(), key_of(store, "done", "transitions/")
    put(store, key, DAMAGES[how](store.read(key)))
    assert api.json("GET", "runs/done")["error"]["code"] == "damaged"
    assert "done" not in collect(api, days=0)[0]["runs"]
    rig.resume()
    assert rig.finish() == expected


def test_deleting_a_run_with_a_damaged_id_stops_and_removes_it(api, store):
    api.json("POST", "runs?id=live", {})
    nonce = catalog.get(store, "live").nonce
    put(store, key_of(store, "live", "^ids/"), b"{")
    api.json("DELETE", "runs/live")
    assert api.orchestrations() == {}
    assert not [key for key in kept_files(store) if nonce in key or "live" in key]


def test_only_a_real_gc_removes_a_draft_and_says_so(api, store):
    with days_ago():
        empty, forked = (catalog.draft(store, name, catalog.get(store, "paused").spec, None, None) for name in "ab")
    store.write(f"runs/{forked.nonce}/checkpoints/g0-b5-00000000.json", b"")
    before = kept_files(store)
    assert api.json("POST", "gc", {"dry_run": True})["drafts"] == 1
    assert kept_files(store) == before
    page = api.json("POST", "gc", {})
    assert (page["drafts"], len(page["warnings"])) == (1, 1)
    assert before.keys() - kept_files(store).keys() == {catalog.IndexEntry.of(empty).key}


@pytest.mark.parametrize("moment", ["create", "delete"])
def test_an_extension_that_races_with_gc_either_keeps_the_run_or_is_refused(store, moment):
    """The extension is asked for just before gc marks the run, or just before it frees the id."""
    record = catalog.get(store, "done")
    rig, extensions = Rig(store, record=record, allow_code=True), []

    def extend(verb, _key):
        if verb == moment and not extensions:
            extensions.append(pool.submit(rig.resume, epochs=5))
            until(lambda: moment == "delete" or rig.now.number > 2)

    with ThreadPoolExecutor(1) as pool:
        hooked = HookedStore(store, extend)
        if removed := Collector(hooked, 0, dry_run=False).collect_run(record).runs:
            catalog.remove(hooked, record)
        assert bool(removed) == (moment == "delete")
        with pytest.raises(NotFoundError) if removed else contextlib.nullcontext():
            extensions[0].result()
    assert removed or rig.finish()[0].total_epochs == 5


def test_a_second_gc_leaves_a_run_that_the_first_has_marked(store):
    record = catalog.get(store, "done")
    assert [Collector(store, 0, dry_run=False).collect_run(record).runs for _ in range(2)] == [["done"], []]
    assert catalog.removal_began(store, catalog.IndexEntry.of(record))


def test_a_gc_that_fails_midway_leaves_the_run_free_to_be_extended(api, store):
    with mock.patch("triggers.control.terminate_run", side_effect=UnavailableError("the hub is away")):
        assert api.call("POST", "gc", {"older_than_days": 0}).status_code == 503
    assert api.json("POST", "runs/done/extend", {"epochs": 9})["status"] == "pending"


def test_a_change_to_a_run_that_has_no_announcement_never_looks_like_a_lost_record(store):
    rig, seen = Rig(store, record=catalog.get(store, "paused")), []
    store.clear(rig.run.announcements)
    watched = HookedStore(store, lambda *_: seen.append(rig.now.state))
    assert lifecycle.append(records.RunFolder(watched, rig.record.nonce), rig.now.then("cancelled"))
    assert (set(seen), len(store.entries(rig.run.announcements))) == ({"paused", "cancelled"}, 1)


def test_deleting_a_run_does_not_hand_its_id_to_one_that_had_lost_it(api, store, original):
    api.json("DELETE", "runs/done")
    newer = Rig(store, run_id="done")
    newer.finish()
    shutil.copytree(original.root, store.root, dirs_exist_ok=True)
    api.json("DELETE", "runs/done")
    assert api.call("GET", "runs/done").status_code == 404
    assert api.json("GET", f"runs/done-{newer.record.nonce[:6]}")["status"] == "completed"


def test_a_run_that_has_lost_both_its_records_keeps_its_uploads_and_is_recovered(api, store):
    record, uploads = catalog.get(store, "done"), Shelf(store).digests()
    expected = api.json("GET", "runs/done")["result"]
    for key in [key_of(store, "done", pattern) for pattern in ("^ids/", "^index/", "^changes/")]:
        store.delete(key)
    collect(api, days=30)
    assert Shelf(store).digests() == uploads
    api.json("POST", "repair")
    assert api.json("GET", f"runs/recovered-{record.nonce[:6]}")["result"] == expected
