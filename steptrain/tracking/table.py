"""A run's metrics as CSV."""

import csv
import io
import re

from steptrain.runs import checkpoints, lifecycle
from steptrain.runs.catalog import RunRecord
from steptrain.runs.checkpoints import Row
from steptrain.runs.records import RunFolder
from steptrain.search.trial_runs import all_trials
from steptrain.store import Store
from steptrain.tracking.curves import scores, with_result

_COLUMNS = ("kind", "epoch", "batch", "loss", "lr")
# A metric's name has its split as a prefix, so it can start a cell only if a spreadsheet splits inside the quotes,
# as one that expects semicolons does. Full-width signs start a formula too.
_FORMULA_START = re.compile(r'[;,\t\r\n][\s"]*(?=[-=+@\uff0d\uff1d\uff0b\uff20])')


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
    return with_result(newest.books.metrics.rows(run), result, newest.standing.position.batch)


def _encode(rows: list[Row], columns: tuple[str, ...]) -> bytes:
    flat = [row | scores(row) for row in rows]
    names = [*columns, *dict.fromkeys(name for row in rows for name in scores(row))]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_FORMULA_START.sub(r"\g<0>'", name) for name in names)
    writer.writerows([row.get(name) for name in names] for row in flat)
    # Without the byte order mark, Excel reads names in the machine's legacy encoding.
    return text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig", "backslashreplace")
