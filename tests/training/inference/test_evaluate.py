"""Scoring a checkpoint on new data keeps the run's classes and preprocessing."""

import numpy as np
import pytest
import torch

from steptrain.cli import formatting
from steptrain.data.options import PackOptions
from steptrain.data.packing.pack import pack
from steptrain.errors import InputError
from steptrain.runs.records import sha256
from steptrain.store import FolderStore
from steptrain.training.inference.evaluate import evaluate
from steptrain.training.inference.predict import predict
from steptrain.training.inference.trained import Trained
from steptrain.training.recipes.recipe import Recipe
from steptrain.uploads.chunks import chunk_key, store_fetch
from tests.support.photos import noise, save
from tests.support.project_rig import ProjectRig
from tests.support.rig import Rig
from tests.support.shelf import Shelf

CLASSES = ["ant", "bee", "cat"]
FROM_FILES = """
    class Mine(Base):
        def build_datasets(self):
            words = {name: path.read_text().split() for name, path in self.files.items()}
            self.classes = sorted({word for each in words.values() for word in each})
            labels = {name: torch.tensor([*map(self.classes.index, each)]) for name, each in words.items()}
            return {name: TensorDataset(F.one_hot(each, 4).float(), each) for name, each in labels.items()}
"""


def table(file, labels, columns=("x", "y")):
    rows = [{"x": 100 + 10 * CLASSES.index(label) + n / 99, "y": n % 7 / 3} for n, label in enumerate(labels)]
    lines = [",".join([*(str(row[key]) for key in columns), label]) for row, label in zip(rows, labels, strict=True)]
    file.write_text("\n".join([",".join([*columns, "label"]), *lines]))
    return file


def train_on(folder, path, changes, **options):
    store = FolderStore(folder / "store")

    def put(data):
        store.write(chunk_key(sha256(data)), data)
        return sha256(data)

    data = {"source": pack(path, PackOptions(**options), put).put(put), "normalize": True}
    rig = Rig(store, {"data": data, "model": "mlp"} | changes, Recipe)
    rig.finish()
    return rig.now.result, Trained(rig.newest().model, store_fetch(store))


@pytest.fixture(scope="module")
def on_table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    train, test = table(folder / "train.csv", CLASSES * 20), table(folder / "test.csv", CLASSES * 5)
    return test, *train_on(folder, train, {"epochs": 3, "batch_size": 8, "optimizer": {"lr": 0.01}}, test=test)


def test_the_runs_own_test_data_scores_as_it_did_in_the_run(on_table):
    test, result, trained = on_table
    for data in (None, test):
        scored = evaluate(trained, data, {})
        assert scored["metrics"]["test"] == pytest.approx(result.metrics["test"])
        assert (scored["samples"], scored["confusion_matrix"]) == (15, result.confusion_matrix)
    shown = [str(line).split() for line in formatting.evaluation(scored | {"run": "r", "checkpoint": "c"})]
    assert ["test", "accuracy", "100.00%"] in shown
    assert ["cat", "100.00%", "100.00%", "5"] in shown


def test_one_class_with_its_columns_in_another_order_keeps_its_number_and_scale(on_table, tmp_path):
    scored = evaluate(on_table[2], table(tmp_path / "new.csv", ["cat"] * 4, ("y", "x")), {})
    assert scored["confusion_matrix"] == [[0, 0, 0], [0, 0, 0], [0, 0, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [("x,y,label\n1,2,dog\n2,3,cat", 'line 2: the run has no class "dog"'), ("x,z,label\n1,2,cat\n2,3,ant", '"y"')],
)
def test_data_that_does_not_fit_the_run_is_refused(on_table, tmp_path, text, message):
    (tmp_path / "new.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        evaluate(on_table[2], tmp_path / "new.csv", {})


def test_photos_of_another_size_score_as_predict_labels_them(tmp_path):
    for n in range(9):
        save(noise(n, (8, 8)), tmp_path / f"old/{CLASSES[n % 3]}/{n}.png")
        save(noise(20 + n, (20, 13)), tmp_path / f"new/{CLASSES[1 + n % 2]}/{n}.png")
    _, trained = train_on(tmp_path, tmp_path / "old", {"epochs": 1})
    matrix = np.zeros((3, 3), int)
    for true in (1, 2):
        for row in predict(trained, [tmp_path / "new" / CLASSES[true]]):
            matrix[true, CLASSES.index(row["label"])] += 1
    assert evaluate(trained, tmp_path / "new", {})["confusion_matrix"] == matrix.tolist()


def test_a_recipes_file_is_replaced_unless_that_renumbers_its_classes(folder, tmp_path):
    files = {name: Shelf(folder).bundle({"words.txt": b"bee cat " * 4}, single=True) for name in ("train", "test")}
    rig = ProjectRig(folder, FROM_FILES, {"files": files, "epochs": 1})
    rig.finish()
    trained, new = Trained(rig.newest().model, store_fetch(folder)), tmp_path / "new.txt"
    new.write_text("cat " * 5)
    loss = torch.nn.functional.cross_entropy(trained.load_model()(torch.eye(4)[1:2]), torch.tensor([1])).item()
    scored = evaluate(trained, None, {"test": new})
    assert (scored["samples"], scored["loss"]) == (5, pytest.approx(loss))
    new.write_text("ant cat cat cat")
    for data, name, message in [
        (None, "test", r"self\.classes changes"),
        (None, "tset", "no file of that name"),
        (new, "test", "--set files.NAME"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate(trained, data, {name: new})


@pytest.mark.parametrize("test", ["splits['test']", "splits['train']"])
def test_new_data_goes_through_a_recipes_build_datasets_or_is_refused(folder, tmp_path, test):
    source = f"""
        class Mine(steptrain.Recipe):
            def build_datasets(self):
                splits = super().build_datasets()
                return dict(train=Subset(splits["train"], range(8)), test=Subset({test}, range(2)))
    """
    rig = ProjectRig(folder, source, {"data": "mnist-sample", "model": "mlp", "epochs": 1})
    rig.finish()
    trained = Trained(rig.newest().model, store_fetch(folder))
    for n in range(2):
        save(noise(n, (30, 40)), tmp_path / f"new/{7 + n}/{n}.png")
    if test == "splits['train']":
        with pytest.raises(InputError, match="does not test on the spec's data"):
            evaluate(trained, tmp_path / "new", {})
    else:
        per_class = evaluate(trained, tmp_path / "new", {})["per_class"]
        assert [each["samples"] for each in per_class] == [0] * 7 + [1, 1, 0]
