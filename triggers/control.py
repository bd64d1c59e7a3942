"""Run control. Each verb writes the store itself, never through an activity that might queue behind a step."""

import asyncio
import contextlib
from typing import Any, Literal

import azure.durable_functions as df
from pydantic import Field

from steptrain.control import verbs
from steptrain.errors import ConflictError, DamagedError, NotFoundError
from steptrain.runs import catalog, heartbeat
from steptrain.runs.catalog import RunRecord, check_run_id
from steptrain.runs.records import RunFolder
from steptrain.search import trial_runs
from steptrain.spec.validation import Count, Strict
from triggers.reconcile import (
    check_id_is_free,
    look_up,
    reconcile,
    reconciled_view,
    stop_jobs,
    terminate,
    terminate_trials,
)
from triggers.web import AnyRun, Call, Deleted, NewId, route

blueprint = df.Blueprint()

_PURGES_AT_ONCE = 50


class PauseBody(Strict):
    cause: Literal["pause", "interrupt"] = "pause"


class ResumeBody(Strict):
    spec: dict[str, Any] = Field(default={}, description="Part of a spec, merged into the run's own.")


class ExtendBody(ResumeBody):
    epochs: Count


class ForkBody(ResumeBody):
    checkpoint: str = Field(default="latest", description="`latest`, `best` or a checkpoint's id.")


@route(blueprint, "POST", "runs/{id}/pause")
async def pause_run(call: Call, body: PauseBody) -> AnyRun:
    """Pause a run at its next batch"""
    record = await _reconciled(call, "paused")
    await asyncio.to_thread(verbs.pause, call.settings, record, body.cause)
    await _step_has_stopped(call, record, spare_working=True)
    return await reconciled_view(call, record)


@route(blueprint, "POST", "runs/{id}/resume")
async def resume_run(call: Call, body: ResumeBody) -> AnyRun:
    """Resume a run, perhaps with changes to its spec"""
    record = await _reconciled(call, "resumed")
    await asyncio.to_thread(verbs.resume, call.settings, record, body.spec)
    _, orchestration = await reconcile(call, record)
    if orchestration.state == "Suspended":
        with contextlib.suppress(Exception):  # resumed by someone else meanwhile
            await call.durable.resume(record.id, "resumed")
    return await reconciled_view(call, record)


@route(blueprint, "POST", "runs/{id}/extend")
async def extend_run(call: Call, body: ExtendBody) -> AnyRun:
    """Train a run on, to a new total of epochs"""
    record = await _reconciled(call, "extended")
    if record.spec.search is not None:
        raise ConflictError(f"run {record.id} is a search, which cannot be extended. Fork it to train its winner on")
    await asyncio.to_thread(verbs.resume, call.settings, record, body.spec, body.epochs)
    return await reconciled_view(call, record)


@route(blueprint, "POST", "runs/{id}/fork", status=201)
async def fork_run(call: Call, query: NewId, body: ForkBody) -> AnyRun:
    """Start a new run from a checkpoint of this one"""
    run_id, source = query.id, await call.subject()
    await check_id_is_free(call, run_id)
    record = await asyncio.to_thread(
        verbs.fork, call.settings, source, body.checkpoint, body.spec, run_id, call.owner()
    )
    return await reconciled_view(call, record)


@route(blueprint, "POST", "runs/{id}/cancel")
async def cancel_run(call: Call) -> AnyRun:
    """Cancel a run"""
    record = await call.record()
    trial_runs.refuse_for_a_trial(record, "cancelled")
    await asyncio.to_thread(verbs.cancel, call.settings, record)
    await terminate(call, record.id, "cancelled")
    await terminate_trials(call, record, "cancelled")
    await _step_has_stopped(call, record)
    return await reconciled_view(call, record)


@route(blueprint, "DELETE", "runs/{id}")
async def delete_run(call: Call) -> Deleted:
    """Delete a run with its checkpoints, metrics and logs"""
    run_id, store = check_run_id(call.request.route_params["id"]), call.settings.store
    try:
        record = await call.record()
    except DamagedError:
        await asyncio.to_thread(catalog.release, store, run_id)
        return Deleted(id=run_id)
    if record.search is not None and await asyncio.to_thread(catalog.find, store, record.search) is not None:
        trial_runs.refuse_for_a_trial(record, "deleted")
    await remove_run(call, record)
    return Deleted(id=run_id)


async def remove_run(call: Call, record: RunRecord) -> None:
    with contextlib.suppress(ConflictError, DamagedError, NotFoundError):
        await asyncio.to_thread(verbs.cancel, call.settings, record)
    await terminate(call, record.id, "deleted")
    await terminate_trials(call, record, "deleted")
    with contextlib.suppress(DamagedError):
        await _step_has_stopped(call, record)
    trials = await asyncio.to_thread(trial_runs.all_trials, call.settings.store, record)
    for start in range(0, len(trials), _PURGES_AT_ONCE):
        some = trials[start : start + _PURGES_AT_ONCE]
        await asyncio.gather(*(_purge(call, trial.id, trial.folder.nonce) for trial in some))
        await asyncio.to_thread(trial_runs.remove_trials, some)
    await _purge(call, record.id)
    await asyncio.to_thread(catalog.remove, call.settings.store, record)


async def _purge(call: Call, run_id: str, nonce: str | None = None) -> None:
    found = await look_up(call.durable, run_id)
    if not found.live and (nonce is None or found.is_of(nonce)):
        await call.durable.purge_instance_history(run_id)


async def _reconciled(call: Call, verb: str) -> RunRecord:
    """A verb must see a failure or a termination that so far only the orchestration knows of."""
    record = await call.record()
    trial_runs.refuse_for_a_trial(record, verb)
    await reconcile(call, record)
    return record


async def _step_has_stopped(call: Call, record: RunRecord, *, spare_working: bool = False) -> None:
    store = call.settings.store
    if record.spec.search is not None:
        await asyncio.to_thread(trial_runs.settle_trials, store, record)
        await asyncio.to_thread(trial_runs.wait_for_steps, store, record)
    await asyncio.to_thread(heartbeat.wait_for_step, RunFolder(store, record.nonce))
    await stop_jobs(call, record, spare_working=spare_working)
