"""A second host on a store. A process can hold only one host, so the first is played by what it leaves in the store."""

import json
import time
from unittest import mock

import pytest

from steptrain.control import verbs
from steptrain.runs import heartbeat, lifecycle, logs
from steptrain.runs.heartbeat import Heartbeat
from steptrain.runs.records import RunFolder, timestamp
from steptrain.search import trial_runs
from steptrain.search.director import direct
from steptrain.settings import Settings
from steptrain.spec import parse_spec
from steptrain.steps import slots, tickets
from steptrain.steps.payloads import RunRef, SearchRequest
from tests.support.desk import until
from tests.support.hosted import Hosted, without_training
from tests.support.shelf import backdate

pytestmark = pytest.mark.slow

SEARCH = {"search": {"searcher": "grid", "space": {"optimizer.lr": {"type": "categorical", "vals": [0.01, 0.1]}}}}
DAY = 86400


@pytest.fixture
def second(folder, tmp_path):
    until(lambda: not slots._held)
    with without_training(folder), Hosted(tmp_path / "second.db") as hosted:
        yield hosted


def started_long_ago(store, run_id, document):
    settings, then = Settings(store, data_dir=None), time.time() - 2 * DAY
    with mock.patch.object(time, "time", lambda: then), mock.patch("steptrain.control.admission.admit"):
        record = verbs.create(settings, run_id, parse_spec(document), None)
        if record.spec.search:
            direct(settings, SearchRequest(run=RunRef(id=run_id, nonce=record.nonce, generation=1)))
    return trial_runs.working_folders(store, record)[0]


def trains(run, at):
    heartbeat.write(run, Heartbeat(generation=1, step=0, compute_seconds=0, at=at))


def loads_torch(run, at):
    run.store.write(f"leases/{run.nonce}-0", b"")
    backdate(run.store.root / "leases", (time.time() - at) / DAY)


def does_a_dry_run(run, at):
    loads_torch(RunFolder(run.store, ""), at)


def waits_to_retry(run, at):
    logs.write_event(run, logs.new_event("retry", "killed").model_copy(update={"at": timestamp(at - 50)}))


def waits_for_a_job(run, at):
    tickets.write(
        run, tickets.Ticket(key="g1-0-train", executor="ray", request={}, created_at=at - 300, timeout_seconds=1)
    )


def check(api):
    plan = {"due": 0, "resumed": None, "timeout_seconds": 60, "retry_seconds": 1}
    api.manage("POST", "orchestrators/WatchdogOrchestrator/background.watchdog.test", json.dumps(plan))
    until(lambda: api.watchdogs().get("test") == "Completed")


@pytest.mark.parametrize(
    ("document", "sign"),
    [
        *(({}, sign) for sign in (trains, loads_torch, does_a_dry_run, waits_to_retry)),
        ({"resources": {"executor": "ray"}}, waits_for_a_job),
        (SEARCH, loads_torch),
    ],
)
def test_neither_reads_nor_the_watchdog_take_runs_from_a_host_until_it_is_silent(
    second, folder, monkeypatch, document, sign
):
    monkeypatch.setattr("triggers.other_hosts._REMEMBERED_SECONDS", 0)
    first = started_long_ago(folder, "first", document)
    started_long_ago(folder, "queued", {})
    sign(first, time.time())
    if document is SEARCH:
        second.json("GET", "runs/first-t1")
    assert second.watchdogs() == {}
    check(second)
    second.json("GET", "summaries")
    assert all("another host" in run["warnings"][-1] for run in second.json("GET", "runs")["runs"])
    assert second.orchestrations() == {}
    sign(first, time.time() - DAY)
    second.json("GET", "runs/queued")
    assert second.orchestrations().keys() == {"queued"}


def test_a_run_that_has_only_just_been_started_is_left_alone_without_a_warning(second, folder):
    verbs.create(Settings(folder, data_dir=None), "r", parse_spec({}), None)
    assert (second.json("GET", "runs/r")["warnings"], second.orchestrations()) == ([], {})


@pytest.mark.parametrize("document", [{}, SEARCH])
def test_resume_takes_one_run_over_and_the_other_hosts_step_stops(second, folder, monkeypatch, document):
    monkeypatch.setattr("triggers.other_hosts._REMEMBERED_SECONDS", 3600)
    first = started_long_ago(folder, "first", document)
    started_long_ago(folder, "queued", {})
    trains(first, time.time())
    second.json("POST", "runs/first/resume")
    until(lambda: lifecycle.current(first).generation == 2)
    second.json("GET", "runs")  # the other host's next step has not shown itself yet
    assert "first" in second.orchestrations() and "queued" not in second.orchestrations()


def test_a_dry_run_on_another_instance_of_this_host_holds_nothing_back(second, folder):
    second.json("POST", "estimates", {})
    does_a_dry_run(started_long_ago(folder, "r", {}), time.time())
    second.json("GET", "runs/r")
    assert "r" in second.orchestrations()
