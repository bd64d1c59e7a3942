import json
import socket

import pytest

import steptrain
from steptrain.control import doctor
from steptrain.settings import Settings
from steptrain.store import FolderStore, open_store
from tests.support.desk import Desk
from tests.support.rig import Rig
from tests.support.scripted_host import ScriptedHost
from tests.support.server import Server

# The real torch is loaded once, in the first test. It takes seconds.
LIGHT_TORCH = """
__version__ = "1"
class cuda: device_count, init = lambda: 2, lambda: None
class ones:
    def __init__(self, *_, **__): pass
    sum = backward = lambda self: self
"""
ONE_NODE = (200, {"data": {"result": {"result": [{"state": "ALIVE", "resources_total": {"CPU": 2}}]}}})


def by_check(report):
    return {finding["check"]: finding for finding in report["findings"]}


def statuses(report):
    return {name: finding["status"] for name, finding in by_check(report).items()}


def packages(folder, torchvision):
    folder.mkdir()
    (folder / "torch.py").write_text(LIGHT_TORCH)
    (folder / "torchvision.py").write_text(torchvision)
    return str(folder)


@pytest.fixture
def closed():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture
def examine(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(packages(tmp_path / "packages", "__version__ = '2'"))
    return lambda store, **more: {each.check: each for each in doctor.examine(Settings(store, tmp_path, **more))}


@pytest.mark.slow
def test_a_new_installation_is_sound_and_is_left_as_it_was(desk):
    report = desk.json("doctor")
    assert report["ok"]
    assert {statuses(report)[name] for name in ("host", "key", "store", "torch")} == {"ok"}
    assert statuses(report)["ray"] == statuses(report)["azureml"] == "skipped"
    assert not list(desk.folder.iterdir())


def test_when_nothing_works_each_fault_is_named_with_its_remedy(desk):
    (desk.folder / "file").touch()
    broken = packages(desk.folder / "packages", "raise RuntimeError('operator nms does not exist')")
    stdout, _ = desk.type("doctor", code=1, STEPTRAIN_HOME="file/home", STEPTRAIN_STORE="blob:abc", PYTHONPATH=broken)
    assert [line.split()[1] for line in stdout.splitlines() if line.startswith("broken")] == [
        "host",
        "settings",
        "torch",
    ]
    for words in ("Set STEPTRAIN_HOME", "Change AzureWebJobsStorage", "nms does not exist", "must be of one build"):
        assert words in stdout


def test_a_running_host_checks_itself_and_shows_no_settings_value(desk, closed):
    light = packages(desk.folder / "packages", "__version__ = '2'")
    secret = {"STEPTRAIN_RAY_ADDRESS": closed, "STEPTRAIN_RAY_TOKEN": "open-sesame"}
    with Server(desk.folder / "elsewhere", secret | {"PYTHONPATH": light}) as server:
        report = desk.json("doctor", "--host", server.url, "--key", server.home.key(), code=1)
        keyless = desk.json("doctor", "--host", server.url, code=1)
        assert server.step_processes() == []
    assert {statuses(report)[name] for name in ("host", "key", "hub", "store", "torch")} == {"ok"}
    assert "with 2 GPUs" in by_check(report)["torch"]["detail"]
    assert statuses(report)["ray"] == "broken" and "STEPTRAIN_RAY_ADDRESS" in by_check(report)["ray"]["remedy"]
    assert not [value for value in (*secret.values(), str(server.home.path)) if value in json.dumps(report)]
    assert statuses(keyless)["key"] == "broken"


@pytest.mark.slow
def test_a_host_that_is_away_is_told_from_one_that_refuses_the_key(desk, closed):
    away = statuses(desk.json("doctor", "--host", closed, code=1))
    with ScriptedHost((401, b"")) as host:
        refusing = statuses(desk.json("doctor", "--host", host.url, "--key", "wrong", code=1))
    assert (away["host"], away["key"], away["store"]) == ("broken", "skipped", "skipped")
    assert (refusing["host"], refusing["key"], refusing["store"]) == ("ok", "broken", "skipped")


@pytest.mark.slow
def test_another_release_is_only_a_warning(desk):
    with ScriptedHost((200, {"version": "0.0.1", "findings": []}), (200, {"missing": []})) as host:
        found = by_check(desk.json("doctor", "--host", host.url))["host"]
    assert found["status"] == "warning" and f"0.0.1, and this command is {steptrain.__version__}" in found["detail"]


def test_the_store_is_tried_and_left_clean(examine, store):
    store.write("other", b"")
    assert "can be written" in examine(store)["store"].detail
    assert store.entries("checkups/") == []


@pytest.mark.slow
def test_a_store_that_refuses_is_broken_and_its_address_stays_on_the_host(examine, tmp_path):
    with ScriptedHost((403, b"")) as host:  # which answers a PUT with 501
        account = f"BlobEndpoint={host.url}/private;SharedAccessSignature=sig=abc"
        store = open_store({"STEPTRAIN_STORE": "blob:abc", "AzureWebJobsStorage": account})
        found = examine(store)["store"]
    assert found.status == "broken" and "127.0.0.1" in found.detail
    assert "127.0.0.1" not in doctor.without_values(found, Settings(store, tmp_path)).detail


def test_a_folder_under_a_file_cannot_be_a_store(examine, tmp_path):
    (tmp_path / "file").touch()
    assert examine(FolderStore(tmp_path / "file/store"))["store"].status == "broken"


def test_limits_that_do_not_fit_are_warned_of(examine, folder):
    found = examine(folder, activity_slots=100_000, function_timeout_seconds=5)["limits"]
    assert found.status == "warning"
    assert "maxConcurrentActivityFunctions" in found.remedy and "functionTimeout" in found.remedy


@pytest.mark.parametrize(
    ("answer", "status", "words"), [(ONE_NODE, "warning", "STEPTRAIN_STORE"), ((401, b""), "broken", "RAY_TOKEN")]
)
@pytest.mark.slow
def test_an_executor_is_asked_where_its_settings_are_present(examine, folder, answer, status, words):
    with ScriptedHost(answer) as cluster:
        found = examine(folder, environ={"STEPTRAIN_RAY_ADDRESS": cluster.url})["ray"]
    assert found.status == status and words in found.remedy


@pytest.mark.slow
def test_a_damaged_database_is_found_without_starting_a_host(tmp_path):
    with Desk(tmp_path) as desk:
        desk.home.create()
        desk.home.database.write_bytes(b"not a database" * 100)
        assert "delete host.db" in desk.json("doctor", code=1)["findings"][0]["detail"]


@pytest.mark.slow
def test_a_new_home_shows_the_runs_of_a_store_that_is_named(tmp_path, folder):
    Rig(folder, run_id="elsewhere").finish()
    with Desk(tmp_path) as desk:
        assert "elsewhere" in desk.type("list", STEPTRAIN_STORE=str(folder.root))[0]
