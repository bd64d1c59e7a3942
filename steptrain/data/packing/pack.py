"""Packs a user's data: decoded once, into shards that any step can stream."""

import contextlib
import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steptrain.data.arrays import ArraySource
from steptrain.data.discovery import recognise
from steptrain.data.images.decoding import quiet_pillow
from steptrain.data.images.photos import ClassFolders, Photos
from steptrain.data.names import encodable, plural
from steptrain.data.options import OnProgress, PackOptions
from steptrain.data.packed import SPLITS, Form, PackedData, PackedSplit, Shard, encode_shard
from steptrain.data.packing.intake import Intake
from steptrain.data.packing.spool import Rows, Spool, by_content, describe_duplicates, hold_out
from steptrain.data.source import Source
from steptrain.errors import DataError
from steptrain.uploads.chunks import CHUNK_BYTES, Put

_LABEL_BYTES = 8
_BLOCK_VALUES = 2**18
DEFAULT_VALIDATION = 0.1


@dataclass(frozen=True)
class CheckedData:
    """Checked, ordered and split samples: what packing and `data inspect` both start from."""

    form: Form
    splits: dict[str, Rows]
    """The splits that have samples, each ordered by content. A row's label is its class index."""
    fingerprint: str
    warnings: list[str]
    spool: Spool

    def values(self, rows: Rows) -> NDArray[Any]:
        return self.spool.values(rows, self.form.shape, self.form.dtype)

    def per_class(self, split: str) -> list[int]:
        return [*map(int, np.bincount(self.splits[split]["label"], minlength=len(self.form.classes)))]


def pack(path: Path, options: PackOptions, put: Put, on_progress: OnProgress = lambda *_: None) -> PackedData:
    """Put the shards, and return their manifest without putting it. Nothing is put if the data has problems.

    The same content and options give the same shards, wherever the files are and whatever they are called.
    """
    with read_and_check(path, options, on_progress) as data:
        moments = _Moments(data.form.shape[0])
        sample_bytes = math.prod(data.form.shape) * np.dtype(data.form.dtype).itemsize + _LABEL_BYTES
        per_shard = max(1, CHUNK_BYTES // sample_bytes)
        splits = {}
        done, total = 0, sum(map(len, data.splits.values()))
        for split, rows in data.splits.items():
            shards = []
            for part in np.array_split(rows, math.ceil(len(rows) / per_shard)):
                inputs = data.values(part)
                if split == "train":
                    moments.add(inputs)
                shards.append(Shard(chunk=put(encode_shard(inputs, part["label"].astype(np.int64))), samples=len(part)))
                done += len(part)
                on_progress("Packing", done, total)
            splits[split] = PackedSplit(shards=shards, per_class=data.per_class(split))
        mean, std = moments.mean_and_std(255 if data.form.dtype == "uint8" else 1)
        return PackedData(
            chunks=list(dict.fromkeys(shard.chunk for split in splits.values() for shard in split.shards)),
            form=data.form,
            splits=splits,
            mean=mean,
            std=std,
            fingerprint=data.fingerprint,
            warnings=data.warnings,
        )


class _Moments:
    """Running sums for each channel or feature."""

    def __init__(self, channels: int) -> None:
        self._count = 0
        self._origin = np.zeros(channels)
        self._sum = np.zeros(channels)
        self._squares = np.zeros(channels)

    def add(self, inputs: NDArray[Any]) -> None:
        inputs = inputs.reshape(len(inputs), len(self._sum), -1)
        if not self._count:
            # Subtract a value of the data first, so that a column of timestamps keeps its small variance.
            self._origin = inputs[0, :, 0].astype(np.float64)
        step = max(1, _BLOCK_VALUES // inputs[0].size)
        for start in range(0, len(inputs), step):
            block = inputs[start : start + step] - self._origin[:, np.newaxis]
            self._sum += block.sum(axis=(0, 2))
            self._squares += np.square(block).sum(axis=(0, 2))
        self._count += inputs.shape[0] * inputs.shape[2]

    def mean_and_std(self, divisor: int) -> tuple[list[float], list[float]]:
        offset = self._sum / self._count
        spread = np.sqrt(np.maximum(self._squares / self._count - offset**2, 0))
        # Round to float32, as a model does. That also hides last-bit differences between machines' sums.
        mean, std = ((values / divisor).astype(np.float32) for values in (self._origin + offset, spread))
        return [*map(float, mean)], [float(value) or 1.0 for value in std]


@contextlib.contextmanager
def read_and_check(data: Path | Source, options: PackOptions, on_progress: OnProgress) -> Iterator[CheckedData]:
    """Read everything, or raise a DataError that lists all that is wrong."""
    subject = str(data) if isinstance(data, Path) else "The data"
    with contextlib.closing(Spool()) as spool:
        intake = Intake(spool, options, on_progress)
        with quiet_pillow():
            _read(data, options, intake, subject)
        warnings = [*intake.warnings, *intake.resize_warnings(), *intake.problems.skipped()]
        classes, class_indices = intake.labels.class_map(intake.problems, warnings)
        if not intake.splits["train"] and not intake.problems.fatal:
            found = " and ".join(split for split in SPLITS if intake.splits[split])
            lack = f"there is {found} data, but no training data." if found else "there is no usable sample."
            intake.problems.fatal.add(" ".join([lack, *intake.warnings]))
        intake.problems.check(subject)

        form = intake.form(classes)
        rows = spool.rows()
        rows["label"] = np.array(class_indices)[rows["label"]]
        rows = by_content(rows)
        warnings += _complete_splits(rows, options, are_images=form.kind == "image")
        if form.kind == "image":
            warnings += describe_duplicates(rows, spool)
        splits = {split: part for index, split in enumerate(SPLITS) if len(part := rows[rows["split"] == index])}
        yield CheckedData(form, splits, _fingerprint(form, splits), [*map(encodable, warnings)], spool)


def _read(data: Path | Source, options: PackOptions, intake: Intake, subject: str) -> None:
    # All are opened before any is read, so that a mistyped path is reported at once.
    main = recognise(data, options) if isinstance(data, Path) else data
    paths = {split: path for split, path in options.extra_splits().items() if isinstance(path, Path)}
    others = {split: recognise(path, options) for split, path in paths.items()}
    if options.label_column and all(map(_ignores_label_column, (main, *others.values()))):
        advice = "For files of one array each, remove data.label_column"
        if isinstance(main, ClassFolders):
            advice = (
                "Give the label file a header, and each image's path in full, as in images/7.jpg. "
                "To take the labels from the names of folders, remove data.label_column"
            )
        raise DataError(
            f'{subject} has no training labels with the column "{options.label_column}" that data.label_column '
            f"names. {advice}",
            field="data.label_column",
        )
    try:
        intake.add_main(main, replaced=others)
        for split, source in others.items():
            intake.add_split(split, source)
    except DataError as error:
        # Also report the problems that were found before this one.
        intake.problems.fatal.add(error.message)
        intake.problems.check(subject)


def _ignores_label_column(source: Photos | Source) -> bool:
    return isinstance(source, ClassFolders) or (isinstance(source, ArraySource) and source.ignores_label_name)


def _complete_splits(rows: Rows, options: PackOptions, *, are_images: bool) -> list[str]:
    """Hold out the splits that are asked for or missing, and return a warning for each."""

    def size(split: str) -> int:
        return int(np.count_nonzero(rows["split"] == SPLITS.index(split)))

    asked = {split: share for split, share in options.extra_splits().items() if not isinstance(share, Path)}
    warnings = [
        f"data.{split} holds nothing out, since the data has a {split} split." for split in asked if size(split)
    ]
    shares = {split: share for split, share in asked.items() if share > 0 and not size(split)}
    before, reason = size("train"), ""
    if before == len(rows) and not asked:
        shares, reason = {"validation": DEFAULT_VALIDATION}, "The data has no validation or test split. "
    hold_out(rows, shares, keep_duplicates_together=are_images)
    for split in shares:
        if size(split):
            held = f"{size(split):,} of {plural(before, 'training sample')}"
            warnings.append(f"{reason}{held} were held out as {split} data, a like share of each class.")
        else:
            warnings.append(f"{reason}No class has enough different samples for any to be held out as {split} data.")
    return warnings


def _fingerprint(form: Form, splits: dict[str, Rows]) -> str:
    counts = {split: len(rows) for split, rows in splits.items()}
    digest = hashlib.sha256(json.dumps([form.shape, form.dtype, form.classes, counts]).encode())
    for rows in splits.values():
        digest.update(rows["digest"].tobytes() + rows["label"].tobytes())
    return digest.hexdigest()
