import json
import shlex
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import torchvision
from huggingface_hub import constants, try_to_load_from_cache

from steptrain.client.source import SpecSource
from steptrain.client.upload.paths import hub_id
from steptrain.client.upload.prepare import pack_options
from steptrain.client.upload.weights import preprocessing_of, weights_files
from steptrain.client.verification import _IntoFolder
from steptrain.errors import InputError, UnavailableError
from steptrain.spec import parse_spec
from steptrain.store import FolderStore
from steptrain.training.inference.trained import Trained
from steptrain.training.recipes.recipe import Recipe
from steptrain.uploads.chunks import store_fetch
from tests.support.photos import noise, save
from tests.support.rig import Rig
from tests.support.shelf import write_tree

TIMM = "timm/resnet18.a1_in1k"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def files_for(folder, weights, name="resnet18"):
    spec = parse_spec({"model": {"name": name, "weights": weights}})
    return weights_files(spec, folder, preprocessing_of(spec, folder))


@pytest.mark.slow
def test_a_model_from_hugging_face_brings_its_preprocessing(tmp_path):
    if not all(isinstance(try_to_load_from_cache(TIMM, name), str) for name in ("config.json", "model.safetensors")):
        pytest.skip(f"needs weights in the cache: hf download {TIMM} config.json model.safetensors")
    files = files_for(tmp_path, TIMM)
    assert safetensors.torch.load_file(files["model.safetensors"])["fc.weight"].shape == (1000, 512)
    assert json.loads(files["preprocessing.json"]) == {
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
        "image_size": [224, 224],
        "crop_share": 0.95,
        "interpolation": "bicubic",
    }
    for size, expected in [(None, (224, 224)), (64, (64, 64))]:
        spec = parse_spec({"model": {"name": "resnet18", "weights": f"hf:{TIMM}"}, "data": {"image_size": size}})
        options = pack_options(spec, tmp_path, preprocessing_of(spec, tmp_path))
        assert (options.image_size, options.channels, options.crop_share) == (expected, 3, 0.95)


@pytest.mark.slow
def test_a_timm_model_trains_from_its_own_weights_with_their_preprocessing(tmp_path):
    pytest.importorskip("timm")
    if not all(isinstance(try_to_load_from_cache(TIMM, name), str) for name in ("config.json", "model.safetensors")):
        pytest.skip(f"needs weights in the cache: hf download {TIMM} config.json model.safetensors")
    for n in range(8):
        save(noise(n, (40, 40)), tmp_path / f"photos/{'ab'[n % 2]}/{n}.png")
    store, data = FolderStore(tmp_path / "store"), {"source": tmp_path / "photos", "image_size": 32, "test": 0.25}
    source = SpecSource.of({"model": {"name": "timm/resnet18", "freeze": "backbone"}, "data": data, "epochs": 1})
    rig = Rig(store, source.upload_through(_IntoFolder(store)), Recipe)
    rig.finish()
    trained = Trained(rig.model_state(), store_fetch(store))
    model, given = trained.load_model(), safetensors.torch.load_file(try_to_load_from_cache(TIMM, "model.safetensors"))
    assert (type(model).__module__, model.fc.out_features) == ("timm.models.resnet", 2)
    assert torch.equal(model.conv1.weight, given["conv1.weight"])
    preprocessing = trained.saved.preprocessing
    assert (preprocessing.mean, preprocessing.form.crop_share) == ([0.485, 0.456, 0.406], 0.95)


def test_timms_weights_are_a_default_and_nothing_else_makes_a_step_fetch_any():
    assert parse_spec({"model": TIMM}).model.weights == "pretrained"
    random = parse_spec({"model": {"name": TIMM, "weights": None}})
    assert parse_spec(random.model_dump(mode="json")).model.weights is None
    for args in ({"pretrained": True}, {"checkpoint_path": "a.pt"}):
        with pytest.raises(InputError, match="downloads nothing"):
            parse_spec({"model": {"name": TIMM, "args": args}})
    with pytest.raises(InputError, match=r"model\.name"):
        parse_spec({"model": "timm/local-dir:weights"})


def test_a_model_that_is_not_cached_says_so_offline(tmp_path):
    with pytest.raises(UnavailableError, match="not in the cache"):
        files_for(tmp_path, "hf:nobody/nothing")


def test_what_may_be_a_mistyped_path_is_not_taken_for_a_model_on_hugging_face(tmp_path):
    (tmp_path / "weights").mkdir()
    for text in ("weights/bset", "out/best.safetensors", "out/best.pt", "./a/b", "a/b/c", "best"):
        assert hub_id(text, tmp_path) is None
    assert hub_id("hf:weights/best", tmp_path) == "weights/best"


def test_pretrained_converts_torchvisions_file(tmp_path, monkeypatch):
    state = torchvision.models.squeezenet1_1().state_dict()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    cached = tmp_path / "hub/checkpoints" / torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2]
    cached.parent.mkdir(parents=True)
    torch.save(state, cached)
    files = files_for(tmp_path, "pretrained", "squeezenet1_1")
    torch.testing.assert_close(safetensors.torch.load(files["model.safetensors"]), dict(state), rtol=0, atol=0)
    assert json.loads(files["preprocessing.json"])["crop_share"] == 224 / 256
    with pytest.raises(InputError, match="only torchvision's"):
        files_for(tmp_path, "pretrained", "cnn")


@pytest.mark.slow
def test_a_pickle_is_refused_with_a_command_that_converts_it(desk):
    tied = torch.ones(2, 2)
    torch.save({"a": tied, "b": tied}, "best.pt")
    with pytest.raises(InputError, match="is a pickle") as caught:
        files_for(desk.folder, "best.pt")
    subprocess.run([sys.executable, *shlex.split(caught.value.message.splitlines()[-1])[1:]], check=True)
    assert files_for(desk.folder, "best.safetensors") == {"model.safetensors": desk.folder / "best.safetensors"}


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    write_tree(tmp_path, {"w.safetensors": safetensors.torch.save({"a": torch.ones(9)})[:-4]})
    with pytest.raises(InputError, match="not a whole safetensors file"):
        files_for(tmp_path, "w.safetensors")


def exported(folder, preprocessing):
    weights = safetensors.torch.save({"a": torch.ones(1)})
    about = json.dumps({"preprocessing": preprocessing})
    write_tree(folder, {"pets.safetensors": weights, "pets.safetensors.json": about})
    return files_for(folder, "pets.safetensors")


def test_an_export_brings_its_preprocessing(tmp_path):
    framing = {"crop_share": 0.875, "interpolation": "bicubic"}
    steps = {"kind": "image", "shape": [1, 28, 28], "input_shape": [3, 64, 48], "mean": [0.5], "std": [0.1, 0.2, 0.3]}
    assert json.loads(exported(tmp_path, steps | framing)["preprocessing.json"]) == {
        "mean": [0.5, 0.5, 0.5],
        "std": [0.1, 0.2, 0.3],
        "image_size": [64, 48],
        **framing,
    }


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps", [None, {"kind": "features", "input_shape": [4], "mean": [0.0], "std": [1.0]}])
def test_an_export_that_is_not_for_images_brings_none(tmp_path, steps):
    assert list(exported(tmp_path, steps)) == ["model.safetensors"]
