import gzip
import os
from pathlib import Path

import numpy as np
import pytest

from steptrain.data.builtin.loading import load_builtin
from steptrain.errors import DataError


def lay_out(folder, files, rename=str, pack=bytes):
    for name, content in files.items():
        path = folder / rename(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pack(content))


def test_the_sample_is_balanced_and_needs_no_folder(tmp_path):
    sample = load_builtin("mnist-sample", tmp_path / "data")
    for split, per_digit in [(sample.train, 600), (sample.test, 100)]:
        assert (split.inputs.shape, split.inputs.dtype) == ((per_digit * 10, 1, 28, 28), np.uint8)
        assert (np.bincount(split.labels).tolist(), split.labels.dtype) == ([per_digit] * 10, np.int64)
        assert split.inputs.flags.writeable and split.labels.flags.writeable
    assert sample.classes == tuple("0123456789")
    assert not (tmp_path / "data").exists()


@pytest.mark.slow
def test_the_sample_is_cut_from_mnist_as_its_credit_says(full_mnist_dir):
    full = load_builtin("mnist", full_mnist_dir, mirror=os.environ["STEPTRAIN_DATA_MIRROR"])
    sample = load_builtin("mnist-sample", full_mnist_dir)
    assert (len(full.train.labels), len(full.test.labels)) == (60_000, 10_000)
    for whole, part, per_digit in [(full.train, sample.train, 600), (full.test, sample.test, 100)]:
        chosen = np.sort(np.concatenate([np.flatnonzero(whole.labels == d)[:per_digit] for d in range(10)]))
        assert np.array_equal(part.inputs, whole.inputs[chosen])
        assert np.array_equal(part.labels, whole.labels[chosen])


@pytest.mark.slow
def test_the_real_fashion_mnist_is_accepted():
    folder = Path("/usr/share/datasets/fashion-mnist")
    if not folder.is_dir():
        pytest.skip("needs the full data set: install Debian's dataset-fashion-mnist")
    fashion = load_builtin("fashion-mnist", folder, mirror=os.environ["STEPTRAIN_DATA_MIRROR"])
    assert fashion.train.inputs.shape == (60_000, 1, 28, 28)
    assert fashion.classes[fashion.test.labels[0]] == "Ankle boot"


@pytest.mark.parametrize("folder", [".", "fashion-mnist", "Fashion_MNIST", "FashionMNIST/raw"])
def test_files_are_found_in_each_layout(small, tmp_path, folder):
    lay_out(tmp_path / folder, small["fashion-mnist"])
    dataset = load_builtin("fashion-mnist", tmp_path)
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == ([0, 7], [0, 8])
    assert (dataset.train.inputs.max(), dataset.test.inputs.max()) == (7, 8)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "rename",
    [str, "{}.gz".format, lambda n: f"{n}.gz".upper(), lambda n: n.replace("-idx", ".idx"), "{0}/{0}".format],
)
def test_files_are_found_however_they_are_named_and_packed(small, tmp_path, rename, pack):
    lay_out(tmp_path, small["mnist"], rename, pack)
    assert load_builtin("mnist", tmp_path).test.labels.tolist() == [0, 2]


def test_one_data_set_never_stands_in_for_the_other(small, tmp_path):
    lay_out(tmp_path, small["fashion-mnist"])
    with pytest.raises(DataError, match="train-images-idx3-ubyte belongs to fashion-mnist"):
        load_builtin("mnist", tmp_path)


def test_a_good_copy_is_used_when_another_is_damaged(small, tmp_path):
    lay_out(tmp_path / "mnist", small["mnist"], pack=lambda content: gzip.compress(content)[:-9])
    lay_out(tmp_path, small["mnist"])
    assert load_builtin("mnist", tmp_path).test.labels.tolist() == [0, 2]


def test_an_unknown_name_lists_the_known_ones(tmp_path):
    with pytest.raises(DataError, match="mnist, mnist-sample, fashion-mnist, cifar10"):
        load_builtin("imagenet", tmp_path)
