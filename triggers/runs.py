"""Starting runs, and reading them."""

import asyncio
from typing import Literal

import azure.durable_functions as df
import azure.functions as func
from pydantic import ConfigDict, Field

from steptrain.control import verbs
from steptrain.errors import DamagedError, NewerFormatError, NotFoundError
from steptrain.runs import catalog, gallery, logs
from steptrain.runs.lifecycle import Failure
from steptrain.runs.records import Record, RunFolder
from steptrain.runs.report import Report
from steptrain.spec import Spec
from steptrain.spec.validation import Strict
from steptrain.views import runs
from steptrain.views.runs import RunView
from steptrain.views.searches import SearchProgress
from triggers.reconcile import check_id_is_free, reconcile, reconciled_view
from triggers.shapes import AnyRun, NewId
from triggers.web import Call, route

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
    run, now = await asyncio.to_thread(verbs.open_run, call.settings, await call.subject(needed=False))
    return await asyncio.to_thread(lambda: Metrics.model_validate({"metrics": runs.metric_rows(run, now)}))


@route(blueprint, "GET", "runs/{id}/evaluation")
async def get_evaluation(call: Call) -> Report:
    """Get a completed classifier's scores and confusions, class by class"""
    _, _, report = await _evaluated(call)
    if report is None:
        raise NotFoundError("only a completed run of a classifier, with test or validation data, has an evaluation")
    return report


@route(blueprint, "GET", "runs/{id}/samples")
async def get_samples(call: Call) -> gallery.GalleryView:
    """Get samples of a completed classifier's evaluation, and its worst mistakes"""
    run, weights_sha256, report = await _evaluated(call)
    if report is None:
        return gallery.GalleryView(split=None, samples=[], mistakes=[])
    return await asyncio.to_thread(gallery.view, run, weights_sha256, report)


@route(blueprint, "GET", "runs/{id}/logs")
async def get_logs(call: Call, query: LogsQuery) -> logs.LogPage:
    """Read a run's log"""
    run = RunFolder(call.settings.store, (await call.record()).nonce)
    return await asyncio.to_thread(logs.read, run, query.cursor, query.before)


@route(blueprint, "GET", "runs/{id}/checkpoints")
async def get_checkpoints(call: Call) -> CheckpointList:
    """List a run's checkpoints, newest first"""
    run, now = await asyncio.to_thread(verbs.open_run, call.settings, await call.subject(needed=False))
    return CheckpointList(checkpoints=await asyncio.to_thread(runs.checkpoint_views, run, now))


async def _evaluated(call: Call) -> tuple[RunFolder, str, Report | None]:
    """The run's folder, its final weights' hash, and what their evaluation found."""
    run, now = await asyncio.to_thread(verbs.open_run, call.settings, await call.subject(needed=False))
    weights_sha256 = now.result.weights_sha256 if now.result else "none"
    return run, weights_sha256, await asyncio.to_thread(run.read, Report, f"evaluations/{weights_sha256}")
