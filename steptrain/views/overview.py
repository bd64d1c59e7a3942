"""Every run's summary in one record, so that filtering and sorting cost the same store calls at any number of runs.

The record is a cache, which anyone may rewrite or lose. A summary in it names the transition that it was made from,
and is made again once `lifecycle.announced` shows a later one.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from steptrain.control import verbs
from steptrain.errors import DamagedError, NewerFormatError, NotFoundError, UnavailableError
from steptrain.runs import catalog, checkpoints, heartbeat, lifecycle
from steptrain.runs.catalog import RunRecord
from steptrain.runs.events import brief
from steptrain.runs.lifecycle import Failure, Transition
from steptrain.runs.records import READERS, Record, RunFolder, read_record, seal
from steptrain.settings import Settings
from steptrain.spec.monitor import TRAIN_LOSS, MonitorSpec
from steptrain.views import runs
from steptrain.views.runs import RunView
from steptrain.views.searches import SearchView, search_view
from steptrain.views.summaries import Headline, Summary, SummaryProgress

_KEY = "overview/runs.json"


class Entry(Record):
    transition: int
    live: bool
    """The run can change with no new transition, so whoever shows it should look again."""
    summary: Summary


class Overview(Record):
    entries: dict[str, Entry] = {}
    """By the run's key in the index."""


def read(settings: Settings) -> dict[str, Entry]:
    store, known = settings.store, Overview()
    keys, announced = [entry.key for entry in store.entries("index/")], lifecycle.announced(store)
    with contextlib.suppress(DamagedError, NewerFormatError):
        known = read_record(store, Overview, _KEY) or known

    def is_fresh(key: str) -> bool:
        entry = known.entries.get(key)
        if entry is None or entry.transition < announced.get(catalog.listed_nonce(key), 0):
            return False
        return not entry.live or entry.summary.status in {"pending", "running"}  # else its last step was committing

    entries = {key: known.entries[key] for key in keys if is_fresh(key)}
    stale = [key for key in keys if key not in entries]
    with ThreadPoolExecutor(READERS) as pool:
        made = pool.map(lambda key: _entry(settings, key), stale)
        entries |= {key: entry for key, entry in zip(stale, made, strict=True) if entry is not None}
    if entries != known.entries:
        with contextlib.suppress(UnavailableError):  # a store that is full can still be read
            store.write(_KEY, seal(Overview(entries=entries))) if entries else store.delete(_KEY)
    return entries


def _entry(settings: Settings, index_key: str) -> Entry | None:
    record = catalog.listed(settings.store, index_key)
    if record is None:
        return None
    try:
        run, now = verbs.open_run(settings, record)
        live = now.state in {"running", "restarting"} or heartbeat.is_working(run)
        shown = runs.run_view(settings, record, now)
        if record.spec.search is not None:
            shown = search_view(settings.store, record, shown)
        return Entry(transition=now.number, live=live, summary=summary_of(settings, record, shown, now))
    except NotFoundError:  # deleted meanwhile
        return None
    except (DamagedError, NewerFormatError) as error:
        shown = runs.unreadable_view(record, Failure.of(error))
        return Entry(transition=0, live=True, summary=summary_of(settings, record, shown, None))


def summary_of(settings: Settings, record: RunRecord, run: RunView, now: Transition | None) -> Summary:
    folder = RunFolder(settings.store, record.nonce)
    progress = SummaryProgress(**dict(run.progress))
    if run.status == "running" and progress.seconds_left is None and (beat := heartbeat.read(folder)):
        progress = progress.model_copy(update={"seconds_left": beat.seconds_left})  # between steps, the last one's
    done, total = progress.batches_done, progress.batches_total
    if progress.trials_done is not None:
        done, total = progress.trials_done, progress.trials_total
    return Summary(
        **{key: getattr(run, key) for key in ("id", "name", "status", "created_at", "owner")},
        tags=run.spec.tags,
        is_search=run.spec.search is not None,
        fraction=1 if run.status == "completed" else min(1, done / total) if total else None,
        progress=progress,
        best=_headline(folder, run, now),
        error=brief(run.error.message) if run.error else None,
    )


def _headline(folder: RunFolder, run: RunView, now: Transition | None) -> Headline | None:
    """The final accuracy, else the best value of what the run or the search is judged by, else the training loss."""
    if run.result is not None and run.result.accuracy is not None:
        return Headline(metric="accuracy", value=run.result.accuracy, mode="max")
    if isinstance(run, SearchView) and (search := run.spec.search) is not None:
        values = [trial.metric for trial in run.trials if trial.metric is not None]
        value = min(values, key=lambda value: search.sign * value, default=None)
        return None if value is None else _validated(search.metric, value, search.sign)
    newest = checkpoints.newest_manifest(folder, now) if now else None
    if newest is not None and newest.standing.best and (best := newest.standing.best[0]).metric != TRAIN_LOSS:
        return _validated(best.metric, best.value, (run.spec.monitored or MonitorSpec(metric="loss")).sign)
    loss = run.progress.loss
    return None if loss is None else Headline(metric="training loss", value=loss, mode="min")


def _validated(metric: str, value: float, sign: int) -> Headline:
    name = metric if metric.startswith("val") else f"validation {metric}"
    return Headline(metric=name, value=value, mode="min" if sign == 1 else "max")
