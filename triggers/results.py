"""What a run has produced: metrics, curves, its evaluation and its checkpoints."""

import asyncio

import azure.durable_functions as df
import azure.functions as func
from pydantic import Field

from steptrain.control import verbs
from steptrain.runs.records import RunFolder
from steptrain.spec.validation import Strict
from steptrain.tracking import reporter, table
from steptrain.tracking.mirror import Link
from steptrain.views import runs
from triggers.reconcile import reconcile
from triggers.web import BYTES, Call, attachment, route

blueprint = df.Blueprint()


class PieceQuery(Strict):
    offset: int = Field(default=0, ge=0, le=2**53, description="Where the piece begins, in bytes.")


@route(blueprint, "GET", "runs/{id}/checkpoints/{checkpoint}")
async def get_checkpoint(call: Call) -> runs.CheckpointDetails:
    """Describe a checkpoint"""
    run, transition = await asyncio.to_thread(verbs.open_run, call.settings, await call.subject())
    return await asyncio.to_thread(runs.checkpoint_details, run, transition, call.request.route_params["checkpoint"])


@route(blueprint, "GET", "runs/{id}/checkpoints/{checkpoint}/model", gives=BYTES)
async def get_model_piece(call: Call, query: PieceQuery) -> func.HttpResponse:
    """Download up to 4 MiB of a checkpoint's model file"""
    run = RunFolder(call.settings.store, (await call.subject()).nonce)
    piece = await asyncio.to_thread(runs.model_piece, run, call.request.route_params["checkpoint"], query.offset)
    return attachment(piece)


@route(blueprint, "GET", "runs/{id}/metrics.csv", gives="text/csv")
async def get_metrics_csv(call: Call) -> func.HttpResponse:
    """Download a run's metrics, or those of all a search's trials, as CSV"""
    record = await call.record()
    data = await asyncio.to_thread(table.metrics_csv, call.settings.store, record)
    headers = {
        "Content-Disposition": f'attachment; filename="{record.id}-metrics.csv"',
        "Cache-Control": "no-store",
        "X-Content-Type-Options": "nosniff",
    }
    return func.HttpResponse(data, mimetype="text/csv", charset="utf-8", headers=headers)


@route(blueprint, "POST", "runs/{id}/track")
async def track_run(call: Call) -> Link:
    """Send the host's MLflow server whatever it lacks of a run

    The answer is 409 if the host names no server, and 503 if the server fails.
    """
    record = await call.record()
    await reconcile(call, record)
    return await asyncio.to_thread(reporter.catch_up, call.settings, record)
