"""What MLflow's own client reads back, whatever befalls the run or the server."""

import importlib.util
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from steptrain.control import verbs
from steptrain.errors import ConflictError, InputError, UnavailableError
from steptrain.spec import parse_spec
from steptrain.spec.changes import trains_alike
from steptrain.tracking import reporter
from steptrain.tracking.curves import points, with_result
from steptrain.tracking.mirror import MirrorGroup, accepted_name
from tests.support.desk import until
from tests.support.project_rig import ProjectRig
from tests.support.rig import Killed, Rig, Tiny, raising, troubled
from tests.support.tracked import TrackedRig, TrackedSearchRig, expected_curves
from tests.views.logging_recipe import BY_EPOCH, LENGTH, LOGGING, MARKUP

TRACKED = {"tracking": "mlflow", "step": {"epochs": 1}}


def curves_of(rig):
    last = rig.newest().manifest.standing.position.batch
    return expected_curves(rig.metrics(), *[(last, rig.now.result.metrics["test"])] if rig.now.result else [])


def points_sent(relay):
    bodies = [json.loads(body) for path, body in relay.requests if path.endswith("log-batch")]
    return [(point["key"], point["step"]) for body in bodies for point in body.get("metrics", [])]


@pytest.mark.slow
def test_kills_a_pause_and_an_extension_make_one_run_with_each_point_once(folder, relay, mlflow, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)  # as in a job, of which a run may take many
    recipe = troubled({8: raising(Killed()), 30: lambda *_: rig.pause(), 60: raising(Killed())})
    spec = TRACKED | {"epochs": 12, "tracking": {"experiment": "Our tests"}, "tags": {"team": "vision"}}
    rig = TrackedRig(folder, spec, recipe, tracking_uri=relay.url)
    rig.drive()
    paused = mlflow.run(rig.record.id)
    assert (paused.info.status, paused.data.tags["steptrain.status"]) == ("KILLED", "paused")
    assert mlflow.curves(rig.record.id) == curves_of(rig)

    rig.resume()
    first_test = rig.finish()[0].metrics["test"]
    rig.deliver(*rig.calls[-1])
    rig.resume(epochs=13)
    result = rig.finish()[0]

    run = mlflow.run(rig.record.id)
    assert mlflow.curves(rig.record.id) == expected_curves(
        rig.metrics(), (60, first_test), (65, result.metrics["test"])
    )
    assert len(points_sent(relay)) == len(set(points_sent(relay)))
    assert (run.info.status, mlflow.client.get_experiment(run.info.experiment_id).name) == ("FINISHED", "Our tests")
    assert run.data.params.items() >= {"optimizer.lr": "0.001", "optimizer.name": "adamw", "epochs": "12"}.items()
    tags = {"team": "vision", "steptrain.now.epochs": "13", "steptrain.weights_sha256": result.weights_sha256}
    assert run.data.tags.items() >= tags.items()
    assert result == Rig(folder, {"epochs": 13}).finish()[0]


@pytest.mark.slow
@pytest.mark.parametrize("call", ["runs/create", "runs/log-batch"])
def test_a_sender_that_dies_before_it_hears_the_answer_doubles_nothing(folder, relay, mlflow, call):
    rig = Rig(folder, tracking_uri=relay.url)
    rig.finish()
    relay.meddle = lambda path, _body, forward: (forward(), None)[path.endswith(call)]
    with pytest.raises(UnavailableError):
        MirrorGroup(rig.settings, rig.record).update()
    relay.restore()
    MirrorGroup(rig.settings, rig.record).update()
    assert mlflow.curves(rig.record.id) == curves_of(rig)
    # Not even sent again, since a server that keeps files would append them.
    assert len(points_sent(relay)) == len(set(points_sent(relay)))


@pytest.mark.slow
def test_two_senders_in_step_with_each_other_double_nothing(folder, relay, mlflow):
    rig = Rig(folder, tracking_uri=relay.url)
    rig.finish()
    both = threading.Barrier(2)

    def in_step(path, body, forward):
        if path.endswith("runs/create") or b'"metrics"' in body:
            both.wait(60)
        return forward()

    relay.meddle = in_step
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: MirrorGroup(rig.settings, rig.record).update(), range(2)))
    assert len(points_sent(relay)) == 2 * len(set(points_sent(relay)))
    assert mlflow.curves(rig.record.id) == curves_of(rig)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reply", "reason"),
    [(None, "cannot be reached"), ((503, b"down"), "answered HTTP 503"), ((401, b"no"), "refused the host's cred")],
)
def test_an_outage_gives_one_warning_and_the_points_follow(folder, relay, mlflow, reply, reason, caplog, capfd):
    relay.meddle = lambda *_: reply
    rig = TrackedRig(folder, TRACKED, tracking_uri=relay.url)
    assert rig.finish() == Rig(folder).finish()
    with pytest.raises(UnavailableError, match=reason) as refusal:
        reporter.catch_up(rig.settings, rig.record)
    (warning,) = rig.view().warnings
    assert reason in warning and f"steptrain track {rig.record.id}" in warning

    relay.restore()
    assert mlflow.ended(rig.record.id).info.status == "FINISHED"
    assert mlflow.curves(rig.record.id) == curves_of(rig)
    assert "hunter2" not in "".join([rig.log(), refusal.value.message, caplog.text, *capfd.readouterr()])


@pytest.mark.slow
def test_training_ends_while_the_server_still_hangs(folder, relay, mlflow, monkeypatch):
    monkeypatch.setattr(reporter, "LAST_POINTS_SECONDS", 0.1)
    released = threading.Event()
    relay.meddle = lambda _path, _body, forward: released.wait(400) and forward()
    rig = TrackedRig(folder, TRACKED, troubled({1: lambda *_: until(lambda: relay.requests)}), tracking_uri=relay.url)
    rig.finish()
    assert len(relay.requests) == len(rig.view().warnings) == 1
    released.set()
    mlflow.ended(rig.record.id)
    assert mlflow.curves(rig.record.id) == curves_of(rig)


@pytest.mark.slow
def test_a_failure_is_reported_until_the_run_is_resumed(folder, mlflow_url, mlflow):
    trouble = dict.fromkeys(range(8, 100), raising(ValueError("no good")))
    rig = TrackedRig(folder, TRACKED, troubled(trouble), tracking_uri=mlflow_url)
    rig.drive()
    run = mlflow.run(rig.record.id)
    assert run.info.status == "FAILED" and "no good" in run.data.tags["steptrain.error"]
    trouble.clear()
    rig.resume()
    rig.finish()
    run = mlflow.run(rig.record.id)
    assert (run.info.status, run.data.tags["steptrain.error"]) == ("FINISHED", "")


@pytest.mark.slow
@pytest.mark.parametrize("deleted", [False, True])
def test_an_end_between_two_steps_is_reported(folder, mlflow_url, mlflow, monkeypatch, deleted):
    monkeypatch.setattr(reporter, "LAST_POINTS_SECONDS", 0)
    rig = TrackedRig(folder, TRACKED, tracking_uri=mlflow_url)
    rig.deliver("TrainActivity", rig.plan().train_payload())
    reporter.catch_up(rig.settings, rig.record)
    prefix = rig.run.prefix
    rig.delete() if deleted else verbs.cancel(rig.settings, rig.record)
    assert mlflow.ended(rig.record.id).info.status == "KILLED"
    assert bool(folder.entries(prefix)) != deleted


@pytest.mark.slow
def test_names_that_mlflow_refuses_lose_nothing(folder, relay, mlflow):
    names = ["top@5", "top#5", "../up", "a//b", "猫"]

    class Odd(Tiny):
        def metrics(self, model, batch):
            return {name: float(number) for number, name in enumerate(names)} | {"nan": float("nan")}

    tags = {
        "": "empty",
        "<b>" * 100: "x" * 1000,
        "mlflow.runName": "other",
        "banned": "by this server",
        "plain": "kept",
    }
    refusal = (400, b'{"error_code": "INVALID_PARAMETER_VALUE", "message": "no"}')
    relay.meddle = lambda _path, body, forward: refusal if b"banned" in body else forward()
    rig = TrackedRig(folder, {"tracking": True, "tags": tags}, Odd, tracking_uri=relay.url)
    rig.finish()
    run = mlflow.run(rig.record.id)
    assert [run.data.metrics[accepted_name(f"test/{name}")] for name in names] == list(range(len(names)))
    assert run.data.tags.items() >= {"plain": "kept", "tags.mlflow.runName": "other"}.items()
    assert {"empty", "x" * 500} <= set(run.data.tags.values())
    assert (run.info.status, run.data.params["seed"]) == ("FINISHED", "0")
    assert rig.view().warnings == ["MLflow refused these parameters or tags: banned."]


@pytest.mark.slow
def test_logged_numbers_and_further_splits_are_sent_once(folder, relay, mlflow):
    rig = ProjectRig(folder, LOGGING, LENGTH)
    settings = replace(rig.settings, tracking_uri=relay.url)
    rig.deliver("TrainActivity", rig.plan().train_payload())
    MirrorGroup(settings, rig.record).update()
    result = rig.finish()[0]
    MirrorGroup(settings, rig.record).update()
    curves = mlflow.curves(rig.record.id)
    assert (curves["logged/loss"], curves["epoch_logged/loss"]) == ([(50, 24.5)], BY_EPOCH)
    assert len(curves[accepted_name(f"epoch_logged/{MARKUP}")]) == 10
    assert curves["test_easy/loss"] == [(52, result.metrics["test_easy"]["loss"])]
    assert len(points_sent(relay)) == len(set(points_sent(relay)))
    assert "model.name" not in mlflow.run(rig.record.id).data.params


def test_a_result_on_a_further_validation_split_repeats_no_point():
    row = {"kind": "validation", "batch": 5, "validation": {"f1": 0.5, "hard/f1": 0.25}}
    result = {"total_epochs": 1, "metrics": {"validation": {"f1": 0.5}, "validation_hard": {"f1": 0.25}}}
    assert [point.name for point in points(with_result([row], result, 5))] == ["validation/f1", "validation/hard/f1"]


@pytest.mark.slow
def test_trials_are_nested_under_their_search(folder, mlflow_url, mlflow, monkeypatch):
    monkeypatch.setattr(reporter, "LAST_POINTS_SECONDS", 0)
    rates = {"type": "categorical", "vals": [0.1, 0.01, 0.001]}
    search = {"searcher": "adaptive_asha", "max_trials": 3, "space": {"optimizer.lr": rates}}
    rig = TrackedSearchRig(folder, {"tracking": "mlflow", "epochs": 4, "search": search}, tracking_uri=mlflow_url)
    rig.finish()
    parent = mlflow.ended(rig.record.id)
    assert parent.data.metrics["test/accuracy"] == rig.now.result.accuracy
    assert parent.data.tags["steptrain.best_trial"] == rig.now.result.best_trial
    for trial in rig.view().trials:
        run = mlflow.run(trial.id)
        assert (run.info.status, run.data.tags["mlflow.parentRunId"]) == ("FINISHED", parent.info.run_id)
        assert float(run.data.params["optimizer.lr"]) == trial.hyperparameters["optimizer.lr"]
        assert run.data.metrics["validation/loss"] == trial.metric
        assert ("test/accuracy" in run.data.metrics) == (trial.id == rig.now.result.best_trial)


@pytest.mark.slow
def test_a_run_without_tracking_is_reported_only_when_asked(folder, relay, mlflow):
    rig = TrackedRig(folder, tracking_uri=relay.url, experiment_name="The host's")
    rig.finish()
    assert not relay.requests
    link = reporter.catch_up(rig.settings, rig.record)
    assert link.mlflow_run_id == mlflow.run(rig.record.id).info.run_id
    assert mlflow.client.get_experiment(link.experiment_id).name == "The host's"
    assert mlflow.curves(rig.record.id) == curves_of(rig)


@pytest.mark.parametrize(
    ("uri", "problem"),
    [(None, "MLFLOW_TRACKING_URI is not set"), ("sqlite:///here.db", "absolute path"), ("/a", "install mlflow-skinny")],
)
def test_a_host_that_cannot_report_says_why_and_trains(folder, monkeypatch, uri, problem):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *a: None if name == "mlflow" else find_spec(name, *a))
    rig = TrackedRig(folder, TRACKED, tracking_uri=uri)
    rig.finish()
    (warning,) = rig.view().warnings
    assert problem in warning
    with pytest.raises(ConflictError, match=problem):
        reporter.catch_up(rig.settings, rig.record)


@pytest.mark.slow
def test_tracking_can_be_switched_on_by_a_resume(folder, mlflow_url, mlflow):
    rig = TrackedRig(folder, recipe=troubled({8: lambda *_: rig.pause()}))
    rig.drive()
    rig.settings = replace(rig.settings, tracking_uri=mlflow_url)
    rig.resume({"tracking": "mlflow"})
    rig.finish()
    assert trains_alike(rig.record.spec, rig.now.spec) and rig.now.anchor is None
    assert mlflow.curves(rig.record.id) == curves_of(rig)


@pytest.mark.parametrize("value", ["https://user:hunter2@localhost", {"uri": "https://user:hunter2@localhost"}])
def test_a_spec_cannot_name_the_server(value):
    with pytest.raises(InputError, match="MLFLOW_TRACKING_URI") as refusal:
        parse_spec({"tracking": value})
    assert refusal.value.field == "tracking" and "hunter2" not in refusal.value.message
