"""Starting runs, listing them, and reading their status, log and timeline."""

import asyncio
from typing import Annotated, Literal

import azure.durable_functions as df
import azure.functions as func
from pydantic import ConfigDict, Field

from steptrain.control import verbs
from steptrain.errors import DamagedError, NewerFormatError, NotFoundError
from steptrain.runs import catalog, logs, scores
from steptrain.runs.lifecycle import Failure
from steptrain.runs.records import Record, RunFolder
from steptrain.runs.scores import Report
from steptrain.spec import Spec
from steptrain.spec.validation import Strict
from steptrain.views import curves, runs, summaries, timeline
from steptrain.views.curves import TrialCurves, trial_curves
from steptrain.views.runs import RunView, SearchProgress
from steptrain.views.summaries import Selection, Summary, SummaryPage
from triggers.reconcile import check_id_is_free, reconcile, reconciled_view
from triggers.web import AnyRun, Call, NewId, route

blueprint = df.Blueprint()


_Points = Annotated[int, Field(ge=4, le=10_000)]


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

    progress: SearchProgress | runs.Progress


class RunList(Record):
    runs: list[ListedRun]
    next: str | None


class MetricRow(Record):
    kind: Literal["batch", "epoch", "validation"]
    epoch: int
    batch: int
    loss: float | None
    lr: float | None
    validation: dict[str, float | None] | None


class Metrics(Record):
    metrics: list[MetricRow]


class LogsQuery(Strict):
    cursor: str = Field(default="", description="`cursor` from an earlier answer, for newer lines only.")
    before: str = Field(default="", description="`end` for the newest lines, or an answer's `earlier` for older ones.")


class CheckpointList(Record):
    checkpoints: list[runs.CheckpointView]


@route(blueprint, "POST", "runs", status=202, gives=CheckStatus)
async def start_run(call: Call, query: NewId, body: Spec) -> func.HttpResponse:
    """Start a run

    An id that exists with the same spec gives that run. With another spec the answer is 409.
    """
    await check_id_is_free(call, query.id)
    record = await asyncio.to_thread(verbs.create, call.settings, query.id, body, call.owner())
    await reconcile(call, record)
    return call.durable.create_check_status_response(call.request, query.id)


@route(blueprint, "GET", "runs")
async def list_runs(call: Call, query: RunsQuery) -> RunList:
    """List runs, newest first"""
    store = call.settings.store
    page = await asyncio.to_thread(store.page, "index/", query.limit, query.cursor)

    async def show(key: str) -> RunView | None:
        record = await asyncio.to_thread(catalog.listed, store, key)
        if record is None:
            return None
        try:
            return await reconciled_view(call, record)
        except NotFoundError:  # deleted meanwhile
            return None
        except (DamagedError, NewerFormatError) as error:
            return runs.unreadable_view(record, Failure(code=error.code, message=error.message))

    runs = await asyncio.gather(*map(show, page.keys))
    return RunList(runs=[ListedRun(**dict(run)) for run in runs if run], next=page.cursor)


@route(blueprint, "GET", "runs/{id}")
async def get_run(call: Call) -> AnyRun:
    """Get a run, a search or a trial"""
    return await reconciled_view(call, await call.record())


@route(blueprint, "GET", "runs/{id}/metrics")
async def get_metrics(call: Call) -> Metrics:
    """Get every committed row of a run's metrics"""
    run, transition = await asyncio.to_thread(verbs.open_run, call.settings, await call.subject(needed=False))
    return await asyncio.to_thread(lambda: Metrics.model_validate({"metrics": runs.metric_rows(run, transition)}))


@route(blueprint, "GET", "runs/{id}/evaluation")
async def get_evaluation(call: Call) -> Report:
    """Get a completed classifier's scores and confusions, class by class"""
    _, _, report = await _evaluated(call)
    if report is None:
        raise NotFoundError("only a completed run of a classifier, with test or validation data, has an evaluation")
    return report


@route(blueprint, "GET", "runs/{id}/samples")
async def get_samples(call: Call) -> scores.GalleryView:
    """Get samples of a completed classifier's evaluation, and its worst mistakes"""
    run, weights_sha256, report = await _evaluated(call)
    if report is None:
        return scores.GalleryView(split=None, samples=[], mistakes=[])
    return await asyncio.to_thread(scores.gallery_view, run, weights_sha256, report)


@route(blueprint, "GET", "runs/{id}/logs")
async def get_logs(call: Call, query: LogsQuery) -> logs.LogPage:
    """Read a run's log"""
    run = RunFolder(call.settings.store, (await call.record()).nonce)
    return await asyncio.to_thread(logs.read, run, query.cursor, query.before)


@route(blueprint, "GET", "runs/{id}/checkpoints")
async def get_checkpoints(call: Call) -> CheckpointList:
    """List a run's checkpoints, newest first"""
    run, transition = await asyncio.to_thread(verbs.open_run, call.settings, await call.subject(needed=False))
    return CheckpointList(checkpoints=await asyncio.to_thread(runs.checkpoint_views, run, transition))


async def _evaluated(call: Call) -> tuple[RunFolder, str, Report | None]:
    """The run's folder, its final weights' hash, and what their evaluation found."""
    run, transition = await asyncio.to_thread(verbs.open_run, call.settings, await call.subject(needed=False))
    weights_sha256 = transition.result.weights_sha256 if transition.result else "none"
    return run, weights_sha256, await asyncio.to_thread(run.read, Report, f"evaluations/{weights_sha256}")


class CurvesQuery(Strict):
    cursor: Annotated[int, Field(ge=0, le=10**12, description="`cursor` from an earlier answer.")] = 0
    points: _Points = 600


class TrialCurvesQuery(Strict):
    trials: Annotated[
        str, Field(pattern=r"^[0-9]{1,5}(,[0-9]{1,5}){0,199}$", description="Up to 200, with commas between.")
    ]
    points: _Points = 50


class TimelineQuery(Strict):
    cursor: str | None = Field(default=None, description="`cursor` from an earlier answer, for newer events only.")
    before: str | None = Field(default=None, description="`earlier` from an earlier answer, for older events.")


@route(blueprint, "GET", "summaries")
async def list_summaries(call: Call, query: Selection) -> SummaryPage:
    """Filter, sort and page over the summaries of all runs"""
    entries = (await asyncio.to_thread(summaries.read_overview, call.settings)).values()
    runs = {entry.summary.id: entry.summary for entry in entries}
    unsure = {entry.summary.id for entry in entries if entry.live}

    async def look_again(some: list[Summary]) -> None:
        ids = [run.id for run in some if run.id in unsure][: query.limit]
        unsure.difference_update(ids)
        runs.update({run.id: run for run in await asyncio.gather(*(_summary(call, each) for each in ids)) if run})

    if query.sort in {"status", "progress", "best"}:  # the oldest, since steps are served in order
        await look_again(sorted(filter(query.matches, runs.values()), key=lambda run: run.created_at))
    page = query.page_of(list(runs.values()))
    await look_again(page.runs)
    shown = query.ordered([runs[run.id] for run in page.runs])
    return page.model_copy(update={"runs": shown})


async def _summary(call: Call, run_id: str) -> Summary | None:
    try:
        record = await asyncio.to_thread(catalog.get, call.settings.store, run_id)
        view = await reconciled_view(call, record)
        _, transition = await asyncio.to_thread(verbs.open_run, call.settings, record)
        return await asyncio.to_thread(summaries.summary_of, call.settings, record, view, transition)
    except (DamagedError, NewerFormatError, NotFoundError):
        return None


@route(blueprint, "GET", "runs/{id}/curves")
async def get_curves(call: Call, query: CurvesQuery) -> curves.Curves:
    """Get a run's curves, thinned, or what is new of them"""
    run, transition = await asyncio.to_thread(verbs.open_run, call.settings, await call.subject(needed=False))
    return await asyncio.to_thread(curves.read, run, transition, query.cursor, query.points)


@route(blueprint, "GET", "runs/{id}/trial-curves")
async def get_trial_curves(call: Call, query: TrialCurvesQuery) -> TrialCurves:
    """Get the validation curves of a search's trials"""
    record = await call.record()
    numbers = sorted({int(number) for number in query.trials.split(",")})
    return await asyncio.to_thread(trial_curves, call.settings.store, record, numbers, query.points)


@route(blueprint, "GET", "runs/{id}/timeline")
async def get_timeline(call: Call, query: TimelineQuery) -> timeline.Timeline:
    """Get a run's attempts, retries, pauses and resumes"""
    run = RunFolder(call.settings.store, (await call.record()).nonce)
    return await asyncio.to_thread(timeline.read, run, query.cursor, query.before)
