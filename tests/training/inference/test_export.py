"""What is exported works without steptrain, and exporting harms nothing of the user's."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch

from steptrain.errors import ConflictError, InputError, SettingError, SteptrainError
from steptrain.training.codec import weights_sha256

pytestmark = pytest.mark.slow

LOAD_PLAINLY = """
import sys
sys.modules["steptrain"] = None

import torch
from safetensors.torch import load_file
from language import Tied
from net import Net

folder = sys.argv[1]
for suffix, load in [("safetensors", load_file), ("pt", lambda file: torch.load(file, weights_only=True))]:
    net, tied = Net(), Tied(5)
    net.load_state_dict(load(f"{folder}/net.{suffix}"), strict=True)
    tied.load_state_dict(load(f"{folder}/tied.{suffix}"), strict=True)
    assert tied.head.weight is tied.embedding.weight
    torch.save([net.state_dict(), tied.state_dict()], f"{folder}/loaded-{suffix}")
"""


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def test_compiled_and_tied_models_load_strictly_without_steptrain(desk, photo_run, letters_run, tmp_path):
    for suffix in ("safetensors", "pt"):
        photo_run.export(tmp_path / f"net.{suffix}")
        letters_run.export(tmp_path / f"tied.{suffix}")
    subprocess.run([sys.executable, "-B", "-c", LOAD_PLAINLY, tmp_path], cwd=desk.folder, check=True)
    for suffix in ("safetensors", "pt"):
        loaded = torch.load(tmp_path / f"loaded-{suffix}", weights_only=True)
        assert [*map(weights_sha256, loaded)] == [run.result["weights_sha256"] for run in (photo_run, letters_run)]


def test_tied_weights_resume_equal_and_still_tied(letters_run, unbroken_letters_run):
    assert len(letters_run.steps) > len(unbroken_letters_run.steps)
    assert letters_run.result == unbroken_letters_run.result
    model = letters_run.load_model()
    assert model.head.weight is model.embedding.weight
    assert weights_sha256(model.state_dict()) == letters_run.result["weights_sha256"]


def test_loading_gives_a_plain_model_and_leaves_the_caller_alone(photo_run, monkeypatch, request):
    def surroundings():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return generators, torch.get_num_threads(), Path.cwd(), sys.modules["net"], sys.path[0], list(sys.argv)

    monkeypatch.setitem(sys.modules, "net", ModuleType("net"))
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(2)
    before = surroundings()
    model = photo_run.load_model()
    assert surroundings() == before
    assert type(model.body) is torch.nn.Sequential
    assert not any(module.training for module in model.modules())
    assert weights_sha256(model.state_dict()) == photo_run.result["weights_sha256"]


def test_the_command_exports_the_checkpoint_and_format_that_it_is_told(desk, digits_run, tmp_path):
    file = tmp_path / "new" / "weights.bin"
    exported = desk.json("export", digits_run.id, "-o", str(file), "--format", "pt", "--checkpoint", "best")
    assert exported["files"] == [str(file), f"{file}.json"]
    best = next(checkpoint for checkpoint in digits_run.checkpoints() if checkpoint["best"])
    assert weights_sha256(torch.load(file, weights_only=True)) == best["weights_sha256"]
    assert best["weights_sha256"] != digits_run.result["weights_sha256"]
    assert json.loads(Path(f"{file}.json").read_bytes())["classes"] == list(range(10))


def test_a_recipes_own_data_gives_the_example_for_onnx(letters_run, tmp_path, capfd):
    from onnx.reference import ReferenceEvaluator

    file = letters_run.export(tmp_path / "letters.onnx")
    assert capfd.readouterr() == ("", "")
    assert contents(tmp_path).keys() == {"letters.onnx", "letters.onnx.json", "letters.txt"}
    about = json.loads(Path(f"{file}.json").read_bytes())
    assert about["inputs"] == [{"name": "input", "dtype": "int64", "shape": ["batch", 6]}]
    tokens = torch.arange(12).view(2, 6) % 5
    (scores,) = ReferenceEvaluator(str(file)).run(None, {"input": tokens.numpy()})
    torch.testing.assert_close(torch.from_numpy(scores), letters_run.load_model()(tokens))


@pytest.mark.parametrize(
    ("name", "switch", "message"),
    [
        ("model.onnx", "BRANCH_ON_VALUES", r"cannot be exported to ONNX \(.*\)\. Export it as safetensors"),
        ("model.onnx", "LOOP_OVER_SAMPLES", "cannot be exported to ONNX"),
        ("model.pt", "FAIL_EXPORT", r'(?s)File "train.py", line \d+, in export.*no more letters'),
    ],
)
def test_a_failed_export_says_why_and_leaves_nothing(letters_run, tmp_path, monkeypatch, capfd, name, switch, message):
    monkeypatch.setenv(switch, "1")
    with pytest.raises(SteptrainError, match=message):
        letters_run.export(tmp_path / "new" / name)
    assert not contents(tmp_path)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["letters.txt", "model.pt.json"])
def test_an_export_replaces_its_own_files_and_no_others(letters_run, tmp_path, monkeypatch, name):
    letters_run.export(tmp_path / "model.pt")
    monkeypatch.setenv("MORE_LETTERS", "z")
    letters_run.export(tmp_path / "model.pt")
    assert (tmp_path / "letters.txt").read_text() == " abcdz"

    (tmp_path / name).write_text('{"mine": true}')
    before = contents(tmp_path)
    with pytest.raises(ConflictError, match=name):
        letters_run.export(tmp_path / "model.pt")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "format", "message"),
    [
        ("net.py", None, "end net.py in"),
        ("model.pt", "onnx", "says pt"),
        ("model", "h5", "choose safetensors"),
        (os.curdir, "pt", "is a folder"),
        ("letters.txt", "pt", "writes letters.txt itself"),
    ],
)
def test_an_unclear_target_is_refused(letters_run, tmp_path, name, format, message):
    with pytest.raises(InputError, match=message):
        letters_run.export(tmp_path / name, format=format)
    assert not contents(tmp_path)


def test_the_missing_onnx_extra_is_named_with_its_command(letters_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(SettingError, match="pip install onnx onnxscript"):
        letters_run.export(tmp_path / "model.onnx")
