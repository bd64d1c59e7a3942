"""Every example runs as it is written, but for fewer epochs where they are long.

Those that use other libraries are in test_recipe_examples.py.
"""

import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants, try_to_load_from_cache

import steptrain
from steptrain.spec.files import read_spec_file
from tests.support.server import Server

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
FASHION = Path("/usr/share/datasets/fashion-mnist")
RESNET = "timm/resnet18.a1_in1k"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("host"), {"STEPTRAIN_DATA_DIR": str(FASHION)}) as running:
        yield running


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    copy = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "docs", copy / "docs")
    shutil.copytree(ROOT / "examples", copy / "examples", ignore=shutil.ignore_patterns("shapes", ".steptrain"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["draw.py", "300"])
        runpy.run_path(os.fspath(copy / "examples" / "photos" / "draw.py"), run_name="__main__")
    return copy / "examples"


@pytest.fixture
def train(host, examples, monkeypatch):
    def run(name, **changes):
        monkeypatch.chdir((examples / name).parent)
        spec = read_spec_file(examples / name) | {"resources": {"threads": 1}} | changes
        done = steptrain.Client(host.url, host.home.key()).start(spec).wait(800)
        assert done.status == "completed", done.error
        assert done.exactness["status"] != "broken", done.exactness
        return done

    return run


@pytest.mark.skipif(not FASHION.is_dir(), reason="needs the full data set: install Debian's dataset-fashion-mnist")
def test_lenet5_on_fashion_mnist(train):
    run = train("fashion-lenet5.yaml", epochs=1)
    assert (run.progress["batches_done"], run.result["per_class"][1]["label"]) == (1875, "Trouser")
    assert run.result["accuracy"] > 0.8


@pytest.mark.parametrize("name", ["mnist-fast.yaml", "search.yaml"])
def test_the_mnist_examples_on_the_sample(train, name):
    assert train(name, data="mnist-sample", batches=64).result["accuracy"] > 0.85


def test_cifar_net_on_photos_with_map_files(train):
    result = train("photos/cifar-net.yaml").result
    assert [score["label"] for score in result["per_class"]] == ["disc", "square", "triangle"]
    assert result["metrics"]["test"]["accuracy"] > 0.6


def test_a_fine_tuned_resnet(train, monkeypatch):
    if not all(isinstance(try_to_load_from_cache(RESNET, name), str) for name in ("config.json", "model.safetensors")):
        pytest.skip(f"needs the weights in Hugging Face's cache: hf download {RESNET} config.json model.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    run = train("photos/fine-tune.yaml", epochs=1)
    assert run.result["accuracy"] > 0.9
    assert any("a new head: fc" in line["message"] for line in run.logs())


def test_a_table_whose_state_travels_inline(host, train):
    run = train("table/rings.yaml")
    steps = [event["Result"] for event in host.history(run.id) if event.get("FunctionName") == "TrainActivity"]
    assert [(step["model_state"]["key"], step["optimizer_state"]["key"]) for step in steps] == [(None, None)] * 3
    assert run.result["accuracy"] > 0.9


def test_a_character_model_with_tied_weights(train):
    run = train("characters/characters.yaml", epochs=2, step={"epochs": 1})
    assert run.result["metrics"]["validation"]["bits_per_character"] < 4.4  # letter frequencies alone give about 4.8
