"""A run's metrics as named curves, which MLflow gets, and the files that hold them: TensorBoard's events, and CSV."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from steptrain.runs import checkpoints, lifecycle
from steptrain.runs.catalog import RunRecord
from steptrain.runs.checkpoints import Row
from steptrain.runs.records import RunFolder
from steptrain.search.trial_runs import all_trials
from steptrain.store import Store

_LOSS_NAMES = {"batch": "train/loss", "epoch": "train/epoch_loss"}
_COLUMNS = ("kind", "epoch", "batch", "loss", "lr")
# A metric's name always has a prefix, so it can start a cell only if a spreadsheet splits inside the quotes,
# as one that expects semicolons does. Full-width signs start a formula too.
_FORMULA_START = re.compile(r'[;,\t\r\n][\s"]*(?=[-=+@\uff0d\uff1d\uff0b\uff20])')


class Point(NamedTuple):
    name: str
    batch: int
    value: float
    row: int
    """The index of the row that it comes from."""


def with_result(rows: list[Row], result: Mapping[str, Any] | None, batch: int) -> list[Row]:
    """Add a row for the final evaluation, if the run has a result. `batch` is the run's last batch."""
    if not result or not result["metrics"]:
        return rows
    return [*rows, {"kind": "result", "epoch": result["total_epochs"], "batch": batch, "splits": result["metrics"]}]


def scores(row: Row) -> dict[str, float | None]:
    """A result's `validation_hard` gets the names that each validation has given it: `validation/hard/NAME`."""
    splits = row.get("splits") or {"validation": row.get("validation") or {}}
    return {
        f"{re.sub('^validation_', 'validation/', split)}/{name}": value
        for split, metrics in splits.items()
        for name, value in metrics.items()
    }


def _logged(row: Row, prefix: str) -> dict[str, float | None]:
    return {f"{prefix}/{name}": value for name, value in row.get("logged", {}).items()}


def points(rows: Iterable[Row]) -> Iterator[Point]:
    """Yield the points in order, at most one for a name and a batch. Values that were not finite are left out."""
    last_batches: dict[str, int] = {}
    for index, row in enumerate(rows):
        # A batch row and an epoch row can share a batch, and their means are over different spans.
        logged = _logged(row, "logged" if row["kind"] == "batch" else "epoch_logged")
        values = {"train/lr": row.get("lr")} | scores(row) | logged
        if row["kind"] in _LOSS_NAMES:
            values[_LOSS_NAMES[row["kind"]]] = row["loss"]
        if row["kind"] == "epoch":
            values["epoch"] = row["epoch"]
        for name, value in values.items():
            if value is not None and row["batch"] > last_batches.get(name, -1):
                last_batches[name] = row["batch"]
                yield Point(name, row["batch"], float(value), index)


def event_file(points: Iterable[Point], wall_time: float) -> bytes:
    """Encode points for TensorBoard. All get `wall_time`: rows have no time, so that a retry writes the same rows."""
    from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
    from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

    file = io.BytesIO()
    writer = RecordWriter(file)
    writer.write(Event(wall_time=wall_time, file_version="brain.Event:2").SerializeToString())
    for batch, together in itertools.groupby(points, lambda point: point.batch):
        event = Event(wall_time=wall_time, step=batch)
        for point in together:
            event.summary.value.add(tag=point.name.encode(errors="replace").decode(), simple_value=point.value)
        writer.write(event.SerializeToString())
    return file.getvalue()


def metrics_csv(store: Store, record: RunRecord) -> bytes:
    """Return a run's metrics as CSV. For a search, it has the rows of all its trials."""
    if record.spec.search is None:
        return _encode(_rows(RunFolder(store, record.nonce)), _COLUMNS)
    rows = [row | {"trial": trial.number} for trial in all_trials(store, record) for row in _rows(trial.folder)]
    return _encode(rows, ("trial", *_COLUMNS))


def _rows(run: RunFolder) -> list[Row]:
    transition = lifecycle.current(run)
    if transition is None or (newest := checkpoints.newest_manifest(run, transition)) is None:
        return []
    result = transition.result.model_dump() if transition.result else None
    rows, warnings = newest.books.metrics.read(run)
    return with_result(rows, result, newest.standing.position.batch) + [{"kind": "lost"} for _ in warnings]


def _encode(rows: list[Row], columns: tuple[str, ...]) -> bytes:
    named = [scores(row) | _logged(row, "logged") for row in rows]
    flat = [row | values for row, values in zip(rows, named, strict=True)]
    names = [*columns, *dict.fromkeys(name for values in named for name in values)]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_FORMULA_START.sub(r"\g<0>'", name) for name in names)
    writer.writerows([row.get(name) for name in names] for row in flat)
    # Without the byte order mark, Excel reads names in the machine's legacy encoding.
    return text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig", "backslashreplace")
