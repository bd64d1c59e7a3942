import numpy as np
import pytest
from PIL import Image

from tests.support.photos import Packed, fill


def test_it_reports_what_a_run_would_get_and_starts_no_host(desk):
    pets = fill(desk.folder / "pets", {"cats": 10, "dogs": 5})
    report = desk.json("data", "inspect", "pets", "--set", "data.image_size=[4, 6]", "--set", "data.test=0.2")
    assert (report["classes"], report["shape"]) == (["cats", "dogs"], [3, 4, 6])
    assert report["splits"] == {
        "train": {"samples": 12, "per_class": {"cats": 8, "dogs": 4}},
        "test": {"samples": 3, "per_class": {"cats": 2, "dogs": 1}},
    }
    assert report["fingerprint"] == Packed(pets, image_size=(4, 6), test=0.2).fingerprint
    assert not (desk.folder / ".steptrain").exists()


def test_labels_are_shown_as_text_and_drawn_on_a_sheet(desk):
    for name, colour in [("[red]", "red"), ("猫", "blue")]:
        (desk.folder / "pets" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8), colour).save(desk.folder / "pets" / name / "a.png")
    stdout, _ = desk.type("data", "inspect", "pets", "--sheet", "out/sheet.png", PYTHONUTF8="1")
    assert [line.split() for line in stdout.splitlines()[2:4]] == [["[red]", "1"], ["猫", "1"]]
    with Image.open(desk.folder / "out" / "sheet.png") as sheet:
        top, bottom = np.array_split(np.asarray(sheet), 2)
    assert (top == [255, 0, 0]).all(axis=2).any()
    assert (bottom == [0, 0, 255]).all(axis=2).any()


@pytest.mark.parametrize("folder", ["maps", "pets"])
@pytest.mark.slow
def test_written_maps_read_back_and_are_never_replaced(desk, folder):
    fill(desk.folder / "pets", {"=big, cat": 6, "# 3 4": 4, "'x'": 2, "a.png": 2})
    first = desk.json("data", "inspect", "pets", "--set", "data.test=0.4", "--write-maps", folder)
    again = desk.json("data", "inspect", folder)
    assert again | {"warnings": []} == first | {"warnings": []}
    written = (desk.folder / folder / "trainmap.txt").read_text()
    assert all(line.startswith(".") or line[0].isalnum() for line in written.splitlines())
    assert "is not replaced" in desk.type("data", "inspect", "pets", "--write-maps", folder, code=2)[1]
    assert (desk.folder / folder / "trainmap.txt").read_text() == written


def test_a_built_in_data_set_can_be_named(desk):
    report = desk.json("data", "inspect", "mnist-sample")
    assert (report["classes"], report["shape"]) == (list(range(10)), [1, 28, 28])
    assert list(report["splits"]) == ["train", "test"]


def test_bad_data_is_bad_input(desk):
    (fill(desk.folder / "pets", {"cats": 1, "dogs": 1}) / "cats" / "empty.jpg").touch()
    error = desk.json("data", "inspect", "pets", code=2)["error"]
    assert error["code"] == "bad_data"
    assert "cats/empty.jpg is empty" in error["message"]
