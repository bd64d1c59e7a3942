"""A recipe's own export and predict, without a host."""

import csv
import json
from pathlib import Path

import pytest

from steptrain.cli.results import Predictions
from steptrain.client.results import names_folder
from steptrain.errors import ConflictError, InputError, SteptrainError
from steptrain.store import FolderStore
from steptrain.training.inference.export import export_folder
from steptrain.training.inference.predict import predict
from steptrain.training.inference.trained import Trained
from steptrain.uploads.chunks import store_fetch
from tests.support.project_rig import finished

HOOKS = """
    class Mine(Base):
        def scored_model(self, model):
            return nn.Sequential(model, nn.Dropout())

        def export(self, model, folder):
            (folder / "sub").mkdir()
            (folder / "sub/adapter.txt").write_text(type(model[1]).__name__)
            (folder / "config.json").write_text("{}")

        def predict(self, model, paths):
            for path in paths:
                yield eval(path.read_text())
"""


def train(folder, source):
    store = FolderStore(folder)
    return Trained(finished(store, source, {"epochs": 1}).newest().model, store_fetch(store))


@pytest.fixture(scope="module")
def hooked(tmp_path_factory):
    return train(tmp_path_factory.mktemp("store"), HOOKS)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_a_folder_gets_only_the_recipes_files_and_keeps_the_users(hooked, tmp_path):
    for _ in range(2):
        export_folder(hooked, tmp_path / "out")
    assert contents(tmp_path) == {"out/config.json": "{}", "out/sub/adapter.txt": "Dropout"}
    (tmp_path / "config.json").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(ConflictError, match=r"overwrite config\.json"):
        export_folder(hooked, tmp_path)
    assert contents(tmp_path) == before


def test_what_names_a_folder():
    assert all(names_folder(path, None) for path in ("adapter/", "v1.2/", Path("adapter/"), "."))
    assert not any(names_folder(*given) for given in [("m.pt", None), ("m.h5", None), ("logs/", "tensorboard")])


def test_a_recipe_without_the_hooks_is_told_which_it_lacks(tmp_path):
    plain = train(tmp_path / "store", "class Mine(Base): pass")
    with pytest.raises(InputError, match="recipe's export writes, and this run has none"):
        export_folder(plain, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
    with pytest.raises(InputError, match=r"predict\(self, model, paths\)"):
        list(predict(plain, [tmp_path]))


def test_the_hook_gets_the_scored_model_for_inference_and_paths_that_it_can_open(hooked, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a").write_text("{'last': type(model[1]).__name__, 'modes': [model[1].training, torch.is_grad_enabled()]}")
    Path("b").write_text("{'=x': 1.5}")
    rows = [{"last": "Dropout", "modes": [False, False]}, {"=x": 1.5}]
    with Path("spool").open("w+", encoding="ascii") as spool:
        spooled = Predictions(spool)
        for row in predict(hooked, [Path("a"), Path("b")]):
            spooled.add(row)
        assert [*map(json.loads, spooled.as_text())] == json.loads("".join(spooled.as_json())) == rows
        spooled.write_csv(Path("rows.csv"))
    table = list(csv.reader(Path("rows.csv").read_text("utf-8-sig").splitlines()))
    assert table == [["last", "modes", "'=x"], ["Dropout", "[false, false]", ""], ["", "", "1.5"]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("{'score': torch.ones(1)}", "recipe's predict .* prediction 1 has tensor.* under 'score'"),
        ("{'score': [float('nan')]}", "recipe's predict .* under 'score'"),
        ("'cat'", "recipe's predict .* is a str"),
        ("1 / 0", r"(?s)recipe's predict failed.*train\.py.*ZeroDivisionError"),
    ],
)
def test_a_hook_that_yields_the_wrong_thing_is_named(hooked, tmp_path, row, message):
    (tmp_path / "input").write_text(row)
    before = Path.cwd()
    with pytest.raises(SteptrainError, match=message):
        list(predict(hooked, [tmp_path / "input"]))
    assert Path.cwd() == before
