"""Calls to Durable's task hub, whose SDK gives no types to its errors and takes some of them for answers."""

import asyncio
import contextlib
import json
import logging
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import azure.durable_functions as df

from orchestrators import search, training, watchdog
from steptrain.errors import UnavailableError
from steptrain.settings import Settings
from steptrain.store import Store

T = TypeVar("T")

_LIVE = {"Pending", "Running", "ContinuedAsNew", "Suspended"}
# On Azure a termination is a queued message, so it takes a polling interval or two.
TERMINATION_SECONDS = 30
# A read that fails is repeated after these pauses, unless it was slow to fail.
_RETRY_PAUSES_SECONDS = (0.02, 0.1, 0.3)
_RETRY_SECONDS = 2

_log = logging.getLogger(__name__)


class HubError(UnavailableError):
    """The task hub did not answer, so nothing is known of the orchestration."""


class Caller(Protocol):
    """An HTTP request, or an activity, with what it needs to act on runs."""

    durable: df.DurableOrchestrationClient
    settings: Settings
    store: Store
    other_host: asyncio.Future[bool] | None


@dataclass
class ActivityCaller:
    durable: df.DurableOrchestrationClient
    settings: Settings
    store: Store
    other_host: asyncio.Future[bool] | None = None


@dataclass(frozen=True)
class Orchestration:
    state: str | None = None
    name: str | None = None
    run: Any = None
    output: Any = None
    custom_status: Any = None
    warning: str | None = None
    """Why a run that should be training has no orchestration to show."""
    is_on_another_host: bool = False
    created_at: float = 0
    updated_at: float = 0
    """The time of its last turn, in which it queued an activity or set a timer."""

    @property
    def live(self) -> bool:
        return self.state in _LIVE

    @property
    def retrying(self) -> str | None:
        """The failure after which it waits to try again."""
        return self.custom_status.get("retrying") if isinstance(self.custom_status, dict) else None

    def is_of(self, nonce: str) -> bool:
        return isinstance(self.run, dict) and self.run.get("nonce") == nonce

    @property
    def foreign(self) -> bool:
        return self.live and self.name not in (training.NAME, search.NAME)


async def look_up(durable: df.DurableOrchestrationClient, run_id: str) -> Orchestration:
    """Describe the orchestration under an id. Raises HubError if the hub does not say whether there is one.

    An absent id is asked for twice. The SDK hides the status code, so a 500 with no body reads like a 404, and a live
    orchestration that is taken for absent would be left running by a cancel or a delete.
    """

    async def ask() -> Orchestration:
        status = await durable.get_status(run_id, show_input=True)
        if status.created_time is None or status.runtime_status is None:
            # The SDK gives the same falsy status for 404 and 500, with the body's keys as attributes. A 404 has none.
            if body := [str(value) for name, value in vars(status).items() if value and not name.startswith("_")]:
                raise HubError(_without_key(body[0]))
            return Orchestration()
        plan = status.input_
        with contextlib.suppress(ValueError):  # the SDK encodes a start's input twice, and continue_as_new's once
            plan = json.loads(plan) if isinstance(plan, str) else plan
        return Orchestration(
            state=status.runtime_status.value,
            name=status.name,
            run=plan.get("run") if isinstance(plan, dict) else None,
            output=status.output,
            custom_status=status.custom_status,
            created_at=status.created_time.timestamp(),
            updated_at=(status.last_updated_time or status.created_time).timestamp(),
        )

    found = await _read(ask)
    return found if found.state else await _read(ask)


async def instances(durable: df.DurableOrchestrationClient, prefix: str) -> dict[str, bool]:
    """Say of each instance whose id has this prefix whether it is live."""
    found = await _read(lambda: durable.get_status_by(instance_id_prefix=prefix))
    return {str(each.instance_id): each.runtime_status.value in _LIVE for each in found if each.runtime_status}


async def has_work_outside_runs(durable: df.DurableOrchestrationClient) -> bool:
    """Whether a dry run, or an orchestrator of the user's own, is running."""
    found = await _read(lambda: durable.get_status_by(runtime_status=[df.OrchestrationRuntimeStatus.Running]))
    return any(each.name not in (training.NAME, search.NAME, watchdog.NAME) for each in found)


async def exists(durable: df.DurableOrchestrationClient, instance_id: str) -> bool:
    """Ask by a query, which is slower than `look_up`, but never takes a 500 for a 404."""
    return instance_id in await instances(durable, instance_id)


async def start(caller: Caller, name: str, instance_id: str, plan: object) -> str | None:
    """Start an orchestration, or log and return why the hub refused. One reason is that it has been started already."""
    try:
        await caller.durable.start_new(name, instance_id, plan)
    except Exception as error:
        _log.warning("The orchestration of %s was not started: %s", instance_id, _describe(error))
        return _describe(error)
    return None


async def terminate(
    caller: Caller, instance_id: str, reason: str, *, name: str | None = None, wait: bool = True
) -> None:
    """Terminate a live orchestration of a run, or of the orchestrator `name`, and wait a while for the effect."""
    found = await look_up(caller.durable, instance_id)
    if not found.live or (found.name != name if name else found.foreign):
        return
    with contextlib.suppress(Exception):  # purged meanwhile
        await caller.durable.terminate(instance_id, reason)
    if wait:
        was = found.run, found.created_at
        await _wait_until(caller, instance_id, lambda now: not now.live or (now.run, now.created_at) != was)


async def resume(caller: Caller, instance_id: str) -> None:
    """Resume a suspended orchestration, and wait a while for the effect."""
    with contextlib.suppress(Exception):  # resumed by someone else meanwhile
        await caller.durable.resume(instance_id, "resumed")
    await _wait_until(caller, instance_id, lambda now: now.state != "Suspended")


async def purge(caller: Caller, instance_id: str, nonce: str | None = None) -> None:
    """Remove an orchestration that has ended. With `nonce`, only if it is that run's."""
    found = await look_up(caller.durable, instance_id)
    if found.state and not found.live and (nonce is None or found.is_of(nonce)):
        try:
            await caller.durable.purge_instance_history(instance_id)
        except Exception as error:
            if not (await look_up(caller.durable, instance_id)).live:  # else its id has just been used again
                raise HubError(f"the history of {instance_id} was not purged ({_describe(error)}). Try again") from None


async def _wait_until(caller: Caller, instance_id: str, condition: Callable[[Orchestration], bool]) -> None:
    deadline, pause = time.monotonic() + TERMINATION_SECONDS, 0.01
    while time.monotonic() < deadline and not condition(await look_up(caller.durable, instance_id)):
        await asyncio.sleep(pause)
        pause = min(2 * pause, 1)


async def _read(ask: Callable[[], Awaitable[T]]) -> T:
    deadline, pauses = time.monotonic() + _RETRY_SECONDS, iter(_RETRY_PAUSES_SECONDS)
    while True:
        try:
            return await ask()
        except Exception as error:
            if (pause := next(pauses, None)) is None or time.monotonic() > deadline:
                cause = error.message if isinstance(error, HubError) else _describe(error)
                raise HubError(f"Durable's task hub cannot be read ({cause}). Try again") from None
            await asyncio.sleep(pause)


def _describe(error: Exception) -> str:
    return _without_key(f"{type(error).__name__}: {error}")


def _without_key(text: str) -> str:
    """Shorten a text from the hub, which may quote an address that holds its key."""
    return re.sub(r"code=[^&\s'\"]+", "code=***", text.partition("\n")[0])[:300]
