"""Starting a run again when Durable has lost its step: on a watchdog's check, or on `resume`.

The new orchestration has the same generation and continues from the store. If the step was not lost after all, it
is a duplicate, which costs compute and changes no bit. A search starts again with all its open trials, since
only its own orchestration can start theirs.
"""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass

from steptrain.control import verbs
from steptrain.errors import DamagedError, NewerFormatError, NotFoundError, UnavailableError
from steptrain.runs import catalog, logs
from steptrain.runs.catalog import RunRecord
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import READERS, RunFolder, timestamp
from steptrain.spec.validation import Strict
from steptrain.steps import slots
from steptrain.views import summaries
from triggers import estimates, hub, waiting, watchdog
from triggers.hub import Caller, Orchestration
from triggers.reconcile import REPLACED, reconcile, start_orchestration, terminate_run
from triggers.waiting import Wait
from triggers.web import in_own_thread

# For this long after a run has ended, a check also sees that its orchestration does.
_AFTERMATH_SECONDS = 3600
_LOOK_SECONDS = 0.25
# How long `resume` waits for a heartbeat or a lease to be renewed.
_HEARD_SECONDS = 7
_LOST = "Durable lost a step, and nothing has been heard of it since {since}. The run is started again."
_RESUMED = "The run was resumed, and no step had been at work since {since}. It is started again."

_log = logging.getLogger(__name__)


class CheckRequest(Strict):
    watchdog: str
    queued_at: float
    resumed: str | None = None
    """The id of a run that was resumed while no slot was free."""
    awaited_until: float
    """From then on the watchdog has another call open, and so cannot end by itself."""


@dataclass(frozen=True)
class _Open:
    """A run whose orchestration is, or should be, live."""

    record: RunRecord
    transition: Transition
    wait: Wait | None
    """The longest, of the run or of one of its trials."""


async def check(caller: Caller, request: CheckRequest) -> None:
    """Restart the runs whose steps were queued before this check, and have not been heard of."""
    if not (await hub.look_up(caller.durable, request.watchdog)).live:  # another check has done its work
        return
    settings, began, at_once = caller.settings, time.time(), asyncio.Semaphore(READERS)
    entries = (await in_own_thread(summaries.read_overview, settings)).values()
    running = {entry.summary.id for entry in entries if entry.summary.status in {"pending", "running"}}
    if running:
        await watchdog.schedule(caller)

    async def examine(run_ids: set[str]) -> list[_Open]:
        async def one(run_id: str) -> _Open | None:
            async with at_once:
                return await _examine(caller, run_id)

        return [run for run in await asyncio.gather(*map(one, sorted(run_ids))) if run]

    def is_lost(run: _Open) -> bool:
        if run.wait is None or run.wait.due > request.queued_at - waiting.SLACK_SECONDS:
            return False
        return run.wait.is_overdue(settings) or run.record.id == request.resumed

    recent = timestamp(time.time() - _AFTERMATH_SECONDS)
    open_runs = await examine(running | {entry.summary.id for entry in entries if entry.at > recent})
    if open_runs and not running:
        await watchdog.schedule(caller)
    if suspects := {run.record.id for run in open_runs if is_lost(run)}:
        await asyncio.sleep(watchdog.grace_seconds(settings))  # a step may have got its slot just before this check
        lost = filter(is_lost, await examine(suspects))
        await asyncio.gather(*(_restart(caller, run, _LOST) for run in lost))

    with contextlib.suppress(UnavailableError):  # the next check does this too
        await estimates.end_lost(caller, queued_by=request.queued_at - waiting.SLACK_SECONDS)
        await asyncio.to_thread(slots.clear_abandoned, caller.store)
        await watchdog.retire_others(caller, request.watchdog, due_by=began)
    if time.time() > request.awaited_until:
        await watchdog.retire(caller, request.watchdog)


async def restart_if_idle(caller: Caller, record: RunRecord) -> None:
    """What `resume` does for a run that is running already. It may look for some seconds, to see if a step is alive."""
    began = time.time()
    while True:
        transition, found = await reconcile(caller, record, starting=True)
        signs = await asyncio.to_thread(waiting.read_signs, caller.settings, record)
        if transition.state != "running" or not found.live or signs.in_this_process or signs.heard_at > began:
            return None
        if not signs.at_work or signs.heard_at < time.time() - _HEARD_SECONDS:
            wait = await waiting.explain(caller, record, transition, found, signs)
            if wait.reason == "job" or wait.since > began or found.state == "Suspended":
                return None
            if wait.reason == "slot":  # it keeps its place. But another instance may have a free slot
                return await watchdog.check_now(caller, resumed=record)
            if wait.reason == "retry" or wait.since < time.time() - waiting.SLACK_SECONDS:
                return await _restart(caller, _Open(record, transition, wait), _RESUMED)
        await asyncio.sleep(_LOOK_SECONDS)


async def _examine(caller: Caller, run_id: str) -> _Open | None:
    with contextlib.suppress(NotFoundError, DamagedError, NewerFormatError):
        record = await asyncio.to_thread(catalog.get, caller.store, run_id)
        transition, found = await reconcile(caller, record)
        if transition.state not in {"running", "restarting"}:
            found = await hub.look_up(caller.durable, run_id)
        if _is_active(found, record):
            own = await waiting.find_wait(caller, record, transition, found)
            waits = filter(None, [own, *await waiting.waits_of_trials(caller, record)])
            return _Open(record, transition, min(waits, key=lambda wait: wait.due, default=None))
    return None


def _is_active(found: Orchestration, record: RunRecord) -> bool:
    return found.live and found.is_of(record.nonce) and found.state != "Suspended"


async def _restart(caller: Caller, run: _Open, message: str) -> None:
    assert run.wait is not None
    record, folder = run.record, RunFolder(caller.store, run.record.nonce)
    message = message.format(since=f"{timestamp(run.wait.since)[:19].replace('T', ' ')} UTC")
    with contextlib.suppress(NotFoundError):  # deleted meanwhile
        if run.transition.state == "running":
            await asyncio.to_thread(_note, folder, record.id, message)
        await terminate_run(caller, record, REPLACED)
        transition = (await asyncio.to_thread(verbs.open_run, caller.settings, record))[1]
        if transition.state in {"completed", "failed", "paused"}:  # so that Durable's own status shows how it ended
            await start_orchestration(caller, record, transition)
        await reconcile(caller, record, starting=True)


def _note(run: RunFolder, run_id: str, message: str) -> None:
    with contextlib.suppress(UnavailableError):  # a full store must not keep the run from failing with that cause
        if logs.first_mentions(run, [message]):  # two checks may find the same loss
            _log.warning("Run %s: %s", run_id, message)
            logs.write(run, [logs.line("warning", message)])
            logs.write_event(run, logs.new_event("retry", message))
