"""Azure bills each call to the store. These count them with a clock that the test moves."""

import asyncio
import functools
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from steptrain.control import verbs
from steptrain.executors import dispatch
from steptrain.runs import catalog, checkpoints, heartbeat, lifecycle, logs
from steptrain.steps.attempt import Attempt, StepContext
from steptrain.steps.payloads import TrainRequest
from steptrain.training.work.committer import Committer
from steptrain.training.work.entry import execute
from steptrain.views import runs, timeline
from tests.support.rig import CountingStore, Rig, troubled
from triggers import reconcile
from triggers.hub import Orchestration
from triggers.runs import get_run

SHORT_STEPS = {"epochs": 4, "step": {"batches": 2}}


@pytest.fixture
def clock(monkeypatch):
    """Time stands still, and no thread watches the run: `clock.attempt` is the attempt at work."""
    clock = SimpleNamespace(now=0.0, attempt=None)
    monkeypatch.setattr("tests.support.rig.StepContext", functools.partial(StepContext, clock=lambda: clock.now))
    monkeypatch.setattr(Attempt, "_watch", lambda attempt: None)
    enter = Attempt.__enter__
    monkeypatch.setattr(Attempt, "__enter__", lambda attempt: setattr(clock, "attempt", attempt) or enter(attempt))
    monkeypatch.setattr(heartbeat, "_SILENCE_SECONDS", 3600)
    monkeypatch.setattr(dispatch, "_SEQUEL_SECONDS", 3600)
    return clock


@pytest.fixture
def stepping(folder, clock, monkeypatch):
    """A run in mid-course, and a function that takes its next step through the worker and a warm process."""
    rig = Rig(CountingStore(folder), SHORT_STEPS)
    plan = rig.plan()

    def in_process(request, *_arguments, **_options):
        return execute(StepContext(rig.settings, clock=lambda: clock.now), request, rig.warm)

    def step():
        reply = dispatch.dispatch(TrainRequest.model_validate(plan.train_payload()))
        if reply["status"] == "continue":
            plan.advance(reply)
        return reply

    monkeypatch.setattr(dispatch, "current_settings", lambda: rig.settings)
    monkeypatch.setattr(dispatch._executor, "run", in_process)
    with rig.staying_warm():
        for _ in range(5):
            step()
        yield rig, step


def count(store, action):
    store.calls.clear()
    action()
    return store.calls.total()


def test_a_warm_step_makes_at_most_18_calls(stepping):
    rig, step = stepping
    assert max(count(rig.settings.store, step) for _ in range(3)) <= 18
    assert len(checkpoints.stored_ids(rig.run)) == rig.now.spec.checkpoint.keep_last
    assert [event.step for event in timeline.read(rig.run).events[1:]] == list(range(1, 9))


@pytest.mark.parametrize("verb", ["pause", "delete"])
def test_a_warm_step_commits_nothing_after_a_stop_between_two_steps(stepping, folder, verb):
    rig, step = stepping
    run = rig.run
    verbs.pause(rig.settings, rig.record, "pause") if verb == "pause" else rig.delete()
    before = checkpoints.stored_ids(run)
    assert step()["result"] == {"status": f"{verb}d"}
    assert checkpoints.stored_ids(run) == before
    assert verb == "pause" or not folder.entries(run.prefix)


@pytest.mark.parametrize("how", ["missing", "damaged"])
def test_a_warm_step_notices_a_lost_manifest_and_another_writer_of_the_log(stepping, folder, how):
    rig, step = stepping
    logs.write(rig.run, [logs.line("info", "From elsewhere.")])
    step()
    key = rig.run.key(f"checkpoints/{checkpoints.stored_ids(rig.run)[0]}")
    folder.delete(key) if how == "missing" else folder.write(key, b"{")
    step()
    assert f"is {how}" in rig.view().warnings[0]
    assert rig.log().index("From elsewhere.") < rig.log().index("Step 6 starts")


def test_a_poll_of_a_running_run_makes_at_most_4_calls_and_shows_what_the_records_do(stepping, folder, monkeypatch):
    rig, step = stepping
    store, ref = rig.settings.store, rig.plan().run
    request = SimpleNamespace(store=store, settings=rig.settings, durable=None)

    async def look_up(*_):
        return Orchestration("Running", run=ref)

    def poll():
        return asyncio.run(get_run(request, catalog.get(store, rig.record.id)))

    monkeypatch.setattr(reconcile, "look_up", look_up)
    monkeypatch.setattr("triggers.hub.look_up", look_up)
    logs.warn(rig.run, "A warning.")
    poll()
    step()
    assert count(store, poll) <= 4
    beat = heartbeat.read(rig.run).model_copy(update={"committed": None})
    assert poll() == runs.view_with_beat(replace(rig.settings, store=folder), rig.record, rig.now, beat)
    assert (len(poll().steps), poll().warnings) == (6, ["A warning."])
    folder.write(rig.run.key(lifecycle.name_of(1)), b"{")
    assert poll().error.code == "damaged"


def test_a_minute_of_training_with_a_busy_log_and_two_checkpoints_makes_at_most_90_calls(folder, clock, monkeypatch):
    store, totals, begin = CountingStore(folder), [], Committer.begin
    looks = math.ceil(60 / heartbeat.INTERVAL_SECONDS)

    def time_passes(*_):
        clock.attempt.log("output", "A line.")
        clock.now += heartbeat.INTERVAL_SECONDS
        clock.attempt.check_in()
        totals.append(store.calls.total())

    def commit_at_once(committer, *arguments, **options):
        begin(committer, *arguments, **options)
        committer.wait()

    witness = Committer.add_witness
    monkeypatch.setattr(Committer, "begin", commit_at_once)
    monkeypatch.setattr(Committer, "add_witness", lambda committer, seen: (witness(committer, seen), committer.wait()))
    spec = {"batches": 3 * looks, "epochs": 100, "step": {"epochs": 100}}
    rig = Rig(store, spec, troubled(dict.fromkeys(range(3 * looks + 1), time_passes)))
    rig.deliver("TrainActivity", rig.plan().train_payload())
    assert rig.log().count("(periodic)") >= 5
    assert 60 < totals[-1] - totals[-1 - looks] <= 90


def test_every_look_notices_a_pause(folder, clock):
    seen = []

    def pause_between_two_heartbeats(*_):
        clock.attempt.check_in()
        verbs.pause(rig.settings, rig.record, "pause")
        clock.attempt.check_in()
        seen.append(clock.attempt.stop_cause())

    rig = Rig(folder, recipe=troubled({2: pause_between_two_heartbeats}))
    assert (rig.drive(), seen) == ({"status": "paused"}, ["pause"])
