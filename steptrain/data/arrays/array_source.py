"""The samples of IDX, npz and npy files."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from steptrain.data.arrays.pairing import Pair, pair_up
from steptrain.data.arrays.pixels import (
    MIN_GUESSED_PIXELS,
    NOT_FINITE,
    Layout,
    are_bytes,
    flat_layout,
    image_layout,
    square_shape,
)
from steptrain.data.arrays.stored import StoredArray
from steptrain.data.source import Problem, Sample, Source
from steptrain.data.tables.labels import composed, is_missing, not_classes
from steptrain.errors import DataError


class ArraySource(Source):
    def __init__(self, arrays: list[StoredArray], label_name: str | None, warnings: list[str]) -> None:
        self._pairs = pair_up(arrays, label_name, warnings)
        train, *others = (pair.inputs for pair in self._pairs)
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
        count = sum(pair.inputs.shape[0] for pair in self._pairs)
        super().__init__(self._layout.kind, expected_samples=count, warnings=warnings)

    def read(self) -> Iterator[Sample | Problem]:
        for pair in self._pairs:
            try:
                yield from self._read_pair(pair)
            except DataError as error:
                yield Problem(error.message, skippable=False)

    def _read_pair(self, pair: Pair) -> Iterator[Sample | Problem]:
        samples = zip(chain.from_iterable(input_blocks(pair.inputs)), _labels(pair.labels), strict=True)
        for index, (stored, label) in enumerate(samples):
            origin = f"{pair.inputs.name}[{index}]"
            if isinstance(label, Problem):
                yield label
            elif (values := finite_sample(stored, self._layout)) is None:
                yield Problem(f"{origin} has {NOT_FINITE}")
            else:
                yield Sample(values, label, origin, pair.split)


def input_blocks(array: StoredArray) -> Iterator[NDArray[Any]]:
    for block in array.blocks():
        if block.dtype.kind not in "biuf":
            raise DataError(f"{array.name} holds {array.dtype} values, not plain numbers")
        yield block


def finite_sample(stored: NDArray[Any], layout: Layout) -> NDArray[Any] | None:
    if stored.dtype.kind == "f" and not (np.abs(stored.astype(np.float64)) <= np.finfo(np.float32).max).all():
        return None
    return layout.arrange(stored)


def stored_dtype(array: StoredArray) -> Literal["uint8", "float32"]:
    """Pixels from 0 to 255 are often kept in a wider type. Those from 0 to 1 are scaled already."""
    if array.dtype == np.uint8:
        return "uint8"
    largest = 0.0
    for block in input_blocks(array):
        finite = block[np.isfinite(block)].astype(np.float64)
        if not are_bytes(finite).all():
            return "float32"
        largest = max(largest, finite.max(initial=0))
    return "uint8" if largest > 1 else "float32"


def _find_layout(array: StoredArray, warnings: list[str]) -> Layout:
    first = next(input_blocks(array))
    if len(array.shape) > 2:
        return image_layout(array.shape[1:], stored_dtype(array), array.name)
    count = first[0].size
    shape = square_shape(count)
    if shape and count >= MIN_GUESSED_PIXELS and first.max() > 1 and stored_dtype(array) == "uint8":
        layout = flat_layout(first, shape, "uint8")
        warnings.append(f"{array.name}: rows of {count:,} values from 0 to 255 were read as {layout.describe()}.")
        return layout
    return Layout((count,), "float32")


def _labels(array: StoredArray) -> Iterator[str | Problem]:
    for index, row in enumerate(chain.from_iterable(array.blocks())):
        if array.dtype.kind not in ("biuf" if np.size(row) > 1 else "biufSU") or np.ndim(row) > 1:
            raise DataError(f"{array.name} holds {array.dtype} values of shape {list(array.shape)}, not labels")
        if np.size(row) > 1:
            if np.count_nonzero(row) == 1 and row.max() == 1:
                yield str(row.argmax())
            else:
                yield Problem(f"{array.name}[{index}] is not one-hot: a sample must have exactly one class")
            continue
        value = row.item()
        if isinstance(value, float) and np.isfinite(value):
            if not value.is_integer():
                raise not_classes(f"{array.name}[{index}]", f"{value:g}")
            value = int(value)
        label = composed(value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)).strip()
        yield Problem(f"{array.name}[{index}] has no label") if isinstance(value, float) or is_missing(label) else label
