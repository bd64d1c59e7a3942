"""The activities' minimal payloads, from an orchestrator that a user added to the app."""

import shutil

import pytest

from steptrain.system.installation import app_root
from tests.support.server import MANAGEMENT, SMALL, Server

pytestmark = pytest.mark.slow

ORCHESTRATORS = """

@app.orchestration_trigger(context_name="context")
def mine(context):
    first = {"model_state": None, "optimizer_state": None, "num_epochs": 3, "batch_size": 64}
    state = yield context.call_activity("TrainActivity", first | context.get_input())
    state = yield context.call_activity(
        "TrainActivity",
        {"model_state": state["model_state"], "optimizer_state": state["optimizer_state"], "num_epochs": 2},
    )
    scores = yield context.call_activity("EvaluateActivity", {"model_state": state["model_state"]})
    return {"trained": state, "scores": scores}


@app.orchestration_trigger(context_name="context")
def once(context):
    return (yield context.call_activity(context.get_input()["name"], context.get_input()["payload"]))
"""

SERVE = """
import os, pathlib, sys, threading
from steptrain.embedded.home import Address, Home
from steptrain.host import Host
home = Home.from_environment()
home.create()
host = Host(pathlib.Path.cwd() / "app", home.database, key="k")
host.start()
home.publish(Address(host.url, os.getpid(), str(home.path), False, "", ""), "k")
threading.Event().wait()
"""


def app_with_orchestrators(folder, environ):
    (folder / "app").mkdir()
    shutil.copy(app_root() / "host.json", folder / "app")
    (folder / "app" / "function_app.py").write_text((app_root() / "function_app.py").read_text() + ORCHESTRATORS)
    return Server(folder, environ | {"STEPTRAIN_STORE": str(folder / "store")}, ("-c", SERVE))


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with app_with_orchestrators(tmp_path_factory.mktemp("own"), {}) as running:
        yield running


def orchestrate(host, name, payload, expected="Completed"):
    instance = host.json("POST", f"{MANAGEMENT}/orchestrators/{name}", payload, 202)["id"]
    host.history(instance)
    status = host.orchestration(instance)
    assert status["runtimeStatus"] == expected, status["output"]
    return status["output"]


@pytest.fixture(scope="module")
def trained(host):
    return orchestrate(host, "mine", {"spec": SMALL})


def test_three_epochs_then_two_equal_a_run(host, trained):
    result = host.await_end(host.submit(SMALL))["result"]
    assert trained["trained"]["final_loss"] == result["final_loss"]
    assert trained["scores"]["weights_sha256"] == result["weights_sha256"]
    assert all(trained["scores"][name] == result["metrics"]["test"][name] for name in ("accuracy", "loss"))


@pytest.mark.usefixtures("one_core")
def test_the_minimal_payloads_alone_train_on_all_of_mnist(tmp_path, full_mnist_dir):
    """One epoch. The test above shows that the calls equal a run, and test_training.py what five epochs reach."""
    first = {"model_state": None, "optimizer_state": None, "num_epochs": 1, "batch_size": 64}
    with app_with_orchestrators(tmp_path, {"STEPTRAIN_DATA_DIR": str(full_mnist_dir)}) as host:
        state = orchestrate(host, "once", {"name": "TrainActivity", "payload": first})
        last = {"model_state": state["model_state"]}
        scores = orchestrate(host, "once", {"name": "EvaluateActivity", "payload": last})
    assert state["progress"]["batches_done"] == 938
    assert sum(map(sum, scores["confusion_matrix"])) == 10_000
    assert scores["accuracy"] > 0.97


def test_a_call_starts_from_exactly_the_state_given(host, trained):
    call = {"name": "TrainActivity", "payload": trained["trained"] | {"num_epochs": 1, "batch_size": 3000}}
    first, second = orchestrate(host, "once", call), orchestrate(host, "once", call)
    assert first == second
    assert (first["progress"]["epoch"], first["progress"]["batches_done"]) == (6, 470 + 2)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda p: p | {"num_epochs": 0}, "num_epochs: must be greater than 0"),
        (lambda p: p | {"bach_size": 3}, "Did you mean batch_size?"),
        (lambda p: p | {"model_state": None}, "model_state: is required"),
        (lambda p: p | {"model_state": p["model_state"] | {"key": "../../host.db"}}, "model_state.key"),
        (lambda p: p | {"model_state": p["model_state"] | {"sha256": "0" * 64}}, "does not match its SHA-256"),
        (lambda p: p | {"model_state": p["optimizer_state"]}, "swapped"),
        (lambda p: p | {"spec": SMALL | {"model": "cnn"}}, "model.name: cannot change"),
        (lambda p: p | {"spec": SMALL | {"schedule": "cosine"}}, "schedule ends after 5"),
    ],
)
def test_a_bad_payload_raises_and_names_the_cause(host, trained, spoil, complaint):
    payload = spoil(trained["trained"] | {"num_epochs": 1})
    assert complaint in orchestrate(host, "once", {"name": "TrainActivity", "payload": payload}, "Failed")
