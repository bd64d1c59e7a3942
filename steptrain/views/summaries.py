"""A one-line summary of each run: building, caching, filtering, sorting and paging them."""

import contextlib
from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import Field

from steptrain.control import verbs
from steptrain.errors import DamagedError, NewerFormatError, NotFoundError, UnavailableError
from steptrain.runs import catalog, heartbeat, lifecycle
from steptrain.runs.catalog import IndexEntry, RunRecord
from steptrain.runs.logs import brief
from steptrain.runs.records import Record, RunFolder, in_parallel, read_record, seal
from steptrain.settings import Settings
from steptrain.spec.monitor import stem
from steptrain.spec.validation import Strict
from steptrain.views import runs
from steptrain.views.runs import Headline, Progress, RunView, Status, Waiting

_MAX_CHOICES = 200

_Text = Annotated[str, Field(max_length=1000)]

_KEY = "overview/runs.json"


class SummaryProgress(Progress):
    trials_done: int | None = None
    trials_total: int | None = None


class Summary(Record):
    id: str
    name: str
    status: Status
    created_at: str
    owner: str | None
    tags: dict[str, str]
    is_search: bool
    fraction: float | None
    progress: SummaryProgress
    best: Headline | None
    error: str | None
    waiting: Waiting | None = None


class SummaryPage(Record):
    runs: list[Summary]
    total: int
    """The runs that match."""
    all: int
    owners: list[str]
    tags: list[str]
    groups: dict[str, int]
    """For each name on this page, the runs that match and have it."""


class Selection(Strict):
    q: _Text = ""
    """Part of an id, name, owner or tag, in any case."""
    name: _Text = ""
    owner: _Text = ""
    tag: _Text = ""
    """`key` or `key=value`."""
    status: Literal["", "running", "paused", "completed", "failed", "cancelled"] = ""
    """`running` includes pending runs."""
    sort: Literal["created", "name", "status", "progress", "best"] = "created"
    order: Literal["desc", "asc"] = "desc"
    limit: Annotated[int, Field(ge=1, le=200)] = 50
    offset: Annotated[int, Field(ge=0, le=10**9)] = 0

    def matches(self, run: Summary) -> bool:
        tags, words = _tags(run), self.q.strip().casefold()
        return (
            self.name in ("", run.name)
            and self.owner in ("", run.owner)
            and self.status in ("", "running" if run.status == "pending" else run.status)
            and self.tag in ("", *tags, *run.tags)
            and any(words in text.casefold() for text in (run.id, run.name, run.owner or "", *tags))
        )

    def ordered(self, runs: list[Summary]) -> list[Summary]:
        """Sort runs. Ties stay newest first, and runs with no value to sort by come last either way."""
        runs = sorted(runs, key=lambda run: (run.created_at, run.id), reverse=True)
        known = [run for run in runs if self._key(run) is not None]
        return sorted(known, key=self._key, reverse=self.order == "desc") + [r for r in runs if self._key(r) is None]

    def page_of(self, runs: list[Summary]) -> SummaryPage:
        matching = self.ordered([run for run in runs if self.matches(run)])
        shown, names = matching[self.offset : self.offset + self.limit], Counter(run.name for run in matching)
        return SummaryPage(
            runs=shown,
            total=len(matching),
            all=len(runs),
            owners=_commonest(Counter(run.owner for run in runs if run.owner)),
            tags=_commonest(Counter(tag for run in runs for tag in _tags(run))),
            groups={run.name: names[run.name] for run in shown},
        )

    def _key(self, run: Summary) -> Any:
        if self.sort == "name":
            return run.name.casefold(), run.name
        if self.sort == "best" and run.best is not None:
            # Only values of one metric compare, on whichever split, so its runs stay together. Descending is best
            # first, and has accuracy first and the training loss last.
            metric, rising = stem(run.best.metric), run.best.mode == "max"
            place = metric == "accuracy", metric != "training loss", rising, metric
            return place, run.best.value if rising else -run.best.value
        return {"created": run.created_at, "status": run.status, "progress": run.fraction}.get(self.sort)


def _tags(run: Summary) -> list[str]:
    return [f"{key}={value}" for key, value in run.tags.items()]


def _commonest(counts: Counter[str]) -> list[str]:
    return sorted(text for text, _ in counts.most_common(_MAX_CHOICES))


class OverviewEntry(Record):
    transition: int
    at: str = ""
    """When that transition was written."""
    live: bool
    """The run can change with no new transition, so whoever shows it should look again."""
    summary: Summary


class Overview(Record):
    """A cache of every run's summary, so that a list costs the same store calls at any number of runs.

    Anyone may rewrite or lose it. An entry is rebuilt once `lifecycle.announced` shows a later transition.
    """

    entries: dict[str, OverviewEntry] = {}
    """By the run's key in the index."""


def read_overview(settings: Settings) -> dict[str, OverviewEntry]:
    store, known = settings.store, Overview()
    announced = lifecycle.announced(store)
    index = {entry.key: entry for entry in catalog.index(store, announced)}
    with contextlib.suppress(DamagedError, NewerFormatError):
        known = read_record(store, Overview, _KEY) or known

    def is_fresh(key: str) -> bool:
        entry = known.entries.get(key)
        if entry is None or entry.transition < announced.get(index[key].nonce, 0):
            return False
        return not entry.live or entry.summary.status in {"pending", "running"}  # else its last step was committing

    entries = {key: known.entries[key] for key in index if is_fresh(key)}
    stale = [key for key in index if key not in entries]
    made = in_parallel(lambda key: _entry(settings, index[key]), stale)
    entries |= {key: entry for key, entry in zip(stale, made, strict=True) if entry is not None}
    if entries != known.entries:
        with contextlib.suppress(UnavailableError):  # a store that is full can still be read
            store.write(_KEY, seal(Overview(entries=entries))) if entries else store.delete(_KEY)
    return entries


def _entry(settings: Settings, indexed: IndexEntry) -> OverviewEntry | None:
    if (record := runs.listed(settings.store, indexed)) is None:
        return None
    try:
        run, transition = verbs.open_run(settings, record)
        beat, shown = heartbeat.read(run), runs.run_view(settings, record, transition)
        at_work = transition.state in {"running", "restarting"} or (beat is not None and beat.alive)
        # A lost record may be put back. A run that has trained has a heartbeat.
        live = at_work or shown.is_damaged or (beat is None and shown.progress.batches_done > 0)
        summary = summary_of(settings, record, shown)
        return OverviewEntry(transition=transition.number, at=transition.at, live=live, summary=summary)
    except NotFoundError:  # deleted meanwhile
        return None
    except (DamagedError, NewerFormatError) as error:
        shown = runs.unreadable_view(record, error)
        return OverviewEntry(transition=0, live=True, summary=summary_of(settings, record, shown))


def summary_of(settings: Settings, record: RunRecord, run: RunView) -> Summary:
    folder = RunFolder(settings.store, record.nonce)
    progress = SummaryProgress(**dict(run.progress))
    if run.status == "running" and progress.seconds_left is None and (beat := heartbeat.read(folder)):
        progress = progress.model_copy(update={"seconds_left": beat.seconds_left})  # between steps, the last one's
    done, total = progress.batches_done, progress.batches_total
    if progress.trials_done is not None:
        done, total = progress.trials_done, progress.trials_total
    return Summary(
        **{key: getattr(run, key) for key in ("id", "name", "status", "created_at", "owner", "waiting")},
        tags=run.spec.tags,
        is_search=run.spec.search is not None,
        fraction=1 if run.status == "completed" else min(1, done / total) if total else None,
        progress=progress,
        best=_headline(run),
        error=brief(run.error.message) if run.error else None,
    )


def _headline(run: RunView) -> Headline | None:
    """Choose the final accuracy, else the best value of the monitored metric, else the training loss."""
    if run.result is not None and run.result.accuracy is not None:
        return Headline(metric="accuracy", value=run.result.accuracy, mode="max")
    if run.monitored is not None or run.progress.loss is None:
        return run.monitored
    return Headline(metric="training loss", value=run.progress.loss, mode="min")
