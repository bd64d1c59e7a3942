"""Whether another host is at work on this store: one with a task hub of its own.

The store does not say whose a run is. So a run that shows life, and has no orchestration in this hub, is another
host's. All runs are asked, since one that waits in that host's queue shows no life of its own.
"""

import asyncio
import contextlib
import time
from datetime import datetime

from orchestrators.training import MAX_BACKOFF_SECONDS
from steptrain.control import verbs
from steptrain.errors import DamagedError, NewerFormatError, NotFoundError
from steptrain.runs import catalog, heartbeat, logs
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import RunFolder, in_parallel, timestamp
from steptrain.search import trial_runs
from steptrain.settings import Settings
from steptrain.steps import slots, tickets
from steptrain.steps.payloads import RunRef
from steptrain.store import Store
from steptrain.views import summaries
from triggers import hub
from triggers.hub import Caller
from triggers.web import in_own_thread

# A host that has given no sign for this long is taken to be gone.
_SILENCE_SECONDS = 30
# Covers the moment between a run that is taken over or deleted, and the lease of that host's next step.
_REMEMBERED_SECONDS = 5

_seen_at: dict[Store, float] = {}


async def is_one_at_work(caller: Caller) -> bool:
    if caller.other_host is None:  # once for all the runs of a list
        caller.other_host = asyncio.ensure_future(_remembered_or_asked(caller))
    return await caller.other_host


def is_recent(at: str) -> bool:
    return at > timestamp(time.time() - _SILENCE_SECONDS)


async def _remembered_or_asked(caller: Caller) -> bool:
    if caller.store in _seen_at and time.monotonic() < _seen_at[caller.store] + _REMEMBERED_SECONDS:
        return True
    if found := await _ask(caller):
        _seen_at[caller.store] = time.monotonic()
    return found


async def _ask(caller: Caller) -> bool:
    leases = await asyncio.to_thread(slots.leases, caller.settings)
    leased = {lease.nonce for lease in leases if not lease.in_this_process}
    for ref in await in_own_thread(_runs_that_show_life, caller.settings, leased):
        if (await hub.look_up(caller.durable, ref.id)).run != ref.to_json():
            return True
    return slots.NO_RUN in leased and not await hub.has_work_outside_runs(caller.durable)


def _runs_that_show_life(settings: Settings, leased: set[str]) -> list[RunRef]:
    def if_alive(run_id: str) -> RunRef | None:
        with contextlib.suppress(NotFoundError, DamagedError, NewerFormatError):
            record = catalog.get(settings.store, run_id)
            transition = verbs.open_run(settings, record)[1]
            folders = trial_runs.working_folders(settings.store, record)
            since = time.time() - _SILENCE_SECONDS
            if any(run.nonce in leased or _next_sign_due(run, transition) > since for run in folders):
                return RunRef(id=run_id, nonce=record.nonce, generation=transition.generation)
        return None

    entries = summaries.read_overview(settings).values()
    ids = [entry.summary.id for entry in entries if entry.live or is_recent(entry.at)]
    return [ref for ref in in_parallel(if_alive, ids) if ref]


def _next_sign_due(run: RunFolder, transition: Transition) -> float:
    """The time of its last sign of life, or the end of a wait in which it gives none."""
    beat = heartbeat.read(run)
    times = [beat.at if beat else 0]
    if transition.state != "running":
        return times[0]
    times.append(datetime.fromisoformat(transition.at).timestamp())
    if retry := logs.newest_retry(run):
        times.append(datetime.fromisoformat(retry.at).timestamp() + MAX_BACKOFF_SECONDS)
    for ticket in tickets.open_tickets(run) if transition.spec.resources.is_remote else ():
        if report := tickets.read_report(run, ticket.key):
            times.append(max(times[0], report.started_at) + tickets.MAX_POLL_SECONDS)
        else:
            times.append(ticket.created_at + transition.spec.limits.queue_seconds)
    return max(times)
