"""Making the orchestration agree with the store. Every route that starts or shows a run goes through here.

It is idempotent, and any number may run at once, so a crash between writing the store and starting the
orchestration is repaired by the next request that touches the run.
"""

import asyncio
import contextlib
import functools
import json
import time
from dataclasses import dataclass
from typing import Any

import azure.durable_functions as df

from orchestrators import search, training
from steptrain.control import verbs
from steptrain.errors import ConflictError, NotFoundError, UnavailableError
from steptrain.executors.remote import supervision
from steptrain.runs import catalog, heartbeat, lifecycle
from steptrain.runs.catalog import RunRecord
from steptrain.runs.lifecycle import Failure, Transition
from steptrain.runs.records import in_parallel
from steptrain.search import trial_runs
from steptrain.steps.generations import first_plan
from steptrain.steps.payloads import RunRef
from steptrain.views.runs import RunView, run_view
from triggers.web import ApiRequest

# The reason that marks our own terminations, which do not cancel the run. Task hubs store it, so never reword it.
_REPLACED = "steptrain: replaced by a newer generation"
_LIVE = {"Pending", "Running", "ContinuedAsNew", "Suspended"}
# On Azure a termination is a queued message, so it takes a polling interval or two.
_TERMINATION_SECONDS = 30


@dataclass(frozen=True)
class Orchestration:
    state: str | None = None
    name: str | None = None
    run: Any = None
    output: Any = None
    custom_status: Any = None

    @property
    def live(self) -> bool:
        return self.state in _LIVE

    def is_of(self, nonce: str) -> bool:
        return isinstance(self.run, dict) and self.run.get("nonce") == nonce

    @property
    def foreign(self) -> bool:
        return self.live and self.name not in (training.NAME, search.NAME)


async def look_up(durable: df.DurableOrchestrationClient, run_id: str) -> Orchestration:
    status = await durable.get_status(run_id, show_input=True)
    if not status or status.runtime_status is None:
        return Orchestration()
    plan = status.input_
    with contextlib.suppress(ValueError):  # the SDK encodes a start's input twice, and continue_as_new's once
        plan = json.loads(plan) if isinstance(plan, str) else plan
    run = plan.get("run") if isinstance(plan, dict) else None
    return Orchestration(status.runtime_status.value, status.name, run, status.output, status.custom_status)


async def check_id_is_free(request: ApiRequest, run_id: str) -> None:
    if (await look_up(request.durable, run_id)).foreign:
        raise ConflictError(f"another orchestration is running under the id {run_id}", field="id")


async def reconcile(request: ApiRequest, record: RunRecord) -> tuple[Transition, Orchestration]:
    """Start an orchestration if the run should be running and has none, and record how one ended."""
    if record.search is not None:  # a trial's orchestration is its search's to start
        with contextlib.suppress(NotFoundError):
            await reconcile(request, await asyncio.to_thread(catalog.get, request.store, record.search))
        return (await asyncio.to_thread(verbs.open_run, request.settings, record))[1], Orchestration()
    transition, found = await _reconcile(request, record)
    if record.spec.search is not None and transition.state not in {"running", "completed"}:
        with contextlib.suppress(UnavailableError):  # a store that is full can still be read
            await asyncio.to_thread(trial_runs.settle_trials, request.store, record)
    return transition, found


async def _reconcile(request: ApiRequest, record: RunRecord) -> tuple[Transition, Orchestration]:
    name = training.NAME if record.spec.search is None else search.NAME
    deadline = time.monotonic() + _TERMINATION_SECONDS
    while True:
        # In this order, the orchestration is never of a later generation than the transition.
        found = await look_up(request.durable, record.id)
        run, transition = await asyncio.to_thread(verbs.open_run, request.settings, record)
        ref = RunRef(id=record.id, nonce=record.nonce, generation=transition.generation)
        ours = found.run == ref.to_json()
        if transition.state == "restarting" and not await asyncio.to_thread(heartbeat.is_working, run):
            await asyncio.to_thread(verbs.begin_generation, run, transition)
            continue
        if transition.state != "running" or found.foreign or (ours and found.live):
            return transition, found if ours else Orchestration()
        if ours and found.state == "Terminated" and found.output != _REPLACED:
            await asyncio.to_thread(lifecycle.end, run, transition.generation, "cancelled", cause="cancel")
            await stop_jobs(request, record, spare_working=True)
        elif ours and found.state == "Failed":
            message = str(found.output).removeprefix(f"Orchestrator function '{name}' failed: ")
            error = Failure(code="gave_up", message=message)
            try:
                await asyncio.to_thread(lifecycle.end, run, transition.generation, "failed", error=error)
            except UnavailableError:  # a store that is full can still be read, and this may be why it failed
                return transition.then("failed", error=error), found
        elif time.monotonic() > deadline:
            raise UnavailableError(f"run {record.id} is saved, but its orchestration has not started. Ask again")
        elif found.live:
            await terminate(request, record.id, _REPLACED)
        else:
            plan = await asyncio.to_thread(first_plan, run, transition, ref)
            await terminate_trials(request, record, _REPLACED)  # or the new orchestration could not start them
            try:
                await request.durable.start_new(name, record.id, plan)
            except Exception:  # the SDK has no type for "it exists already", so look again
                await asyncio.sleep(0.2)
            else:
                return transition, Orchestration()


async def terminate(request: ApiRequest, run_id: str, reason: str) -> None:
    """Terminate the run's orchestration if it is live, and wait a while for that to take effect."""
    found = await look_up(request.durable, run_id)
    if not found.live or found.foreign:
        return
    with contextlib.suppress(Exception):  # purged meanwhile
        await request.durable.terminate(run_id, reason)
    deadline, pause = time.monotonic() + _TERMINATION_SECONDS, 0.01
    while time.monotonic() < deadline:
        again = await look_up(request.durable, run_id)
        if not again.live or again.run != found.run:
            return
        await asyncio.sleep(pause)
        pause = min(2 * pause, 1)


async def terminate_trials(request: ApiRequest, record: RunRecord, reason: str) -> None:
    if record.spec.search is not None:
        trials = await asyncio.to_thread(trial_runs.open_trials, request.store, record)
        found = await asyncio.gather(*(look_up(request.durable, trial.id) for trial in trials))
        ours = [trial for trial, each in zip(trials, found, strict=True) if each.is_of(trial.folder.nonce)]
        await asyncio.gather(*(terminate(request, trial.id, reason) for trial in ours))


async def terminate_run(request: ApiRequest, record: RunRecord, reason: str) -> None:
    await terminate(request, record.id, reason)
    await terminate_trials(request, record, reason)


async def wait_until_stopped(request: ApiRequest, record: RunRecord, *, spare_working: bool = False) -> None:
    """Wait for the steps of a run or of its trials to commit, then stop their remote jobs."""
    if record.spec.search is not None:
        await asyncio.to_thread(trial_runs.settle_trials, request.store, record)
    for run in await asyncio.to_thread(trial_runs.working_folders, request.store, record):
        await asyncio.to_thread(heartbeat.wait_for_step, run)
    await stop_jobs(request, record, spare_working=spare_working)


async def stop_jobs(request: ApiRequest, record: RunRecord, *, spare_working: bool) -> None:
    """Stop remote jobs, since a queued one does not watch the store. A running one may be spared, to commit."""
    stop = functools.partial(supervision.stop_jobs, request.settings, spare_working=spare_working)
    folders = await asyncio.to_thread(trial_runs.working_folders, request.store, record)
    await asyncio.to_thread(in_parallel, stop, folders)


async def reconciled_view(request: ApiRequest, record: RunRecord) -> RunView:
    transition, found = await reconcile(request, record)
    view = await asyncio.to_thread(run_view, request.settings, record, transition)
    if transition.state != "running":
        return view
    if found.state == "Suspended":
        return view.model_copy(update={"status": "paused"})
    if isinstance(found.custom_status, dict) and (problem := found.custom_status.get("retrying")):
        # From the orchestration, since a store that is full cannot record it.
        return view.model_copy(update={"warnings": [*view.warnings, f"Trying again after a failure: {problem}"]})
    return view
