"""Runs whose activities Durable loses, and runs that only wait. The steps are stand-ins, and the waits are short."""

import importlib
import itertools
import json
import os
import threading
import time
from types import SimpleNamespace

import pytest

from orchestrators import training
from steptrain.control import verbs
from steptrain.executors import dispatch
from steptrain.host.engine.dispatcher import Engine
from steptrain.runs import catalog, lifecycle
from steptrain.runs.lifecycle import Failure
from steptrain.runs.records import RunFolder
from steptrain.settings import Settings
from steptrain.spec import parse_spec
from steptrain.steps import slots, tickets
from steptrain.steps.payloads import StepResult
from steptrain.system.host_config import ACTIVITY_SLOTS, OVERRIDE_PREFIX
from tests.support.desk import until
from tests.support.hosted import Hosted
from triggers import recovery, waiting, watchdog

pytestmark = pytest.mark.slow

SDK = importlib.import_module("azure.durable_functions.models.DurableOrchestrationClient")
SEARCH = {"search": {"searcher": "grid", "space": {"optimizer.lr": {"type": "categorical", "vals": [0.01, 0.1]}}}}


@pytest.fixture
def hub(folder, monkeypatch):
    """`lose` and `lose_result` list the starts of "activity instance" to drop, once each.

    A step is noted in `steps`, waits for `gate`, and then fails if `failing`, or else pauses its run.
    """
    hub = SimpleNamespace(lose=[], lose_result=[], steps=[], gate=threading.Event(), failing=False)
    run_activity = Engine._run_activity

    async def run_or_lose(engine, activity):
        for losses in (hub.lose, hub.lose_result):
            for loss in losses:
                if f"{activity['name']} {activity['instance_id']}".startswith(loss):
                    losses.remove(loss)
                    if losses is hub.lose_result:
                        await engine._outcome(activity)
                    return engine._slots.release()
        return await run_activity(engine, activity)

    def step(request, *_arguments, **_options):
        hub.steps.append(request.run.id)
        hub.gate.wait()
        if hub.failing:
            return StepResult(status="retry", error=Failure(code="unavailable", message="the store is away"))
        lifecycle.end(RunFolder(folder, request.run.nonce), request.run.generation, "paused", cause="pause")
        return StepResult(status="stopped", result={"status": "paused"})

    monkeypatch.setenv("STEPTRAIN_STORE", str(folder.root))
    monkeypatch.setattr(Engine, "_run_activity", run_or_lose)
    monkeypatch.setattr(dispatch._executor, "run", step)
    monkeypatch.setattr(waiting, "SLACK_SECONDS", 0.2)
    monkeypatch.setattr(watchdog, "grace_seconds", lambda _: 0.15)
    until(lambda: not slots._held)
    slots._before_last_release = 0.0, []  # or an earlier test's last activity would seem to hold a slot
    yield hub
    hub.gate.set()
    until(lambda: not slots._held)


@pytest.fixture
def api(hub, tmp_path):
    with Hosted(tmp_path / "host.db") as hosted:
        yield hosted


@pytest.fixture
def short_silence(monkeypatch):
    monkeypatch.setattr(slots, "silence_seconds", lambda _: 1)


@pytest.fixture
def short_period(monkeypatch, short_silence):
    monkeypatch.setattr(watchdog, "period_seconds", lambda _: 1)


def retries(api, run_id):
    events = api.json("GET", f"runs/{run_id}/timeline")["events"]
    return [event["message"] for event in events if event["kind"] == "retry"]


def reason(api, run_id):
    return (api.json("GET", f"runs/{run_id}")["waiting"] or {}).get("reason")


def test_a_watched_run_says_that_nothing_is_known_and_goes_on(api, hub, short_silence):
    hub.lose += ["TrainActivity r", "WatchdogActivity"]
    api.json("POST", "runs?id=r", {})
    run = api.json("GET", "runs/r")
    assert run["waiting"]["reason"] == "unknown" and run["waiting"]["since"] >= run["created_at"]
    until(lambda: reason(api, "r") is None)
    until(lambda: hub.steps)
    (note,) = retries(api, "r")
    assert "Durable lost a step" in note and (hub.steps, hub.lose) == (["r"], [])
    # The watchdog whose own activity was lost does not stay behind.
    until(lambda: api.watchdogs()["now"] == "Terminated")


def test_runs_that_nobody_watches_go_on_and_then_nothing_is_left_running(api, hub, short_period):
    hub.lose += ["TrainActivity lost", "WatchdogActivity"]
    hub.lose_result += ["TrainActivity ended"]
    hub.gate.set()
    for run_id in ("lost", "ended"):
        api.json("POST", f"runs?id={run_id}", {})
    until(lambda: api.orchestrations() == {"lost": "Completed", "ended": "Completed"})
    until(lambda: not {"Pending", "Running"} & set(api.watchdogs().values()))
    assert (hub.steps, len(retries(api, "lost")), retries(api, "ended")) == (["ended", "lost"], 1, [])


def test_a_sleeping_watchdog_keeps_no_host_up_and_goes_with_the_last_run(api, hub):
    hub.gate.set()
    api.json("POST", "runs?id=r", {})
    until(lambda: not api.host.busy() and list(api.watchdogs().values()) == ["Running"])
    api.json("DELETE", "runs/r")
    assert api.watchdogs() == {}


def test_a_search_starts_a_lost_trial_again_while_another_trains(hub, short_silence, tmp_path, monkeypatch):
    monkeypatch.setenv(OVERRIDE_PREFIX + ACTIVITY_SLOTS, "3")
    hub.lose += ["TrainActivity s-t2"]
    with Hosted(tmp_path / "host.db") as api:
        api.json("POST", "runs?id=s", SEARCH)
        until(lambda: hub.steps == ["s-t1"])
        assert (reason(api, "s"), reason(api, "s-t1"), reason(api, "s-t2")) == (None, None, "unknown")
        until(lambda: reason(api, "s") is None and "s-t2" in hub.steps)
        assert len(retries(api, "s")) == 1


def test_runs_that_wait_for_a_slot_keep_their_places_and_are_charged_nothing(api, hub, short_period):
    run_ids = [f"r{number}" for number in range(6)]
    for run_id in run_ids:
        api.json("POST", f"runs?id={run_id}", {})
    until(lambda: reason(api, "r1") == "slot" and "now" in api.watchdogs())
    shown = api.json("GET", "runs/r1")["waiting"]
    assert api.json("POST", "runs/r1/resume")["waiting"] == shown
    summaries = {run["id"]: run["waiting"] for run in api.json("GET", "summaries")["runs"]}
    assert (summaries["r0"], summaries["r1"]) == (None, shown)
    hub.gate.set()
    until(lambda: not {"Pending", "Running"} & set(api.watchdogs().values()))
    assert hub.steps == run_ids
    assert [retries(api, run_id) for run_id in run_ids] == [[]] * 6


def test_the_checks_that_pile_up_behind_a_step_are_carried_out_once(api, hub, short_period, monkeypatch):
    checks, clear = [], slots.clear_abandoned
    monkeypatch.setattr(slots, "clear_abandoned", lambda store: checks.append(clear(store)))
    monkeypatch.setattr(watchdog, "period_seconds", lambda _: 10**6)
    api.json("POST", "runs?id=r", {})
    until(lambda: hub.steps)
    for due in range(5):
        plan = {"due": due, "resumed": None, "timeout_seconds": 0.05, "retry_seconds": 1}
        api.manage("POST", f"orchestrators/WatchdogOrchestrator/background.watchdog.{due}", json.dumps(plan))
    until(lambda: api.manage("GET", "instances/background.watchdog.4?showHistory=true").text.count("TaskSched") > 2)
    hub.gate.set()
    until(lambda: not api.host.busy())
    assert len(checks) == 1


def test_resume_starts_a_run_with_no_step_at_work_again_and_leaves_a_working_one_alone(api, hub):
    hub.lose += ["TrainActivity r"]
    api.json("POST", "runs?id=r", {})
    until(lambda: not hub.lose)
    api.json("POST", "runs/r/resume")
    until(lambda: hub.steps)
    assert api.json("POST", "runs/r/resume")["waiting"] is None
    (note,) = retries(api, "r")
    assert "was resumed" in note and hub.steps == ["r"]


def test_a_run_between_two_attempts_waits_for_a_retry_until_it_is_resumed(api, hub, short_silence, monkeypatch):
    for module in (training, waiting):
        monkeypatch.setattr(module, "backoff_seconds", lambda _: 600)
    hub.failing = True
    hub.gate.set()
    api.json("POST", "runs?id=r", {})
    until(lambda: reason(api, "r") == "retry")
    monkeypatch.setattr(slots, "silence_seconds", lambda _: 0)
    assert reason(api, "r") == "retry" and "now" not in api.watchdogs()
    hub.failing = False
    api.json("POST", "runs/r/resume")
    until(lambda: api.json("GET", "runs/r")["status"] == "paused")


def test_a_run_waits_for_its_remote_job_and_resume_leaves_the_job_alone(api, folder, monkeypatch):
    monkeypatch.setattr("steptrain.control.admission.admit", lambda *_: None)
    monkeypatch.setattr(dispatch.supervision, "advance", lambda *_: StepResult(status="waiting", poll_seconds=30))
    api.json("POST", "runs?id=r", {"resources": {"executor": "ray"}})
    ticket = tickets.Ticket(key="g1-0-train", executor="ray", request={}, created_at=1e9, timeout_seconds=1)
    tickets.write(RunFolder(folder, catalog.get(folder, "r").nonce), ticket)
    until(lambda: reason(api, "r") == "job")
    assert api.json("POST", "runs/r/resume")["waiting"]["since"].startswith("2001-09-09")
    assert retries(api, "r") == []


def test_a_lost_dry_run_fails_with_the_cause_and_one_that_waits_for_a_slot_goes_on(
    api, hub, short_silence, monkeypatch
):
    monkeypatch.setattr(dispatch._executor, "run", lambda *_, **__: hub.gate.wait() and StepResult(status="done"))
    hub.lose += ["EstimateActivity estimate.lost"]
    api.json("POST", "runs?id=r", {})
    until(lambda: slots._held)
    for name in ("lost", "waiting"):
        api.json("POST", f"estimates?id={name}", {})
    until(lambda: api.json("GET", "estimates/waiting") and "now" in api.watchdogs())
    api.json("POST", "runs/r/cancel")
    hub.gate.set()
    assert "Durable lost the dry run" in until(lambda: api.json("GET", "estimates/lost")["error"])["message"]
    assert api.json("GET", "estimates/waiting")["status"] == "completed"


def test_other_instances_see_a_long_activitys_lease_until_it_ends_or_expires(folder, monkeypatch):
    monkeypatch.setenv("STEPTRAIN_STORE", str(folder.root))
    monkeypatch.setattr(slots, "FIRST_WRITE_SECONDS", 0)
    settings = Settings(folder, data_dir=None)
    with slots.holding("abc"):
        (entry,) = until(lambda: folder.entries("leases/"))
    assert folder.entries("leases/") == []
    folder.write(entry.key, b"")  # as a killed worker leaves it
    assert [(lease.nonce, lease.in_this_process) for lease in slots.leases(settings)] == [("abc", False)]
    assert slots.all_taken(settings, slots.leases(settings), besides=set())
    assert not slots.all_taken(settings, slots.leases(settings), besides={"abc"})
    os.utime(folder.root / entry.key, (time.time() - 3600,) * 2)
    assert slots.leases(settings) == []
    slots.clear_abandoned(folder)
    assert folder.entries("leases/") == []


def test_a_lease_is_renewed_often_enough_for_resume_while_a_step_has_no_heartbeat_yet(folder, monkeypatch):
    monkeypatch.setenv("STEPTRAIN_STORE", str(folder.root))
    pauses = []
    slots._keep_in_store(
        "leases/abc-1", SimpleNamespace(wait=lambda seconds: pauses.append(seconds) or sum(pauses) > 99)
    )
    often = list(itertools.takewhile(lambda seconds: seconds < recovery._HEARD_SECONDS, pauses))
    assert sum(often) >= 60 and pauses[len(often) :] == [30, 30]


def test_the_hub_is_not_asked_about_runs_that_have_ended(api, folder, monkeypatch):
    settings, calls = Settings(folder, data_dir=None), []
    for number in range(50):
        record = verbs.create(settings, f"r{number}", parse_spec(SEARCH if number % 10 == 0 else {}), None)
        lifecycle.end(RunFolder(folder, record.nonce), 1, ("completed", "failed", "cancelled", "paused")[number % 4])
    for name in ("get_async_request", "post_async_request", "delete_async_request"):
        real = getattr(SDK, name)
        monkeypatch.setattr(
            SDK, name, lambda url, *rest, real=real, **more: calls.append(url) or real(url, *rest, **more)
        )
    assert len(api.json("GET", "runs")["runs"]) == len(api.json("GET", "summaries")["runs"]) == 50
    assert (api.json("GET", "runs/r0")["status"], calls) == ("completed", [])
    api.json("POST", "runs?id=new", {})
    calls.clear()
    api.json("GET", "runs")
    assert len(calls) == 1


@pytest.fixture
def harsh_api(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPTRAIN_HARSH", "lost=0,twice=0,late=0,errors=0,delay_seconds=0.4")
    monkeypatch.setattr(dispatch._executor, "run", lambda *_, **__: hub.gate.wait() and StepResult(status="done"))
    with Hosted(tmp_path / "host.db") as hosted:
        yield hosted


def test_a_dry_run_that_is_deleted_at_once_is_gone(harsh_api):
    harsh_api.json("POST", "estimates?id=e", {})
    assert harsh_api.json("DELETE", "estimates/e")["deleted"]
    assert (harsh_api.call("GET", "estimates/e").status_code, harsh_api.orchestrations()) == (404, {})


def test_resume_of_a_suspended_run_does_not_answer_paused(harsh_api):
    harsh_api.json("POST", "runs?id=r", {})
    harsh_api.manage("POST", "instances/r/suspend")
    until(lambda: harsh_api.json("GET", "runs/r")["status"] == "paused")
    assert harsh_api.json("POST", "runs/r/resume")["status"] == "pending"
