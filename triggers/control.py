"""Run control. Each verb writes the store itself, never through an activity that might queue behind a step.

A verb reconciles first, to see a failure or a termination that so far only the orchestration knows of.
"""

import asyncio
import contextlib
from typing import Any, Literal

import azure.durable_functions as df
import azure.functions as func
from pydantic import Field

from steptrain.control import repair, verbs
from steptrain.errors import ConflictError, DamagedError, NotFoundError
from steptrain.runs import catalog
from steptrain.runs.catalog import RunRecord, check_run_id
from steptrain.runs.records import in_parallel, timestamp
from steptrain.search import trial_runs
from steptrain.search.trial_runs import TrialRun
from steptrain.spec.fields import Count
from steptrain.spec.validation import Strict
from triggers import hub, recovery, watchdog
from triggers.hub import HubError
from triggers.reconcile import check_id_is_free, reconcile, reconciled_view, terminate_run, wait_until_stopped
from triggers.web import AnyRun, ApiRequest, Deleted, NewId, in_own_thread, json_response, marked_existing, route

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
async def pause_run(request: ApiRequest, record: RunRecord, body: PauseBody) -> AnyRun:
    """Pause a run at its next batch"""
    _refuse_for_a_trial(record, "paused")
    await reconcile(request, record)
    await in_own_thread(verbs.pause, request.settings, record, body.cause)
    await wait_until_stopped(request, record, spare_working=True)
    return await reconciled_view(request, record)


@route(blueprint, "POST", "runs/{id}/resume")
async def resume_run(request: ApiRequest, record: RunRecord, body: ResumeBody) -> AnyRun:
    """Resume a run, perhaps with changes to its spec"""
    _refuse_for_a_trial(record, "resumed")
    before, found = await reconcile(request, record)
    await in_own_thread(verbs.resume, request.settings, record, body.spec, take_over=found.is_on_another_host)
    after, orchestration = await reconcile(request, record, starting=True)
    if orchestration.state == "Suspended":
        await hub.resume(request, record.id)
    elif found.live and after.number == before.number:
        await recovery.restart_if_idle(request, record)
    return await reconciled_view(request, record)


@route(blueprint, "POST", "runs/{id}/extend")
async def extend_run(request: ApiRequest, record: RunRecord, body: ExtendBody) -> AnyRun:
    """Extend a run to a new total of epochs"""
    _refuse_for_a_trial(record, "extended", "Fork it to train on")
    await reconcile(request, record)
    if record.spec.search is not None:
        raise ConflictError(f"run {record.id} is a search, which cannot be extended. Fork it to train its winner on")
    await in_own_thread(verbs.resume, request.settings, record, body.spec, body.epochs)
    return await reconciled_view(request, record, starting=True)


@route(blueprint, "POST", "runs/{id}/fork", status=201, gives=AnyRun)
async def fork_run(request: ApiRequest, record: RunRecord, query: NewId, body: ForkBody) -> func.HttpResponse:
    """Start a new run from a checkpoint of this one

    Repeating the request gives the same run, with `"existed": true`. Any other use of its id is answered with 409.
    """
    source, settings = await asyncio.to_thread(trial_runs.winner_of, request.store, record), request.settings
    await check_id_is_free(request, query.id)
    asked_at = timestamp()
    fork = await in_own_thread(verbs.fork, settings, source, body.checkpoint, body.spec, query.id, request.owner)
    view = (await reconciled_view(request, fork, starting=True)).model_dump(mode="json")
    return (marked_existing if fork.created_at < asked_at else json_response)(view, 201)


@route(blueprint, "POST", "runs/{id}/cancel")
async def cancel_run(request: ApiRequest, record: RunRecord) -> AnyRun:
    """Cancel a run"""
    _refuse_for_a_trial(record, "cancelled")
    await asyncio.to_thread(verbs.cancel, request.settings, record)
    with contextlib.suppress(HubError):  # its steps read the cancel from the store
        await terminate_run(request, record, "cancelled")
    await wait_until_stopped(request, record)
    return await reconciled_view(request, record)


@route(blueprint, "DELETE", "runs/{id}")
async def delete_run(request: ApiRequest) -> Deleted:
    """Delete a run with its checkpoints, metrics and logs"""
    run_id, store = check_run_id(request.path["id"]), request.store
    try:
        record = await asyncio.to_thread(catalog.get, store, run_id)
    except DamagedError:  # nothing but the damaged claim is left
        await asyncio.to_thread(catalog.release, store, run_id)
        return Deleted(id=run_id)
    if record.search is not None and await asyncio.to_thread(catalog.find, store, record.search) is not None:
        _refuse_for_a_trial(record, "deleted")
    await remove_run(request, record)
    await watchdog.remove_if_no_run_is_left(request)
    return Deleted(id=run_id)


async def remove_run(request: ApiRequest, record: RunRecord) -> None:
    with contextlib.suppress(ConflictError, DamagedError, NotFoundError):
        await asyncio.to_thread(verbs.cancel, request.settings, record)
    await terminate_run(request, record, "deleted")
    with contextlib.suppress(DamagedError):
        await wait_until_stopped(request, record)
    trials = await asyncio.to_thread(trial_runs.all_trials, request.store, record)
    for start in range(0, len(trials), _PURGES_AT_ONCE):
        some = trials[start : start + _PURGES_AT_ONCE]
        await asyncio.gather(*(hub.purge(request, trial.id, trial.folder.nonce) for trial in some))
        await in_own_thread(in_parallel, TrialRun.remove, some)
    await hub.purge(request, record.id)
    await in_own_thread(repair.rename_namesakes, request.store, record)
    await in_own_thread(catalog.remove, request.store, record)


def _refuse_for_a_trial(record: RunRecord, verb: str, remedy: str = "Do that to the search, or fork the trial") -> None:
    if record.search is not None:
        raise ConflictError(f"run {record.id} cannot be {verb}: it is a trial of the search {record.search}. {remedy}")
