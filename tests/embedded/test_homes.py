"""One host for each home, whatever happens to the folder. Nothing here trains."""

import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import psutil
import pytest

from steptrain.client.remote import Remote, save_login, saved_login
from steptrain.embedded import launcher
from steptrain.embedded.home import Address, host_settings
from steptrain.embedded.launcher import Launcher, LiveHost, Need
from steptrain.system import files
from tests.support.desk import Desk, is_gone, posix_only, until


def connect(desk, need=Need.NEW_RUN):
    with desk.seated():
        return Launcher().connect(need).address


@pytest.mark.slow
def test_commands_that_race_settle_on_one_host_which_stop_ends(desk):
    desk.home.create()
    for command in [desk.launch("list") for _ in range(3)]:
        desk.finish(command)
    pid = desk.host().address.pid
    assert desk.home.log.read_text().count("Serving") == 1
    assert desk.json("stop") == {"stopped": True}
    assert is_gone(pid)


@posix_only
@pytest.mark.slow
def test_a_home_keeps_its_key_private_and_stays_out_of_git(desk):
    desk.environ["AzureWebJobsStorage"] = "AccountKey=hunter2"
    connect(desk)
    assert (desk.home.path / "key").stat().st_mode & 0o777 == 0o600
    assert (desk.home.path / ".gitignore").read_text() == "*\n"
    assert not any(b"hunter2" in path.read_bytes() for path in desk.home.path.iterdir() if path.is_file())


@pytest.mark.slow
def test_a_killed_host_is_replaced(desk):
    first = connect(desk)
    psutil.Process(first.pid).kill()
    until(lambda: is_gone(first.pid))
    assert connect(desk).pid != first.pid


@posix_only
@pytest.mark.slow
def test_a_home_can_be_copied_or_moved_while_it_is_served(desk, tmp_path_factory):
    original = connect(desk)
    with Desk(tmp_path_factory.mktemp("copy")) as copy, Desk(tmp_path_factory.mktemp("moved")) as moved:
        shutil.copytree(desk.home.path, copy.home.path)
        assert not launcher.stop(copy.home)
        assert connect(copy).home == str(copy.home.path)
        assert desk.host().address == original

        desk.home.path.rename(moved.home.path)
        assert connect(moved).home == str(moved.home.path)
        until(lambda: is_gone(original.pid))


@pytest.mark.slow
@pytest.mark.real_processes
def test_an_idle_host_with_other_settings_is_replaced_for_training_only(desk):
    first = connect(desk)
    desk.environ["STEPTRAIN_DATA_DIR"] = "elsewhere"
    assert connect(desk, Need.RECORDS) == first
    second = connect(desk, Need.TRAINING)
    assert psutil.Process(second.pid).environ()["STEPTRAIN_DATA_DIR"] == str(desk.folder / "elsewhere")
    until(lambda: is_gone(first.pid))


@pytest.mark.parametrize(
    ("environ", "warned"), [({}, False), ({"STEPTRAIN_DATA_DIR": "data"}, True), ({"STEPTRAIN_SECRETS": "A"}, True)]
)
def test_another_working_folder_alone_gives_no_warning_of_other_settings(desk, monkeypatch, environ, warned):
    theirs = host_settings(desk.home, os.environ, desk.folder / "elsewhere")
    address = Address("", 1, str(desk.home.path), False, theirs.settings_hash, theirs.storage_hash)
    monkeypatch.setattr(launcher, "find", lambda _home: LiveHost(address, "key"))
    desk.environ |= environ
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert connect(desk) == address
    assert any("other STEPTRAIN_*" in str(warning.message) for warning in caught) == warned


def test_private_files_are_read_and_replaced_though_windows_finds_them_busy(desk, monkeypatch):
    def busy_at_first(method):
        tries = itertools.count()

        def call(*arguments, **options):
            if next(tries) % 2 == 0:
                raise PermissionError("the file is being used by another process")
            return method(*arguments, **options)

        return call

    home, login = desk.home, Remote("https://saved.invalid", "key")
    home.create()
    address = Address("", 1, str(home.path), False, "", "")
    with desk.seated(), monkeypatch.context() as patch:
        patch.setattr(files, "_WINDOWS", True)
        for name in "open", "replace", "unlink":
            patch.setattr(Path, name, busy_at_first(getattr(Path, name)))
        home.publish(address, "key")
        home.mark_stopped()
        save_login(login)
        # A host that misreads its address or the mark takes it for an order to stop.
        assert (home.address(), home.key(), saved_login()) == (address, "key", login)
        assert home.stop_mark() == home.stop_mark() != ""
        home.withdraw()
        assert home.address() is None


@pytest.mark.slow
def test_a_background_host_ends_when_it_is_idle(desk):
    desk.home.create()
    program = "from steptrain.embedded.__main__ import serve_until_idle; serve_until_idle('', 0.1)"
    subprocess.run([sys.executable, "-c", program], cwd=desk.folder, check=True, timeout=60)
    assert "stopped serving" in desk.home.log.read_text()
    assert desk.home.address() is None


def test_a_host_that_cannot_start_says_why(desk):
    desk.home.create()
    assert "functionTimeout" in desk.type("list", code=1, AzureFunctionsJobHost__functionTimeout="soon")[1]


def test_a_home_that_cannot_be_made_is_named(desk):
    (desk.folder / "file").touch()
    assert "STEPTRAIN_HOME" in desk.type("run", code=1, STEPTRAIN_HOME="file/home")[1]


@pytest.mark.slow
def test_serve_names_a_port_in_use(desk):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert port in desk.type("serve", "--port", port, code=1)[1]


@pytest.mark.slow
def test_serve_takes_over_from_an_idle_host_and_gives_way_to_nobody(desk):
    connect(desk)
    server = desk.launch("serve", "--port", "0", "--json")
    address = until(lambda: (host := desk.host()) and not host.address.background and host.address)
    assert "already served" in desk.type("serve", "--port", "0", code=1)[1]
    assert "other STEPTRAIN_* or storage settings" in desk.type("list", STEPTRAIN_STORE="other")[1]
    desk.type("stop")
    assert json.loads(desk.finish(server)[0])["url"] == address.url
