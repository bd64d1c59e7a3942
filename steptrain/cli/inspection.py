"""`steptrain data inspect`: read data as a run would, and report what was found."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from rich.text import Text

from steptrain.cli.output import output
from steptrain.client.display import TaskLine, one_line, table
from steptrain.client.upload.prepare import pack_options
from steptrain.client.upload.weights import preprocessing_of
from steptrain.data.builtin.catalog import Dataset
from steptrain.data.builtin.loading import builtin_form, load_builtin
from steptrain.data.options import OnProgress, PackOptions
from steptrain.data.packing.pack import CheckedData, read_and_check
from steptrain.data.packing.previews import MAX_ROWS, check_free, write_maps, write_sheet
from steptrain.data.source import RawSample, Source
from steptrain.errors import DataError, InputError
from steptrain.spec import Spec

_SHOWN_CLASSES = 50


def report(path: str, spec: Spec, sheet: Path | None, maps: Path | None) -> None:
    try:
        if maps:
            check_free(maps)
        with contextlib.ExitStack() as stack:
            with TaskLine() as line:
                reading = _read(spec, path, lambda phase, done, total: line.show(f"{phase} {done:,}", done, total))
                data = stack.enter_context(reading)
            output.warn(*data.warnings)
            if sheet:
                write_sheet(data, sheet)
                part = f", with the first {MAX_ROWS} classes" if len(data.form.classes) > MAX_ROWS else ""
                output.note(f"Wrote {sheet}{part}.")
            if maps:
                output.note(f"Wrote {', '.join(map(str, write_maps(data, maps)))}.")
            output.result(_as_json(data), *_as_text(data))
    except DataError as error:
        raise _BadDataError(error.message, field=error.field) from None


class _BadDataError(InputError):
    """Exits with 2, because here the data is the command's input and no run has failed."""

    code = DataError.code


class _Builtin(Source):
    """A built-in data set, labelled by number so that its fingerprint matches the same files read from a path."""

    def __init__(self, dataset: Dataset) -> None:
        super().__init__("image", expected_samples=len(dataset.train.labels) + len(dataset.test.labels))
        self._splits = {"train": dataset.train, "test": dataset.test}

    def read(self) -> Iterator[RawSample]:
        for name, split in self._splits.items():
            for number, (values, label) in enumerate(zip(split.inputs, split.labels, strict=True), 1):
                yield RawSample(values, str(label), f"{name} image {number}", name)


@contextlib.contextmanager
def _read(spec: Spec, path: str, on_progress: OnProgress) -> Iterator[CheckedData]:
    if not spec.data.is_builtin:
        options = pack_options(spec, Path(), preprocessing_of(spec, Path()))
        with read_and_check(Path(path).expanduser(), options, on_progress) as data:
            yield data
        return
    if spec.data.validation or spec.data.size:
        output.warn(f"{path} is shown as published. A run holds out validation data and resizes when it starts.")
    folder = Path(os.environ.get("STEPTRAIN_DATA_DIR") or "data").expanduser()
    dataset = load_builtin(path, folder, mirror=os.environ.get("STEPTRAIN_DATA_MIRROR"))
    with read_and_check(_Builtin(dataset), PackOptions(), on_progress) as data:
        yield replace(data, form=builtin_form(path))


def _as_json(data: CheckedData) -> dict[str, object]:
    names = [*map(str, data.form.classes)]
    return {
        "classes": data.form.classes,
        "shape": data.form.shape,
        "splits": {
            split: {"samples": len(rows), "per_class": dict(zip(names, data.per_class(split), strict=True))}
            for split, rows in data.splits.items()
        },
        "fingerprint": data.fingerprint,
        "warnings": data.warnings,
    }


def _as_text(data: CheckedData) -> list[Text]:
    form = data.form
    shape = "x".join(map(str, form.shape))
    samples = f"images of {shape} (channels x height x width)" if form.kind == "image" else f"rows of {shape} features"
    label = f', labelled by the column "{form.label_column}"' if form.label_column else ""
    counts = [data.per_class(split) for split in data.splits]
    rows = [[str(name), *(f"{count[index]:,}" for count in counts)] for index, name in enumerate(form.classes)]
    if len(rows) > _SHOWN_CLASSES:
        rows[_SHOWN_CLASSES:] = [[f"({len(rows) - _SHOWN_CLASSES:,} more: see --json)"]]
    rows.append(["(all)", *(f"{sum(count):,}" for count in counts)])
    return [
        Text(one_line(f"{sum(map(sum, counts)):,} {samples} in {len(form.classes):,} classes{label}")),
        *table(["CLASS", *map(str.upper, data.splits)], rows, numeric=True),
        Text(f"fingerprint {data.fingerprint}", "dim"),
    ]
