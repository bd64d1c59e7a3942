"""From an HTTP request to test accuracy, through the embedded host and real step processes."""

import json
import math

import pytest
import requests

from tests.support.desk import Desk, until
from tests.support.server import SMALL, Server

pytestmark = pytest.mark.slow

CNN = {
    "data": "mnist-sample",
    "model": {"name": "cnn", "args": {"channels": [2, 4], "hidden": 8}},
    "checkpoint": {"inline_limit_bytes": 32768},
    "resources": {"threads": 1},
}


def step_results(server, run_id):
    return [event["Result"] for event in server.history(run_id) if event.get("FunctionName") == "TrainActivity"]


@pytest.mark.usefixtures("one_core")
def test_an_empty_post_trains_all_of_mnist_in_two_steps(tmp_path, full_mnist_dir):
    with Server(tmp_path, {"STEPTRAIN_DATA_DIR": str(full_mnist_dir)}) as server:
        started = requests.post(f"{server.url}/api/runs")
        assert started.status_code == 202
        url = started.json()["statusQueryGetUri"]
        assert until(lambda: requests.get(url).json()["customStatus"])["phase"] == "training"
        with Desk(tmp_path) as desk:
            run = json.loads(
                desk.launch("wait", started.json()["id"], "--json", **server.environ).communicate(timeout=800)[0]
            )
            status = until(lambda: (response := requests.get(url)).status_code == 200 and response.json())

    assert run["steps"] == [{"epochs": 3, "batches": 2814}, {"epochs": 2, "batches": 1876}]
    assert (status["runtimeStatus"], status["output"]) == ("Completed", run["result"])
    assert status["customStatus"]["batches_done"] == 4690
    assert run["result"]["total_epochs"] == 5
    assert run["result"]["accuracy"] >= 0.988


def test_cutting_inline_state_and_the_store_do_not_change_the_weights(server, tmp_path, blob_settings):
    def train(host, changes):
        run = host.await_end(host.submit(CNN | changes))
        states = [
            result[part] for result in step_results(host, run["id"]) for part in ("model_state", "optimizer_state")
        ]
        assert run["spec"]["model"]["args"].get("dropout") != 0
        return run["result"], [step["epochs"] for step in run["steps"]], {bool(state["inline"]) for state in states}

    stored = {"checkpoint": {"inline_limit_bytes": 0}}
    expected, steps, inline = train(server, {})
    assert (steps, inline) == ([3, 2], {True})
    assert train(server, {"step": {"epochs": 5}}) == (expected, [5], {True})
    assert train(server, {"step": {"epochs": 1}} | stored) == (expected, [1] * 5, {False})
    with Server(tmp_path, blob_settings) as on_blobs:
        assert train(on_blobs, stored) == (expected, [3, 2], {False})
    assert not on_blobs.home.store.exists()


def test_a_raised_limit_sends_a_larger_state_inline_up_to_what_a_message_holds(server):
    spec = {"data": "mnist-sample", "model": "mlp", "epochs": 2, "step": {"epochs": 1}, "resources": {"threads": 1}}
    run = server.await_end(server.submit(spec | {"checkpoint": {"inline_limit_bytes": 10**8}}))
    first = step_results(server, run["id"])[0]
    assert (first["model_state"]["key"], first["optimizer_state"]["inline"]) == (None, None)
    assert "acts as 750,000" in run["warnings"][0]
    assert run["result"] == server.await_end(server.submit(spec))["result"]


def test_a_large_state_goes_through_azurite_while_messages_stay_small(tmp_path, blob_settings):
    spec = SMALL | {
        "model": {"name": "mlp", "args": {"hidden": 11_000}},
        "data": {"source": "mnist-sample", "validation": 0.9},
        "epochs": 2,
        "batch_size": 300,
        "step": {"epochs": 1},
    }
    with Server(tmp_path, blob_settings) as server:
        run_id = server.await_end(server.submit(spec))["id"]
        results = step_results(server, run_id)
        assert [r["model_state"]["size"] + r["optimizer_state"]["size"] > 100e6 for r in results] == [True, True]
        assert server.longest_stored_value() < 32 * 1024
        server.json("DELETE", f"/api/runs/{run_id}")


def test_the_evaluation_is_served_class_by_class(server):
    run = server.await_end(server.submit(SMALL | {"epochs": 1}))
    report = server.json("GET", f"/api/runs/{run['id']}/evaluation")
    assert (report["split"], report["per_class"]) == ("test", run["result"]["per_class"])
    assert (
        sum(n for true, predicted, n in report["confusions"] if true == predicted) / 1000 == run["result"]["accuracy"]
    )


def test_history_stays_bounded_over_many_steps(server):
    run = server.await_end(server.submit(SMALL | {"epochs": 2, "batch_size": 128, "step": {"batches": 1}}))
    assert len(run["steps"]) == 94
    assert len(server.history(run["id"])) <= 25
    assert len(server.records(run["id"], "checkpoints")) == 3


def test_a_diverged_run_fails_once_with_valid_json(server):
    spec = SMALL | {"optimizer": {"name": "sgd", "lr": 1e12}, "checkpoint": {"every_batches": 1}}
    run = server.await_end(server.submit(spec), "failed")
    assert run["error"]["code"] == "diverged"
    assert math.isfinite(run["progress"]["loss"])
    assert len(step_results(server, run["id"])) == 1
    status = server.orchestration(run["id"])
    assert (status["runtimeStatus"], "diverged" in status["output"]) == ("Failed", True)


def test_missing_data_is_named_and_the_run_can_be_resumed_on_other_data(server):
    run = server.await_end(server.submit(SMALL | {"data": "mnist", "epochs": 1}), "failed")
    assert "mnist-sample" in run["error"]["message"]
    assert str(server.home.path.parent / "data") in run["error"]["message"]
    server.control(run["id"], "resume", {"spec": {"data": "mnist-sample"}})
    assert server.await_end(run["id"])["name"] == "mlp-mnist-sample"


@pytest.mark.parametrize("plan", [None, {"epochs": 2}, {"run": {"nonce": "../x"}}])
def test_the_orchestrator_refuses_input_that_is_not_a_plan(server, plan):
    started = server.json("POST", "/runtime/webhooks/durabletask/orchestrators/TrainingOrchestrator", plan, 202)
    server.history(started["id"])
    assert "POST /api/runs" in server.orchestration(started["id"])["output"]
