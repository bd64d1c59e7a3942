"""The metrics of a run or of a search's trials as lines, thinned to as many points as a chart can show."""

import contextlib
from collections import defaultdict
from operator import itemgetter
from typing import Literal

from steptrain.errors import DamagedError, NotFoundError
from steptrain.runs import checkpoints, heartbeat
from steptrain.runs.catalog import RunRecord
from steptrain.runs.checkpoints import Manifest, Row, RowList
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import Record, RunFolder, in_parallel
from steptrain.search.trial_runs import TrialRun
from steptrain.store import Store

Curve = list[tuple[int, float]]
"""(batch, value)"""


class Curves(Record):
    curves: dict[str, Curve]
    live: dict[str, Curve]
    """What the running step has not committed yet, and may have to train again."""
    cursor: int
    reset: bool
    """The run has fallen back to before the cursor, so these curves replace the earlier answers'."""
    warnings: list[str] = []


def read(run: RunFolder, transition: Transition, cursor: int, points: int) -> Curves:
    beat, newest = heartbeat.read(run), checkpoints.newest_manifest(run, transition)
    committed, batch = (newest.books.metrics, newest.standing.position.batch) if newest else (RowList(), 0)
    reset = cursor > len(committed)
    at_work = beat.rows if beat and beat.alive and beat.generation == transition.generation else []
    rows, warnings = committed.read(run, 0 if reset else cursor)
    return Curves(
        curves=of_rows(rows, points),
        live=of_rows([row for row in at_work if row["batch"] > batch], points),
        cursor=len(committed),
        reset=reset,
        warnings=warnings,
    )


def of_rows(rows: list[Row], points: int) -> dict[str, Curve]:
    curves: defaultdict[str, Curve] = defaultdict(list)
    for row in rows:
        batch, kind = row["batch"], row["kind"]
        span = "" if kind == "batch" else "epoch_"
        values = {f"{span}loss": None if kind == "validation" else row["loss"], "lr": row["lr"]}
        values |= {f"validation.{name}": value for name, value in (row["validation"] or {}).items()}
        values |= {f"{span}logged.{name}": value for name, value in row.get("logged", {}).items()}
        for name, value in values.items():
            if value is not None and not (curves[name] and curves[name][-1][0] == batch):
                curves[name].append((batch, value))
    return {name: thinned(curve, points) for name, curve in curves.items()}


def thinned(curve: Curve, points: int) -> Curve:
    """Keep the two ends, and the lowest and highest point of each stretch between, so that no spike is lost."""
    if len(curve) <= points:
        return curve
    inner, stretches = curve[1:-1], (points - 2) // 2
    kept = [curve[0]]
    for number in range(stretches):
        stretch = inner[number * len(inner) // stretches : (number + 1) * len(inner) // stretches]
        kept += sorted({min(stretch, key=itemgetter(1)), max(stretch, key=itemgetter(1))})
    return [*kept, curve[-1]]


class TrialCurves(Record):
    metric: str
    mode: Literal["min", "max"]
    curves: dict[int, Curve]
    """By trial number. Empty for one that has not been validated yet."""


def trial_curves(store: Store, record: RunRecord, numbers: list[int], points: int) -> TrialCurves:
    search = record.spec.search
    if search is None:
        raise NotFoundError(f"run {record.id} is no search, so it has no trials", field="id")

    def curve_of(number: int) -> Curve:
        run = TrialRun(store, record, number).folder
        # A trial's spec never changes, so all its checkpoints lie on one curve, and its state need not be read.
        for name in checkpoints.stored_ids(run):
            with contextlib.suppress(DamagedError):
                if manifest := run.read(Manifest, f"checkpoints/{name}"):
                    drawn = of_rows(manifest.books.metrics.read(run)[0], points)
                    validated = [key.removeprefix("validation.") for key in drawn if key.startswith("validation.")]
                    return drawn.get(f"validation.{record.spec.reported_name(search.metric, validated)}", [])
        return []

    found = dict(zip(numbers, in_parallel(curve_of, numbers), strict=True))
    return TrialCurves(metric=search.metric, mode=search.direction, curves=found)
