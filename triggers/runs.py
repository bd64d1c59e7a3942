"""Starting runs, listing them, and reading their status, log and timeline."""

import asyncio
import json

import azure.durable_functions as df
import azure.functions as func
from pydantic import ConfigDict, Field

from steptrain.control import verbs
from steptrain.errors import DamagedError, NewerFormatError, NotFoundError
from steptrain.runs import catalog, logs
from steptrain.runs.catalog import IndexEntry, RunRecord
from steptrain.runs.records import Record, RunFolder, timestamp
from steptrain.spec import Spec
from steptrain.spec.validation import Strict
from steptrain.views import summaries, timeline
from steptrain.views.runs import Progress, RunView, SearchProgress, listed, unreadable_view
from steptrain.views.summaries import Selection, Summary, SummaryPage
from triggers.reconcile import check_id_is_free, reconcile, reconciled_view
from triggers.web import AnyRun, ApiRequest, NewId, in_own_thread, marked_existing, route

blueprint = df.Blueprint()


class CheckStatus(Record):
    """Durable's check-status body. Its addresses hold the task hub's system key, so keep them out of logs."""

    model_config = ConfigDict(extra="allow")

    id: str
    statusQueryGetUri: str


class RunsQuery(Strict):
    limit: int = Field(default=50, ge=1, le=200)
    cursor: str | None = Field(default=None, description="`next` from the page before.")


class ListedRun(RunView):
    """A run, or a search without its trials."""

    progress: SearchProgress | Progress


class RunList(Record):
    runs: list[ListedRun]
    next: str | None


class TimelineQuery(Strict):
    cursor: str | None = Field(default=None, description="`cursor` from an earlier answer, for newer events only.")
    before: str | None = Field(default=None, description="`earlier` from an earlier answer, for older events.")


class LogsQuery(Strict):
    cursor: str = Field(default="", description="`cursor` from an earlier answer, for newer lines only.")
    before: str = Field(default="", description="`end` for the newest lines, or an answer's `earlier` for older ones.")


@route(blueprint, "POST", "runs", status=202, gives=CheckStatus)
async def start_run(request: ApiRequest, query: NewId, body: Spec) -> func.HttpResponse:
    """Start a run

    An id that exists with the same spec gives that run, with `"existed": true`. With another spec the answer is 409.
    """
    await check_id_is_free(request, query.id)
    asked_at = timestamp()
    record = await in_own_thread(verbs.create, request.settings, query.id, body, request.owner)
    await reconcile(request, record, starting=True)
    response: func.HttpResponse = request.durable.create_check_status_response(request.http, query.id)
    if record.created_at >= asked_at:
        return response
    marked = marked_existing(json.loads(response.get_body()), response.status_code)
    for name, value in response.headers.items():
        marked.headers[name] = value
    return marked


@route(blueprint, "GET", "runs")
async def list_runs(request: ApiRequest, query: RunsQuery) -> RunList:
    """List runs, newest first"""
    entries, cursor = await asyncio.to_thread(catalog.page, request.store, query.limit, query.cursor)

    async def show(entry: IndexEntry) -> RunView | None:
        record = await asyncio.to_thread(listed, request.store, entry)
        if record is None:
            return None
        try:
            return await _view_of(request, record)
        except NotFoundError:  # deleted meanwhile
            return None

    runs = await asyncio.gather(*map(show, entries))
    return RunList(runs=[ListedRun(**dict(run)) for run in runs if run], next=cursor)


@route(blueprint, "GET", "runs/{id}")
async def get_run(request: ApiRequest, record: RunRecord) -> AnyRun:
    """Get a run, a search or a trial"""
    return await _view_of(request, record)


async def _view_of(request: ApiRequest, record: RunRecord) -> RunView:
    try:
        return await reconciled_view(request, record)
    except (DamagedError, NewerFormatError) as error:
        return unreadable_view(record, error)


@route(blueprint, "GET", "runs/{id}/logs")
def get_logs(request: ApiRequest, record: RunRecord, query: LogsQuery) -> logs.LogPage:
    """Read a run's log"""
    return logs.read(RunFolder(request.store, record.nonce), query.cursor, query.before)


@route(blueprint, "GET", "summaries")
async def list_summaries(request: ApiRequest, query: Selection) -> SummaryPage:
    """Filter, sort and page over the summaries of all runs"""
    entries = (await asyncio.to_thread(summaries.read_overview, request.settings)).values()
    runs = {entry.summary.id: entry.summary for entry in entries}
    unsure = {entry.summary.id for entry in entries if entry.live}

    async def look_again(some: list[Summary]) -> None:
        ids = [run.id for run in some if run.id in unsure][: query.limit]
        unsure.difference_update(ids)
        runs.update({run.id: run for run in await asyncio.gather(*(_summary(request, each) for each in ids)) if run})

    if query.sort in {"status", "progress", "best"}:  # the oldest, since steps are served in order
        await look_again(sorted(filter(query.matches, runs.values()), key=lambda run: run.created_at))
    page = query.page_of(list(runs.values()))
    await look_again(page.runs)
    shown = query.ordered([runs[run.id] for run in page.runs])
    return page.model_copy(update={"runs": shown})


async def _summary(request: ApiRequest, run_id: str) -> Summary | None:
    try:
        record = await asyncio.to_thread(catalog.get, request.store, run_id)
        view = await reconciled_view(request, record)
        return await asyncio.to_thread(summaries.summary_of, request.settings, record, view)
    except (DamagedError, NewerFormatError, NotFoundError):
        return None


@route(blueprint, "GET", "runs/{id}/timeline")
def get_timeline(request: ApiRequest, record: RunRecord, query: TimelineQuery) -> timeline.Timeline:
    """Get a run's attempts, retries, pauses and resumes"""
    return timeline.read(RunFolder(request.store, record.nonce), query.cursor, query.before)
