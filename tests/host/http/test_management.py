import json
from urllib.parse import quote

import pytest
import requests

from tests.host.driver import eventually, gated

pytestmark = pytest.mark.slow

JSON = {"Content-Type": "application/json"}
WAIT = {"event": "go"}


def listed(app, **params):
    return [status["instanceId"] for status in app.manage("GET", "instances", params=params).json()]


def test_the_check_status_links_lead_to_the_instance(app):
    response = app.manage("POST", f"orchestrators/script/{quote('é 1')}", json={"steps": [WAIT]})
    links = response.json()
    assert (response.status_code, links["id"]) == (202, "é 1")
    assert response.headers["Location"] == links["statusQueryGetUri"]
    live = requests.get(links["statusQueryGetUri"])
    assert (live.status_code, live.json()["name"], live.json()["input"]) == (202, "Script", {"steps": [WAIT]})
    assert requests.post(links["sendEventPostUri"].format(eventName="go"), json=5).status_code == 202
    assert app.output("é 1") == [5]
    assert requests.delete(links["purgeHistoryDeleteUri"]).json() == {"instancesDeleted": 1}
    gone = requests.get(links["statusQueryGetUri"])
    assert (gone.status_code, gone.content) == (404, b"")


def test_a_start_can_wait_for_the_output(app):
    def start(steps, seconds):
        return app.manage("POST", f"orchestrators/Script?timeout={seconds}&pollingInterval=1", json={"steps": steps})

    assert start([{"label": "a"}], 20).json() == ["a"]
    assert start([WAIT], 0.05).status_code == 202


def test_a_live_id_is_refused_and_a_finished_one_replaced(app):
    app.script(WAIT, id="job")
    refused = app.manage("POST", "orchestrators/Script/job", json={"steps": []})
    assert refused.status_code == 409
    assert "already exists" in refused.json()["ExceptionMessage"]
    app.send("job", "go")
    app.output("job")
    assert app.output(app.script({"label": "b"}, id="job")) == ["b"]


def test_status_shows_input_history_and_results_only_as_asked(app):
    id = app.script({"label": "a"})
    assert "historyEvents" not in app.ended(id)
    assert app.status(id, showInput=False)["input"] is None
    assert "Result" not in app.status(id, showHistory=True)["historyEvents"][1]
    _, task, end = app.status(id, showHistory=True, showHistoryOutput=True)["historyEvents"]
    assert (task["FunctionName"], task["Result"], end["Result"]) == ("Work", "a", ["a"])


def test_a_failed_instance_is_a_500_only_on_request(app):
    id = app.script({"label": "a", "failures": 1})
    app.output(id, "Failed")
    assert app.manage("GET", f"instances/{id}?returnInternalServerErrorOnFailure=true").status_code == 500


def test_a_list_is_filtered(app):
    app.output(app.script(id="a_1"))
    app.script(WAIT, id="a_2")
    app.output(app.script(id="ab3"))
    assert listed(app) == ["a_1", "a_2", "ab3"]
    assert listed(app, instanceIdPrefix="a_") == ["a_1", "a_2"]
    assert listed(app, runtimeStatus="running,Pending") == ["a_2"]
    assert listed(app, createdTimeFrom="2999-01-01T00:00:00Z") == listed(app, createdTimeTo="2001-01-01") == []


def test_a_list_is_paged(app):
    ids = [app.script(id=f"job{n}") for n in range(4)]
    first = app.manage("GET", "instances?top=2")
    token = {"x-ms-continuation-token": first.headers["x-ms-continuation-token"]}
    second = app.manage("GET", "instances?top=2", headers=token)
    assert [status["instanceId"] for status in first.json() + second.json()] == ids
    assert "x-ms-continuation-token" not in second.headers


def test_purge_by_filter_deletes_only_what_matches(app):
    app.output(app.script(id="done"))
    app.script(WAIT, id="live")
    path = "instances?createdTimeFrom=2001-01-01T00:00:00Z&runtimeStatus=Completed"
    assert app.manage("DELETE", path).json() == {"instancesDeleted": 1}
    assert app.manage("DELETE", path).status_code == 404
    assert listed(app) == ["live"]


def test_a_suspended_instance_holds_its_results_until_resumed(app):
    id = app.script(gated("a"), {"label": "b"})
    app.await_call("a")
    assert [app.post(id, "resume"), app.post(id, "suspend"), app.post(id, "suspend")] == [409, 202, 409]
    app.open("a")
    eventually(lambda: not app.host.busy())
    assert (app.status(id)["runtimeStatus"], app.calls()) == ("Suspended", ["a"])
    assert app.post(id, "resume") == 202
    assert app.output(id) == ["a", "b"]


def test_terminate_works_while_suspended_and_gives_the_reason_as_output(app):
    id = app.script(WAIT)
    app.post(id, "suspend")
    assert app.post(id, "terminate", params={"reason": "no longer needed"}) == 202
    assert app.output(id, "Terminated") == "no longer needed"


@pytest.mark.parametrize("verb", ["terminate", "suspend", "resume", "raiseEvent/go"])
def test_signals_tell_a_missing_instance_from_a_finished_one(app, verb):
    app.output(app.script(id="done"))
    assert (app.post("missing", verb, json=1), app.post("done", verb, json=1)) == (404, 410)


def test_restart_runs_the_input_again(app):
    app.output(app.script({"label": "a"}, id="job"))
    new_id = app.manage("POST", "instances/job/restart").json()["id"]
    assert (new_id != "job", app.output(new_id)) == (True, ["a"])
    assert app.manage("POST", "instances/job/restart?restartWithNewInstanceId=false").json()["id"] == "job"
    assert (app.output("job"), app.calls()) == (["a"], ["a"] * 3)


def test_the_sdks_client_reaches_the_management_api(app):
    def client(verb, id="job"):
        return app.request("POST", f"/api/jobs/{id}/{verb}", params={"text": "why"}).json()

    links = app.request("POST", "/api/jobs/job", json={"steps": [WAIT]}).json()
    assert json.loads(requests.get(links["statusQueryGetUri"]).json()["input"]) == {"steps": [WAIT]}
    assert (client("list"), client("status", "missing")) == (["job"], None)
    client("suspend")
    assert client("status")["runtimeStatus"] == "Suspended"
    client("resume")
    client("raise_event")
    client("terminate")
    assert client("status")["output"] == "why"
    assert (client("purge"), client("purge")) == (1, 0)


BAD_REQUESTS = [
    ("POST", "orchestrators/Script", b"{", "not valid JSON"),
    ("POST", "orchestrators/Script", b"\xff\xfe", "not valid JSON"),
    ("POST", "orchestrators/Script", b'{"a": NaN}', "not valid JSON"),
    ("POST", "orchestrators/Script", b"1e999", "not valid JSON"),
    ("POST", "orchestrators/Script", b"9" * 5000, "not valid JSON"),
    ("POST", "orchestrators/Script", b"[" * 65 + b"]" * 65, "nested"),
    ("POST", "orchestrators/Script", b"[" * 200_000, "nested"),
    ("POST", "orchestrators/Nope", b"", "no orchestrator named 'Nope'"),
    ("POST", "orchestrators/Work", b"", "no orchestrator named 'Work'"),
    ("POST", "orchestrators/Script/@a", b"", "not an instance id"),
    ("POST", "orchestrators/Script/a%2Fb", b"", "not an instance id"),
    ("POST", "orchestrators/Script/a%00", b"", "not an instance id"),
    ("POST", "orchestrators/Script/" + "a" * 257, b"", "not an instance id"),
    ("POST", "orchestrators/Script?timeout=nan", b"", "timeout"),
    ("GET", "instances/a%0A", b"", "not an instance id"),
    ("GET", "instances/live?showHistory=maybe", b"", "showHistory"),
    ("GET", "instances?createdTimeFrom=yesterday", b"", "createdTimeFrom"),
    ("GET", "instances?runtimeStatus=Sleeping", b"", "runtimeStatus"),
    ("GET", "instances?top=0", b"", "top"),
    ("DELETE", "instances", b"", "createdTimeFrom"),
    ("POST", "instances/live/raiseEvent/go", b"{", "not valid JSON"),
    ("POST", "instances/missing/restart", b"", "no instance"),
    ("POST", "instances/live/rewind", b"", "does not support rewind"),
    ("GET", "entities/counter/a", b"", "does not support entities"),
]


def test_bad_input_is_a_400_that_says_why_and_changes_nothing(app):
    app.script(WAIT, id="live")
    for method, path, body, message in BAD_REQUESTS:
        response = app.manage(method, path, data=body, headers=JSON)
        assert response.status_code == 400, path
        assert message in response.json()["Message"], path
    assert app.manage("GET", "instances", headers={"x-ms-continuation-token": "é!"}).status_code == 400
    assert app.post("live", "raiseEvent/go", data="1") == 400
    assert app.post("live", "raiseEvent/go", json="x" * 2**20) == 413
    assert app.post("live", "dance") == 404
    assert listed(app) == listed(app, runtimeStatus="Pending,Running") == ["live"]
