"""The harsh mode's management API: it answers as Microsoft's host was seen to, and sometimes with 500."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from sqlite3 import Connection

from aiohttp import web

from steptrain.errors import ConflictError, NotFoundError, SteptrainError
from steptrain.host.app import App
from steptrain.host.engine import tables
from steptrain.host.engine.database import Database
from steptrain.host.engine.history import Status
from steptrain.host.harshness import Harshness, note
from steptrain.host.http.management import Management

Signal = Callable[[Connection], None]

_FAILURE = "Something went wrong while processing your request"


class PreconditionError(ConflictError):
    http_status = 412


def function_params(request: web.BaseRequest) -> dict[str, str]:
    """The query as a function gets it: a repeated name's values are joined, and a blank value is dropped."""
    joined = {name: ",".join(request.query.getall(name)) for name in request.query}
    return {name: value for name, value in joined.items() if value}


class HarshManagement(Management):
    def __init__(self, database: Database, app: App, hub_name: str, key: str | None, harshness: Harshness) -> None:
        super().__init__(database, app, hub_name, key)
        self._harshness = harshness
        self._queued: dict[str, list[Signal]] = {}
        """By instance id, the signals that have been accepted and are not in force yet."""
        self._deliveries: set[asyncio.Task[None]] = set()

    async def handle(self, request: web.BaseRequest, path: Sequence[str], origin: str) -> web.Response:
        match request.method, [segment.lower() for segment in path]:
            case "GET", ["instances", *_]:
                chance = self._harshness.chance(subject := "/".join(path))
                if chance.random() < self._harshness.errors:
                    note("status 500", subject)
                    if chance.random() < 0.25:
                        return web.Response(status=500)
                    raise SteptrainError(_FAILURE)
            case "DELETE", ["instances", _]:
                if self._database.read(tables.get_instance, path[1]).status.is_live:
                    raise PreconditionError(f"instance {path[1]!r} has not ended, so it cannot be purged")
            case "POST", ["instances", _, "rewind"]:
                old = self._database.read(tables.get_instance, path[1])
                if old.status is not Status.FAILED:
                    raise PreconditionError(f"instance {old.id!r} is {old.status}, and only a failed one is rewound")
                await self._database.write(tables.start, old.id, old.name, old.input, old.version)
                return web.Response(status=202)
        return await super().handle(request, path, origin)

    def _orchestrator_name(self, name: str) -> str:
        """An unknown one is started, and fails in its first turn."""
        return super()._orchestrator_name(name) if name.lower() in self._app.orchestrators else name

    async def _create(self, instance_id: str, name: str, payload: str | None, version: str | None) -> None:
        found = self._database.read(tables.find_instance, instance_id)
        if found is None or not found.status.is_live:  # an instance's queue is in order, so these come before the start
            self._queued.pop(instance_id, None)
        await super()._create(instance_id, name, payload, version)

    async def _signal(self, verb: str, instance_id: str, signal: Signal) -> None:
        status = self._database.read(tables.live_instance, instance_id).status
        if verb != "terminate" and (status is Status.SUSPENDED) == (verb == "suspend"):
            raise SteptrainError(f"{_FAILURE}: cannot {verb} an instance that is {status}")
        note(f"{verb} late", instance_id)
        queue = self._queued.setdefault(instance_id, [])
        queue.append(signal)
        delay = self._harshness.delay(self._harshness.chance(f"signal to {instance_id}"))
        delivery = asyncio.create_task(self._deliver_oldest(instance_id, queue, delay))
        self._deliveries.add(delivery)
        delivery.add_done_callback(self._deliveries.discard)

    async def _deliver_oldest(self, instance_id: str, queue: list[Signal], delay_seconds: float) -> None:
        await asyncio.sleep(delay_seconds)
        if self._queued.get(instance_id) is queue:
            with suppress(ConflictError, NotFoundError):  # the instance has moved on
                await self._database.write(queue.pop(0))
