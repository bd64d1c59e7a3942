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
from steptrain.errors import ConflictError, DamagedError, NotFoundError, UnavailableError
from steptrain.executors.remote import supervision
from steptrain.runs import catalog, heartbeat, lifecycle
from steptrain.runs.catalog import RunRecord
from steptrain.runs.lifecycle import Failure, State, Transition
from steptrain.runs.records import RunFolder, in_parallel
from steptrain.search import trial_runs
from steptrain.settings import Settings
from steptrain.steps.generations import first_plan
from steptrain.steps.payloads import RunRef
from steptrain.views.runs import RunView, Waiting, view_with_beat
from triggers import other_hosts, waiting, watchdog
from triggers.hub import TERMINATION_SECONDS, Caller, HubError, Orchestration, exists, look_up, start, terminate
from triggers.web import in_own_thread

# The reason that marks our own terminations, which do not cancel the run. Task hubs store it, so never reword it.
REPLACED = "steptrain: replaced by a newer generation"
_ON_ANOTHER_HOST = "The run is left to another host, which is at work on this store. To train it here, resume it."
_LOST_END = "The trial is not training: its search is completed, and the record of its own end is lost."
_START_RETRY_SECONDS = 0.5

_trials_asked: dict[str, float] = {}
"""By a search's nonce: until when its trials need not be asked again what they wait for."""


async def check_id_is_free(request: Caller, run_id: str) -> None:
    if (await look_up(request.durable, run_id)).foreign:
        raise ConflictError(f"another orchestration is running under the id {run_id}", field="id")


async def reconcile(
    request: Caller, record: RunRecord, *, starting: bool = False, at_work: int | None = None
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
    request: Caller, record: RunRecord, starting: bool, at_work: int | None
) -> tuple[Transition, Orchestration]:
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
        if ours and found.state == "Terminated" and found.output != REPLACED:
            await _end(request, record, transition, "cancelled", cause="cancel")
            await stop_jobs(request, record, spare_working=True)
        elif ours and found.state == "Failed":
            message = str(found.output).removeprefix(f"Orchestrator function '{found.name}' failed: ")
            error = Failure(code="gave_up", message=message)
            try:
                await _end(request, record, transition, "failed", error=error)
            except UnavailableError:  # a store that is full can still be read, and this may be why it failed
                return transition.then("failed", error=error), found
        elif not starting and not ours and await other_hosts.is_one_at_work(request):
            if other_hosts.is_recent(transition.at):
                return transition, Orchestration()
            return transition, Orchestration(warning=_ON_ANOTHER_HOST, is_on_another_host=True)
        elif time.monotonic() > deadline:
            why = f" ({refusal})" if refusal else ""
            raise HubError(f"run {record.id} is saved, but its orchestration has not started{why}. Ask again")
        elif found.live:
            await terminate(request, record.id, REPLACED)
        else:
            # Starting a search again ends its trials, so make sure that it is gone.
            if record.spec.search is not None and found.state is None and await exists(request.durable, record.id):
                await asyncio.sleep(_START_RETRY_SECONDS)
                continue
            if (refusal := await start_orchestration(request, record, transition)) is None:
                break
            await asyncio.sleep(_START_RETRY_SECONDS)
    return transition, Orchestration()


async def start_orchestration(request: Caller, record: RunRecord, transition: Transition) -> str | None:
    """Start the orchestration of the transition's generation, or return why the hub refused."""
    name = training.NAME if record.spec.search is None else search.NAME
    ref = RunRef(id=record.id, nonce=record.nonce, generation=transition.generation)
    plan = await asyncio.to_thread(first_plan, RunFolder(request.store, record.nonce), transition, ref)
    await terminate_trials(request, record, REPLACED)  # or the new orchestration could not start them
    refusal = await start(request, name, record.id, plan)
    if refusal is None:
        await watchdog.cover_new_orchestration(request)
    return refusal


async def _transition(request: Caller, record: RunRecord, at_work: int | None = None) -> Transition:
    return (await asyncio.to_thread(verbs.open_run, request.settings, record, at_work))[1]


async def _end(request: Caller, record: RunRecord, running: Transition, state: State, **details: object) -> None:
    await asyncio.to_thread(lifecycle.end, RunFolder(request.store, record.nonce), running.generation, state, **details)
    if record.spec.search is not None:
        await asyncio.to_thread(trial_runs.settle_trials, request.store, record)


async def terminate_trials(request: Caller, record: RunRecord, reason: str) -> None:
    if record.spec.search is not None:
        trials = await asyncio.to_thread(trial_runs.open_trials, request.store, record)
        found = await asyncio.gather(*(look_up(request.durable, trial.id) for trial in trials))
        ours = [trial for trial, each in zip(trials, found, strict=True) if each.is_of(trial.folder.nonce)]
        await asyncio.gather(*(terminate(request, trial.id, reason) for trial in ours))


async def terminate_run(request: Caller, record: RunRecord, reason: str) -> None:
    await terminate(request, record.id, reason)
    await terminate_trials(request, record, reason)


async def wait_until_stopped(request: Caller, record: RunRecord, *, spare_working: bool = False) -> None:
    """Wait for the steps of a run or of its trials to commit, then stop their remote jobs."""
    if record.spec.search is not None:
        await asyncio.to_thread(trial_runs.settle_trials, request.store, record)
    for run in await asyncio.to_thread(trial_runs.working_folders, request.store, record):
        await in_own_thread(heartbeat.wait_for_step, run)
    await stop_jobs(request, record, spare_working=spare_working)


async def stop_jobs(request: Caller, record: RunRecord, *, spare_working: bool) -> None:
    """Stop remote jobs, since a queued one does not watch the store. A running one may be spared, to commit."""
    stop = functools.partial(supervision.stop_jobs, request.settings, spare_working=spare_working)
    folders = await asyncio.to_thread(trial_runs.working_folders, request.store, record)
    await in_own_thread(in_parallel, stop, folders)


async def reconciled_view(request: Caller, record: RunRecord, *, starting: bool = False) -> RunView:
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
    if found.retrying:  # from the orchestration, since a store that is full cannot record it
        view = view.model_copy(update={"warnings": [*view.warnings, f"Trying again after a failure: {found.retrying}"]})
    if found.live:
        await watchdog.confirm_scheduled(request)
    if at_work == transition.generation and not found.retrying:  # it is in a step, or between two
        return view
    with contextlib.suppress(HubError):
        return view.model_copy(update={"waiting": await _waiting(request, record, transition, found)})
    return view


async def _waiting(request: Caller, record: RunRecord, transition: Transition, found: Orchestration) -> Waiting | None:
    """Say what the run waits for. If that has taken too long, have a watchdog see whether its step is lost."""
    if record.search is not None:
        found = await look_up(request.durable, record.id)
    wait = await waiting.find_wait(request, record, transition, found)
    waits = [wait] if wait else []
    if record.spec.search is not None and _is_time_to_ask_trials(request.settings, record):
        waits += await waiting.waits_of_trials(request, record)
    is_overdue = any(each.is_overdue(request.settings) for each in waits)
    if is_overdue and (found.live or (record.search and (await look_up(request.durable, record.search)).live)):
        await watchdog.check_now(request)
    return wait.shown() if wait else None


def _is_time_to_ask_trials(settings: Settings, search: RunRecord) -> bool:
    """Not at every poll, since it takes several calls for each trial."""
    now = time.monotonic()
    for nonce, until in list(_trials_asked.items()):
        if until < now:
            del _trials_asked[nonce]
    if search.nonce in _trials_asked:
        return False
    _trials_asked[search.nonce] = now + watchdog.grace_seconds(settings)
    return True
