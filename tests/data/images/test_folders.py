import os
import unicodedata

import pytest

from steptrain.errors import DataError
from tests.support.photos import Packed, fill, noise, save

PETS = {"cats": 3, "dogs": 2}


def link(path, target):
    try:
        path.symlink_to(target, target_is_directory=(path.parent / target).is_dir())
    except OSError:
        pytest.skip("this user may not make links")


def test_hidden_files_and_folders_change_nothing(tmp_path):
    clean = Packed(fill(tmp_path, PETS))
    fill(tmp_path, {".ipynb_checkpoints": 1, "cats/.ipynb_checkpoints": 1, "__MACOSX/cats": 1}, 50)
    for name in (".DS_Store", "cats/.DS_Store", "cats/._0.jpg", "dogs/Thumbs.db"):
        (tmp_path / name).write_bytes(b"\0\5\26\7")
    assert Packed(tmp_path).manifest == clean.manifest


def test_each_image_counts_once_whatever_its_suffix(tmp_path):
    for seed, name in enumerate(["a.JPG", "b.Jpeg", "c.png"]):
        save(noise(seed), tmp_path / "cats" / name)
    save(noise(4), tmp_path / "dogs" / "no suffix", "PNG")
    assert Packed(tmp_path).totals == [3, 1]


def test_what_is_left_out_is_named(tmp_path):
    clean = Packed(fill(tmp_path, PETS))
    (tmp_path / "cats" / "notes.txt").write_text("fluffy")
    (tmp_path / "birds").mkdir()
    save(noise(9), tmp_path / "stray.png")
    packed = Packed(tmp_path)
    assert packed.fingerprint == clean.fingerprint
    assert all(name in packed.warnings for name in ("cats/notes.txt", "birds/", "stray.png"))


def test_a_photo_that_pillow_cannot_open_is_a_problem(tmp_path):
    (fill(tmp_path, PETS) / "cats" / "IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic" + bytes(64))
    with pytest.raises(DataError, match=r"cats/IMG_1.HEIC is not an image that Pillow can open"):
        Packed(tmp_path)


@pytest.mark.parametrize(
    "names",
    [("Train", "Valid", "TEST"), ("training_set", "dev", "testing"), ("x/seg_train/seg_train", "x/val", "x/test/test")],
)
def test_splits_are_found_under_their_usual_names(tmp_path, names):
    def build(folder, names):
        for index, name in enumerate(names):
            fill(folder / name, {"cats": 3 - index, "dogs": 1}, 10 * index)
        return Packed(folder)

    plain = build(tmp_path / "plain", ("train", "val", "test"))
    assert plain.counts == {"train": [3, 1], "validation": [2, 1], "test": [1, 1]}
    assert build(tmp_path / "other", names).manifest == plain.manifest


def test_a_wrapping_folder_and_folders_within_a_class_change_nothing(tmp_path):
    nested = fill(tmp_path / "nested", {"pets/cats/2023/may": 2, "pets/cats/2024": 1, "pets/dogs": 2})
    assert Packed(nested).manifest == Packed(fill(tmp_path / "flat", PETS)).manifest


def test_all_splits_share_one_class_map(tmp_path):
    packed = Packed(fill(tmp_path, {"train/a": 1, "train/b": 1, "train/c": 1, "test/a": 1, "test/c": 2}))
    assert packed.counts["test"] == [1, 0, 2]
    fill(tmp_path, {"test/d": 1}, 20)
    with pytest.raises(DataError, match=r'test/d/0.png: the class "d" is in the test data but not'):
        Packed(tmp_path, skip_bad=True)


def test_a_class_in_other_letter_case_is_the_same_class(tmp_path):
    packed = Packed(fill(tmp_path, {"train/cat": 1, "train/dog": 1, "test/Cat": 1}))
    assert packed.counts["test"] == [1, 0]
    assert '"Cat" as "cat"' in packed.warnings


@pytest.mark.parametrize("unlabelled", ["test", "test/unknown", "test1/test1"])
def test_an_unlabelled_test_folder_is_noted_and_not_used(tmp_path, unlabelled):
    packed = Packed(fill(tmp_path, {"train/a": 3, "train/b": 3, unlabelled: 2}))
    assert list(packed.counts) == ["train", "validation"]
    assert packed.totals == [3, 3]
    assert "have no labels and are not used" in packed.warnings


def test_train_can_be_a_class(tmp_path):
    packed = Packed(fill(tmp_path, {"bus": 1, "car": 1, "test tube": 1, "train": 1}))
    assert packed.form.classes == ["bus", "car", "test tube", "train"]


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"train": 2, "test": 2}, "images in train/ have no labels"),
        ({"cats": 3}, 'the label "cats", and it takes two classes'),
        ({".": 3}, "has images, but no labels"),
        ({}, "has no data"),
        ({"test/a": 1, "test/b": 1}, "test data, but no training data"),
        ({"train/a": 1, "train/b": 1, "extra/a": 1}, "train/ could be a split, or a class"),
        ({"train/a": 1, "train/b": 1, "val/a": 1, "dev/a": 1}, "dev/ and val/ are both validation"),
    ],
)
def test_a_layout_that_cannot_be_trained_on_says_why(tmp_path, counts, message):
    with pytest.raises(DataError, match=message):
        Packed(fill(tmp_path, counts))


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (["10", "9", "-1"], [-1, 9, 10]),
        (["10", "9", "x"], ["10", "9", "x"]),
        (["01", "02"], ["01", "02"]),
        ([unicodedata.normalize("NFD", "é"), "猫"], ["é", "猫"]),
    ],
)
def test_classes_are_the_users_own_labels(tmp_path, names, classes):
    assert Packed(fill(tmp_path, dict.fromkeys(names, 1))).form.classes == classes


def test_links_are_followed_but_not_in_circles(tmp_path):
    clean = Packed(fill(tmp_path / "clean", PETS))
    data = fill(tmp_path / "linked", {"cats": 3})
    link(data / "dogs", tmp_path / "clean" / "dogs")
    link(data / "cats" / "up", os.pardir)
    link(data / "cats" / "here", os.curdir)
    link(data / "all", os.curdir)
    assert Packed(data).fingerprint == clean.fingerprint
    link(data / "cats" / "gone.png", "nowhere.png")
    link(data / "cats" / "self.png", "self.png")
    with pytest.raises(DataError, match=r"(?s)cats/gone.png cannot be read.*cats/self.png cannot be read"):
        Packed(data)
