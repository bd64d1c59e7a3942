"""A run's metrics as lines to draw, thinned to as many points as a chart can show."""

from collections import defaultdict
from operator import itemgetter

from steptrain.runs import checkpoints, heartbeat
from steptrain.runs.journal import Journal, Row
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import Record, RunFolder

Curve = list[tuple[int, float]]
"""(batch, value)"""


class Curves(Record):
    curves: dict[str, Curve]
    live: dict[str, Curve]
    """What the step at work has not committed yet, and may have to train again."""
    cursor: int
    reset: bool
    """The run has fallen back to before the cursor, so these curves replace the earlier answers'."""


def read(run: RunFolder, now: Transition, cursor: int, points: int) -> Curves:
    beat, newest = heartbeat.read(run), checkpoints.newest_manifest(run, now)
    journal, batch = (newest.books.metrics, newest.standing.position.batch) if newest else (Journal(), 0)
    reset = cursor > len(journal)
    at_work = beat.rows if beat and beat.alive and beat.generation == now.generation else []
    return Curves(
        curves=of_rows(journal.rows(run, 0 if reset else cursor), points),
        live=of_rows([row for row in at_work if row["batch"] > batch], points),
        cursor=len(journal),
        reset=reset,
    )


def of_rows(rows: list[Row], points: int) -> dict[str, Curve]:
    curves: defaultdict[str, Curve] = defaultdict(list)
    for row in rows:
        batch, kind = row["batch"], row["kind"]
        if row["loss"] is not None and kind != "validation":
            curves["loss" if kind == "batch" else "epoch_loss"].append((batch, row["loss"]))
        if row["lr"] is not None and not (curves["lr"] and curves["lr"][-1][0] == batch):
            curves["lr"].append((batch, row["lr"]))
        for name, value in (row["validation"] or {}).items():
            if value is not None:
                curves[f"validation.{name}"].append((batch, value))
    return {name: thinned(curve, points) for name, curve in curves.items()}


def thinned(curve: Curve, points: int) -> Curve:
    """The two ends, and the lowest and highest point of each stretch between, so that no spike is lost."""
    if len(curve) <= points:
        return curve
    inner, stretches = curve[1:-1], (points - 2) // 2
    kept = [curve[0]]
    for number in range(stretches):
        stretch = inner[number * len(inner) // stretches : (number + 1) * len(inner) // stretches]
        kept += sorted({min(stretch, key=itemgetter(1)), max(stretch, key=itemgetter(1))})
    return [*kept, curve[-1]]
