"""Run control over HTTP, and through Durable's own URLs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from steptrain.control import verbs
from steptrain.settings import Settings
from steptrain.spec import parse_spec
from steptrain.store import FolderStore
from tests.support.desk import until
from tests.support.server import MANAGEMENT, SMALL

pytestmark = pytest.mark.slow

ENDLESS = SMALL | {"epochs": 100_000, "step": {"epochs": None}}


def durable(server, run_id, verb):
    server.json("POST", f"{MANAGEMENT}/instances/{run_id}/{verb}?reason=test", status=202)


def finish_soon(server, run_id):
    """Give a paused endless run an end, and check it against a run that was never disturbed."""
    epochs = server.show(run_id)["progress"]["epoch"] + 2
    server.control(run_id, "resume", {"spec": {"epochs": epochs}})
    calm = server.submit(ENDLESS | {"epochs": epochs})
    assert server.outcome(run_id) == server.outcome(calm)


def is_busy(server):
    return server.call("GET", "/admin/host/status", headers={"x-functions-key": server.home.key()}).json()["busy"]


def test_pause_commits_a_breakpoint_and_holds_no_worker(server):
    run_id = server.submit(ENDLESS)
    seen = server.await_training(run_id)["progress"]["batches_done"]
    paused = server.control(run_id, "pause")
    newest = server.records(run_id, "checkpoints")[0]
    assert (paused["status"], newest["kind"], newest["cause"]) == ("paused", "breakpoint", "pause")
    assert paused["progress"]["batches_done"] == newest["batch"] >= seen
    until(lambda: not is_busy(server))
    assert server.orchestration(run_id)["output"] == {"status": "paused"}
    assert server.control(run_id, "pause") == paused
    finish_soon(server, run_id)


def test_pauses_and_resumes_in_any_order_strand_nothing(server):
    run_id = server.submit(ENDLESS)
    with ThreadPoolExecutor(4) as pool:
        verbs = ["pause", "resume", "resume", "pause", "resume"] * 3
        for answer in pool.map(lambda verb: server.call("POST", f"/api/runs/{run_id}/{verb}"), verbs):
            assert answer.status_code == 200, answer.text
    server.control(run_id, "pause")
    before = server.control(run_id, "resume")["progress"]["batches_done"]
    # Asks only the orchestration, since a request for the run would mend what this is meant to find.
    assert server.orchestration(run_id)["runtimeStatus"] in {"Pending", "Running"}
    server.await_training(run_id, before)
    server.control(run_id, "pause")
    finish_soon(server, run_id)


def test_a_run_whose_orchestration_never_started_starts_at_the_next_request(server):
    settings = Settings(FolderStore(server.home.store), data_dir=None)
    verbs.create(settings, "stranded", parse_spec(SMALL | {"epochs": 1}), None)
    assert server.call("GET", f"{MANAGEMENT}/instances/stranded").status_code == 404
    server.await_end("stranded")


def test_a_running_run_can_be_extended_without_losing_work(server):
    run_id = server.submit(ENDLESS)
    seen = server.await_training(run_id)["progress"]["batches_done"]
    extended = server.control(run_id, "extend", {"epochs": 200_000})
    assert extended["status"] in {"pending", "running"}
    assert extended["progress"]["batches_done"] >= seen
    assert server.await_training(run_id)["progress"]["batches_total"] == 200_000 * 94
    server.control(run_id, "cancel")


def test_extend_and_fork_reach_the_longer_runs_weights(server):
    short = server.await_end(server.submit(SMALL | {"epochs": 1}))["id"]
    fork = server.control(short, "fork", {"spec": {"epochs": 2}}, 201)
    server.control(short, "extend", {"epochs": 2})
    expected = server.outcome(server.submit(SMALL | {"epochs": 2}))
    assert server.outcome(short) == server.outcome(fork["id"]) == expected
    assert fork["parent"]["id"] == short
    assert server.control(short, "resume", status=409)["error"]["code"] == "conflict"


@pytest.mark.parametrize("through", ["api", "durable"])
def test_cancel_stops_the_step_early_and_publishes_no_result(server, through):
    run_id = server.submit(ENDLESS)
    server.await_training(run_id)
    server.control(run_id, "cancel") if through == "api" else durable(server, run_id, "terminate")
    assert server.await_end(run_id, "cancelled")["result"] is None
    until(lambda: not is_busy(server))
    assert server.records(run_id, "checkpoints")[0]["cause"] == "cancel"
    assert "Fork it" in server.control(run_id, "resume", status=409)["error"]["message"]


@pytest.mark.parametrize("through", ["api", "durable"])
def test_the_status_follows_durables_suspend_and_resume(server, through):
    spec = SMALL | {"epochs": 3, "step": {"batches": 5}}
    run_id = server.submit(spec)
    durable(server, run_id, "suspend")
    server.await_end(run_id, "paused")
    until(lambda: not is_busy(server))
    assert server.show(run_id)["progress"]["epoch"] < 3

    server.control(run_id, "resume") if through == "api" else durable(server, run_id, "resume")
    server.await_run(run_id, lambda run: run["status"] != "paused")
    assert server.outcome(run_id) == server.outcome(server.submit(SMALL | {"epochs": 3}))


def test_deleting_a_running_run_leaves_nothing_and_frees_its_id(server):
    def files():  # a watchdog's check may write the overview at any time
        return {path for path in server.home.store.rglob("*.*") if path.parent.name != "overview"}

    before = files()
    server.await_training(server.submit(ENDLESS, "reused"))
    server.json("DELETE", "/api/runs/reused")
    until(lambda: not is_busy(server))
    assert files() == before
    assert server.call("GET", f"{MANAGEMENT}/instances/reused").status_code == 404
    server.json("DELETE", "/api/runs/reused", status=404)

    assert server.await_end(server.submit(SMALL | {"epochs": 1}, "reused"))["steps"] == [{"epochs": 1, "batches": 94}]


def test_the_compute_limit_pauses_the_run(server):
    run = server.await_end(server.submit(ENDLESS | {"limits": {"compute_hours": 0.0002}}), "paused")
    assert "compute limit" in run["warnings"][0]
    assert server.control(run["id"], "resume", status=409)["error"]["field"] == "limits.compute_hours"
