"""Steps that hang or crash: what becomes of their process, their children and their last output."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from steptrain.control import verbs
from steptrain.executors import guardian, step_process
from steptrain.runs import heartbeat
from tests.support.desk import is_gone, posix_only, until
from tests.support.project_rig import CUT, UNCUT, ProcessRig, ProjectRig

pytestmark = posix_only

# In batch 7 of the first attempt, it starts three processes, writes their ids and its own, and then does ACTION.
SOURCE = """
import ctypes, pathlib, subprocess, time
class Mine(Base):
    def shift(self, model):
        file, batch = pathlib.Path(self.args["pids"]), self._recipe_context.cursor.batch + 1
        if not file.exists() and os.environ.get("RANK", "1") == "1":
            print("batch", batch)
            if batch == 7:
                plain, apart = (subprocess.Popen(["sleep", "600"], start_new_session=new) for new in (False, True))
                orphan = subprocess.check_output("trap '' TERM; sleep 600 > /dev/null & echo $!", shell=True, text=True)
                file.with_suffix(".new").write_text(f"{os.getpid()} {plain.pid} {apart.pid} {orphan}")
                file.with_suffix(".new").rename(file)
                ACTION
        return 0.0
"""
HANG = "print('stuck', end=''); ctypes.PyDLL(None).sleep(600)"  # with the GIL held


@pytest.fixture
def troubled(process_store, tmp_path):
    """Makes a run that does the action, and a function that waits for the ids of its processes."""
    file = tmp_path / "pids"

    def make(action, changes=None, kind=ProcessRig):
        spec = (
            UNCUT
            | {
                "limits": {"stall_seconds": 60},
                "recipe": {"args": {"pids": str(file)}},
                "checkpoint": {"every_batches": 3},
            }
            | (changes or {})
        )
        return kind(process_store, SOURCE.replace("ACTION", action), spec)

    def pids():
        until(file.exists)
        return [int(pid) for pid in file.read_text().split()]

    return make, pids


def step(rig):
    return rig.deliver("TrainActivity", rig.plan().train_payload())


def await_end(pids):
    until(lambda: all(map(is_gone, pids)))


@pytest.mark.parametrize("verb", [pytest.param("pause", marks=pytest.mark.real_processes), "cancel", "delete"])
@pytest.mark.slow
def test_a_hung_step_is_killed_after_the_grace_with_all_that_it_started(troubled, process_store, monkeypatch, verb):
    monkeypatch.setattr(heartbeat, "GRACE_SECONDS", 2)
    make, pids = troubled
    rig = make(HANG)
    run = rig.run
    with ThreadPoolExecutor(1) as pool:
        result, started = pool.submit(step, rig), pids()
        if verb == "pause":
            verbs.pause(rig.settings, rig.record, "pause")
        elif verb == "cancel":
            verbs.cancel(rig.settings, rig.record)
        else:
            rig.delete()
        status = {"pause": "paused", "cancel": "cancelled", "delete": "deleted"}[verb]
        assert result.result(90) == {"status": "stopped", "result": {"status": status}}
    await_end(started)
    if verb == "delete":
        assert not list(process_store.entries(run.prefix))
        return
    assert "stuck\nAn attempt was lost: the step process did not stop within 2 s" in rig.log()
    if verb == "pause":
        rig.resume()
        resumed = make(HANG, kind=ProjectRig)
        resumed.record = rig.record
        assert resumed.hash() == make(HANG, kind=ProjectRig).hash()


HOST = """
import sys
from steptrain.executors.dispatch import dispatch
from steptrain.runs import heartbeat
from steptrain.steps.payloads import TrainRequest

heartbeat.GRACE_SECONDS = 2
dispatch(TrainRequest.model_validate_json(sys.argv[1]))
"""


@pytest.mark.slow
def test_a_hung_step_does_not_outlive_its_host(troubled):
    make, pids = troubled
    with subprocess.Popen([sys.executable, "-c", HOST, json.dumps(make(HANG).plan().train_payload())]) as host:
        try:
            started = pids()
        finally:
            host.kill()
    try:
        await_end(started)
    finally:
        if not is_gone(started[0]):
            os.kill(started[0], signal.SIGKILL)


@pytest.mark.slow
def test_a_checkpoint_that_takes_longer_than_the_grace_is_finished(troubled, monkeypatch):
    monkeypatch.setattr(heartbeat, "GRACE_SECONDS", 6)
    make, pids = troubled
    slow = "from steptrain.runs import checkpoints as c; f = c.commit; c.commit = lambda *a: (time.sleep(9), f(*a))"
    rig = make(f"{slow}; time.sleep(3)", {"checkpoint": {"every_batches": None}})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(step, rig)
        pids()
        verbs.pause(rig.settings, rig.record, "pause")
    assert rig.newest().manifest.cause == "pause"


@pytest.mark.parametrize(
    ("crash", "workers"),
    [
        pytest.param("ctypes.string_at(0)", 1, marks=pytest.mark.real_processes),
        ("os._exit(3)", 1),
        ("os._exit(3)", 2),
    ],
)
@pytest.mark.slow
def test_a_crash_loses_no_output_and_leaves_no_process(troubled, monkeypatch, crash, workers):
    monkeypatch.setenv("STEPTRAIN_SECRETS", "TOKEN")
    monkeypatch.setenv("TOKEN", "hunter22")
    make, pids = troubled
    words = "time.sleep(2.5); print('hunter22'); ctypes.CDLL(None).puts(b'from C'); print('unended', end='')"
    rig = make(f"{words}; {crash}", {"resources": {"workers": workers}})
    rig.settings = replace(rig.settings, secrets={"TOKEN": "hunter22"})
    assert step(rig)["status"] == "retry"
    log = rig.log().replace("[worker 1] ", "") + "\n"
    assert "***\nfrom C\nunended" in log
    assert [log.count(f"batch {number}\n") for number in range(1, 8)] == [1] * 7
    assert ("train.py" in log) == ("string_at" in crash), "a segfault says where it happened"
    await_end(pids())


@pytest.mark.slow
def test_what_a_step_leaves_running_ends_with_it(troubled, warm):
    make, pids = troubled
    rig = make("pass", CUT)
    rig.executor = warm
    rig.finish()
    await_end(pids())


@pytest.mark.slow
def test_a_job_that_is_killed_with_no_host_left_prints_its_last_output_and_leaves_no_process(process_store, tmp_path):
    program = """
import os, subprocess
from steptrain.executors.remote.work import _guarded_output
child = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(child.pid, flush=True)
with _guarded_output() as output:
    print("logged", flush=True)
    output.drain(), output.mark_logged()
    print("last words", flush=True)
    os.kill(os.getpid(), 9)
"""
    job = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, start_new_session=True)
    assert job.stderr.strip() == "last words"
    await_end([int(job.stdout)])


def test_the_guardian_of_a_step_process_that_ended_at_once_prints_nothing():
    ended = subprocess.run(step_process.command(guardian.__name__), input="", capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
