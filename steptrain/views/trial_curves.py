"""The metric that a search ranks by, over the course of each trial."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from steptrain.errors import DamagedError, NotFoundError
from steptrain.runs import checkpoints
from steptrain.runs.catalog import RunRecord
from steptrain.runs.checkpoints import Manifest
from steptrain.runs.records import READERS, Record
from steptrain.search.trial_runs import TrialRun
from steptrain.store import Store
from steptrain.views import curves
from steptrain.views.curves import Curve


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
                    drawn = curves.of_rows(manifest.books.metrics.rows(run), points)
                    validated = [key.removeprefix("validation.") for key in drawn if key.startswith("validation.")]
                    return drawn.get(f"validation.{record.spec.reported_name(search.metric, validated)}", [])
        return []

    with ThreadPoolExecutor(READERS) as pool:
        found = dict(zip(numbers, pool.map(curve_of, numbers), strict=True))
    return TrialCurves(metric=search.metric, mode="min" if search.sign == 1 else "max", curves=found)
