"""Durable's management API, for outside callers and for the SDK's client alike."""

import base64
import json
import math
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from sqlite3 import Connection
from typing import TypeVar
from urllib.parse import quote, urlencode

from aiohttp import web

from steptrain.errors import InputError, NotFoundError, SteptrainError
from steptrain.host import limits
from steptrain.host.app import App
from steptrain.host.engine import tables
from steptrain.host.engine.database import Database
from steptrain.host.engine.history import Episode, EventKind, Instance, Status, TaskKind, iso_time
from steptrain.host.engine.tables import Filter
from steptrain.host.http.listener import read_payload

T = TypeVar("T")

MANAGEMENT_PATH = ("runtime", "webhooks", "durabletask")

_TOKEN_HEADER = "x-ms-continuation-token"
_DEFAULT_PAGE_SIZE = 100
_LARGEST_PAGE_SIZE = 1000
_BOOLEANS = {"true": True, "false": False}
_STATUSES = {status.lower(): status for status in Status}
_SCHEDULING_EVENTS = {
    TaskKind.ACTIVITY: "TaskScheduled",
    TaskKind.CHILD: "SubOrchestrationInstanceCreated",
    TaskKind.TIMER: "TimerCreated",
}


def _base(origin: str) -> str:
    return "/".join((origin, *MANAGEMENT_PATH))


class _Query:
    """A request's query parameters. As on Azure, their names and values ignore case."""

    def __init__(self, query: Mapping[str, str]) -> None:
        self._values = {name.lower(): value for name, value in query.items() if value}

    def text(self, name: str) -> str | None:
        return self._values.get(name.lower())

    def flag(self, name: str, *, default: bool = False) -> bool:
        value = self._parse(name, "true or false", lambda text: _BOOLEANS[text.lower()])
        return default if value is None else value

    def seconds(self, name: str) -> float | None:
        return self._parse(name, "a number of seconds", float, lambda seconds: 0 <= seconds < math.inf)

    def page_size(self) -> int:
        size = self._parse("top", "a whole number above 0", int, lambda size: size > 0)
        return min(size or _DEFAULT_PAGE_SIZE, _LARGEST_PAGE_SIZE)

    def filter(self) -> Filter:
        statuses = self._parse("runtimeStatus", f"a list out of {', '.join(Status)}", _statuses)
        prefix = self._parse("instanceIdPrefix", "printable", str, str.isprintable)
        expected = "an ISO 8601 time such as 2030-01-31T12:00:00Z"
        since, until = (self._parse(name, expected, _unix_time) for name in ("createdTimeFrom", "createdTimeTo"))
        return Filter(since, until, statuses or "", prefix or "")

    def _parse(
        self, name: str, expected: str, convert: Callable[[str], T], is_valid: Callable[[T], bool] = lambda _: True
    ) -> T | None:
        if (text := self.text(name)) is None:
            return None
        with suppress(ValueError, KeyError, OverflowError):
            if is_valid(value := convert(text)):
                return value
        raise InputError(f"{name} must be {expected}, not {text!r}", field=name)


def _statuses(text: str) -> str:
    return ",".join(_STATUSES[name.strip().lower()] for name in text.split(",") if name.strip())


def _unix_time(text: str) -> float:
    # On Linux the SDK writes datetime.min, which means no lower bound, with a year of one digit.
    year, dash, rest = text.partition("-")
    moment = datetime.fromisoformat(year.zfill(4) + dash + rest)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _id_in_token(token: str) -> str:
    try:
        return base64.b64decode(token, validate=True).decode()
    except ValueError:
        raise InputError("the continuation token is not one that this host gave out") from None


class Management:
    def __init__(self, database: Database, app: App, hub_name: str, key: str | None) -> None:
        """`key` goes into the links that are handed out. It is None where callers need none."""
        self._database = database
        self._app = app
        self._hub_name = hub_name
        values = {"taskHub": hub_name, "connection": "Storage"}
        self._link_query = urlencode(values if key is None else values | {"code": key}, quote_via=quote)

    def _links(self, origin: str, instance_id: str) -> dict[str, str]:
        """Return the management URLs of an instance."""
        url = f"{_base(origin)}/instances/{quote(instance_id, safe=':')}"
        return {
            "id": instance_id,
            "statusQueryGetUri": f"{url}?{self._link_query}",
            "sendEventPostUri": f"{url}/raiseEvent/{{eventName}}?{self._link_query}",
            "terminatePostUri": f"{url}/terminate?reason={{text}}&{self._link_query}",
            "rewindPostUri": f"{url}/rewind?reason={{text}}&{self._link_query}",
            "purgeHistoryDeleteUri": f"{url}?{self._link_query}",
            "restartPostUri": f"{url}/restart?{self._link_query}",
            "suspendPostUri": f"{url}/suspend?reason={{text}}&{self._link_query}",
            "resumePostUri": f"{url}/resume?reason={{text}}&{self._link_query}",
        }

    def client_binding(self, origin: str, rpc_base_url: str) -> str:
        """Return the value of the durableClient binding."""
        create = f"{_base(origin)}/orchestrators/{{functionName}}[/{{instanceId}}]"
        wait = "timeout={timeoutInSeconds}&pollingInterval={intervalInSeconds}"
        return json.dumps(
            {
                "taskHubName": self._hub_name,
                "creationUrls": {
                    "createNewInstancePostUri": f"{create}?{self._link_query}",
                    "createAndWaitOnNewInstancePostUri": f"{create}?{wait}&{self._link_query}",
                },
                "managementUrls": self._links(origin, "INSTANCEID"),
                "baseUrl": _base(origin),
                "rpcBaseUrl": rpc_base_url,
            }
        )

    async def handle(self, request: web.BaseRequest, path: Sequence[str], origin: str) -> web.Response:
        """Answer for the `path` below the API's prefix, with links that lead to `origin`."""
        database, query = self._database, _Query(request.query)
        route = [segment.lower() for segment in path]
        instance_id = limits.check_instance_id(path[1]) if route[:1] == ["instances"] and path[1:] else ""
        match request.method, route:
            case "POST", ["orchestrators", _] | ["orchestrators", _, _]:
                new_id = limits.check_instance_id(path[2]) if len(path) == 3 else uuid.uuid4().hex
                name, payload = self._orchestrator_name(path[1]), await read_payload(request)
                version = limits.check_version(query.text("version") or "") or None
                return await self._start(new_id, name, payload, version, query, origin)
            case "GET", ["instances"]:
                return self._list(query, request.headers.get(_TOKEN_HEADER, ""))
            case "DELETE", ["instances"]:
                if (selection := query.filter()).created_from is None:
                    raise InputError("purging by filter needs createdTimeFrom", field="createdTimeFrom")
                return _purged(await database.write(lambda db: tables.purge(db, tables.matching_ids(db, selection))))
            case "GET", ["instances", _]:
                return database.read(self._status, instance_id, query, origin)
            case "DELETE", ["instances", _]:
                return _purged(await database.write(tables.purge, [instance_id]))
            case "POST", ["instances", _, "restart"]:
                if (old := database.read(tables.find_instance, instance_id)) is None:
                    raise InputError(f"there is no instance {instance_id!r} to restart")
                new_id = uuid.uuid4().hex if query.flag("restartWithNewInstanceId", default=True) else old.id
                return await self._start(new_id, old.name, old.input, old.version, query, origin)
            case "POST", ["instances", _, "raiseevent", _]:
                if request.content_type != "application/json":
                    raise InputError("an event's body must have the content type application/json")
                await database.write(tables.raise_event, instance_id, path[3], await read_payload(request))
            case "POST", ["instances", _, "terminate"]:
                reason = query.text("reason")
                await self._signal("terminate", instance_id, lambda db: tables.terminate(db, instance_id, reason))
            case "POST", ["instances", _, "suspend"]:
                await self._signal("suspend", instance_id, lambda db: tables.suspend(db, instance_id))
            case "POST", ["instances", _, "resume"]:
                await self._signal("resume", instance_id, lambda db: tables.resume(db, instance_id))
            case "POST", ["instances", _, "rewind"]:
                raise InputError("the embedded host does not support rewind")
            case _, ["entities", *_]:
                raise InputError("the embedded host does not support entities")
            case _:
                raise NotFoundError("the management API has no such route")
        return web.Response(status=202)

    def _orchestrator_name(self, name: str) -> str:
        return self._app.orchestrator(name).name

    async def _create(self, instance_id: str, name: str, payload: str | None, version: str | None) -> None:
        await self._database.write(tables.start, instance_id, name, payload, version)

    async def _signal(self, verb: str, instance_id: str, signal: Callable[[Connection], None]) -> None:
        await self._database.write(signal)

    async def _start(
        self, instance_id: str, name: str, payload: str | None, version: str | None, query: _Query, origin: str
    ) -> web.Response:
        wait_seconds = query.seconds("timeout")
        waits = query.seconds("pollingInterval") is not None
        await self._create(instance_id, name, payload, version)
        if waits and wait_seconds and (ended := await self._wait_for_end(instance_id, wait_seconds)):
            body = _status_body(ended, show_input=True)
            return web.json_response(body["output"] if ended.status is Status.COMPLETED else body)
        links = self._links(origin, instance_id)
        headers = {"Location": links["statusQueryGetUri"], "Retry-After": "10"}
        return web.json_response(links, status=202, headers=headers)

    async def _wait_for_end(self, instance_id: str, seconds: float) -> Instance | None:
        deadline = time.monotonic() + min(seconds, limits.MAX_HTTP_SECONDS)
        while (instance := self._database.read(tables.find_instance, instance_id)) and instance.status.is_live:
            if (seconds_left := deadline - time.monotonic()) <= 0:
                return None
            await self._database.changed(seconds_left)
        return instance

    def _status(self, db: Connection, instance_id: str, query: _Query, origin: str) -> web.Response:
        show_input = query.flag("showInput", default=True)
        instance = tables.get_instance(db, instance_id)
        body = _status_body(instance, show_input=show_input)
        if query.flag("showHistory"):
            episodes = tables.read_episodes(db, instance_id)
            show_output = query.flag("showHistoryOutput")
            body["historyEvents"] = _history_body(instance, episodes, show_input=show_input, show_output=show_output)
        if instance.status.is_live:
            location = self._links(origin, instance_id)["statusQueryGetUri"]
            return web.json_response(body, status=202, headers={"Location": location, "Retry-After": "5"})
        as_error = instance.status is Status.FAILED and query.flag("returnInternalServerErrorOnFailure")
        return web.json_response(body, status=500 if as_error else 200)

    def _list(self, query: _Query, token: str) -> web.Response:
        size = query.page_size()
        show_input = query.flag("showInput", default=True)
        found = self._database.read(tables.list_instances, query.filter(), _id_in_token(token), size + 1)
        headers = {_TOKEN_HEADER: base64.b64encode(found[size - 1].id.encode()).decode()} if len(found) > size else {}
        page = [_status_body(instance, show_input=show_input) for instance in found[:size]]
        return web.json_response(page, headers=headers)


def management_error(error: SteptrainError) -> web.Response:
    # The SDK's client reads ExceptionMessage, and parses any body at all as JSON.
    if error.http_status in (404, 410):
        return web.Response(status=error.http_status)
    body = {"Message": error.message, "ExceptionMessage": error.message, "ExceptionType": type(error).__name__}
    return web.json_response(body, status=error.http_status)


def _purged(count: int) -> web.Response:
    if not count:
        raise NotFoundError("no instance matches")
    return web.json_response({"instancesDeleted": count})


def _status_body(instance: Instance, *, show_input: bool) -> dict[str, object]:
    return {
        "name": instance.name,
        "instanceId": instance.id,
        "runtimeStatus": instance.status,
        "input": _value(instance.input) if show_input else None,
        "customStatus": _value(instance.custom_status),
        "output": _value(instance.output),
        "createdTime": iso_time(instance.created_at, "seconds"),
        "lastUpdatedTime": iso_time(instance.updated_at, "seconds"),
    }


def _history_body(
    instance: Instance, episodes: Sequence[Episode], *, show_input: bool, show_output: bool
) -> list[dict[str, object]]:
    """Condense history as Azure does: a finished task appears as its outcome, an open one as its scheduling event."""
    scheduled = {task.number: (task, episode.at) for episode in episodes for task in episode.scheduled}
    ended = {episode.event.number for episode in episodes}
    entries: list[dict[str, object]] = []
    for episode in episodes:
        event = episode.event
        entry: dict[str, object] = {"EventType": event.kind, "Timestamp": iso_time(event.at)}
        if event.kind is EventKind.STARTED:
            entry["FunctionName"] = event.name
        elif event.kind is EventKind.RAISED:
            entry["Name"] = event.name
            if show_input:
                entry["Input"] = _value(event.payload)
        elif event.kind is not EventKind.TIMER_FIRED:
            task, at = scheduled[event.number]
            entry |= {"FunctionName": task.name, "ScheduledTime": iso_time(at)}
            if event.kind.is_failure:
                entry |= {"Reason": event.reason, "Details": event.details}
            elif show_output:
                entry["Result"] = _value(event.payload)
        entries.append(entry)
        for task in episode.scheduled:
            if task.number not in ended:
                entry = {"EventType": _SCHEDULING_EVENTS[task.kind], "Timestamp": iso_time(episode.at)}
                entries.append(entry | {"FunctionName": task.name} if task.name else entry)
    if not instance.status.is_live:
        entry = {
            "EventType": "ExecutionCompleted",
            "Timestamp": iso_time(instance.updated_at),
            "OrchestrationStatus": instance.status,
        }
        entries.append(entry | {"Result": _value(instance.output)} if show_output else entry)
    return entries


def _value(text: str | None) -> object:
    return None if text is None else limits.load_payload(text)
