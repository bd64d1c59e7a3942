"""A run's metrics for other tools."""

import asyncio

import azure.durable_functions as df
import azure.functions as func

from steptrain.tracking import reporter, table
from steptrain.tracking.mirror import Link
from triggers.reconcile import reconcile
from triggers.web import Call, route

blueprint = df.Blueprint()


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
