"""A run in one line, and choosing, ordering and paging such lines."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import Field

from steptrain.runs.records import Record
from steptrain.spec.validation import Strict
from steptrain.views.runs import Progress, Status

_STATUS_ORDER = ("cancelled", "completed", "failed", "paused", "pending", "running")
_MAX_CHOICES = 200

_Text = Annotated[str, Field(max_length=1000)]


class Headline(Record):
    metric: str
    value: float
    mode: Literal["min", "max"]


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
        tags = _tags(run)
        return (
            self.name in ("", run.name)
            and self.owner in ("", run.owner)
            and self.status in ("", "running" if run.status == "pending" else run.status)
            and self.tag in ("", *tags, *run.tags)
            and any(self.q.casefold() in text.casefold() for text in (run.id, run.name, run.owner or "", *tags))
        )

    def ordered(self, runs: list[Summary]) -> list[Summary]:
        """Equal runs stay newest first, and those with no value to sort by come last either way."""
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
        match self.sort:
            case "name":
                return run.name.casefold(), run.name
            case "status":
                return _STATUS_ORDER.index(run.status)
            case "progress":
                return run.fraction
            case "best" if run.best is not None:
                # Only values of one metric compare, so each metric's runs stay together. Descending is best first.
                rising = run.best.mode == "max"
                return rising, run.best.metric, run.best.value if rising else -run.best.value
            case "best":
                return None
        return run.created_at


def _tags(run: Summary) -> list[str]:
    return [f"{key}={value}" for key, value in run.tags.items()]


def _commonest(counts: Counter[str]) -> list[str]:
    return sorted(text for text, _ in counts.most_common(_MAX_CHOICES))
