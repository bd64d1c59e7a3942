"""Every release opens the homes that earlier ones wrote, from wherever they are copied to, and finishes their runs.

tests/fixtures/make_home.py says what the homes hold.
"""

import contextlib
import json
import os
import shutil
import sqlite3

import pytest

from tests.compatibility.ray_stand_in import RayStandIn
from tests.compatibility.release import ROOT, Version, as_then

pytestmark = pytest.mark.slow

HOMES = ROOT / "tests" / "fixtures" / "homes"
# The runs whose orchestrations were live when the host was killed.
KILLED = {
    "format-1": ["in-flight"],
    "format-1-in-flight": ["recipe", "determined", "search", "retry", "job-queued", "job-finished"],
    "format-2": [],
}
# The others, and the calls that make them train again.
AT_REST = {
    "format-1": {"search": ["resume"], "paused": ["resume"], "completed": ["extend", {"epochs": 3}]},
    "format-1-in-flight": {"table": ["resume"], "images": ["resume"]},
    "format-2": {"paused": ["resume"], "completed": ["extend", {"epochs": 3}]},
}
# Well above chance. The second home's runs have two classes and few batches.
LEAST_ACCURACY = {"format-1": 0.75, "format-1-in-flight": 0.6, "format-2": 0.75}
RUNS = [(home.name, run_id) for home in sorted(HOMES.iterdir()) for run_id in (*KILLED[home.name], *AT_REST[home.name])]


class OpenedHome:
    """A copy of a home, served by the code in `code`."""

    def __init__(self, name, code, folder, stack):
        shutil.copytree(HOMES / name, folder / ".steptrain")
        self.expected = json.loads((HOMES / name / "expected.json").read_text())
        jobs = HOMES / name / "jobs.json"
        self.jobs = json.loads(jobs.read_text()) if jobs.exists() else {}
        self.ray = stack.enter_context(RayStandIn(folder / "jobs", self.jobs))
        self.host = host = stack.enter_context(Version(code, folder, self.ray.settings))
        # Before any request for these runs, which would start a new orchestration if the old one were lost.
        for run_id in KILLED[name]:
            host.history(run_id)
        self.ends = {run_id: host.orchestration(run_id)["runtimeStatus"] for run_id in KILLED[name]}
        self.shown = {
            run_id: {"run": host.show(run_id)}
            | {kind: host.records(run_id, kind) for kind in ("metrics", "checkpoints")}
            for run_id in self.expected
        }
        for run_id, call in AT_REST[name].items():
            host.control(run_id, *call)


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Opens each home once for each version of the code."""
    homes = {}
    with contextlib.ExitStack() as stack:

        def open_home(name, code=ROOT):
            if (name, code) not in homes:
                homes[name, code] = OpenedHome(name, code, tmp_path_factory.mktemp(name), stack)
            return homes[name, code]

        yield open_home


@pytest.mark.parametrize("name", KILLED)
def test_an_old_home_opens_whole_and_its_orchestrations_go_on(opened, name):
    home = opened(name)
    assert home.ends == dict.fromkeys(KILLED[name], "Completed")
    assert as_then(home.shown, home.expected) == home.expected


@pytest.mark.parametrize(("name", "run_id"), RUNS)
def test_an_old_run_finishes(opened, name, run_id):
    host = opened(name).host
    run = host.await_end(run_id)
    assert run["result"]["accuracy"] > LEAST_ACCURACY[name]
    assert not any("damaged" in warning or "missing" in warning for warning in run["warnings"])
    assert "starts from the beginning" not in host.log(run_id).partition("Epoch 1")[2]
    if not run["spec"]["search"]:
        epochs = [row["epoch"] for row in host.records(run_id, "metrics") if row["kind"] == "epoch"]
        whole_epochs = run["progress"]["epoch"] if run["spec"]["batches"] else run["spec"]["epochs"]
        assert epochs == list(range(1, whole_epochs + 1))
        assert run["progress"]["batches_done"] == run["progress"]["batches_total"]


def test_an_old_run_whose_pending_activity_is_lost_finishes(opened, tmp_path):
    home = shutil.copytree(HOMES / "format-1", tmp_path / ".steptrain")
    with contextlib.closing(sqlite3.connect(home / "host.db")) as database, database:
        assert database.execute("DELETE FROM tasks WHERE kind = 'activity'").rowcount == 1
    with Version(ROOT, tmp_path, {"AzureFunctionsJobHost__functionTimeout": "00:01:00"}) as host:
        assert host.show("in-flight")["waiting"]["reason"] == "unknown"
        assert host.numbers("in-flight") == opened("format-1").host.numbers("in-flight")
        assert "Durable lost a step" in str(host.json("GET", "/api/runs/in-flight/timeline")["events"])


def test_old_jobs_are_found_by_name_and_only_the_failed_one_is_repeated(opened):
    home = opened("format-1-in-flight")
    assert home.ray.asked_about >= home.jobs.keys()
    # Each run needs one more job: the second step of one, and the first step of the other.
    assert sorted(job["metadata"]["steptrain_run"] for job in home.ray.submitted.values()) == [
        "job-finished",
        "job-queued",
    ]
    assert not list(home.host.home.store.glob("runs/*/jobs/*.json"))


def test_the_first_release_refuses_format_2_by_name_and_leaves_it_alone(release_code, tmp_path):
    store = shutil.copytree(HOMES / "format-2", tmp_path / ".steptrain") / "store"
    kept = [*store.glob("frozen/*"), *store.glob("runs/*/checkpoints/*"), *store.glob("runs/*/payloads/*")]
    for file in [*kept, *store.glob("holds/*/*")]:
        os.utime(file, (0, 0))
    with Version(release_code, tmp_path) as host:
        assert host.call("GET", "/api/runs/paused/checkpoints").json()["error"]["code"] == "newer_format"
        host.call("POST", "/api/runs/paused/resume")
        host.json("POST", "/api/gc", {"cursor": "uploads"})
    assert len(kept) > 4 and all(file.exists() for file in kept)


@pytest.mark.parametrize(("name", "run_id"), [run for run in RUNS if run[0].startswith("format-1")])
def test_an_old_run_finishes_with_the_weights_that_the_release_gives_it(release_code, opened, name, run_id):
    expected = opened(name, release_code).host.numbers(run_id)
    assert as_then(opened(name).host.numbers(run_id), expected) == expected
