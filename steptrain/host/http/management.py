"""Durable's management API, for outside callers and for the SDK's client alike."""

import time
import uuid
from collections.abc import Sequence
from sqlite3 import Connection

from aiohttp import web

from steptrain.errors import InputError, NotFoundError, SteptrainError
from steptrain.host import limits
from steptrain.host.app import App
from steptrain.host.engine import queries, transitions
from steptrain.host.engine.history import Instance, Status
from steptrain.host.engine.hub import Hub
from steptrain.host.http.bodies import read_payload
from steptrain.host.http.links import Links
from steptrain.host.http.parameters import Parameters, continuation_token, id_in_token
from steptrain.host.http.status import history_body, status_body

_TOKEN_HEADER = "x-ms-continuation-token"


class Management:
    def __init__(self, hub: Hub, app: App, links: Links) -> None:
        self._hub = hub
        self._app = app
        self._links = links

    async def handle(self, request: web.BaseRequest, path: Sequence[str], origin: str) -> web.Response:
        """Answer for the `path` below the API's prefix, with links that lead to `origin`."""
        parameters = Parameters(request.query)
        match request.method, [segment.lower() for segment in path]:
            case "POST", ["orchestrators", _] | ["orchestrators", _, _]:
                new = transitions.Start(
                    instance_id=limits.check_instance_id(path[2]) if len(path) == 3 else uuid.uuid4().hex,
                    name=self._app.orchestrator(path[1]).name,
                    input=await read_payload(request),
                    version=limits.check_version(parameters.text("version") or "") or None,
                )
                return await self._start(new, parameters, origin)
            case "GET", ["instances"]:
                return self._list(parameters, request.headers.get(_TOKEN_HEADER, ""))
            case "DELETE", ["instances"]:
                return await self._purge_matching(parameters.filter())
            case _, ["instances", _, *_]:
                return await self._on_instance(request, limits.check_instance_id(path[1]), path[2:], origin)
            case _, ["entities", *_]:
                raise InputError("the embedded host does not support entities")
        raise NotFoundError("the management API has no such route")

    async def _on_instance(
        self, request: web.BaseRequest, instance_id: str, path: Sequence[str], origin: str
    ) -> web.Response:
        parameters = Parameters(request.query)
        match request.method, [segment.lower() for segment in path]:
            case "GET", []:
                return self._hub.read(self._status, instance_id, parameters, origin)
            case "DELETE", []:
                return _purged(await self._hub.write(transitions.purge, [instance_id]))
            case "POST", ["restart"]:
                return await self._restart(instance_id, parameters, origin)
            case "POST", ["raiseevent", _]:
                if request.content_type != "application/json":
                    raise InputError("an event's body must have the content type application/json")
                await self._hub.write(transitions.raise_event, instance_id, path[1], await read_payload(request))
            case "POST", ["terminate"]:
                await self._hub.write(transitions.terminate, instance_id, parameters.text("reason"))
            case "POST", ["suspend"]:
                await self._hub.write(transitions.suspend, instance_id)
            case "POST", ["resume"]:
                await self._hub.write(transitions.resume, instance_id)
            case "POST", ["rewind"]:
                raise InputError("the embedded host does not support rewind")
            case _:
                raise NotFoundError("the management API has no such route")
        return web.Response(status=202)

    async def _start(self, new: transitions.Start, parameters: Parameters, origin: str) -> web.Response:
        wait_seconds = parameters.seconds("timeout")
        waits = parameters.seconds("pollingInterval") is not None
        await self._hub.write(transitions.start, new)
        if waits and wait_seconds and (ended := await self._wait_for_end(new.instance_id, wait_seconds)):
            body = status_body(ended, show_input=True)
            return web.json_response(body["output"] if ended.status is Status.COMPLETED else body)
        links = self._links.for_instance(origin, new.instance_id)
        headers = {"Location": links["statusQueryGetUri"], "Retry-After": "10"}
        return web.json_response(links, status=202, headers=headers)

    async def _wait_for_end(self, instance_id: str, seconds: float) -> Instance | None:
        deadline = time.monotonic() + min(seconds, limits.MAX_HTTP_SECONDS)
        while (instance := self._hub.read(queries.find_instance, instance_id)) and instance.status.is_live:
            if (seconds_left := deadline - time.monotonic()) <= 0:
                return None
            await self._hub.changed(seconds_left)
        return instance

    async def _restart(self, instance_id: str, parameters: Parameters, origin: str) -> web.Response:
        if (old := self._hub.read(queries.find_instance, instance_id)) is None:
            raise InputError(f"there is no instance {instance_id!r} to restart")
        new_id = uuid.uuid4().hex if parameters.flag("restartWithNewInstanceId", default=True) else old.id
        return await self._start(transitions.Start(new_id, old.name, old.input, old.version), parameters, origin)

    def _status(self, db: Connection, instance_id: str, parameters: Parameters, origin: str) -> web.Response:
        show_input = parameters.flag("showInput", default=True)
        if (instance := queries.find_instance(db, instance_id)) is None:
            raise NotFoundError(f"there is no instance {instance_id!r}")
        body = status_body(instance, show_input=show_input)
        if parameters.flag("showHistory"):
            episodes = queries.read_episodes(db, instance_id)
            show_output = parameters.flag("showHistoryOutput")
            body["historyEvents"] = history_body(instance, episodes, show_input=show_input, show_output=show_output)
        if instance.status.is_live:
            location = self._links.for_instance(origin, instance_id)["statusQueryGetUri"]
            return web.json_response(body, status=202, headers={"Location": location, "Retry-After": "5"})
        as_error = instance.status is Status.FAILED and parameters.flag("returnInternalServerErrorOnFailure")
        return web.json_response(body, status=500 if as_error else 200)

    def _list(self, parameters: Parameters, token: str) -> web.Response:
        size = parameters.page_size()
        show_input = parameters.flag("showInput", default=True)
        found = self._hub.read(queries.list_instances, parameters.filter(), id_in_token(token), size + 1)
        headers = {_TOKEN_HEADER: continuation_token(found[size - 1].id)} if len(found) > size else {}
        page = [status_body(instance, show_input=show_input) for instance in found[:size]]
        return web.json_response(page, headers=headers)

    async def _purge_matching(self, wanted: queries.Filter) -> web.Response:
        if wanted.created_from is None:
            raise InputError("purging by filter needs createdTimeFrom", field="createdTimeFrom")
        return _purged(await self._hub.write(lambda db: transitions.purge(db, queries.matching_ids(db, wanted))))


def management_error(error: SteptrainError) -> web.Response:
    # The SDK's client reads ExceptionMessage, and parses any body at all as JSON.
    if error.http_status in (404, 410):
        return web.Response(status=error.http_status)
    body = {
        "Message": error.message,
        "ExceptionMessage": error.message,
        "ExceptionType": type(error).__name__,
    }
    return web.json_response(body, status=error.http_status)


def _purged(count: int) -> web.Response:
    if not count:
        raise NotFoundError("no instance matches")
    return web.json_response({"instancesDeleted": count})
