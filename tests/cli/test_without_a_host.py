import sys

import pytest

import steptrain
from tests.support.scripted_host import ScriptedHost

NO_RUNS = (200, {"runs": [], "next": None})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "--set", "epocs=2"], "Did you mean epochs?"),
        (["run", "missing.yaml"], "missing.yaml"),
        (["run", "--id", "../x"], "is not a run id"),
        (["run", "--no-such-option"], "steptrain run --help"),
        (["resume", "r1"], "There are no runs in"),
        (["serve", "--bind", "0.0.0.0"], "needs --key"),
    ],
)
def test_bad_input_exits_2_and_creates_nothing(desk, arguments, words):
    assert words in desk.json(*arguments, code=2)["error"]["message"]
    assert not list(desk.folder.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
@pytest.mark.parametrize("arguments", [["--set", "data=caf\udce9/rows.csv"], ["caf\udce9/spec.yaml"]])
def test_a_folder_whose_name_is_not_utf8_is_named_with_the_cure(desk, arguments):
    (folder := desk.folder / "caf\udce9").mkdir()
    (folder / "spec.yaml").write_text("model: net.py:Net")
    message = desk.json("run", *arguments, code=2)["error"]["message"]
    assert "caf\\udce9" in message and "rename the folder" in message


def test_looking_and_stopping_create_nothing(desk):
    assert desk.json("list") == []
    assert desk.json("stop") == {"stopped": False}
    assert not list(desk.folder.iterdir())


def test_help_loads_neither_torch_nor_azure(desk):
    stdout, imports = desk.type("--help", PYTHONPROFILEIMPORTTIME="1")
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in imports.splitlines()}
    assert "checkpoints" in stdout and "typer" in packages
    assert not packages & {"torch", "numpy", "PIL", "azure", "aiohttp"}


def test_the_version_is_the_installed_one(desk):
    assert desk.type("--version")[0] == f"steptrain {steptrain.__version__}\n"


@pytest.mark.slow
def test_login_asks_for_a_key_saves_it_and_forgets_it(desk):
    with ScriptedHost((401, b""), NO_RUNS) as host:
        desk.type("login", host.url, stdin="sesame\n")
        desk.type("list")
        desk.type("login", "--forget")
        desk.type("list")
    assert [request.headers["x-functions-key"] for request in host.requests] == [None, "sesame", "sesame"]


@pytest.mark.slow
def test_login_saves_no_key_that_is_refused(desk):
    with ScriptedHost((401, b"")) as host:
        assert "refused the key" in desk.type("login", host.url, "--key", "wrong", code=1)[1]
    assert not list(desk.folder.iterdir())
