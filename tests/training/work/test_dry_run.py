"""A dry run tries a spec on the host, and makes no run."""

import json

import pytest

from tests.support.desk import until
from tests.support.server import MANAGEMENT, SMALL

pytestmark = pytest.mark.slow


def run_ids(server):
    return [run["id"] for run in server.json("GET", "/api/runs")["runs"]]


def test_the_estimate_has_the_real_runs_batches_steps_and_checkpoint_size(desk, server, letters_run):
    before = run_ids(server)
    spec = letters_run.spec | {"limits": {"compute_hours": 1e-9}}
    estimate = desk.json("run", desk.spec(spec), "--dry-run")
    assert (estimate["batches"], estimate["steps"]) == (letters_run.progress["batches_total"], len(letters_run.steps))
    assert estimate["checkpoint_bytes"] == pytest.approx(letters_run.checkpoints()[0]["size_bytes"], rel=0.05)
    assert 50e6 < estimate["peak_memory_bytes"] < 20e9
    assert estimate["total_seconds"] > estimate["batches"] * estimate["batch_seconds"]
    assert "compute limit" in estimate["warnings"][0]
    assert run_ids(server) == before
    assert "estimate." not in server.call("GET", f"{MANAGEMENT}/instances").text


def test_a_broken_model_gives_the_users_traceback_and_output(desk):
    spec = desk.spec({"model": {"name": "net.py:Net", "args": {"features": 7}}, "data": "photos"})
    process = desk.launch("run", spec, "--dry-run", "--json")
    stdout, stderr = process.communicate(timeout=400)
    assert process.returncode == 1
    assert 'File "net.py"' in stderr
    assert "importing net" in stderr
    assert "shapes cannot be multiplied" in json.loads(stdout)["error"]["message"]


def test_a_start_can_be_repeated_and_keeps_the_spec_out_of_history(server):
    spec = SMALL | {"epochs": 10**6, "tags": {"mark": "only-in-the-store"}}
    for _ in range(2):
        assert server.json("POST", "/api/estimates?id=twice", spec, 202)["status"] == "running"
    answer = until(lambda: (now := server.json("GET", "/api/estimates/twice"))["status"] != "running" and now, 200)
    assert answer["estimate"]["batches"] == 94 * 10**6
    history = json.dumps(server.orchestration("estimate.twice", "?showHistory=true&showHistoryOutput=true"))
    assert "EstimateActivity" in history
    assert "only-in-the-store" not in history
    server.json("DELETE", "/api/estimates/twice")
    server.json("GET", "/api/estimates/twice", status=404)


@pytest.mark.parametrize(
    ("spec", "field"),
    [({"data": "photos"}, "data.source"), ({"secrets": ["TOKEN"]}, "secrets"), ({"epocs": 1}, "epocs")],
)
def test_what_a_run_would_be_refused_a_dry_run_is_too(server, spec, field):
    assert server.json("POST", "/api/estimates", spec, 400)["error"]["field"] == field
