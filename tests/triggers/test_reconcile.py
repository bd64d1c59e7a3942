"""Reading runs while the task hub is down, or other requests wait."""

import importlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from steptrain.control import doctor
from tests.support.desk import until
from tests.support.hosted import Hosted, without_training

pytestmark = pytest.mark.slow

SDK = importlib.import_module("azure.durable_functions.models.DurableOrchestrationClient")
SEARCH = {"search": {"searcher": "grid", "space": {"optimizer.lr": {"type": "categorical", "vals": [0.01, 0.1]}}}}


@pytest.fixture
def api(folder, tmp_path):
    with without_training(folder), Hosted(tmp_path / "host.db") as hosted:
        yield hosted


def answering(status, body):
    async def call(*_arguments, **_options):
        return [status, body]

    return call


@pytest.mark.parametrize(("status", "body"), [(500, {"Message": "Something went wrong"}), (500, ""), (503, "")])
def test_doctor_finds_a_hub_that_fails(api, monkeypatch, status, body):
    monkeypatch.setattr(doctor, "examine", lambda *_, **__: [])
    assert api.json("GET", "health")["findings"][0]["status"] == "ok"
    monkeypatch.setattr(SDK, "get_async_request", answering(status, body))
    assert api.json("GET", "health")["findings"][0]["status"] == "broken"


@pytest.mark.parametrize("body", [{"Message": "Something went wrong at ?code=s3cr3t"}, "Timed out", ""])
def test_a_poll_that_meets_a_failing_hub_shows_the_search_and_stops_no_trial(api, monkeypatch, body):
    api.json("POST", "runs?id=s", SEARCH)
    running = dict.fromkeys(("s", "s-t1", "s-t2"), "Running")
    until(lambda: api.orchestrations() == running)
    real = SDK.get_async_request

    answers = [[500, body]] * (4 if body else 2)  # as many as one look takes

    async def fail_at_first(url, *arguments, **options):
        return answers.pop() if answers and "/instances/s?" in url else await real(url, *arguments, **options)

    monkeypatch.setattr(SDK, "get_async_request", fail_at_first)
    shown = api.json("GET", "runs/s")
    assert (shown["status"], api.orchestrations()) == ("running", running) and not answers
    assert not body or ("task hub cannot be read" in shown["warnings"][-1] and "s3cr3t" not in str(shown))


def test_a_start_that_the_hub_refuses_says_and_logs_why(api, monkeypatch, caplog):
    monkeypatch.setattr(SDK, "post_async_request", answering(500, "The table is being deleted"))
    monkeypatch.setattr("triggers.reconcile.TERMINATION_SECONDS", 0.3)
    refusal = api.call("POST", "runs?id=r", {})
    assert (refusal.status_code, "The table is being deleted" in refusal.text) == (503, True)
    assert "The table is being deleted" in caplog.text


@pytest.mark.parametrize(
    ("method", "path", "waits_in"),
    [
        ("GET", "health", "steptrain.control.doctor.examine"),
        ("POST", "runs/r/pause", "steptrain.runs.heartbeat.wait_for_step"),
        ("POST", "runs/r/track", "steptrain.tracking.reporter.catch_up"),
        ("POST", "uploads/missing", "steptrain.uploads.chunks.hold"),
    ],
)
def test_status_is_answered_while_more_requests_wait_than_any_pool_has_threads(
    api, monkeypatch, method, path, waits_in
):
    api.json("POST", "runs?id=r", {})
    waiting, over, count = [], threading.Event(), 40
    monkeypatch.setattr(waits_in, lambda *_, **__: waiting.append(1) or (over.wait() and []))
    body = {"chunks": []} if "uploads" in path else None
    with ThreadPoolExecutor(count) as pool:
        try:
            for _ in range(count):
                pool.submit(requests.request, method, f"{api.host.url}/api/{path}", json=body, timeout=60)
            until(lambda: len(waiting) == count, 30)
            assert api.json("GET", "runs/r")["id"] == "r"
        finally:
            over.set()
