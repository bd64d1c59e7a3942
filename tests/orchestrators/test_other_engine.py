"""The app's own orchestrators on an engine that we did not write: Microsoft's durabletask, in memory.

Only the activities are stand-ins. Their answers are built from the real ones' types.
"""

import itertools
import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest

from orchestrators import estimate, search, training
from steptrain.spec.validation import parse
from steptrain.steps.payloads import (
    EstimateResult,
    EvaluateRequest,
    RetryRequest,
    SearchRequest,
    SearchResult,
    State,
    StepResult,
    TrainRequest,
    TrainResult,
)

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
MANY = training.CALLS_PER_EXECUTION + 3
RESULT = {"accuracy": 0.5}
NO_PROGRESS = {"position": [0, 0]}


def ref(run_id, generation=1):
    return {"id": run_id, "nonce": "0" * 24, "generation": generation}


def plan(run_id, epochs=1, generation=1, **more):
    steps = {"epochs": epochs, "step_epochs": 1, "step_batches": None}
    return {"run": ref(run_id, generation), "max_failures": 2} | steps | more


def answer(status, kind=StepResult, **fields):
    return kind.model_validate({"status": status, **fields}).to_json()


def state(epoch):
    return State(size=epoch, sha256="0" * 64, inline="AA==").model_dump()


def step(epoch, status="continue", **more):
    progress = {"epoch": epoch, "batches_done": 5 * epoch, "batches_total": None, "loss": 0.25}
    return answer(
        status, TrainResult, model_state=state(epoch), optimizer_state=state(epoch), progress=progress, **more
    )


def trouble(status, message):
    return answer(status, error={"code": "unavailable", "message": message})


def wave(number, *trials):
    plans = [plan(trial, epochs=99, generation=number, trial=True) for trial in trials]
    return answer("continue", SearchResult, wave=plans, standing={"wave": number})


EVALUATED = answer("done", result=RESULT)
WAITING = answer("waiting", poll_seconds=0.3)
AT_A_RUNG = answer("stopped", result={"status": "paused"})
START = {
    "long": (training.NAME, plan("long", MANY)),
    **{name: (training.NAME, plan(name)) for name in ("raises", "retries", "remote", "fails", "hopeless")},
    "s": (search.NAME, {"run": ref("s"), "max_failures": 2}),
    "barren": (search.NAME, {"run": ref("barren"), "max_failures": 2}),
    "dry": (estimate.NAME, {"spec": "0" * 64}),
}
ANSWERS = {
    "long": [*map(step, range(1, MANY)), step(MANY, "done"), EVALUATED],
    "raises": ["the worker died", NO_PROGRESS, step(1, "done"), EVALUATED],
    "retries": [trouble("retry", "the store is away"), "so is its log", step(1, "done"), EVALUATED],
    "remote": [*[WAITING] * 2, step(1, "done", job=1), WAITING, EVALUATED],
    "fails": [trouble("failed", "the loss diverged")],
    "hopeless": ["out of memory", NO_PROGRESS] * 2,
    "s": [
        wave(1, "s-t1", "s-t2", "s-t3"),
        "the worker died",
        wave(2, "s-t1", "s-t2"),
        wave(3, "s-t1"),
        answer("done", result={"best_trial": "s-t1"}),
    ],
    "s-t1": [AT_A_RUNG, *map(step, range(1, MANY)), AT_A_RUNG, step(MANY, "done"), EVALUATED],
    "s-t2": [AT_A_RUNG, AT_A_RUNG],
    "s-t3": [trouble("failed", "the loss diverged")],
    "barren": [trouble("failed", "no trial gave a result")],
    "dry": [answer("done", EstimateResult, printed="hello")],
}


@pytest.fixture(scope="module")
def seen():
    """What became of each instance. They all run side by side, so their timers overlap."""
    python = ROOT / ".venv-durable2" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        pytest.skip("needs Microsoft's durabletask: install Python 3.13, then run `make test-all`")
    command = [python, ROOT / "tests/support/programs/other_engine.py"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as engine:
        try:
            assert engine.stdout.readline(), "the engine did not start"
            sockets = psutil.Process(engine.pid).net_connections()
            listening = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN}
            assert listening == {"127.0.0.1"}
            printed, _ = engine.communicate(json.dumps({"start": START, "answers": ANSWERS}), timeout=400)
        finally:
            engine.kill()
    assert printed, "the engine failed"
    return json.loads(printed)


def names(instance):
    return [call["name"].removesuffix("Activity") for call in instance["calls"]]


def payloads(instance):
    return [call["payload"] for call in instance["calls"]]


def gaps_seconds(instance):
    return [after["at"] - before["at"] for before, after in itertools.pairwise(instance["calls"])]


def test_steps_hand_their_state_on_through_continue_as_new(seen):
    run = seen["long"]
    assert (run["state"], run["output"], run["endings"]) == ("COMPLETED", RESULT, 2)
    assert names(run) == ["Train"] * MANY + ["Evaluate"]
    assert [sent["target"]["epoch"] for sent in payloads(run)[:-1]] == list(range(1, MANY + 1))
    assert [sent["model_state"] for sent in payloads(run)] == [None, *map(state, range(1, MANY + 1))]


def test_custom_status_follows_the_progress(seen):
    run = seen["long"]
    assert {status["epoch"] for status in run["statuses"]} == set(range(MANY + 1))
    assert (run["custom_status"]["phase"], run["custom_status"]["batches_done"]) == ("evaluating", 5 * MANY)


@pytest.mark.parametrize(("name", "cause"), [("raises", "the worker died"), ("retries", "the store is away")])
def test_a_step_that_raises_or_asks_for_a_retry_is_repeated_after_a_timer(seen, name, cause):
    run = seen[name]
    assert (run["state"], run["output"], run["timers"]) == ("COMPLETED", RESULT, 1)
    assert names(run) == ["Train", "Retry", "Train", "Evaluate"]
    first, noted, again, _ = payloads(run)
    assert first == again
    assert cause in noted["message"]
    assert any(cause in status.get("retrying", "") for status in run["statuses"])
    assert gaps_seconds(run)[1] >= training.backoff_seconds(1)


def test_a_remote_job_is_polled_on_timers_and_the_next_gets_a_new_number(seen):
    run = seen["remote"]
    assert (run["state"], run["output"], run["timers"]) == ("COMPLETED", RESULT, 3)
    assert names(run) == ["Train"] * 3 + ["Evaluate"] * 2
    assert [sent["job"] for sent in payloads(run)] == [0, 0, 0, 1, 1]
    assert min(gaps_seconds(run)[index] for index in (0, 1, 3)) >= WAITING["poll_seconds"]


@pytest.mark.parametrize(
    ("name", "calls", "causes"),
    [
        ("fails", ["Train"], ["the loss diverged"]),
        ("hopeless", ["Train", "Retry"] * 2, ["2 attempts in a row failed", "out of memory"]),
        ("barren", ["Search"], ["no trial gave a result"]),
    ],
)
def test_a_failure_ends_the_orchestration_with_its_cause(seen, name, calls, causes):
    assert (seen[name]["state"], names(seen[name])) == ("FAILED", calls)
    assert all(cause in seen[name]["failure"] for cause in causes)


def test_a_search_goes_through_its_waves_and_hears_of_a_failed_trial(seen):
    run = seen["s"]
    assert (run["state"], run["output"], run["custom_status"]) == ("COMPLETED", {"best_trial": "s-t1"}, {"wave": 3})
    gave_up = [{"run": ref("s-t3"), "message": "the loss diverged", "code": None}]
    assert [sent["gave_up"] for sent in payloads(run)] == [[], gave_up, gave_up, [], []]
    assert (run["timers"], run["endings"]) == (1, 5)


def test_a_trial_has_the_same_instance_id_at_each_rung(seen):
    generations = {name: [sent["run"]["generation"] for sent in payloads(seen[name])] for name in ("s-t1", "s-t2")}
    assert generations == {"s-t1": [1, *[2] * MANY, 3, 3], "s-t2": [1, 2]}
    assert (seen["s-t1"]["state"], seen["s-t1"]["output"]) == ("COMPLETED", RESULT)
    # The second leg continued as new, and the search still waited for its end.
    assert seen["s-t1"]["endings"] == 4
    assert seen["s"]["calls"][3]["at"] > seen["s-t1"]["calls"][MANY]["at"]


def test_a_dry_run_gives_its_activitys_answer(seen):
    assert (seen["dry"]["state"], [seen["dry"]["output"]]) == ("COMPLETED", ANSWERS["dry"])


def test_the_real_activities_would_take_every_payload(seen):
    kinds = {"Train": TrainRequest, "Evaluate": EvaluateRequest, "Retry": RetryRequest, "Search": SearchRequest}
    for run_id in ANSWERS.keys() - {"dry"}:
        for name, payload in zip(names(seen[run_id]), payloads(seen[run_id]), strict=True):
            assert parse(kinds[name], payload, "the payload").run.id == run_id
