"""Making the orchestration agree with the store. Every route that starts or shows a run goes through here.

It is idempotent, and any number may run at once, so a crash between writing the store and starting the
orchestration is repaired by the next request that touches the run.
"""

import asyncio
import contextlib
import functools
import time

from orchestrators import search, training
from steptrain.control import verbs
from steptrain.errors import ConflictError, DamagedError, NewerFormatError, NotFoundError, UnavailableError
from steptrain.executors.remote import supervision
from steptrain.runs import catalog, heartbeat, lifecycle
from steptrain.runs.catalog import RunRecord
from steptrain.runs.lifecycle import Failure, State, Transition
from steptrain.runs.records import RunFolder, in_parallel, timestamp
from steptrain.search import trial_runs
from steptrain.settings import Settings
from steptrain.steps.generations import first_plan
from steptrain.steps.payloads import RunRef
from steptrain.views import summaries
from steptrain.views.runs import RunView, view_with_beat
from triggers.hub import TERMINATION_SECONDS, HubError, Orchestration, exists, look_up, start, terminate
from triggers.web import ApiRequest, in_own_thread

# The reason that marks our own terminations, which do not cancel the run. Task hubs store it, so never reword it.
_REPLACED = "steptrain: replaced by a newer generation"
# A host that has not touched its runs for this long is taken to be gone. It covers the start of a step process.
_OTHER_HOST_SECONDS = 30
_ON_ANOTHER_HOST = "The run is left to another host, which is at work on this store. To train it here, resume it."
_LOST_END = "The trial is not training: its search is completed, and the record of its own end is lost."
_START_RETRY_SECONDS = 0.5


async def check_id_is_free(request: ApiRequest, run_id: str) -> None:
    if (await look_up(request.durable, run_id)).foreign:
        raise ConflictError(f"another orchestration is running under the id {run_id}", field="id")


async def reconcile(
    request: ApiRequest, record: RunRecord, *, starting: bool = False, at_work: int | None = None
) -> tuple[Transition, Orchestration]:
    """Start an orchestration if the run should be running and has none, and record how one ended.

    Unless the request is `starting` the run, it leaves the run to another host that is at work, and does without a
    task hub that is down. `at_work` is the generation that the run's heartbeat vouches for.
    """
    if record.search is not None:  # a trial's orchestration is its search's to start
        warning = None
        with contextlib.suppress(NotFoundError, DamagedError):
            of_search, _ = await reconcile(request, await asyncio.to_thread(catalog.get, request.store, record.search))
            warning = _LOST_END if of_search.state == "completed" else None
        return await _transition(request, record, at_work), Orchestration(warning=warning)
    try:
        return await _reconcile(request, record, starting, at_work)
    except HubError as error:
        if starting:
            raise
        return await _transition(request, record), Orchestration(warning=f"{error.message}.")


async def _reconcile(
    request: ApiRequest, record: RunRecord, starting: bool, at_work: int | None
) -> tuple[Transition, Orchestration]:
    name = training.NAME if record.spec.search is None else search.NAME
    run, deadline, refusal = RunFolder(request.store, record.nonce), time.monotonic() + TERMINATION_SECONDS, None
    while (transition := await _transition(request, record, at_work)).state in {"running", "restarting"}:
        if transition.state == "restarting":
            if await asyncio.to_thread(heartbeat.is_working, run):
                break
            await asyncio.to_thread(verbs.begin_generation, run, transition)
            continue
        found = await look_up(request.durable, record.id)
        ref = RunRef(id=record.id, nonce=record.nonce, generation=transition.generation)
        ours = found.run == ref.to_json()
        if found.foreign or (ours and found.live):
            return transition, found if ours else Orchestration()
        at_work = None  # nothing is started or ended on a heartbeat's word
        if (await _transition(request, record)).number != transition.number:  # so `found` may be of a later generation
            continue
        if ours and found.state == "Terminated" and found.output != _REPLACED:
            await _end(request, record, transition, "cancelled", cause="cancel")
            await stop_jobs(request, record, spare_working=True)
        elif ours and found.state == "Failed":
            message = str(found.output).removeprefix(f"Orchestrator function '{name}' failed: ")
            error = Failure(code="gave_up", message=message)
            try:
                await _end(request, record, transition, "failed", error=error)
            except UnavailableError:  # a store that is full can still be read, and this may be why it failed
                return transition.then("failed", error=error), found
        elif not starting and not ours and await _another_host_is_at_work(request):
            return transition, Orchestration(warning=None if _is_recent(transition.at) else _ON_ANOTHER_HOST)
        elif time.monotonic() > deadline:
            why = f" ({refusal})" if refusal else ""
            raise HubError(f"run {record.id} is saved, but its orchestration has not started{why}. Ask again")
        elif found.live:
            await terminate(request, record.id, _REPLACED)
        else:
            # Starting a search again ends its trials, so make sure that it is gone.
            if record.spec.search is not None and found.state is None and await exists(request.durable, record.id):
                await asyncio.sleep(_START_RETRY_SECONDS)
                continue
            plan = await asyncio.to_thread(first_plan, run, transition, ref)
            await terminate_trials(request, record, _REPLACED)  # or the new orchestration could not start them
            if (refusal := await start(request, name, record.id, plan)) is None:
                break
            await asyncio.sleep(_START_RETRY_SECONDS)
    return transition, Orchestration()


async def _transition(request: ApiRequest, record: RunRecord, at_work: int | None = None) -> Transition:
    return (await asyncio.to_thread(verbs.open_run, request.settings, record, at_work))[1]


async def _end(request: ApiRequest, record: RunRecord, running: Transition, state: State, **details: object) -> None:
    await asyncio.to_thread(lifecycle.end, RunFolder(request.store, record.nonce), running.generation, state, **details)
    if record.spec.search is not None:
        await asyncio.to_thread(trial_runs.settle_trials, request.store, record)


async def _another_host_is_at_work(request: ApiRequest) -> bool:
    """True if some run has just been started or trained, and not by this task hub.

    It asks about all runs, since one that waits in the other host's queue shows no life of its own.
    """

    async def ask() -> bool:
        for ref in await in_own_thread(_recently_at_work, request.settings):
            if (await look_up(request.durable, ref.id)).run != ref.to_json():
                return True
        return False

    if request.other_host is None:  # once for all the runs of a list
        request.other_host = asyncio.ensure_future(ask())
    return await request.other_host


def _recently_at_work(settings: Settings) -> list[RunRef]:
    def if_recent(run_id: str) -> RunRef | None:
        with contextlib.suppress(NotFoundError, DamagedError, NewerFormatError):
            record = catalog.get(settings.store, run_id)
            transition = verbs.open_run(settings, record)[1]
            beats = map(heartbeat.read, trial_runs.working_folders(settings.store, record))
            has_trained = any(beat and beat.at > time.time() - _OTHER_HOST_SECONDS for beat in beats)
            if has_trained or (transition.state == "running" and _is_recent(transition.at)):
                return RunRef(id=run_id, nonce=record.nonce, generation=transition.generation)
        return None

    entries = summaries.read_overview(settings).values()
    ids = [entry.summary.id for entry in entries if entry.live or _is_recent(entry.at)]
    return [ref for ref in in_parallel(if_recent, ids) if ref]


def _is_recent(at: str) -> bool:
    return at > timestamp(time.time() - _OTHER_HOST_SECONDS)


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
        await in_own_thread(heartbeat.wait_for_step, run)
    await stop_jobs(request, record, spare_working=spare_working)


async def stop_jobs(request: ApiRequest, record: RunRecord, *, spare_working: bool) -> None:
    """Stop remote jobs, since a queued one does not watch the store. A running one may be spared, to commit."""
    stop = functools.partial(supervision.stop_jobs, request.settings, spare_working=spare_working)
    folders = await asyncio.to_thread(trial_runs.working_folders, request.store, record)
    await in_own_thread(in_parallel, stop, folders)


async def reconciled_view(request: ApiRequest, record: RunRecord, *, starting: bool = False) -> RunView:
    run = RunFolder(request.store, record.nonce)
    beat = await asyncio.to_thread(heartbeat.read, run)
    at_work = beat.generation_at_work if beat else None
    transition, found = await reconcile(request, record, starting=starting, at_work=at_work)
    if beat is not None and beat.working and transition.state != "running":  # its step may have ended since
        beat = await asyncio.to_thread(heartbeat.read, run)
    view = await asyncio.to_thread(view_with_beat, request.settings, record, transition, beat)
    if transition.state != "running":
        return view
    if found.warning:
        return view.model_copy(update={"warnings": [*view.warnings, found.warning]})
    if found.state == "Suspended":
        return view.model_copy(update={"status": "paused"})
    if isinstance(found.custom_status, dict) and (problem := found.custom_status.get("retrying")):
        # From the orchestration, since a store that is full cannot record it.
        return view.model_copy(update={"warnings": [*view.warnings, f"Trying again after a failure: {problem}"]})
    return view
