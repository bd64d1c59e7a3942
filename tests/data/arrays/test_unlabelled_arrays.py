import numpy as np
import pytest

from steptrain.data.builtin.loading import builtin_form
from steptrain.data.inputs import read_unlabelled
from steptrain.data.packed import Form
from steptrain.errors import DataError
from tests.support.array_files import csv_text, digits, idx_bytes, write

TABLE = Form(kind="features", shape=[2], dtype="float32", classes=["u", "v"], columns=["a", "b"], label_column="kind")
MNIST = builtin_form("mnist")
IMAGES, LABELS = digits()
PIXELS = IMAGES.reshape(12, -1).tolist()


def values(path, form):
    samples = [sample for _, sample in read_unlabelled(path, form)]
    assert {sample.dtype.name for sample in samples} == {form.dtype}
    return [sample.tolist() for sample in samples]


@pytest.mark.parametrize(
    "text", ["a,b\n1,2.5\n", "B;A\n2,5;1\n", "id,kind,b,a\n7,u,2.5,1\n", "a,b,kind\n1,2.5,\n", "1,2.5", "1,2.5,u\n"]
)
def test_features_are_found_beside_labels_and_ids(tmp_path, text):
    assert values(write(tmp_path / "new.csv", text), TABLE) == [[1, 2.5]]


def test_samples_are_named_by_file_and_line(tmp_path):
    path = write(tmp_path / "new.csv", "a,b\n1,2\n\n3,4\n")
    assert [name for name, _ in read_unlabelled(path, TABLE)] == ["new.csv line 2", "new.csv line 4"]


def test_a_skipped_title_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="skipped as a title"):
        assert values(write(tmp_path / "new.csv", "May\n1,2\n"), TABLE) == [[1, 2]]


def test_a_label_is_expected_where_training_had_it(tmp_path):
    form = Form(kind="features", shape=[2], dtype="float32", classes=[0, 1], label_column="1")
    assert values(write(tmp_path / "new.csv", "1,5,0\n"), form) == [[5, 0]]
    with pytest.raises(DataError, match="Remove any label column"):
        values(write(tmp_path / "new.csv", "5.5,6,0\n"), form)


@pytest.mark.parametrize(
    "rows",
    [
        PIXELS,
        [[f"pixel{number}" for number in range(784)], *PIXELS],
        [[label, *row] for label, row in zip(LABELS, PIXELS, strict=True)],
        [["id", *range(784)], *([index, *row] for index, row in enumerate(PIXELS))],
    ],
    ids=["bare", "kaggle", "labelled", "numbered"],
)
def test_rows_of_pixels_become_the_models_images(tmp_path, rows):
    assert values(write(tmp_path / "test.csv", csv_text(rows)), MNIST) == IMAGES[:, None].tolist()


def test_arrays_keep_their_size_and_their_labels_are_passed_over(tmp_path):
    images, labels = digits(side=8)
    np.savez(tmp_path / "a.npz", x=images.astype(float), y=labels)
    for path in (tmp_path / "a.npz", write(tmp_path / "t10k-images.gz", idx_bytes(images))):
        assert values(path, MNIST) == images[:, None].tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,c\n1,2\n", 'new.csv lacks columns that training has: "b"'),
        ("a,b\n1,2\n3,x\n", 'new.csv line 3, column "b"'),
        ("1,2,3,4,5\n", "new.csv line 1: 5 values, but the model takes 2"),
    ],
)
def test_a_misfit_is_refused_with_file_and_line(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        values(write(tmp_path / "new.csv", text), TABLE)


def test_a_table_of_nothing_but_row_numbers_is_refused(tmp_path):
    with pytest.raises(DataError, match="0 values, but the model takes 784"):
        values(write(tmp_path / "new.csv", "id\n1\n"), MNIST)


def test_pixels_scaled_otherwise_than_in_training_are_refused(tmp_path):
    np.save(tmp_path / "new.npy", IMAGES / 255)
    with pytest.raises(DataError, match="from 0 to 255"):
        values(tmp_path / "new.npy", MNIST)


def test_photos_are_left_to_another_reader(tmp_path):
    assert read_unlabelled(write(tmp_path / "1.jpg", "photo"), MNIST) is None
    write(tmp_path / "notes.csv", "1,2\n")
    assert read_unlabelled(tmp_path, MNIST) is None
