"""Whether a run has a step at work, and if not, what it waits for and since when.

A search is at work while any of its trials is.
"""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from orchestrators.training import backoff_seconds
from steptrain.errors import DamagedError, NotFoundError
from steptrain.runs import catalog, heartbeat, lifecycle
from steptrain.runs.catalog import RunRecord
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import RunFolder, in_parallel, timestamp
from steptrain.search import trial_runs
from steptrain.search.trial_runs import TrialRun
from steptrain.settings import Settings
from steptrain.steps import slots, tickets
from steptrain.views.runs import Waiting
from triggers.hub import Caller, Orchestration, look_up

Reason = Literal["slot", "retry", "job", "unknown"]

# The hub gives whole seconds, and its queues are polled.
SLACK_SECONDS = 4
_MESSAGES = {
    "slot": "Waiting for a free slot.",
    "retry": "Waiting to try again after a failure.",
    "job": "Waiting for its remote job.",
    "unknown": "Waiting for a step to start. Nothing is known to hold it up.",
}


@dataclass(frozen=True)
class Signs:
    """What the store shows of the steps of a run, or of a search and its open trials."""

    folders: dict[str, RunFolder]
    """By the id of each one's orchestration."""
    heard_at: float
    at_work: bool
    """A heartbeat or a lease says so. Its writer may have been killed since."""
    in_this_process: bool = False
    slots_taken: bool = False


@dataclass(frozen=True)
class Wait:
    reason: Reason
    since: float
    due: float
    """By when its next activity should have been queued."""

    def is_overdue(self, settings: Settings) -> bool:
        return time.time() > self.due + slots.silence_seconds(settings)

    def shown(self) -> Waiting:
        return Waiting(reason=self.reason, since=timestamp(self.since), message=_MESSAGES[self.reason])


def read_signs(settings: Settings, record: RunRecord) -> Signs:
    folders = {record.id: RunFolder(settings.store, record.nonce)}
    if record.spec.search is not None:
        folders |= {trial.id: trial.folder for trial in trial_runs.open_trials(settings.store, record)}
    beats = [beat for beat in in_parallel(heartbeat.read, folders.values()) if beat]
    beat_at = max((beat.at for beat in beats), default=0)
    nonces, leases = {folder.nonce for folder in folders.values()}, slots.leases(settings)
    # A lease outlasts its worker by longer than a heartbeat does, so the later of the two decides.
    own = [lease for lease in leases if lease.nonce in nonces and lease.renewed_at > beat_at]
    return Signs(
        folders=folders,
        heard_at=max([beat_at, *(lease.renewed_at for lease in own)]),
        at_work=bool(own) or any(beat.alive for beat in beats),
        in_this_process=any(lease.in_this_process for lease in own),
        slots_taken=slots.all_taken(settings, leases, besides=nonces),
    )


async def find_wait(caller: Caller, record: RunRecord, transition: Transition, found: Orchestration) -> Wait | None:
    """None while a step is at work. `found` is the run's own orchestration."""
    signs = await asyncio.to_thread(read_signs, caller.settings, record)
    return None if signs.at_work else await explain(caller, record, transition, found, signs)


async def waits_of_trials(caller: Caller, record: RunRecord) -> list[Wait]:
    """What each trial of a search waits for, if its orchestration is live. One may be lost while others train."""

    async def of(trial: TrialRun) -> Wait | None:
        found = await look_up(caller.durable, trial.id)
        if found.live and found.is_of(trial.folder.nonce):
            with contextlib.suppress(NotFoundError, DamagedError):
                own = await asyncio.to_thread(catalog.get, caller.store, trial.id)
                if transition := await asyncio.to_thread(lifecycle.current, trial.folder):
                    return await find_wait(caller, own, transition, found)
        return None

    if record.spec.search is None:
        return []
    trials = await asyncio.to_thread(trial_runs.open_trials, caller.store, record)
    return [wait for wait in await asyncio.gather(*map(of, trials)) if wait]


async def explain(
    caller: Caller, record: RunRecord, transition: Transition, found: Orchestration, signs: Signs
) -> Wait:
    """Say what a run that has no step at work waits for."""
    trials = {trial_id: folder for trial_id, folder in signs.folders.items() if trial_id != record.id}
    of_trials = await asyncio.gather(*(look_up(caller.durable, trial_id) for trial_id in trials))
    ours = [each for each, folder in zip(of_trials, trials.values(), strict=True) if each.is_of(folder.nonce)]
    live = [each for each in ours if each.live] or [found]
    changed_at = datetime.fromisoformat(transition.at).timestamp()
    since = max(signs.heard_at, changed_at, *(each.updated_at for each in (found, *ours)))
    due = max(since, *(each.updated_at + _backoff_seconds(each) for each in live))
    if any(each.state == "Suspended" for each in live):
        return Wait("unknown", since, due=time.time())
    if all(each.retrying for each in live) and time.time() < due + SLACK_SECONDS:
        return Wait("retry", since, due)
    if transition.spec.resources.is_remote:
        jobs = await asyncio.to_thread(in_parallel, tickets.open_tickets, signs.folders.values())
        if submitted := [ticket.created_at for some in jobs for ticket in some]:
            due = max(due, since + tickets.MAX_POLL_SECONDS)
            if time.time() < due + SLACK_SECONDS:
                return Wait("job", max(signs.heard_at, *submitted), due)
    return Wait("slot" if signs.slots_taken else "unknown", since, due)


def _backoff_seconds(found: Orchestration) -> float:
    return backoff_seconds(min(found.custom_status.get("failures", 1), 64)) if found.retrying else 0
