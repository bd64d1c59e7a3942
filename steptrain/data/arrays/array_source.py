"""The samples of IDX, npz and npy files. Their names say which arrays are inputs or labels, and of which split."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from steptrain.data import source
from steptrain.data.arrays.stored import StoredArray
from steptrain.data.names import is_missing, normal, split_of, words_of
from steptrain.data.packed import SPLITS
from steptrain.data.source import DataProblem, RawSample, Source, ValueLayout, not_classes
from steptrain.errors import DataError

_InputsAndLabels = tuple[StoredArray, StoredArray]
_LABEL_WORD = re.compile(r"y|ys|y(train|val|valid|test)|labels?|lbls?|targets?")
_INPUT_WORD = re.compile(r"x|xs|x(train|val|valid|test)|images?|imgs?|data|features?|inputs?|pixels|samples")
_NAMELESS = re.compile(r"(arr_\d+)?")


class ArraySource(Source):
    def __init__(self, arrays: list[StoredArray], label_name: str | None, warnings: list[str]) -> None:
        self._pairs = _pair_up(arrays, label_name, warnings)
        train, *others = (inputs for inputs, _ in self._pairs.values())
        self._layout = _find_layout(train, warnings)
        for other in others:
            if other.shape[1:] != train.shape[1:]:
                raise DataError(
                    f"{other.name} has samples of shape {list(other.shape[1:])}, "
                    f"but {train.name} has {list(train.shape[1:])}"
                )
            if self._layout.kind == "image" and stored_dtype(other) != self._layout.dtype:
                raise DataError(
                    f"Of {train.name} and {other.name}, only one holds whole numbers from 0 to 255. Scale both alike."
                )
        count = sum(inputs.shape[0] for inputs in (train, *others))
        super().__init__(self._layout.kind, expected_samples=count, warnings=warnings)

    def read(self) -> Iterator[RawSample | DataProblem]:
        for split, (inputs, labels) in self._pairs.items():
            try:
                yield from self._read_pair(split, inputs, labels)
            except DataError as error:
                yield DataProblem(error.message, skippable=False)

    def _read_pair(self, split: str, inputs: StoredArray, labels: StoredArray) -> Iterator[RawSample | DataProblem]:
        samples = zip(chain.from_iterable(input_blocks(inputs)), _labels(labels), strict=True)
        for index, (stored, label) in enumerate(samples):
            origin = f"{inputs.name}[{index}]"
            if isinstance(label, DataProblem):
                yield label
            elif (values := finite_sample(stored, self._layout)) is None:
                yield DataProblem(f"{origin} has {source.NOT_FINITE}")
            else:
                yield RawSample(values, label, origin, split)


def input_blocks(array: StoredArray) -> Iterator[NDArray[Any]]:
    for block in array.blocks():
        if block.dtype.kind not in "biuf":
            raise DataError(f"{array.name} holds {array.dtype} values, not plain numbers")
        yield block


def finite_sample(stored: NDArray[Any], layout: ValueLayout) -> NDArray[Any] | None:
    if stored.dtype.kind == "f" and not (np.abs(stored.astype(np.float64)) <= np.finfo(np.float32).max).all():
        return None
    return layout.arrange(stored)


def stored_dtype(array: StoredArray) -> Literal["uint8", "float32"]:
    """Return uint8 for whole values from 0 to 255 in any number type. Values from 0 to 1 are scaled already."""
    if array.dtype == np.uint8:
        return "uint8"
    largest = 0.0
    for block in input_blocks(array):
        finite = block[np.isfinite(block)].astype(np.float64)
        if not source.are_bytes(finite).all():
            return "float32"
        largest = max(largest, finite.max(initial=0))
    return "uint8" if largest > 1 else "float32"


def _find_layout(array: StoredArray, warnings: list[str]) -> ValueLayout:
    first = next(input_blocks(array))
    if len(array.shape) > 2:
        return source.image_layout(array.shape[1:], stored_dtype(array), array.name)
    count = first[0].size
    shape = source.square_shape(count)
    if shape and count >= source.MIN_GUESSED_PIXELS and first.max() > 1 and stored_dtype(array) == "uint8":
        layout = source.flat_layout(first, shape, "uint8")
        warnings.append(f"{array.name}: rows of {count:,} values from 0 to 255 were read as {layout.describe()}.")
        return layout
    return ValueLayout((count,), "float32")


def _labels(array: StoredArray) -> Iterator[str | DataProblem]:
    for index, row in enumerate(chain.from_iterable(array.blocks())):
        if array.dtype.kind not in ("biuf" if np.size(row) > 1 else "biufSU") or np.ndim(row) > 1:
            raise DataError(f"{array.name} holds {array.dtype} values of shape {list(array.shape)}, not labels")
        if np.size(row) > 1:
            if np.count_nonzero(row) == 1 and row.max() == 1:
                yield str(row.argmax())
            else:
                yield DataProblem(f"{array.name}[{index}] is not one-hot: a sample must have exactly one class")
            continue
        value = row.item()
        if isinstance(value, float) and np.isfinite(value):
            if not value.is_integer():
                raise not_classes(f"{array.name}[{index}]", f"{value:g}")
            value = int(value)
        label = normal(value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)).strip()
        is_absent = isinstance(value, float) or is_missing(label)
        yield DataProblem(f"{array.name}[{index}] has no label") if is_absent else label


def _pair_up(arrays: list[StoredArray], label_name: str | None, warnings: list[str]) -> dict[str, _InputsAndLabels]:
    found: dict[tuple[str | None, str], StoredArray] = {}
    for array in arrays:
        if (role := role_of(array, label_name)) is None:
            warnings.append(f"{array.name} is not used.")
            continue
        first = found.setdefault((_split(array), role), array)
        # torchvision keeps each file both packed and unpacked.
        if first is not array and (first.shape != array.shape or first.digest() != array.digest()):
            raise DataError(
                f"{first.name} and {array.name} differ, and both look like the same split's {role}. Keep one."
            )

    splits = {split for split, _ in found}
    if {None, "train"} <= splits:
        warnings += [f"{array.name} is not used." for (split, _), array in found.items() if split is None]
    training = "train" if "train" in splits else None
    if len(splits) == 1:  # a lone split is the training data, whatever it is called
        (training,) = splits
    pairs = {}
    for split in SPLITS:
        stored_as = training if split == "train" else split
        inputs, labels = found.pop((stored_as, "inputs"), None), found.pop((stored_as, "labels"), None)
        if inputs and labels:
            if (count := inputs.shape[0]) != labels.shape[0]:
                raise DataError(f"{inputs.name} has {count:,} samples, but {labels.name} has {labels.shape[0]:,}")
            pairs[split] = inputs, labels
        elif split == "train" or labels:
            raise DataError(
                f"The {split} {'labels' if inputs else 'inputs'} are missing. There is only: "
                f"{', '.join(array.name for array in arrays)}. Use names such as x_train and y_train, "
                "or train-images and train-labels."
            )
        elif inputs:
            warnings.append(f"{inputs.name} has no labels, so it is not used for scoring. `predict` can label it.")
    return pairs


def role_of(array: StoredArray, label_name: str | None = None) -> str | None:
    """Return "inputs", "labels", or None for anything else, such as a list of class names."""
    nameless = _NAMELESS.fullmatch(array.key)
    words = words_of(array.file.rpartition("/")[2] if nameless else array.key)
    if not array.shape or {"name", "names"} & set(words):
        return None
    if label_name and not nameless:
        if set(words_of(label_name)) <= set(words):
            return "labels"
        return "inputs" if len(array.shape) > 1 and any(map(_INPUT_WORD.fullmatch, words)) else None
    if any(map(_LABEL_WORD.fullmatch, words)) and len(array.shape) <= 2:
        return "labels"
    if nameless:
        return "labels" if array.shape[1:] in ((), (1,)) else "inputs"
    return "inputs" if len(array.shape) > 2 or any(map(_INPUT_WORD.fullmatch, words)) else None


def _split(array: StoredArray) -> str | None:
    folder, _, file = array.file.rpartition("/")
    return split_of(array.key) or split_of(file) or split_of(folder)
