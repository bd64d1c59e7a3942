"""Reading new labelled data in the form, and with the classes, that a model was trained on."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from steptrain.data.cells import name_key
from steptrain.data.discovery import recognise
from steptrain.data.images.decoding import Frame, quiet_pillow
from steptrain.data.images.photos import Photos
from steptrain.data.names import Shortlist, abridged, encodable, quoted
from steptrain.data.options import PackOptions
from steptrain.data.packed import SPLITS, Form
from steptrain.data.packing.spool import Spool, by_content
from steptrain.data.source import DataProblem, Problems, RawSample, Source
from steptrain.errors import DataError, InputError
from steptrain.spec.materials import DataSpec
from steptrain.training.samples.base import Samples, to_device


class LabelledSamples(Samples):
    """Kept in a temporary file, in the order that packing would give them."""

    def __init__(self, spool: Spool, form: Form) -> None:
        self._spool, self._form, self._rows = spool, form, by_content(spool.rows())
        self.was_read = False

    def __len__(self) -> int:
        return len(self._rows)

    def fetch(self, indices: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        self.was_read, rows = True, self._rows[indices.numpy()]
        inputs = torch.from_numpy(self._spool.values(rows, self._form.shape, self._form.dtype))
        return to_device(inputs, device), to_device(torch.from_numpy(rows["label"].astype(np.int64)), device)


@contextlib.contextmanager
def read_labelled(path: Path, form: Form, data: DataSpec) -> Iterator[LabelledSamples]:
    """`data` is the run's own section, which says how its files were read."""
    label_column = form.label_column or data.label_column
    options = PackOptions(label_column=label_column, encoding=data.encoding, skip_bad=data.skip_bad)
    with contextlib.closing(Spool()) as spool:
        try:
            with quiet_pillow():
                _fill(spool, path, form, options)
        except DataError as error:
            raise InputError(error.message, field="data") from None
        yield LabelledSamples(spool, form)


def _fill(spool: Spool, path: Path, form: Form, options: PackOptions) -> None:
    source, problems = recognise(path, options), Problems(skip_bad=options.skip_bad)
    indices = {str(label): index for index, label in enumerate(form.classes)}
    splits, unknown = set[str](), dict[str, str]()
    for sample in _in_form(source, form, path):
        if isinstance(sample, DataProblem):
            problems.add(sample)
            continue
        if (found := (list(sample.values.shape), sample.values.dtype.name)) != (form.shape, form.dtype):
            raise DataError(
                f"{sample.origin} has {found[1]} values shaped {found[0]}, and the model was trained on {form.dtype} "
                f"values shaped {form.shape}"
            )
        splits.add(sample.split)
        if sample.label in indices:
            spool.add(sample, indices[sample.label], SPLITS.index("test"))
        else:
            unknown.setdefault(sample.label, sample.origin)
    if len(splits) > 1:
        problems.fatal.add(f"it has the splits {' and '.join(sorted(splits))}. Give the path of only one")
    known = abridged([*map(quoted, indices)])
    for label, origin in unknown.items():
        problems.fatal.add(f"{origin}: the run has no class {quoted(label)}. Its classes are {known}")
    problems.check(str(path), offer_skipping=False)
    if not len(spool):
        raise DataError(f"{path} has no labelled samples")
    for warning in (*source.warnings, *problems.skipped()):
        warnings.warn(encodable(warning), stacklevel=1)


def _in_form(source: Photos | Source, form: Form, path: Path) -> Iterator[RawSample | DataProblem]:
    if (kind := "image" if isinstance(source, Photos) else source.kind) != form.kind:
        names = {"image": "images", "features": "rows of features"}
        raise DataError(f"{path} holds {names[kind]}, and the model was trained on {names[form.kind]}")
    if isinstance(source, Photos):
        yield from source.read(_frame(form))
        return
    order = _column_order(source, form, path)
    for sample in source.read():
        if isinstance(sample, DataProblem):
            yield sample
        else:
            values = _frame(form).fit_array(sample.values) if kind == "image" else sample.values[order]
            yield replace(sample, values=values)


def _frame(form: Form) -> Frame:
    channels, height, width = form.shape
    return Frame((height, width), channels, form.crop_share, form.interpolation)


def _column_order(source: Source, form: Form, path: Path) -> list[int] | slice:
    """Where training's columns are in the new table. Without two headers, columns match by position."""
    trained, given = ([*map(name_key, names or [])] for names in (form.columns, source.columns))
    if form.kind == "image" or not trained or not given or trained == given:
        return slice(None)
    if missing := Shortlist(quoted(name) for name in form.columns or [] if given.count(name_key(name)) != 1):
        raise DataError(f"{path} must have each column that training had once, and does not: {missing}")
    return [given.index(name) for name in trained]
