"""Loads the data sets that a spec can ask for by name."""

import re
from collections.abc import Callable
from importlib import resources
from pathlib import Path

import numpy as np

from steptrain.data.builtin.catalog import DIGITS, FILE_NAMES, MAX_FILE_BYTES, PUBLISHED, Dataset, Published, Split
from steptrain.data.builtin.download import CifarFiles, PublishedFiles
from steptrain.data.idx import parse_idx, unpack
from steptrain.data.packed import Form, Label
from steptrain.errors import DataError, SettingError
from steptrain.spec.materials import BUILTIN_DATA

_BASE_URL = re.compile(r"https?://(?:[^\s/@\[\]]+@)?(?:[\w.-]+|\[[0-9a-f:]+\])(?::\d+)?(?:/[^\s?#]*)?", re.I)


def load_builtin(
    name: str, data_dir: Path, on_progress: Callable[[], None] = lambda: None, *, mirror: str | None = None
) -> Dataset:
    """Load a data set from `data_dir`, first downloading what is missing there.

    `on_progress` is called as bytes arrive, and while another process downloads them. An exception from it
    ends the download. `mirror` replaces the public mirrors, and holds files at <mirror>/<name>/<file>.
    """
    if name == "mnist-sample":
        return _assemble(_read_sample, DIGITS)
    dataset = _published(name)
    if mirror and not _BASE_URL.fullmatch(mirror):
        raise SettingError(
            "STEPTRAIN_DATA_MIRROR must be an http:// or https:// URL with no query.",
            field="STEPTRAIN_DATA_MIRROR",
        )
    mirrors = [f"{mirror.rstrip('/')}/{name}"] if mirror else dataset.mirrors
    if name == "cifar10":
        return CifarFiles(dataset, data_dir, mirrors, on_progress).load()
    return _assemble(PublishedFiles(dataset, data_dir, mirrors, on_progress).read, dataset.classes)


def builtin_form(name: str) -> Form:
    """Return the form of a built-in data set's samples, without reading any file."""
    dataset = _published("mnist" if name == "mnist-sample" else name)
    classes: list[Label] = [int(label) if label.isdecimal() else label for label in dataset.classes]
    return Form(kind="image", shape=list(dataset.shape), dtype="uint8", classes=classes)


def _published(name: str) -> Published:
    if name not in PUBLISHED:
        raise DataError(f"{name!r} is not a built-in data set. Choose one of {', '.join(BUILTIN_DATA)}.", field="data")
    return PUBLISHED[name]


def _read_sample(name: str) -> bytes:
    file = resources.files("steptrain.data.builtin") / "mnist_sample" / f"{name}.gz"
    return unpack(file.read_bytes(), str(file), MAX_FILE_BYTES)


def _assemble(read: Callable[[str], bytes], classes: tuple[str, ...]) -> Dataset:
    train_images, train_labels, test_images, test_labels = (parse_idx(read(name), name) for name in FILE_NAMES)
    return Dataset(
        train=Split(np.expand_dims(train_images, 1), train_labels.astype(np.int64)),
        test=Split(np.expand_dims(test_images, 1), test_labels.astype(np.int64)),
        classes=classes,
    )
