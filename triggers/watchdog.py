"""Starting and removing watchdogs: orchestrations that each have the runs checked once, for steps that Durable lost.

A check queues behind the steps that were scheduled before it. So a step that has not begun when the check runs is
lost, and one that only waits for a slot is never disturbed. A check that finds a run unfinished schedules the next,
so the chain ends with the last run.
"""

import asyncio
import contextlib
import time

from orchestrators import watchdog
from steptrain.runs import catalog
from steptrain.runs.catalog import RunRecord
from steptrain.settings import Settings
from steptrain.steps import slots
from steptrain.store import Store
from triggers import hub
from triggers.hub import Caller, HubError

# No run's id has a dot. The embedded host does not stay up for an instance whose id starts with `background.`.
_PREFIX = "background.watchdog."
_CONFIRM_SECONDS = 3600

_confirmed_at: dict[Store, float] = {}
"""When this process last saw that a check was scheduled."""


def period_seconds(settings: Settings) -> int:
    """With the silence and two lost checks, a step is found lost well within twice functionTimeout."""
    return int(min(max(3, (settings.function_timeout_seconds or 600) / 3), 200))


def grace_seconds(settings: Settings) -> float:
    """How long a step that has been given a slot may take to show its lease."""
    return max(slots.FIRST_WRITE_SECONDS + 1, slots.silence_seconds(settings) / 9)


async def schedule(caller: Caller, *, periods_ahead: int = 1) -> None:
    """Schedule a check at a multiple of the period. The time is its id, so all callers share one."""
    period = period_seconds(caller.settings)
    due = (int(time.time()) // period + periods_ahead) * period
    await _start(caller, str(due), due)
    _confirmed_at[caller.store] = time.time()


async def cover_new_orchestration(caller: Caller) -> None:
    """Schedule a check a period or more from now. If that fails, the next read of a running run makes up for it."""
    try:
        await schedule(caller, periods_ahead=2)
    except HubError:
        _confirmed_at.pop(caller.store, None)


async def confirm_scheduled(caller: Caller) -> None:
    """For orchestrations that an earlier release started, and a chain of checks that someone has ended."""
    if _confirmed_at.get(caller.store, 0) < time.time() - _CONFIRM_SECONDS:
        _confirmed_at[caller.store] = time.time()
        await cover_new_orchestration(caller)


async def check_now(caller: Caller, resumed: RunRecord | None = None) -> None:
    """Queue a check, unless one is waiting. For a `resumed` run it does not wait out the silence."""
    hour = int(time.time()) // 3600  # in the id, so that a watchdog which is stuck does not block all later ones
    with contextlib.suppress(HubError):  # the scheduled check remains
        await _start(caller, f"{hour}.{resumed.nonce if resumed else 'now'}", 0, resumed.id if resumed else None)


async def retire(caller: Caller, instance_id: str) -> None:
    await hub.terminate(caller, instance_id, "steptrain: checked", name=watchdog.NAME, wait=False)


async def retire_others(caller: Caller, own_id: str, due_by: float) -> None:
    """Purge the watchdogs that have ended, and end the scheduled ones that are due, whose work this check has done.

    Otherwise each would go on with a chain of its own, and behind a long queue their checks would crowd out the steps.
    """
    for instance_id, is_live in (await hub.instances(caller.durable, _PREFIX)).items():
        due = instance_id.removeprefix(_PREFIX)
        if not is_live:
            await hub.purge(caller, instance_id)
        elif instance_id != own_id and due.isdecimal() and int(due) <= due_by:
            await retire(caller, instance_id)


async def remove_if_no_run_is_left(caller: Caller) -> None:
    async def has_runs() -> bool:
        return bool((await asyncio.to_thread(catalog.page, caller.store, 1, None))[0])

    async def remove(instance_id: str) -> None:
        await hub.terminate(caller, instance_id, "steptrain: no run is left", name=watchdog.NAME)
        await hub.purge(caller, instance_id)

    if await has_runs():
        return
    with contextlib.suppress(HubError):  # they end by themselves too
        await asyncio.gather(*map(remove, await hub.instances(caller.durable, _PREFIX)))
    if await has_runs():  # one that was started meanwhile may have counted on them
        await cover_new_orchestration(caller)


async def _start(caller: Caller, name: str, due: int, resumed: str | None = None) -> None:
    settings, instance_id = caller.settings, _PREFIX + name
    plan = {
        "due": due,
        "resumed": resumed,
        "timeout_seconds": 2 * grace_seconds(settings),
        "retry_seconds": period_seconds(settings) if due else 2 * grace_seconds(settings),
    }
    if not (await hub.look_up(caller.durable, instance_id)).live:
        refusal = await hub.start(caller, watchdog.NAME, instance_id, plan)
        if refusal and (await hub.look_up(caller.durable, instance_id)).state is None:
            raise HubError(f"the watchdog could not be started ({refusal})")
