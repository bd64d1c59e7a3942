import json
from datetime import datetime

import pytest

from tests.host.driver import eventually, gated

pytestmark = pytest.mark.slow


def test_activities_run_in_order_and_their_results_reach_the_orchestrator(app):
    ended = app.ended(app.script({"label": "a"}, {"label": "b"}, {"activity": "increment", "input": 1}))
    assert (ended["output"], ended["customStatus"]) == (["a", "b", 2], {"done": 2})
    assert app.calls() == ["a", "b"]


def test_an_uncaught_activity_error_fails_the_instance(app):
    output = app.output(app.script({"label": "a", "failures": 1}, {"label": "b"}), "Failed")
    assert output.startswith("Orchestrator function 'Script' failed: Activity function 'Work' failed: ")
    assert "a broke on attempt 1" in output
    assert app.calls() == ["a"]


def test_a_retried_activity_can_succeed(app):
    id = app.script({"label": "a", "failures": 2, "attempts": 3}, {"label": "b"})
    assert app.output(id) == ["a", "b"]
    assert app.calls() == ["a", "a", "a", "b"]


def test_exhausted_retries_raise_the_last_error(app):
    error, after = app.output(app.script({"label": "a", "failures": 9, "attempts": 2, "catch": True}, {"label": "b"}))
    assert "a broke on attempt 2" in error
    assert (after, app.calls()) == ("b", ["a", "a", "b"])


def test_a_retry_waits_for_its_interval(app):
    id = app.script({"label": "a", "failures": 1, "attempts": 2, "retry_ms": 3_600_000})
    eventually(lambda: "TimerCreated" in app.history(id))
    app.drain()
    assert app.calls() == ["a"]


def test_interleaved_retries_in_nested_compounds_get_their_own_results(app):
    flaky = [{"label": f"f{n}", "failures": n, "attempts": 4} for n in range(4)]
    nested = {"all": [flaky[3], {"all": [flaky[1], {"any": [flaky[2], {"event": "never"}]}]}, flaky[0]]}
    assert app.output(app.script(nested, {"label": "z"})) == [["f3", ["f1", "f2"], "f0"], "z"]


def test_numbering_survives_awaiting_the_loser_of_a_race(app):
    id = app.start("AwaitLoser")
    eventually(lambda: app.status(id)["customStatus"] == "won")
    app.open("loser")
    assert app.output(id) == ["loser", "last"]


def test_nothing_follows_a_failed_task_all_until_all_its_children_end(app):
    fan_out = {"all": [{"label": "bad", "failures": 1}, gated("slow", failures=1, attempts=2)], "catch": True}
    id = app.script(fan_out, {"label": "next"})
    eventually(lambda: app.status(id)["customStatus"] == {"done": 1})
    app.drain()
    assert "next" not in app.calls()
    app.open("slow")
    assert app.output(id)[1] == "next"


def test_the_loser_of_a_race_holds_back_completion_but_not_the_next_call(app):
    id = app.script({"any": [gated("slow"), {"label": "fast"}]}, {"label": "next"})
    eventually(lambda: app.history(id).count("TaskCompleted") == 2)
    assert app.status(id)["runtimeStatus"] == "Running"
    app.open("slow")
    assert app.output(id) == ["fast", "next"]


def test_a_timer_fires_no_earlier_than_asked(app):
    id = app.script({"sleep": 0.2})
    app.output(id)
    started, fired, _ = app.status(id, showHistory=True)["historyEvents"]
    waited = datetime.fromisoformat(fired["Timestamp"]) - datetime.fromisoformat(started["Timestamp"])
    assert waited.total_seconds() >= 0.199


def test_a_cancelled_timer_does_not_hold_back_completion(app):
    id = app.start("Approval")
    app.send(id, "answer", {"approved": True})
    assert app.output(id) == {"approved": True}


def test_an_event_that_comes_before_its_wait_is_kept(app):
    id = app.script(gated("a"), {"event": "go"}, {"label": "b"})
    app.send(id, "go", 7)
    eventually(lambda: "EventRaised" in app.history(id))
    app.open("a")
    assert app.output(id) == ["a", 7, "b"]


def test_sub_orchestrations_fan_out_and_retry(app):
    flaky = {"child": [{"label": "b", "failures": 1}], "attempts": 2}
    assert app.output(app.script({"all": [{"child": [{"label": "a"}], "id": "kid"}, flaky]})) == [[["a"], ["b"]]]
    assert app.output("kid") == ["a"]


@pytest.mark.parametrize(("method", "path"), [("POST", "instances/kid/terminate"), ("DELETE", "instances/kid")])
def test_a_terminated_or_purged_child_fails_in_its_parent(app, method, path):
    id = app.script({"child": [gated("a")], "id": "kid"})
    app.await_call("a")
    assert app.manage(method, path).ok
    assert "'kid' was terminated" in app.output(id, "Failed")


def test_a_child_cannot_take_a_live_id(app):
    assert "already exists" in app.output(app.script({"child": [], "id": "same"}, id="same"), "Failed")


def test_continue_as_new_drops_history_and_shows_the_new_input(app):
    id = app.start("Count", {"count": 0, "to": 20})
    assert app.output(id) == 20
    assert app.history(id) == ["ExecutionStarted", *["TaskCompleted"] * 5, "ExecutionCompleted"]
    assert json.loads(app.status(id)["input"]) == {"count": 15, "to": 20}


def test_an_undelivered_event_carries_over_to_the_next_execution(app):
    id = app.script({"event": "first"}, then=[{"event": "second"}])
    app.post(id, "suspend")
    app.send(id, "first")
    app.send(id, "second", 2)
    app.post(id, "resume")
    assert app.output(id) == [2]


def test_a_replay_mismatch_fails_the_instance_and_names_both_calls(app):
    id = app.start("Fickle")
    eventually(lambda: app.status(id)["customStatus"] == "waiting")
    (app.folder / "changed").touch()
    app.send(id, "go")
    assert "task 0 was activity 'Work' in history, but replay asks for activity 'Increment'" in app.output(id, "Failed")


def test_the_context_knows_its_id_and_version(app):
    app.manage("POST", "orchestrators/Attempt/me?version=2.1", json={"what": "identity"})
    assert app.output("me") == ["me", "2.1", False]


@pytest.mark.parametrize("what", ["call_http", "call_entity", "signal_entity"])
def test_unsupported_calls_are_refused_by_name(app, what):
    assert f"does not support {what}" in app.output(app.start("Attempt", {"what": what}), "Failed")


def test_an_unknown_activity_fails_the_instance(app):
    assert "no activity named 'Wrok'" in app.output(app.script({"activity": "Wrok"}), "Failed")


def test_custom_status_has_azures_limit(app):
    # Two characters go to the quotes.
    app.output(app.start("Attempt", {"what": "status", "size": 8701}))
    assert "custom status is 8,704" in app.output(app.start("Attempt", {"what": "status", "size": 8702}), "Failed")


@pytest.mark.parametrize("what", ["input", "output", "continue"])
def test_a_payload_over_one_mebibyte_fails_the_instance(app, what):
    assert "the limit is 1,048,576" in app.output(app.start("Attempt", {"what": what, "size": 2**20}), "Failed")


def test_nan_in_an_output_leaves_the_status_valid_json(app):
    assert app.output(app.start("Attempt", {"what": "nan"})) == "NaN"


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("exit", "SystemExit(3)"),
        ("stop", "StopIteration"),
        ("timeout", "its own timeout"),
        ("bytes", "must be json serializable"),
        ("huge", "the limit is 1,048,576"),
    ],
)
def test_a_misbehaving_activity_fails_only_its_task(app, how, message):
    error, after = app.output(app.script({"activity": "Misbehave", "input": how, "catch": True}, {"label": "b"}))
    assert message in error
    assert after == "b"
