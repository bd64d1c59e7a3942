"""Commands that are their own host, and what becomes of runs when they end."""

import json
import signal

import psutil
import pytest

import steptrain
from tests.support.desk import DOOMED, ENDLESS, QUICK, is_gone, posix_only, until

pytestmark = pytest.mark.slow


def test_a_run_ignores_the_users_files_and_leaves_no_host(desk):
    (desk.folder / "models").mkdir()
    (desk.folder / "host.json").write_text("not JSON")
    for name in "function_app.py", "steptrain.py", "models/__init__.py":
        (desk.folder / name).write_text("raise SystemExit('this file belongs to the user')")
    stdout, _ = desk.type("run", desk.spec(QUICK))
    assert "test accuracy" in stdout
    assert not desk.home.is_locked()
    assert desk.home.log.read_text().count("Serving") == 1
    assert desk.json("list")[0]["status"] == "completed"


@posix_only
@pytest.mark.real_processes
def test_ctrl_c_pauses_one_run_and_hands_the_others_over(desk):
    command = desk.launch("run", desk.spec(ENDLESS), "--id", "mine", "--json")
    desk.await_follower(command)
    assert desk.host().address.pid == command.pid
    with desk.seated():
        client = steptrain.Client()
        other = client.start(ENDLESS)
        command.send_signal(signal.SIGINT)
        stdout, stderr = desk.finish(command, code=130)
        assert json.loads(stdout)["status"] == "paused"
        assert "steptrain resume mine" in stderr

        assert until(desk.host).address.background
        assert client.get("mine").checkpoints()[0]["cause"] == "interrupt"
        assert other.refresh().status in ("pending", "running")


@posix_only
def test_sigterm_keeps_a_checkpoint_and_leaves_no_host(desk):
    command = desk.launch("run", desk.spec(ENDLESS), "--id", "long")
    desk.await_follower(command)
    command.terminate()
    desk.finish(command, code=143)
    assert not desk.home.is_locked()
    assert "breakpoint" in [checkpoint["kind"] for checkpoint in desk.json("checkpoints", "long")]


def test_a_failed_run_is_resumed_on_a_host_with_the_fixed_setting(desk, monkeypatch):
    with desk.seated():
        run = steptrain.Client().start(DOOMED).wait()
        assert str(desk.folder / "data") in run.error["message"]
        monkeypatch.setenv("STEPTRAIN_DATA_DIR", "elsewhere")
        assert str(desk.folder / "elsewhere") in run.resume().wait().error["message"]


def test_a_follower_replaces_a_killed_host_but_not_a_stopped_one(desk):
    desk.type("run", desk.spec(ENDLESS), "--id", "long", "--detach")
    first = desk.host().address
    followers = [desk.launch("wait", "long") for _ in range(2)]
    for follower in followers:
        assert "Run long" in follower.stderr.readline()
    psutil.Process(first.pid).kill()
    second = until(lambda: (host := desk.host()) and host.address != first and host.address)
    assert not second.background

    desk.type("stop")
    assert is_gone(second.pid)
    for follower in followers:
        assert "The host was stopped" in desk.finish(follower, code=1)[1]
    assert not desk.home.is_locked()
