import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from steptrain.host.engine.database import Database
from tests.host.driver import KEY, SAMPLE_APP, Driver, eventually, gated

pytestmark = pytest.mark.slow

SERVE = """
import sys
from pathlib import Path
from steptrain.host import Host
host = Host(Path(sys.argv[1]), Path(sys.argv[2]), key=sys.argv[3])
host.start()
print(host.url, flush=True)
host.stop_requested.wait(60)
host.stop()
"""


@contextmanager
def host_process(folder):
    command = [
        sys.executable,
        "-W",
        "error::ResourceWarning",
        "-c",
        SERVE,
        SAMPLE_APP,
        folder / "host.db",
        KEY,
    ]
    environment = os.environ | {"SAMPLE_APP_FOLDER": str(folder)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=SAMPLE_APP.parents[2], env=environment, text=True, **pipes) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, process.stderr.read()
            yield Driver(url, folder), process
        finally:
            process.kill()


def test_after_kill_9_a_restart_carries_on_and_redelivers_only_what_was_unfinished(tmp_path):
    with host_process(tmp_path) as (app, process):
        job = app.script({"label": "a"}, gated("b"), {"child": [{"label": "c"}]})
        approval = app.start("Approval")
        app.await_call("b")
        count = app.start("Count", {"count": 0, "to": 200})
        eventually(lambda: "TaskCompleted" in app.history(count))
        process.kill()
    with host_process(tmp_path) as (app, _):
        app.await_call("b", times=2)
        app.open("b")
        app.send(approval, "answer", "yes")
        assert (app.output(job), app.output(approval), app.output(count)) == (["a", "b", ["c"]], "yes", 200)
        assert app.calls() == ["a", "b", "b", "c"]


def test_a_process_exits_cleanly_with_an_activity_still_running(tmp_path):
    with host_process(tmp_path) as (app, process):
        app.request("POST", "/api/jobs/job", json={"steps": [gated("a")]})
        app.await_call("a")
        app.request("POST", "/admin/host/stop", headers={"x-functions-key": KEY})
        assert process.communicate(timeout=30) == ("", "")
        assert (process.returncode, app.calls("ends")) == (0, [])


def test_an_activity_abandoned_by_stop_is_delivered_again_even_in_a_moved_home(launch, tmp_path):
    app = launch()
    app.request("POST", "/api/jobs/job", json={"steps": [gated("a")]})
    app.await_call("a")
    app.host.stop()
    app.open("a")
    app.await_call("a", log="ends")
    shutil.move(tmp_path / "home", tmp_path / "moved")
    app = launch(database=tmp_path / "moved" / "host.db")
    assert (app.output("job"), app.calls()) == (["a"], ["a", "a"])
    assert app.request("POST", "/api/jobs/job/status").json()["output"] == ["a"]


def test_runs_take_turns_at_a_single_slot(launch):
    app = launch(slots=1)
    ids = [app.script(gated(f"{run}1"), {"label": f"{run}2"}) for run in "abc"]
    eventually(lambda: "TaskScheduled" in app.history(ids[-1]))
    app.await_call("a1")
    assert app.calls() == ["a1"]
    app.open("all")
    for id in ids:
        app.output(id)
    assert app.calls() == ["a1", "b1", "c1", "a2", "b2", "c2"]


def test_functions_and_orchestrators_do_not_wait_behind_activities(launch):
    app = launch(slots=40)
    app.script({"all": [gated("a")] * 45})
    app.await_call("a", times=40)
    assert app.request("GET", "/api/echo/literal").text == "literal"
    assert app.output(app.script({"sleep": 0})) == [None]
    assert len(app.calls()) == 40


def test_a_timed_out_activity_fails_frees_its_slot_and_is_not_heard_again(launch):
    app = launch(slots=1, timeout="00:00:01")
    id = app.script(gated("slow", catch=True), {"label": "next"}, {"event": "go"})
    app.await_call("next")
    app.open("slow")
    app.await_call("slow", log="ends")
    app.drain()
    app.send(id, "go")
    assert "exceeded functionTimeout (1 s)" in app.output(id)[0]
    assert app.history(id).count("TaskCompleted") == 1


@pytest.mark.parametrize(("method", "path"), [("POST", "instances/job/terminate"), ("DELETE", "instances/job")])
def test_a_late_result_never_reaches_a_new_instance_with_the_same_id(launch, method, path):
    app = launch(slots=1)
    app.script({"all": [gated("old"), {"label": "never started"}]}, id="job")
    app.await_call("old")
    assert app.manage(method, path).ok
    app.script({"label": "new"}, id="job")
    eventually(lambda: "TaskScheduled" in app.history("job"))
    app.open("old")
    assert (app.output("job"), app.calls()) == (["new"], ["old", "new"])


@pytest.mark.parametrize(("verb", "status"), [("terminate", "Terminated"), ("suspend", "Suspended")])
def test_a_signal_in_the_middle_of_a_turn_discards_that_turn(app, verb, status):
    id = app.start("SlowTurn")
    app.await_call("turn")
    assert app.post(id, verb) == 202
    app.open("turn")
    app.drain()
    assert (app.status(id)["runtimeStatus"], app.calls()) == (status, ["turn"])


def test_a_locked_database_delays_work_but_loses_none(app, tmp_path, caplog):
    id = app.script(gated("a"), {"label": "b"})
    app.await_call("a")
    with closing(sqlite3.connect(tmp_path / "home" / "host.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        app.open("a")
        eventually(lambda: "database is locked; trying again" in caplog.text)
        assert app.status(id)["runtimeStatus"] == "Running"
    assert (app.output(id), app.calls()) == (["a", "b"], ["a", "b"])


def test_a_full_disk_delays_work_and_refuses_new_work_until_there_is_room(launch, monkeypatch, caplog):
    page_limit = [1_000_000]
    writing = Database._writing

    @contextmanager
    def writing_within_limit(self):
        with writing(self) as db:
            db.execute(f"PRAGMA max_page_count = {page_limit[0]}")
            yield db

    monkeypatch.setattr(Database, "_writing", writing_within_limit)
    app = launch()
    id = app.script(gated("a"), {"label": "b", "padding": 100_000})
    app.await_call("a")
    page_limit[0] = 1
    app.open("a")
    eventually(lambda: "disk is full; trying again" in caplog.text)
    assert app.manage("POST", "orchestrators/Script/late", json="x" * 100_000).status_code == 503
    page_limit[0] = 1_000_000
    assert (app.output(id), app.calls()) == (["a", "b"], ["a", "b"])
    assert app.manage("GET", "instances/late").status_code == 404


def test_the_database_is_no_larger_after_500_steps_than_after_20(launch, tmp_path):
    def size_after(steps):
        database = tmp_path / f"{steps}.db"
        app = launch(database=database)
        id = app.start("Count", {"count": 0, "to": steps})
        eventually(lambda: not app.host.busy(), seconds=240)
        assert app.output(id) == steps
        app.host.stop()
        return database.stat().st_size

    assert size_after(500) <= size_after(20)
