"""IDX, npz and npy files."""

import gzip
import struct

import numpy as np
import pytest

from steptrain.data import unpacking
from steptrain.errors import DataError
from tests.support.array_files import Reading, as_read, digits, idx_bytes, write

IMAGES, LABELS = digits(side=8)
TRAIN, TEST = as_read(IMAGES, LABELS), as_read(IMAGES[:4], LABELS[:4])
ARRAYS = [IMAGES, LABELS, IMAGES[:4], LABELS[:4]]
MNIST = "train-images-idx3-ubyte train-labels-idx1-ubyte t10k-images-idx3-ubyte t10k-labels-idx1-ubyte"


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr("steptrain.data.arrays._BLOCK_BYTES", 5 * 64)


def write_idx(folder, names=MNIST, pack=bytes):
    for name, array in zip(names.split(), ARRAYS, strict=True):
        write(folder / name, pack(idx_bytes(array)))


def npz(folder, **arrays):
    np.savez_compressed(folder / "a.npz", **arrays)
    return folder / "a.npz"


def complaint(path):
    """Damage is found when a file is opened or while it is read."""
    try:
        (problem,) = Reading(path).problems
    except DataError as error:
        return error.message
    assert not problem.skippable
    return problem.message


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "names",
    [
        MNIST,
        MNIST.replace("-idx", ".idx").upper(),
        MNIST.replace("ubyte", "ubyte.gz"),
        " ".join(f"{name}/{name}" for name in MNIST.split()),
        "train-images.gz train-labels.gz test-images.gz test-labels.gz",
        "train/images.bin train/labels.bin test/images.bin test/labels.bin",
    ],
    ids=["dash", "dot", "gz", "own-folders", "short", "split-folders"],
)
def test_idx_gives_the_same_data_under_any_usual_names(tmp_path, names, pack):
    write_idx(tmp_path, names, pack)
    reading = Reading(tmp_path)
    assert (reading.split(), reading.split("test"), reading.warnings) == (TRAIN, TEST, "")


def test_torchvisions_two_copies_count_once_unless_they_differ(tmp_path):
    raw = tmp_path / "MNIST" / "raw"
    write_idx(raw)
    write_idx(raw, MNIST.replace("ubyte", "ubyte.gz"), gzip.compress)
    assert Reading(tmp_path).split() == TRAIN
    write(raw / "train-labels-idx1-ubyte", idx_bytes(LABELS[::-1]))
    assert "differ" in complaint(tmp_path)


def test_a_file_of_images_finds_its_labels(tmp_path):
    write_idx(tmp_path)
    reading = Reading(tmp_path / "t10k-images-idx3-ubyte")
    assert (reading.split(), len(reading.samples)) == (TEST, 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<!DOCTYPE html><p>Not found", "web page"),
        (b"", "is empty"),
        (b"hello", "not an IDX"),
        (idx_bytes(IMAGES)[:9], "damaged IDX header"),
        (idx_bytes(IMAGES)[:-1], "cut short"),
        (idx_bytes(IMAGES) + b"!", "more than its shape"),
        (gzip.compress(idx_bytes(IMAGES))[:-20], "cut short"),
        (gzip.compress(idx_bytes(IMAGES)[:-1]), "cut short"),
        (idx_bytes(IMAGES[:5]), "has 5 samples"),
        (gzip.compress(struct.pack(">4I", 0x803, 2**31, 28, 28)), "unpacks to more than"),
    ],
    ids=range(10),
)
def test_a_broken_idx_file_is_named(tmp_path, content, message):
    write_idx(tmp_path)
    write(tmp_path / "train-images-idx3-ubyte", content)
    assert complaint(tmp_path).startswith("train-images-idx3-ubyte")
    assert message in complaint(tmp_path)


def test_labels_are_needed_for_training_but_not_for_testing(tmp_path):
    write_idx(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte").unlink()
    assert "t10k-images-idx3-ubyte has no labels" in Reading(tmp_path).warnings
    (tmp_path / "train-labels-idx1-ubyte").unlink()
    assert "The train labels are missing" in complaint(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        "x_train y_train x_test y_test",
        "train_images train_labels test_images test_labels",
        "trainX trainY testX testY",
        "X y X_test y_test",
        "images labels test_data test_target",
    ],
)
def test_npz_arrays_are_paired_by_name(tmp_path, names):
    reading = Reading(npz(tmp_path, **dict(zip(names.split(), ARRAYS, strict=True)), label_names=["a", "b", "c"]))
    assert (reading.split(), reading.split("test")) == (TRAIN, TEST)


def test_files_name_the_split_and_role_where_arrays_do_not(tmp_path):
    np.savez(tmp_path / "train.npz", IMAGES, LABELS)
    np.save(tmp_path / "x_val.npy", IMAGES[:4])
    np.save(tmp_path / "y_val.npy", LABELS[:4])
    reading = Reading(tmp_path)
    assert (reading.split(), reading.split("validation")) == (TRAIN, TEST)


def test_label_column_names_an_array(tmp_path):
    path = npz(tmp_path, x=IMAGES, fine_labels=LABELS, coarse_labels=LABELS // 2)
    assert Reading(path, "fine_labels").split() == TRAIN


@pytest.mark.parametrize(
    "images",
    [IMAGES[..., None], IMAGES[:, None], IMAGES.reshape(12, -1), IMAGES.astype(">f4"), np.asfortranarray(IMAGES)],
    ids=["NHWC", "NCHW", "flat", "floats", "fortran"],
)
def test_pixels_are_the_same_in_any_layout(tmp_path, images):
    reading = Reading(npz(tmp_path, x=images, y=LABELS))
    assert (reading.split(), reading.samples[0].values.dtype) == (TRAIN, np.uint8)


def test_colour_channels_come_first(tmp_path):
    images = np.arange(2 * 4 * 5 * 3, dtype=np.uint8).reshape(2, 4, 5, 3)
    assert Reading(npz(tmp_path, x=images, y=[0, 1])).split()[1][0] == images[1].transpose(2, 0, 1).tolist()


@pytest.mark.parametrize(
    "labels", [LABELS[:, None], np.eye(3)[LABELS], LABELS.astype(float), LABELS.astype(str), LABELS.astype("S1")]
)
def test_labels_are_the_same_in_any_layout(tmp_path, labels):
    assert Reading(npz(tmp_path, x=IMAGES, y=labels)).split() == TRAIN


def test_bad_samples_are_named_and_the_rest_are_float32(tmp_path):
    features = [[0.5, 1], [np.nan, 1], [1e300, 1], [2, 2]]
    reading = Reading(npz(tmp_path, x=features, y=[[0, 1], [0, 1], [0, 1], [1, 1]]))
    assert [problem.message[:10] for problem in reading.problems] == ["a.npz x[1]", "a.npz x[2]", "a.npz y[3]"]
    assert [(sample.values.tolist(), sample.values.dtype) for sample in reading.samples] == [([0.5, 1], np.float32)]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": IMAGES, "y": LABELS.astype(object)}, "holds Python objects"),
        ({"x": IMAGES, "y": LABELS / 4}, "Recipe that reads the file through `files`"),
        ({"x": IMAGES.astype(str), "y": LABELS}, "not plain numbers"),
        ({"x": np.zeros((12, 3, 5, 3)), "y": LABELS}, "not clearly"),
        ({"x": IMAGES[:0], "y": LABELS[:0]}, "holds no samples"),
        ({"x": IMAGES, "y": LABELS, "x_test": IMAGES / 255, "y_test": LABELS}, "Scale both alike"),
        ({"a": [[1]], "b": [1]}, "There is only: a.npz a, a.npz b"),
    ],
)
def test_an_npz_file_that_does_not_fit_says_why(tmp_path, arrays, message):
    assert message in complaint(npz(tmp_path, **arrays))


def test_a_damaged_npz_file_is_named(tmp_path):
    path = npz(tmp_path, x=IMAGES, y=LABELS)
    assert "a.npz is damaged" in complaint(write(path, path.read_bytes()[:-30]))


def test_a_zip_bomb_is_refused_from_its_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "ALWAYS_ALLOWED_BYTES", 100_000)
    assert "unpacks to more than" in complaint(npz(tmp_path, x=np.zeros((2, 10**6)), y=[0, 1]))
