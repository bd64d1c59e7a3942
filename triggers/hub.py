"""Calls to Durable's task hub, whose SDK gives no types to its errors and takes some of them for answers."""

import asyncio
import contextlib
import json
import logging
import re
import time
from dataclasses import dataclass
from typing import Any

import azure.durable_functions as df

from orchestrators import search, training
from steptrain.errors import UnavailableError
from triggers.web import ApiRequest

_LIVE = {"Pending", "Running", "ContinuedAsNew", "Suspended"}
# On Azure a termination is a queued message, so it takes a polling interval or two.
TERMINATION_SECONDS = 30

_log = logging.getLogger(__name__)


class HubError(UnavailableError):
    """The task hub did not answer, so nothing is known of the orchestration."""


@dataclass(frozen=True)
class Orchestration:
    state: str | None = None
    name: str | None = None
    run: Any = None
    output: Any = None
    custom_status: Any = None
    warning: str | None = None
    """Why a run that should be training has no orchestration to show."""

    @property
    def live(self) -> bool:
        return self.state in _LIVE

    def is_of(self, nonce: str) -> bool:
        return isinstance(self.run, dict) and self.run.get("nonce") == nonce

    @property
    def foreign(self) -> bool:
        return self.live and self.name not in (training.NAME, search.NAME)


async def look_up(durable: df.DurableOrchestrationClient, run_id: str) -> Orchestration:
    """Describe the orchestration under an id. Raises HubError if the hub does not say whether there is one."""
    try:
        status = await durable.get_status(run_id, show_input=True)
    except Exception as error:
        raise HubError(f"Durable's task hub cannot be read ({_describe(error)}). Try again") from None
    if not status or status.runtime_status is None:
        # The SDK returns the same falsy status for 404 and 500, with the body's keys as attributes. A 404 has no body.
        if body := [str(value) for name, value in vars(status).items() if value and not name.startswith("_")]:
            raise HubError(f"Durable's task hub cannot be read ({_without_key(body[0])}). Try again")
        return Orchestration()
    plan = status.input_
    with contextlib.suppress(ValueError):  # the SDK encodes a start's input twice, and continue_as_new's once
        plan = json.loads(plan) if isinstance(plan, str) else plan
    run = plan.get("run") if isinstance(plan, dict) else None
    return Orchestration(status.runtime_status.value, status.name, run, status.output, status.custom_status)


async def exists(durable: df.DurableOrchestrationClient, instance_id: str) -> bool:
    """Ask by a query, which is slower than `look_up`. But to that, a 500 with no body reads like a 404."""
    try:
        found = await durable.get_status_by(instance_id_prefix=instance_id)
    except Exception as error:
        raise HubError(f"Durable's task hub cannot be read ({_describe(error)}). Try again") from None
    return any(each.instance_id == instance_id for each in found)


async def start(request: ApiRequest, name: str, instance_id: str, plan: object) -> str | None:
    """Start an orchestration, or log and return why the hub refused. One reason is that it has been started already."""
    try:
        await request.durable.start_new(name, instance_id, plan)
    except Exception as error:
        _log.warning("The orchestration of %s was not started: %s", instance_id, _describe(error))
        return _describe(error)
    return None


async def terminate(request: ApiRequest, run_id: str, reason: str) -> None:
    """Terminate the run's orchestration if it is live, and wait a while for that to take effect."""
    found = await look_up(request.durable, run_id)
    if not found.live or found.foreign:
        return
    with contextlib.suppress(Exception):  # purged meanwhile
        await request.durable.terminate(run_id, reason)
    deadline, pause = time.monotonic() + TERMINATION_SECONDS, 0.01
    while time.monotonic() < deadline:
        again = await look_up(request.durable, run_id)
        if not again.live or again.run != found.run:
            return
        await asyncio.sleep(pause)
        pause = min(2 * pause, 1)


def _describe(error: Exception) -> str:
    return _without_key(f"{type(error).__name__}: {error}")


def _without_key(text: str) -> str:
    """Shorten a text from the hub, which may quote an address that holds its key."""
    return re.sub(r"code=[^&\s'\"]+", "code=***", text.partition("\n")[0])[:300]
