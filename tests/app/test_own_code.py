"""Users' own code, from their folder to a real step process."""

import contextlib
import re
import runpy
import textwrap
from pathlib import Path

import pytest

import steptrain
from tests.support.desk import is_gone, posix_only, until
from tests.support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.preloaded("torchvision")]

TOKEN = "hunter2=token"
SETTINGS = {"STEPTRAIN_SECRETS": "MY_TOKEN,OTHER_TOKEN", "MY_TOKEN": TOKEN, "OTHER_TOKEN": "x-y-z"}
ONE_THREAD = {"resources": {"threads": 1, "device": "cpu"}}

PROJECT = {
    "utils.py": "WIDTH = 8",
    "settings.txt": "0.25",
    "models/cnn.py": """
        from torch import nn

        def build(classes):
            import utils
            drop = float(open("settings.txt").read())
            return nn.Sequential(nn.Flatten(), nn.Linear(784, utils.WIDTH), nn.Dropout(drop), nn.Linear(8, classes))
    """,
    "train.py": """
        import logging, os, random, time, urllib.parse
        import numpy, torch, steptrain
        from torch import nn
        from torchvision.transforms import v2
        from models.cnn import build

        PROJECTION = torch.rand(784) * (1 + hash("a word") % 7) / 7
        torch.set_num_threads(2)

        def Net(classes=10):
            return build(classes)

        def Misfit():
            return nn.Sequential(nn.Flatten(), nn.Linear(100, 10))

        class Shaken(torch.utils.data.Dataset):
            def __init__(self, digits):
                self.digits, self.shake = digits, v2.RandomAffine(20, (0.1, 0.1))

            def __len__(self):
                return 640

            def __getitem__(self, index):
                image, label = self.digits[index * 9]
                return self.shake(image) * PROJECTION.view(28, 28) + random.random() * numpy.random.rand(), label

        class Augmented(steptrain.Recipe):
            def build_datasets(self):
                splits = super().build_datasets()
                return {"train": Shaken(splits["train"]), "test": splits["test"]}

            def build_model(self):
                return build(10)

            def loss(self, model, batch):
                time.sleep(self.args.get("delay", 0) * model.training)
                return super().loss(model, batch)

        class Chatty(Augmented):
            def __init__(self):
                print("notes:", (self.files["notes"] / "a.txt").read_text(), "<b>猫</b>")
                logging.getLogger(__name__).info("token %s, other %s", os.environ["MY_TOKEN"], os.getenv("OTHER_TOKEN"))
                os.write(1, b"10%\\r100%\\n")
                print(urllib.parse.quote(os.environ["MY_TOKEN"]), end="")

            def build_model(self):
                raise ValueError(f"bad token {os.environ['MY_TOKEN']}")

        class Buggy(Augmented):
            def metrics(self, model, batch):
                return {"loss": 1 / 0}
    """,
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text), encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("host"), SETTINGS) as running:
        yield running


@pytest.fixture
def start(host, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "project", PROJECT))
    client = steptrain.Client(host.url, host.home.key())
    return lambda spec: client.start(ONE_THREAD | {"data": "mnist-sample", "epochs": 1} | spec)


def test_a_model_file_can_use_its_own_modules_and_files(start):
    run = start({"model": {"name": "train.py:Net", "args": {"classes": 10}}, "epochs": 2}).wait(400)
    assert run.status == "completed", run.error
    assert run.result["accuracy"] > 0.6
    assert run.checkpoints()[0]["conditions"]["threads"] == 1


def test_a_model_that_does_not_fit_the_data_fails_at_its_first_batch(start):
    run = start({"model": "train.py:Misfit"}).wait(400)
    assert "RuntimeError in batch 1: mat1 and mat2 shapes cannot be multiplied" in run.error["message"]
    assert not any("An attempt failed" in line["message"] for line in run.logs())


def test_a_misspelt_class_is_named(start):
    run = start({"model": "train.py:Net"}).wait(400)
    fork = run.fork({"model": "train.py:Nett", "epochs": 2}).wait(400)
    assert "train.py has no Nett. Did you mean Net?" in fork.error["message"]


@posix_only
def test_a_recipe_with_random_augmentation_killed_mid_epoch_ends_with_the_undisturbed_hash(host, start):
    spec = {"recipe": "train.py:Augmented", "epochs": 2, "batch_size": 16}
    expected = start(spec).wait(400)
    assert expected.status == "completed", expected.error

    slow = {"name": "train.py:Augmented", "args": {"delay": 0.1}}
    data = {"source": "mnist-sample", "loader_workers": 2}
    run = start(spec | {"recipe": slow, "data": data, "checkpoint": {"every_batches": 7}})
    until(run.checkpoints)
    workers = [worker for step in host.step_processes() for worker in step.children()]
    for step in host.step_processes():
        step.kill()
    run.wait(400)

    assert (run.result, run.metrics()) == (expected.result, expected.metrics())
    assert re.search(r"starts from checkpoint g1-b(7|14|21|28|35)-", host.log(run.id))
    assert len(workers) > 1  # one is the guardian
    until(lambda: all(is_gone(worker.pid) for worker in workers))


def test_prints_logging_and_files_arrive_and_secrets_are_masked(host, start, tmp_path):
    notes = write(tmp_path / "notes", {"a.txt": "hello"})
    run = start({"recipe": "train.py:Chatty", "files": {"notes": str(notes)}, "secrets": ["MY_TOKEN"]}).wait(400)
    printed = [line["message"] for line in run.logs() if line["level"] == "output"]
    assert printed == ["notes: hello <b>猫</b>", "token ***, other None", "100%", "***"]
    assert run.error["message"] == "ValueError in set-up: bad token ***"
    assert re.match(r'Traceback.*\n  File "train.py", line \d+, in build_model', run.error["traceback"])
    kept = [file for file in host.home.path.rglob("*") if file.is_file()]
    assert [file for file in kept if TOKEN.encode() in file.read_bytes()] == []


def test_a_secret_that_the_host_does_not_list_is_refused(start):
    with pytest.raises(steptrain.InputError, match="PATH is not listed"):
        start({"model": "train.py:Net", "secrets": ["PATH"]})


def test_a_run_keeps_its_snapshot_until_it_is_resumed_with_new_code(start):
    run = start({"recipe": "train.py:Buggy"}).wait(400)
    assert "ZeroDivisionError in test batch 1" in run.error["message"]
    trained = run.checkpoints()[0]["weights_sha256"]
    Path("train.py").write_text(Path("train.py").read_text(encoding="utf-8").replace("1 / 0", "1 / 4"), "utf-8")
    assert run.resume().wait(400).status == "failed"

    run.resume({"code": "."}).wait(400)
    assert (run.result["metrics"], run.result["weights_sha256"]) == ({"test": {"loss": 0.25}}, trained)
    assert run.warnings[0].startswith("The code changed after batch 10")


def test_a_module_beside_the_entry_file_comes_before_the_roots(start):
    write(Path(), {"src/utils.py": "raise LookupError('the near one')", "src/net.py": "from utils import Net"})
    assert "the near one" in start({"model": "src/net.py:Net"}).wait(400).error["message"]


def test_an_import_error_fails_with_the_users_own_traceback(start):
    write(Path(), {"my-net.py": "import utils\nfrom no_such_module import Net\n"})
    error = start({"model": "my-net.py:Net"}).wait(400).error
    assert error["message"] == "ModuleNotFoundError in set-up: No module named 'no_such_module'"
    assert error["traceback"].splitlines()[1] == '  File "my-net.py", line 2, in <module>'


def test_a_host_that_does_not_allow_code_refuses_it(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "project", PROJECT))
    with Server(tmp_path / "host", {"STEPTRAIN_ALLOW_CODE": "0"}) as strict:
        client = steptrain.Client(strict.url, strict.home.key())
        with pytest.raises(steptrain.ForbiddenError, match="STEPTRAIN_ALLOW_CODE"):
            client.start({"model": "train.py:Net"})
        assert client.list() == []


def test_the_manuals_script_and_its_recipe_both_learn(host, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "own-code.md").read_text(encoding="utf-8")
    script, recipe, spec = re.findall(r"```(?:python|yaml)\n(.*?)```", page, re.DOTALL)[:3]
    prices = "".join(f"{a / 8},{b / 8},{(a + 2 * b) / 8}\n" for a in range(8) for b in range(8))
    write(tmp_path, {"plain.py": script, "train.py": recipe, "spec.yaml": spec, "prices.csv": prices})
    with contextlib.chdir(tmp_path):
        assert runpy.run_path("plain.py")["loss"] < 0.05
    run = steptrain.Client(host.url, host.home.key()).start(tmp_path / "spec.yaml").wait(400)
    assert run.result["final_loss"] < 0.05
