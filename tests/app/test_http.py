"""The routes' guards, errors and listings."""

import asyncio
import json
import socket

import azure.functions as func
import pytest

from tests.support.azurite import connection_string
from tests.support.server import SMALL, Server
from triggers import runs

JSON = {"Content-Type": "application/json"}
QUICK = SMALL | {"epochs": 1}


def run_ids(server):
    return [run["id"] for run in server.json("GET", "/api/runs?limit=200")["runs"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "status", "field", "words"),
    [
        (b'{"epochs": ', 400, None, "line 1, column 12"),
        (b"\xff\xfe\xfd", 400, None, "malformed JSON"),
        (b"[]", 400, None, "must be a mapping"),
        (b'{"epocs": 2}', 400, "epocs", "Did you mean epochs?"),
        (b'{"lr": 2}', 400, "lr", "Did you mean optimizer.lr?"),
        (b'{"model": "lenet"}', 400, "model.name", "Did you mean lenet5?"),
        (b'{"model": {"args": {"hiden": 2}}}', 400, "model.args.hiden", "Did you mean hidden?"),
        (b'{"epochs": "2"}', 400, "epochs", "integer"),
        (b'{"epochs": true}', 400, "epochs", "integer"),
        (b'{"epochs": 1, "epochs": 2}', 400, "epochs", "twice"),
        (b'{"batch_size": 0}', 400, "batch_size", "greater than 0"),
        (b'{"step": {"seconds": -1}}', 400, "step.seconds", "greater than 0"),
        (b'{"optimizer": {"lr": NaN}}', 400, "optimizer.lr", "finite"),
        (b'{"optimizer": {"lr": 1e999}}', 400, "optimizer.lr", "finite"),
        (b'{"optimizer": {"momentum": 0.9}}', 400, "optimizer.momentum", "does not apply to adam"),
        (b'{"monitor": "test_accuracy"}', 400, "monitor.metric", "test data never selects"),
        (b'{"data": "/etc/passwd"}', 400, "data.source", "path"),
        (b'{"tags": {"__class__": "x"}}', 400, "tags.__class__", "reserved"),
        (b'{"name": "\\ud800"}', 400, "name", "Unicode"),
        (b'{"seed": ' + b"9" * 5000 + b"}", 400, None, "digits"),
        (b'{"tags": ' + b"[" * 32 + b"]" * 32 + b"}", 400, "tags", "deeper than 32"),
        (b"[" * 200_000, 400, None, "deeper than 32"),
        (b" " * (2**20 + 1), 413, None, "1 MiB"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_spec_is_refused_by_field_and_creates_no_run(server, body, status, field, words):
    response = server.call("POST", "/api/runs?id=refused", data=body, headers=JSON)
    error = response.json()["error"]
    assert (response.status_code, error["field"]) == (status, field)
    assert words in error["message"]
    assert server.call("GET", "/api/runs/refused").status_code == 404


@pytest.mark.slow
@pytest.mark.parametrize("run_id", ["", "-a", "a%20b", "a%2Fb", "..", "a" * 101, "a%0A"])
def test_a_bad_id_is_refused(server, run_id):
    assert server.json("POST", f"/api/runs?id={run_id}", {}, 400)["error"]["field"] == "id"


@pytest.mark.slow
@pytest.mark.parametrize("query", ["limit=0", "limit=201", "limit=x", "cursor=nonsense"])
def test_a_bad_query_is_refused(server, query):
    assert server.json("GET", f"/api/runs?{query}", status=400)["error"]["field"] == query.partition("=")[0]


@pytest.mark.slow
def test_a_body_of_another_type_is_refused(server):
    assert server.call("POST", "/api/runs", data=b"{}", headers={"Content-Type": "text/plain"}).status_code == 415


@pytest.mark.parametrize("origin", ["http://evil.example", "null", "http://localhost:7072"])
def test_the_triggers_themselves_refuse_a_foreign_origin(origin):
    """Core Tools has no such guard of its own."""
    start = runs.blueprint._function_builders[0]._function.get_user_function().client_function
    request = func.HttpRequest("POST", "http://localhost:7071/api/runs", headers={"Origin": origin}, body=b"")
    response = asyncio.run(start(request, None))
    assert (response.status_code, json.loads(response.get_body())["error"]["code"]) == (403, "forbidden")


@pytest.mark.slow
def test_posting_an_id_again_returns_that_run_or_a_conflict(server):
    first = server.await_end(server.submit(QUICK, "Twice"))
    server.submit(QUICK | {"seed": 0}, "Twice")
    assert server.show("Twice") == first | {"progress": server.show("Twice")["progress"]}
    assert server.json("POST", "/api/runs?id=Twice", QUICK | {"seed": 1}, 409)["error"]["field"] == "id"
    assert server.await_end(server.submit(QUICK | {"seed": 1}, "twice"))["result"] != first["result"]


@pytest.mark.slow
def test_runs_are_listed_newest_first_in_pages(server):
    started = [server.submit(QUICK | {"name": "<b>猫</b>"}) for _ in range(3)]
    first = server.json("GET", "/api/runs?limit=2")
    second = server.json("GET", f"/api/runs?limit=2&cursor={first['next']}")
    assert [run["id"] for run in first["runs"] + second["runs"]][:3] == started[::-1]
    assert [server.await_end(run_id)["name"] for run_id in started] == ["<b>猫</b>"] * 3


@pytest.mark.slow
def test_logs_can_be_followed_with_a_cursor(server):
    run_id = server.await_end(server.submit(QUICK))["id"]
    page = server.json("GET", f"/api/runs/{run_id}/logs")
    assert page["logs"][-1]["message"].startswith("Test: accuracy")
    assert server.json("GET", f"/api/runs/{run_id}/logs?cursor={page['cursor']}")["logs"] == []


@pytest.mark.slow
@pytest.mark.parametrize("record", ["runs/*/transitions/*.json", "ids/*.json"])
def test_a_run_with_a_damaged_record_hides_no_other_and_can_be_deleted(server, record):
    whole = server.await_end(server.submit(QUICK))["id"]
    damaged = server.await_end(server.submit(QUICK))["id"]
    newest = sorted(server.home.store.glob(record), key=lambda file: file.stat().st_mtime)
    for file in newest[-2 if "transitions" in record else -1 :]:
        file.write_bytes(b"{")

    shown = server.show(damaged)
    assert "is damaged" in (shown["error"]["message"] if "transitions" in record else shown["warnings"][-1])
    assert whole in run_ids(server)
    server.json("DELETE", f"/api/runs/{damaged}")
    server.json("GET", f"/api/runs/{damaged}", status=404)


@pytest.mark.slow
def test_a_store_that_cannot_be_reached_is_named(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        with Server(tmp_path, {"STEPTRAIN_STORE": "blob:away", "AzureWebJobsStorage": connection_string(port)}) as host:
            assert f"127.0.0.1:{port}" in host.json("POST", "/api/runs", {}, 503)["error"]["message"]
