"""The commands against one background host, which these tests share."""

import json
import signal

import pytest

from tests.support.desk import DOOMED, ENDLESS, QUICK, Desk, posix_only

pytestmark = pytest.mark.slow

ODD_NAME = "[red]猫\x1b[2J"


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    with Desk(tmp_path_factory.mktemp("cli")) as desk:
        stdout, _ = desk.type("run", desk.spec(QUICK), "--id", "first", "--set", f"name={ODD_NAME}", "--detach")
        assert stdout == "first\n"
        desk.type("wait", "first")
        yield desk


def test_a_run_from_stdin_prints_only_the_run_object_on_stdout(desk):
    stdout, stderr = desk.type("run", "-", "--set", "seed=7", "--json", stdin=json.dumps(QUICK))
    run = json.loads(stdout)
    assert (run["status"], run["spec"]["seed"]) == ("completed", 7)
    assert "mlp on mnist-sample" in stderr


def test_records_are_shown_for_people_and_as_json(desk):
    run = desk.json("show", "first")
    assert run in desk.json("list")
    assert f"{run['result']['accuracy']:.2%}" in desk.type("show", "first")[0]
    assert desk.json("checkpoints", "first")[0]["id"] in desk.type("checkpoints", "first")[0]
    assert desk.json("logs", "first")[0]["message"] in desk.type("logs", "first", "--follow")[0]


def test_a_name_stays_text_even_on_an_ascii_console(desk):
    assert "[red]猫\\x1b[2J" in desk.type("list", PYTHONIOENCODING="utf-8")[0]
    assert "[red]\\u732b\\x1b[2J" in desk.type("show", "first", PYTHONIOENCODING="ascii")[0]


def test_a_closed_pipe_is_no_fault(desk):
    process = desk.launch("list")
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 0)


def test_a_fork_can_be_extended_and_deleted(desk):
    fork = desk.json("fork", "first", "--id", "second", "--set", "epochs=2")
    assert (fork["id"], fork["parent"]["id"], fork["status"]) == ("second", "first", "completed")
    assert desk.json("extend", "second", "--epochs", "3")["result"]["total_epochs"] == 3
    assert desk.json("delete", "second") == {"id": "second", "deleted": True}
    assert desk.json("show", "second", code=2)["error"]["code"] == "not_found"


def test_runs_are_compared_filtered_and_sorted(desk):
    fork = ("fork", "first", "--id", "further", "--set", "epochs=2", "--set", "tags.try=2")
    assert "exists already" not in desk.type(*fork)[1]
    assert "exists already" in desk.type(*fork)[1]
    compared = desk.json("compare", "first", "further")
    assert compared["settings"] == {"epochs": [1, 2], "tags.try": [None, "2"]}
    accuracies = compared["results"]["test accuracy"]
    assert accuracies == [desk.json("show", run_id)["result"]["accuracy"] for run_id in compared["runs"]]
    assert [run["id"] for run in desk.json("list", "--tag", "try=2")] == ["further"]
    ranked = desk.json("list", "--filter", "猫", "--sort", "best", "--order", "asc")
    assert [run["result"]["accuracy"] for run in ranked] == sorted(accuracies)
    assert "Choose from running, paused" in desk.type("list", "--status", "zzz", code=2)[1]


def test_a_failed_run_gives_its_cause_and_exit_code_1(desk):
    stdout, stderr = desk.type("run", desk.spec(DOOMED), "--id", "doomed", code=1)
    assert stdout == ""
    assert f"failed: {desk.json('show', 'doomed')['error']['message']}" in stderr


@posix_only
def test_ctrl_c_against_a_named_host_only_stops_following(desk):
    follower = desk.launch("run", desk.spec(ENDLESS), "--id", "long", "--host", desk.host().address.url)
    desk.await_follower(follower)
    follower.send_signal(signal.SIGINT)
    assert "Stopped following" in desk.finish(follower, code=130)[1]
    assert "still running" in desk.json("wait", "long", "--timeout", "0", code=1)["error"]["message"]
    assert desk.json("pause", "long")["status"] == "paused"
    assert desk.json("cancel", "long")["status"] == "cancelled"
    assert desk.json("wait", "long", code=1)["status"] == "cancelled"
