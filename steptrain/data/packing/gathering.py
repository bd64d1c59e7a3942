"""From a path to checked, ordered and split samples: all that packing and inspecting have in common."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steptrain.data.images.decoding import quiet_pillow
from steptrain.data.images.photos import Photos
from steptrain.data.options import OnProgress, PackOptions
from steptrain.data.packed import SPLITS, Form
from steptrain.data.packing.intake import Intake
from steptrain.data.packing.recognition import recognise
from steptrain.data.packing.splitting import by_content, describe_twins, hold_out
from steptrain.data.packing.spool import Rows, Spool
from steptrain.data.problems import counted
from steptrain.data.source import Source
from steptrain.data.spelling import encodable
from steptrain.errors import DataError

DEFAULT_VALIDATION = 0.1


@dataclass(frozen=True)
class Gathered:
    form: Form
    splits: dict[str, Rows]
    """Those that have samples, each ordered by content. A row's label is its class index."""
    fingerprint: str
    warnings: list[str]
    spool: Spool

    def values(self, rows: Rows) -> NDArray[Any]:
        return self.spool.values(rows, self.form.shape, self.form.dtype)

    def per_class(self, split: str) -> list[int]:
        return [*map(int, np.bincount(self.splits[split]["label"], minlength=len(self.form.classes)))]


@contextlib.contextmanager
def gather(data: Path | Source, options: PackOptions, on_progress: OnProgress) -> Iterator[Gathered]:
    """Read everything, or raise a DataError that lists all that is wrong."""
    with contextlib.closing(Spool()) as spool:
        intake = Intake(spool, options, on_progress)
        with quiet_pillow():
            _read(data, options, intake)
        warnings = [*intake.warnings, *intake.resizing(), *intake.problems.skipped()]
        class_map = intake.labels.class_map(intake.problems, warnings)
        if not intake.splits["train"] and not intake.problems.has_fatal:
            found = " and ".join(split for split in SPLITS if intake.splits[split])
            lack = f"there is {found} data, but no training data." if found else "there is no usable sample."
            intake.problems.refuse(" ".join([lack, *intake.warnings]))
        intake.problems.check(_subject(data))

        form = intake.form(class_map.classes)
        rows = spool.rows()
        rows["label"] = np.array(class_map.index_of)[rows["label"]]
        rows = by_content(rows)
        warnings += _complete_splits(rows, options, are_images=form.kind == "image")
        if form.kind == "image":
            warnings += describe_twins(rows, spool)
        splits = {split: part for index, split in enumerate(SPLITS) if len(part := rows[rows["split"] == index])}
        yield Gathered(form, splits, _fingerprint(form, splits), [*map(encodable, warnings)], spool)


def _read(data: Path | Source, options: PackOptions, intake: Intake) -> None:
    def opened(path: Path) -> Photos | Source:
        return recognise(path, options.label_column)

    # All are opened before any is read, so that a mistyped path is told at once.
    main = opened(data) if isinstance(data, Path) else data
    others = {split: opened(path) for split, path in options.extra_splits().items() if isinstance(path, Path)}
    try:
        intake.take_main(main, replaced=others)
        for split, source in others.items():
            intake.take_as(split, source)
    except DataError as error:
        # What was found before reading had to stop is still worth telling.
        intake.problems.refuse(error.message)
        intake.problems.check(_subject(data))


def _subject(data: Path | Source) -> str:
    return str(data) if isinstance(data, Path) else "The data"


def _complete_splits(rows: Rows, options: PackOptions, *, are_images: bool) -> list[str]:
    """Hold out what is asked for or missing, and say so."""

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
    hold_out(rows, shares, keep_twins_together=are_images)
    for split in shares:
        if size(split):
            held = f"{size(split):,} of {counted(before, 'training sample')}"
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
