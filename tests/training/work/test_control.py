"""Pause, resume, extend, fork and the compute limit, as they act on training."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from steptrain.control import verbs
from steptrain.errors import ConflictError, InputError, NotFoundError
from steptrain.runs import checkpoints, heartbeat, lifecycle
from steptrain.steps.attempt import Attempt, StepContext
from tests.support.rig import Killed, Rig, raising, troubled


def finished(store, changes=None, **how):
    rig = Rig(store, changes, **how)
    rig.finish()
    return rig


def test_an_extended_run_equals_one_that_was_that_long(store, folder):
    rig = finished(store, {"schedule": "step"})
    rig.resume(epochs=5)
    assert rig.view().result is None
    assert rig.finish() == Rig(folder, {"schedule": "step", "epochs": 5}).finish()
    assert rig.view().warnings == []


def test_extending_a_one_cycle_schedule_stretches_it_and_says_so(folder):
    rig = finished(folder, {"schedule": "one-cycle", "epochs": 2})
    rig.resume(epochs=4)
    rig.finish()
    longer = finished(folder, {"schedule": "one-cycle", "epochs": 4})
    assert [row["lr"] for row in rig.metrics("epoch")[2:]] == [row["lr"] for row in longer.metrics("epoch")[2:]]
    assert "laid out for 2 epochs and now spans 4" in rig.view().warnings[0]


def test_a_run_that_stopped_early_is_extended_only_with_more_patience(folder):
    rig = finished(folder, {"epochs": 9, "early_stopping": {"patience": 1, "min_delta": 9}})
    with pytest.raises(ConflictError, match="stopped early"):
        rig.resume(epochs=10)
    rig.resume({"early_stopping": {"patience": 3}}, epochs=10)
    assert rig.drive()["total_epochs"] == 4


def test_dropping_early_stopping_keeps_the_held_out_data_and_the_planned_length(folder):
    rig = finished(folder, {"epochs": 9, "early_stopping": {"patience": 1, "min_delta": 9}})
    with pytest.raises(ConflictError, match="stopped early"):
        rig.fork("latest", {"epochs": 20})
    rig.resume({"early_stopping": None}, epochs=9)
    assert rig.drive()["weights_sha256"] == Rig(folder, {"epochs": 9, "monitor": "loss"}).drive()["weights_sha256"]


def test_a_fork_keeps_its_parents_best_checkpoint(folder):
    parent = finished(folder, {"monitor": {"metric": "train_loss", "mode": "max"}})
    fork = parent.fork()
    best = [[kept.weights_sha256 for kept in rig.checkpoints() if kept.best] for rig in (parent, fork)]
    assert best[0] == best[1] != [parent.checkpoints()[0].weights_sha256]


def test_a_fork_holds_one_checkpoint_in_memory_at_a_time(folder, monkeypatch):
    parent = finished(folder, {"monitor": {"metric": "train_loss", "mode": "max"}, "checkpoint": {"keep_best": 2}})
    loaded, load = [], checkpoints.load

    def load_alone(*arguments):
        assert not any(earlier() for earlier in loaded)
        loaded.append(weakref.ref(checkpoint := load(*arguments)))
        return checkpoint

    monkeypatch.setattr(checkpoints, "load", load_alone)
    parent.fork()
    assert len(loaded) == 3


@pytest.mark.parametrize("by_id", [True, False])
def test_a_repeated_fork_gives_the_same_run_though_its_parent_has_trained_on(folder, by_id):
    parent = finished(folder, {"epochs": 1, "checkpoint": {"keep_last": 1, "keep_best": 0}})
    which = parent.checkpoints()[0].id if by_id else "latest"
    first = verbs.fork(parent.settings, parent.record, which, {"epochs": 2}, "child", None)
    parent.resume(epochs=4)
    parent.finish()
    assert verbs.fork(parent.settings, parent.record, which, {"epochs": 2}, "child", None) == first
    with pytest.raises(ConflictError):
        verbs.fork(parent.settings, parent.record, "latest", {"epochs": 5}, "child", None)


def test_a_change_that_the_step_has_outrun_pauses_the_run_and_discards_nothing(folder):
    def shorten(*_):
        lifecycle.append(rig.run, rig.now.then("restarting", next_spec=rig.now.spec.model_copy(update={"epochs": 1})))
        rig.job.interruption = "pause"

    rig = Rig(folder, {}, troubled({9: shorten}))
    rig.drive()
    verbs.begin_generation(rig.run, rig.now)
    shown = rig.view()
    assert (shown.status, shown.spec.epochs, shown.progress.batches_done) == ("paused", 3, 9)
    assert "reached epoch 2" in shown.warnings[0]


def test_a_fork_without_changes_ends_as_its_parent_did_and_outlives_it(store):
    spec = {"epochs": 110, "batch_size": 40, "step": {"epochs": 105}}
    parent = finished(store, spec)
    expected, base = parent.outcome(), parent.checkpoints()[1]
    fork = parent.fork(base.id)
    parent.delete()
    assert fork.finish() == expected
    assert fork.view().parent.checkpoint == base.id


@pytest.mark.parametrize(
    ("changes", "batches"),
    [({"optimizer": {"lr": 0.1}}, 15), ({"optimizer": "sgd"}, 15), ({"batch_size": 12}, 7 + 2 + 4)],
)
def test_a_fork_takes_changed_settings_from_mid_epoch_and_resumes_exactly(folder, changes, batches):
    parent = finished(folder, {"checkpoint": {"every_batches": 7}})
    base = parent.checkpoints()[-1]
    calm = parent.fork(base.id, changes)
    rough = parent.fork(base.id, changes | {"checkpoint": {"every_batches": 1, "keep_last": 1}})
    rough.recipe = troubled({3: raising(Killed())})

    assert calm.finish() == rough.finish() != parent.outcome()
    assert calm.metrics()[0] == parent.metrics()[0]
    assert calm.view().progress.batches_done == calm.view().progress.batches_total == batches
    assert [(kept.batch, kept.kind) for kept in rough.checkpoints()] == [(batches, "step"), (7, "fork")]


def test_a_fork_of_the_best_starts_at_the_best_epoch(folder):
    parent = finished(folder, {"monitor": {"metric": "train_loss", "mode": "max"}})
    assert parent.fork("best").view().progress.epoch == parent.view().result.best.epoch < 3


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"model": "mlp"}, "model.name"),
        ({"model": {"args": {"hidden": 7}}}, "model.args"),
        ({"data": "fashion-mnist"}, "data.source"),
        ({"early_stopping": True}, "data.validation"),
        ({"epochs": 2}, "epochs"),
        ({"epocs": 2}, "epocs"),
    ],
)
def test_changes_that_a_checkpoint_cannot_carry_are_refused(folder, changes, field):
    parent = finished(folder)
    with pytest.raises(InputError) as refusal:
        parent.fork("latest", changes)
    assert refusal.value.field == field
    assert len(folder.page("index/", 9).keys) == 1


@pytest.mark.parametrize("which", ["best", "g1-b3-00000000", "../x"])
def test_a_checkpoint_that_is_not_there_is_named(folder, which):
    with pytest.raises(NotFoundError, match="checkpoint"):
        finished(folder).fork(which)


def test_verbs_that_do_not_fit_the_status_are_refused(folder):
    done, cancelled = finished(folder), Rig(folder)
    verbs.cancel(cancelled.settings, cancelled.record)
    for verb in (done.pause, done.resume, cancelled.pause, cancelled.resume, lambda: cancelled.resume(epochs=9)):
        with pytest.raises(ConflictError):
            verb()
    with pytest.raises(ConflictError):
        verbs.cancel(done.settings, done.record)
    with pytest.raises(InputError, match="above the present 3"):
        done.resume(epochs=3)


def test_resumes_at_once_start_one_generation(store):
    rig = Rig(store)
    verbs.pause(rig.settings, rig.record, "pause")
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: rig.resume(), range(6)))
    assert (rig.now.state, rig.now.generation) == ("running", 2)


@pytest.fixture
def hourly(monkeypatch):
    """A recipe that takes an hour over each batch."""
    now = [0.0]
    monkeypatch.setattr("tests.support.rig.StepContext", lambda settings: StepContext(settings, lambda: now[0]))
    return troubled({call: lambda *_: now.append(now.pop() + 3600) for call in range(1, 16)})


def test_the_compute_limit_pauses_a_run_until_it_is_raised(folder, hourly):
    rig = Rig(folder, {"limits": {"compute_hours": 6}, "step": {"batches": 4, "seconds": None}}, hourly)
    assert rig.drive() == {"status": "paused"}
    newest = rig.checkpoints()[0]
    assert (newest.batch, newest.cause, rig.view().progress.compute_seconds) == (6, "compute_limit", 6 * 3600)
    assert "compute limit of 6 hours" in rig.view().warnings[0]
    with pytest.raises(ConflictError, match=r"higher limits\.compute_hours"):
        rig.resume()

    rig.resume({"limits": {"compute_hours": 99}})
    assert rig.finish() == Rig(folder).finish()
    assert rig.view().warnings == []


def test_the_hosts_ceiling_bounds_every_run(folder, hourly):
    with pytest.raises(InputError, match="STEPTRAIN_MAX_COMPUTE_HOURS"):
        Rig(folder, {"limits": {"compute_hours": 3}}, max_compute_hours=2)
    rig = Rig(folder, {}, hourly, max_compute_hours=2)
    assert rig.drive() == {"status": "paused"}
    assert rig.view().progress.batches_done == 2


@pytest.mark.parametrize("end", ["completed by another", "paused in another", "cancelled long ago"])
def test_a_step_that_wakes_after_the_runs_end_leaves_its_compute_time_alone(folder, monkeypatch, end):
    monkeypatch.setattr(heartbeat, "INTERVAL_SECONDS", 3600)
    rig, now = Rig(folder), [0.0]
    with Attempt(StepContext(rig.settings, lambda: now[0]), rig.record.id, rig.run, rig.now) as sleeper:
        if end == "cancelled long ago":
            lifecycle.end(rig.run, 1, "cancelled", at="2020-01-01T00:00:00.000000Z")
        else:
            rig.recipe = troubled({7: lambda *_: rig.pause()} if end == "paused in another" else {})
            rig.drive()
        before, now[0] = (rig.view().progress, heartbeat.read(rig.run)), 7200
    assert (rig.view().progress, heartbeat.read(rig.run)) == before
    assert sleeper.compute_seconds == 0, "which a late checkpoint would hold"
