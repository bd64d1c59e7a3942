import socket
import sqlite3
import sys
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from steptrain.errors import (
    ConflictError,
    DamagedError,
    InputError,
    NewerFormatError,
    SettingError,
    UnavailableError,
)
from steptrain.host import Host
from tests.host.driver import KEY, eventually, gated

pytestmark = pytest.mark.slow

HEADER = "import azure.durable_functions as df\napp = df.DFApp()\n"


def test_busy_follows_running_orchestrations_and_executing_activities(app):
    assert not app.host.busy()
    id = app.script({"event": "go"}, gated("a"))
    assert (app.host.busy(), app.host.idle_seconds()) == (True, 0)
    app.post(id, "suspend")
    assert not app.host.busy()
    app.post(id, "resume")
    app.send(id, "go")
    app.await_call("a")
    app.post(id, "terminate")
    assert app.host.busy()
    app.open("a")
    eventually(lambda: not app.host.busy())


def test_a_host_with_unfinished_work_is_busy_from_its_start(launch):
    app = launch()
    app.script({"event": "go"})
    app.host.stop()
    assert launch().host.busy()


def test_requests_reset_idleness_but_status_probes_do_not(app):
    eventually(lambda: app.host.idle_seconds() > 0.2)
    before = app.host.idle_seconds()
    app.request("GET", "/admin/host/status", headers={"x-functions-key": KEY})
    assert app.host.idle_seconds() >= before
    eventually(lambda: app.request("GET", "/api/echo/a").ok and app.host.idle_seconds() < before)


def test_stop_frees_the_port_and_restores_the_import_path(launch):
    path = list(sys.path)
    app = launch()
    app.drain()
    app.host.stop()
    assert sys.path == path
    assert launch(port=urlsplit(app.url).port).url == app.url


def test_a_port_in_use_is_named(launch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UnavailableError, match=f"port {port} on 127.0.0.1 is in use"):
            launch(port=port)


@pytest.mark.parametrize(("options", "message"), [({"bind": "a..b"}, "a..b"), ({"port": 70000}, "70000")])
def test_a_bad_address_is_named(launch, options, message):
    with pytest.raises(InputError, match=message):
        launch(**options)


def test_a_second_host_is_refused_and_leaves_the_first_alone(app, launch, tmp_path):
    with pytest.raises(ConflictError, match=r"host\.db is in use"):
        launch()
    with pytest.raises(ConflictError, match="in this process"):
        launch(database=tmp_path / "other.db")
    assert app.request("POST", "/api/jobs/job", json={"steps": []}).status_code == 202


@pytest.mark.parametrize(
    ("statement", "error"),
    [("PRAGMA user_version = 2", NewerFormatError), ("CREATE TABLE t (a)", DamagedError)],
)
def test_a_newer_or_foreign_database_is_refused_untouched(launch, tmp_path, statement, error):
    database = tmp_path / "other.db"
    with closing(sqlite3.connect(database)) as connection:
        connection.execute(statement)
    before = database.read_bytes()
    with pytest.raises(error, match=r"other\.db"):
        launch(database=database)
    assert database.read_bytes() == before


@pytest.mark.parametrize("table", ["sqlite_master", "episodes", "inbox_by_instance"])
def test_a_damaged_database_is_refused_with_a_cure_that_works(launch, tmp_path, table):
    launch().host.stop()
    database = tmp_path / "home" / "host.db"
    with closing(sqlite3.connect(database)) as connection:
        page = dict(connection.execute("SELECT name, rootpage FROM sqlite_master")).get(table, 1)
    with database.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"x" * 4096)
    with pytest.raises(DamagedError, match=r"no run is lost.* delete host\.db"):
        launch()
    database.unlink()
    launch()


def test_an_unreadable_database_is_named(launch, tmp_path):
    (tmp_path / "junk.db").write_text("not a database " * 100)
    with pytest.raises(DamagedError, match=r"junk\.db"):
        launch(database=tmp_path / "junk.db")
    with pytest.raises(UnavailableError, match=r"junk\.db"):
        launch(database=tmp_path / "junk.db" / "host.db")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import not_installed", "not_installed"),
        ("twin = app", "exactly one app"),
        ("@app.timer_trigger('timer', '0 0 * * * *')\ndef f(timer): ...", "f: .* support timerTrigger"),
        ("@app.entity_trigger('context')\ndef f(context): ...", "f: .* support entityTrigger"),
        ("@app.route('a/{id:int}')\ndef f(req): ...", "support {id:int}"),
        ("@app.route('administer')\ndef f(req): ...", "reserves"),
        ("@app.route('a')\ndef f(req, extra=1): ...", "differ in extra"),
    ],
)
def test_an_app_that_cannot_be_served_is_refused_by_name(tmp_path, source, message):
    (tmp_path / "host.json").write_text("{}")
    (tmp_path / "function_app.py").write_text(HEADER + source)
    with pytest.raises(SettingError, match=message):
        Host(tmp_path, tmp_path / "host.db", key=KEY).start()
