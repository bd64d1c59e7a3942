"""Dry runs. Each is an orchestration and nothing more: the store gets no run."""

import asyncio
import time
from typing import Literal

import azure.durable_functions as df

from orchestrators import estimate
from steptrain.control import admission
from steptrain.errors import NotFoundError, UnavailableError
from steptrain.runs.catalog import check_run_id
from steptrain.runs.lifecycle import Failure
from steptrain.runs.records import Record, sha256
from steptrain.spec import Spec
from steptrain.steps import slots
from steptrain.steps.payloads import Estimate, EstimateRequest
from steptrain.uploads.chunks import receive_chunk
from triggers import watchdog
from triggers.hub import Caller, Orchestration, instances, look_up, purge, start, terminate
from triggers.web import ApiRequest, Deleted, NewId, in_own_thread, route

blueprint = df.Blueprint()

_PREFIX = "estimate."
_LOST = "Durable lost the dry run, as it may after a storage outage. Start it again"


class DryRun(Record):
    id: str
    status: Literal["running", "completed", "failed"]
    estimate: Estimate | None
    error: Failure | None
    printed: str


@route(blueprint, "POST", "estimates", status=202)
async def start_estimate(request: ApiRequest, query: NewId, body: Spec) -> DryRun:
    """Start a dry run, which estimates a spec's time and memory"""
    await in_own_thread(admission.admit, body, request.settings)
    document, instance = body.model_dump_json().encode(), _instance(query.id)
    # As a chunk, the spec stays out of history, and garbage collection removes it in time.
    await in_own_thread(receive_chunk, request.store, sha256(document), document)
    refusal = await start(request, estimate.NAME, instance, EstimateRequest(spec=sha256(document)).to_json())
    if refusal and (await look_up(request.durable, instance)).state is None:  # a repeated request finds its own
        raise UnavailableError(f"the dry run could not be started ({refusal}). Try again")
    return _view(query.id, Orchestration("Pending"))


@route(blueprint, "GET", "estimates/{id}")
async def get_estimate(request: ApiRequest) -> DryRun:
    """Get a dry run"""
    estimate_id = check_run_id(request.path["id"])
    found = await look_up(request.durable, _instance(estimate_id))
    if found.name != estimate.NAME:
        raise NotFoundError(f"there is no dry run {estimate_id}", field="id")
    if await _is_silent(request, found):
        await watchdog.check_now(request)
    return _view(estimate_id, found)


@route(blueprint, "DELETE", "estimates/{id}")
async def delete_estimate(request: ApiRequest) -> Deleted:
    """Delete a dry run"""
    estimate_id = check_run_id(request.path["id"])
    instance = _instance(estimate_id)
    await terminate(request, instance, "steptrain: the dry run was deleted", name=estimate.NAME)
    if (await look_up(request.durable, instance)).live:
        raise UnavailableError(f"the dry run {estimate_id} was told to stop, and has not stopped yet. Ask again")
    await purge(request, instance)
    return Deleted(id=estimate_id)


async def end_lost(caller: Caller, queued_by: float) -> None:
    """Fail the dry runs whose activities were queued before a watchdog's check, and have not been heard of."""

    async def is_lost(instance: str) -> bool:
        found = await look_up(caller.durable, instance)
        return found.updated_at <= queued_by and await _is_silent(caller, found)

    live = [instance for instance, is_live in (await instances(caller.durable, _PREFIX)).items() if is_live]
    if suspects := [instance for instance in live if await is_lost(instance)]:
        await asyncio.sleep(watchdog.grace_seconds(caller.settings))  # it may have just got its slot, or just ended
        for instance in suspects:
            if await is_lost(instance):
                await terminate(caller, instance, _LOST, name=estimate.NAME, wait=False)


async def _is_silent(caller: Caller, found: Orchestration) -> bool:
    if found.state != "Running" or found.updated_at > time.time() - slots.silence_seconds(caller.settings):
        return False
    return all(lease.nonce != slots.NO_RUN for lease in await asyncio.to_thread(slots.leases, caller.settings))


def _instance(estimate_id: str) -> str:
    """No run's id has a dot, so a dry run can never take the place of a run's orchestration."""
    return _PREFIX + estimate_id[:90]


def _view(estimate_id: str, found: Orchestration) -> DryRun:
    reply = found.output if found.state == "Completed" else {}
    error = reply.get("error")
    if not found.live and found.state != "Completed":
        error = Failure(code="gave_up", message=str(found.output).partition("\n")[0])
    return DryRun(
        id=estimate_id,
        status="running" if found.live else "failed" if error else "completed",
        estimate=reply.get("estimate"),
        error=error,
        printed=reply.get("printed") or "",
    )
