"""Reads the samples of IDX, npy and npz files, a block at a time.

The names of files and arrays say which are inputs or labels, and of which split.
"""

import hashlib
import io
import math
import re
import tokenize
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray

from steptrain.data import idx, source, unpacking
from steptrain.data.names import is_hidden, is_missing, normal, split_of, words_of
from steptrain.data.packed import SPLITS
from steptrain.data.source import DataProblem, RawSample, Source, ValueLayout, not_classes
from steptrain.errors import DataError

Opener = Callable[[], AbstractContextManager[IO[bytes]]]

MAX_SAMPLE_VALUES = 2**26
MAX_COLUMN_MAJOR_BYTES = 2**31
_BLOCK_BYTES = 2**22
_LABEL_WORD = re.compile(r"y|ys|y(train|val|valid|test)|labels?|lbls?|targets?")
_INPUT_WORD = re.compile(r"x|xs|x(train|val|valid|test)|images?|imgs?|data|features?|inputs?|pixels|samples")
_NAMELESS = re.compile(r"(arr_\d+)?")


@dataclass(frozen=True)
class StoredArray:
    file: str
    key: str
    """Its name within an npz file, else empty."""
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    column_major: bool
    opener: Opener
    header_bytes: int

    @property
    def name(self) -> str:
        return f"{self.file} {self.key}".rstrip()

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def blocks(self) -> Iterator[NDArray[Any]]:
        """Yield the samples in order, a few megabytes at a time."""
        self._check_readable()
        count, *sample_shape = self.shape
        sample_bytes = self.size_bytes // count
        step = max(1, _BLOCK_BYTES // sample_bytes)
        with self.opener() as file:
            file.read(self.header_bytes)
            if self.column_major:
                whole = self._take(file, self.size_bytes).reshape(self.shape, order="F")
                yield from (whole[start : start + step] for start in range(0, count, step))
            else:
                for start in range(0, count, step):
                    yield self._take(file, min(step, count - start) * sample_bytes).reshape(-1, *sample_shape)
            # Reading to the end also makes gzip and zip check their checksums.
            if file.read(1):
                raise DataError(f"{self.name} holds more than its shape {list(self.shape)} needs, so it is damaged")

    def digest(self) -> bytes:
        digest = hashlib.sha256(f"{self.dtype}{self.shape}".encode())
        for block in self.blocks():
            digest.update(block.tobytes())
        return digest.digest()

    def _check_readable(self) -> None:
        if self.dtype.hasobject:
            raise DataError(
                f"{self.name} holds Python objects, which are never loaded because a pickle can run code. "
                "Save it as numbers or text, such as array.astype('float32') or array.astype(str)."
            )
        if not self.shape or self.size_bytes == 0:
            raise DataError(f"{self.name} holds no samples: its shape is {list(self.shape)}")
        if math.prod(self.shape[1:]) > MAX_SAMPLE_VALUES:
            raise DataError(f"{self.name} has samples of more than {MAX_SAMPLE_VALUES:,} values: {list(self.shape)}")
        if self.column_major and self.size_bytes > MAX_COLUMN_MAJOR_BYTES:
            raise DataError(
                f"{self.name} is in Fortran order, which is read only up to {MAX_COLUMN_MAJOR_BYTES:,} bytes. "
                "Save numpy.ascontiguousarray(array) instead."
            )

    def _take(self, file: IO[bytes], size: int) -> NDArray[Any]:
        if len(content := file.read(size)) < size:
            raise _cut_short(self)
        return np.frombuffer(content, self.dtype)


def stored_arrays(path: Path, name: str) -> list[StoredArray]:
    """List a file's arrays, reading only their headers. The content decides the format."""
    start, opener = unpacking.first_bytes(path, 512), partial(unpacking.open_unpacked, path)
    if start.startswith(b"PK"):
        return _npz_arrays(path, name)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        array = _npy_array(opener, name, "")
    elif idx.starts_as_idx(start):
        with unpacking.open_unpacked(path) as file:
            dtype, shape = idx.read_header(file, name)
        array = StoredArray(name, "", dtype, shape, False, opener, 4 + 4 * len(shape))
    else:
        unpacking.check_download(start, name)
        raise DataError(f"{name} is not an IDX, npz or npy file")
    if unpacking.is_gzipped(path):
        unpacking.check_unpacked_size(array.size_bytes, path.stat().st_size, name)
    elif not array.dtype.hasobject and array.header_bytes + array.size_bytes > path.stat().st_size:
        raise _cut_short(array)
    return [array]


def _cut_short(array: StoredArray) -> DataError:
    return DataError(
        f"{array.name} is cut short: its shape {list(array.shape)} needs {array.size_bytes:,} bytes. "
        "Copy or download it again."
    )


def _npz_arrays(path: Path, name: str) -> list[StoredArray]:
    with unpacking.reporting_damage(name), zipfile.ZipFile(path) as archive:
        visible = (member for member in archive.namelist() if not any(map(is_hidden, member.split("/"))))
        members = [member for member in visible if member.endswith(".npy")]
    arrays = [_npy_array(partial(_open_member, path, member), name, member.removesuffix(".npy")) for member in members]
    if not arrays:
        raise DataError(f"{name} holds no NumPy arrays")
    unpacking.check_unpacked_size(sum(array.size_bytes for array in arrays), path.stat().st_size, name)
    return arrays


@contextmanager
def _open_member(path: Path, member: str) -> Iterator[IO[bytes]]:
    with unpacking.reporting_damage(path.name), zipfile.ZipFile(path) as archive:
        try:
            file = archive.open(member)
        except RuntimeError as error:
            raise DataError(f"{path.name} is encrypted, or packed in a way that NumPy does not use") from error
        with file:
            yield file


def _npy_array(opener: Opener, file_name: str, key: str) -> StoredArray:
    with opener() as file:
        # A header states its own length, so it is parsed from a bounded copy.
        start = io.BytesIO(file.read(2**14))
    try:
        major, _ = np.lib.format.read_magic(start)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, column_major, dtype = read_header(start)
        if min(shape, default=0) < 0:
            raise ValueError("negative size")
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise DataError(f"{file_name} has a damaged array header. Copy or download it again.") from error
    return StoredArray(file_name, key, dtype, shape, column_major, opener, start.tell())


_InputsAndLabels = tuple[StoredArray, StoredArray]


class ArraySource(Source):
    def __init__(self, arrays: list[StoredArray], label_name: str | None, warnings: list[str]) -> None:
        self._pairs = _pair_up(arrays, label_name, warnings)
        self.ignores_label_name = not set(words_of(label_name or "")) <= set(words_of(self._pairs["train"][1].name))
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
                advice = f". {source.MULTI_LABEL_ADVICE}" if np.count_nonzero(row == 1) > 1 else ""
                yield DataProblem(f"{array.name}[{index}] is not one-hot: a sample must have exactly one class{advice}")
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
