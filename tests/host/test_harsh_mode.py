"""The harsh mode's faults, and its answers where Microsoft's host differs from the ordinary mode."""

import pytest

from steptrain.errors import SettingError
from steptrain.host.harshness import SETTING, read_harshness
from tests.host.driver import eventually, gated

pytestmark = pytest.mark.slow

CALM = "lost=0,twice=0,late=0,errors=0,delay_seconds=0.1"


@pytest.fixture
def harsh(launch, monkeypatch):
    def start(changes="seed=0", **options):
        monkeypatch.setenv(SETTING, f"{CALM},{changes}")
        return launch(**options)

    return start


def status(app, id):
    return app.status(id)["runtimeStatus"]


@pytest.mark.parametrize("verb", ["suspend", "terminate"])
def test_a_signal_is_accepted_before_it_takes_effect(harsh, verb):
    app = harsh("delay_seconds=3600")
    id = app.script({"event": "never"})
    app.drain()
    assert (app.post(id, verb), status(app, id)) == (202, "Running")


def test_it_answers_as_the_real_host_does(harsh):
    app = harsh()
    id = app.script({"event": "never"})
    assert (app.post(id, "resume"), app.manage("DELETE", f"instances/{id}").status_code) == (500, 412)
    assert app.manage("POST", f"orchestrators/Script/{id}").status_code == 409
    app.post(id, "suspend")
    eventually(lambda: status(app, id) == "Suspended")
    assert (app.post(id, "suspend"), app.manage("DELETE", f"instances/{id}").status_code) == (500, 412)
    assert app.post(id, "resume") == 202
    eventually(lambda: status(app, id) == "Running")
    app.post(id, "terminate")
    app.output(id, "Terminated")
    assert (app.post(id, "rewind"), app.post("unknown", "rewind")) == (412, 404)
    assert app.manage("DELETE", f"instances/{id}").status_code == 200
    assert "no orchestrator named" in app.output(app.start("Unknown"), "Failed")

    app.output(failed := app.script({"label": "a", "failures": 1}), "Failed")
    assert (app.post(failed, "rewind"), app.output(failed)) == (202, ["a"])


def test_a_function_gets_no_blank_value_and_repeated_ones_joined(harsh):
    assert harsh().request("GET", "/api/echo/a?id=&n=1&n=2").json()["params"] == {"n": "1,2"}


def test_an_activity_that_is_delivered_twice_or_late_counts_once(harsh):
    app = harsh("twice=1,late=1")
    assert app.output(app.script({"label": "a"}, {"label": "b"})) == ["a", "b"]
    eventually(lambda: sorted(app.calls()) == ["a", "a", "b", "b"])


def test_a_lost_activity_or_result_leaves_its_orchestration_running(harsh, caplog):
    caplog.set_level("INFO")
    app = harsh("lost=1")
    ids = [app.script({"label": f"a{number}"}, id=f"i{number}") for number in range(8)]
    eventually(lambda: caplog.text.count(" lost: ") == 8 and len(app.calls("ends")) == caplog.text.count("result lost"))
    assert 0 < len(app.calls()) < 8 and {status(app, id) for id in ids} == {"Running"}


def test_an_old_executions_queued_activity_still_runs_and_its_result_is_dropped(harsh):
    app = harsh(slots=1)
    app.script({"all": [gated("first"), {"label": "queued"}]}, id="same")
    app.await_call("first")
    app.post("same", "terminate")
    app.output("same", "Terminated")
    app.script({"label": "new"}, id="same")
    app.open("first")
    assert (app.output("same"), app.calls()) == (["new"], ["first", "queued", "new"])


def test_the_seed_decides_which_status_calls_fail(harsh):
    def answers(seed):
        app = harsh(f"errors=0.5,seed={seed}")
        found = [app.manage("GET", "instances/unknown").status_code for _ in range(16)]
        app.host.stop()
        return found

    assert (first := answers(1)) == answers(1) != answers(2) and set(first) == {404, 500}


@pytest.mark.parametrize("text", ["1", "lost=2", "lost=nan", "seed=0.5", "loss=0.1", "late=-1"])
def test_a_bad_setting_is_refused_by_name(text):
    with pytest.raises(SettingError, match=SETTING):
        read_harshness({SETTING: text})
