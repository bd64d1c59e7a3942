"""What a recipe has logged, and its further splits, as the routes and the exports give them."""

import csv
import hashlib
import io

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import steptrain
from steptrain.runs import checkpoints
from steptrain.store import FolderStore
from tests.support.hosted import KEY, Hosted, without_training
from tests.support.project_rig import finished
from tests.support.rig import Rig
from tests.views.logging_recipe import BY_EPOCH, LENGTH, LOGGING, MARKUP, PAGE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "SEGMENT_ROWS", 8)
        yield finished(FolderStore(tmp_path_factory.mktemp("logged")), LOGGING, LENGTH)


@pytest.fixture(scope="module")
def api(rig, tmp_path_factory):
    with without_training(rig.run.store), Hosted(tmp_path_factory.mktemp("host") / "host.db") as hosted:
        yield hosted


@pytest.fixture
def run(api, rig):
    return steptrain.Client(api.host.url, KEY).get(rig.record.id)


def test_rows_have_logged_numbers_only_if_there_are_any(api, rig, run):
    assert run.metrics() == rig.metrics()
    assert run.metrics()[0]["logged"] == {"loss": 2, "lr": -5, "never": None, MARKUP: 7}
    plain = Rig(rig.run.store, {"epochs": 1})
    plain.finish()
    (row,) = api.json("GET", f"runs/{plain.record.id}/metrics")["metrics"]
    assert list(row) == ["kind", "epoch", "batch", "loss", "lr", "validation"]


def test_curves_keep_logged_names_apart_from_built_in_ones(api, rig, run):
    curves = api.json("GET", f"runs/{run.id}/curves")["curves"]
    assert (curves["logged.loss"], list(map(tuple, curves["epoch_logged.loss"]))) == ([[50, 24.5]], BY_EPOCH)
    assert curves["epoch_logged.lr"] == [[batch, -batch] for batch in range(5, 51, 5)]
    assert (curves["loss"], curves["lr"][0]) == ([[50, rig.metrics("batch")[0]["loss"]]], [5, 0.001])
    assert len(curves["validation.hard/loss"]) == 11 and "logged.never" not in curves


def test_tensorboard_and_csv_have_logged_numbers_and_further_splits(rig, run, tmp_path):
    reader = EventAccumulator(str(run.export(tmp_path, format="tensorboard"))).Reload()
    curves = {tag: [(event.step, event.value) for event in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}
    easy = rig.now.result.metrics["test_easy"]["loss"]
    assert (curves["logged/loss"], curves["epoch_logged/loss"]) == ([(50, 24.5)], BY_EPOCH)
    assert (curves["test_easy/loss"], len(curves["validation/hard/loss"])) == ([(52, pytest.approx(easy))], 11)

    *rows, result = csv.DictReader(io.StringIO(run.export(tmp_path / "a.csv").read_text()))
    assert [(float(row["loss"]), float(row["logged/loss"])) for row in rows] == [
        (row["loss"], row["logged"]["loss"]) for row in rig.metrics()
    ]
    assert float(result["test_easy/loss"]) == easy
    assert rows[0]["logged/" + MARKUP.replace(",=", ",'=")] == "7.0"


def test_files_are_listed_from_a_cursor_and_never_served_as_a_page(api, run):
    path = f"runs/{run.id}/files"
    files = api.json("GET", path)["files"]
    assert [(file["name"], file["batch"]) for file in files] == [
        (name, batch) for batch in range(5, 51, 5) for name in (MARKUP, "report")
    ]
    assert api.json("GET", f"{path}?cursor=9") == {"files": files[9:], "cursor": 20, "reset": False, "warnings": []}
    assert api.json("GET", f"{path}?cursor=21") == {"files": files, "cursor": 20, "reset": True, "warnings": []}
    answer = api.call("GET", f"{path}/{files[1]['sha256']}")
    headers = [answer.headers[name] for name in ("Content-Type", "Content-Disposition", "X-Content-Type-Options")]
    assert (answer.content, headers) == (PAGE, ["application/octet-stream", "attachment", "nosniff"])
    assert [api.call("GET", f"{path}/{name}").status_code for name in ("0" * 64, "page.html")] == [404, 400]


@pytest.mark.parametrize("left", [None, b"", b"other bytes"])
def test_a_damaged_file_is_refused_and_a_damaged_list_gives_the_rest(api, rig, run, left):
    store, path, digest = rig.run.store, f"runs/{run.id}/files", hashlib.sha256(PAGE).hexdigest()
    whole = api.json("GET", path)["files"]
    segment = rig.run.key(f"segments/{rig.newest().manifest.books.files.segments[0]}")
    kept = {key: store.read(key) for key in (segment, checkpoints.file_key(rig.run, digest))}
    for key in kept:
        store.delete(key) if left is None else store.write(key, left)
    checkpoints._segment.cache_clear()
    listed, refusal = api.json("GET", path), api.call("GET", f"{path}/{digest}")
    for key, data in kept.items():
        store.write(key, data)
    assert (listed["files"], listed["warnings"][0][:15]) == (whole[8:], "8 rows are lost")
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (409, "damaged")
