"""A run's metrics as named curves, which MLflow and TensorBoard both get, and TensorBoard's event file."""

import io
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from steptrain.runs.checkpoints import Row

_LOSS_NAMES = {"batch": "train/loss", "epoch": "train/epoch_loss"}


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
    return [*rows, {"kind": "result", "epoch": result["total_epochs"], "batch": batch, **result["metrics"]}]


def scores(row: Row) -> dict[str, float | None]:
    return {
        f"{split}/{name}": value for split in ("validation", "test") for name, value in (row.get(split) or {}).items()
    }


def points(rows: Iterable[Row]) -> Iterator[Point]:
    """Yield the points in order, at most one for a name and a batch. Values that were not finite are left out."""
    last_batches: dict[str, int] = {}
    for index, row in enumerate(rows):
        values = {"train/lr": row.get("lr")} | scores(row)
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
