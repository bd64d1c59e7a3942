"""Durable's management API, for outside callers and for the SDK's client alike."""

import base64
import json
import math
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from sqlite3 import Connection
from urllib.parse import quote, urlencode

from aiohttp import web

from steptrain.errors import InputError, NotFoundError, SteptrainError
from steptrain.host import limits
from steptrain.host.app import App
from steptrain.host.engine import changes, queries
from steptrain.host.engine.database import Database
from steptrain.host.engine.history import Episode, EventKind, Instance, Status, TaskKind, iso_time
from steptrain.host.engine.queries import Filter
from steptrain.host.http.listener import read_payload
from steptrain.host.limits import load_payload

MANAGEMENT_PATH = ("runtime", "webhooks", "durabletask")

_TOKEN_HEADER = "x-ms-continuation-token"
_DEFAULT_PAGE_SIZE = 100
_LARGEST_PAGE_SIZE = 1000
_STATUSES = {status.lower(): status for status in Status}
_SCHEDULING_EVENTS = {
    TaskKind.ACTIVITY: "TaskScheduled",
    TaskKind.CHILD: "SubOrchestrationInstanceCreated",
    TaskKind.TIMER: "TimerCreated",
}


@dataclass(frozen=True)
class Links:
    """The management URLs that the host hands out, in check-status bodies and in the durableClient binding."""

    hub_name: str
    key: str | None = field(repr=False)  # None where callers need none

    def for_instance(self, origin: str, instance_id: str) -> dict[str, str]:
        url = f"{_base(origin)}/instances/{quote(instance_id, safe=':')}"
        query = self._query()
        return {
            "id": instance_id,
            "statusQueryGetUri": f"{url}?{query}",
            "sendEventPostUri": f"{url}/raiseEvent/{{eventName}}?{query}",
            "terminatePostUri": f"{url}/terminate?reason={{text}}&{query}",
            "rewindPostUri": f"{url}/rewind?reason={{text}}&{query}",
            "purgeHistoryDeleteUri": f"{url}?{query}",
            "restartPostUri": f"{url}/restart?{query}",
            "suspendPostUri": f"{url}/suspend?reason={{text}}&{query}",
            "resumePostUri": f"{url}/resume?reason={{text}}&{query}",
        }

    def client_binding(self, origin: str, rpc_base_url: str) -> str:
        create = f"{_base(origin)}/orchestrators/{{functionName}}[/{{instanceId}}]"
        wait = "timeout={timeoutInSeconds}&pollingInterval={intervalInSeconds}"
        return json.dumps(
            {
                "taskHubName": self.hub_name,
                "creationUrls": {
                    "createNewInstancePostUri": f"{create}?{self._query()}",
                    "createAndWaitOnNewInstancePostUri": f"{create}?{wait}&{self._query()}",
                },
                "managementUrls": self.for_instance(origin, "INSTANCEID"),
                "baseUrl": _base(origin),
                "rpcBaseUrl": rpc_base_url,
            }
        )

    def _query(self) -> str:
        values = {"taskHub": self.hub_name, "connection": "Storage"}
        return urlencode(values if self.key is None else values | {"code": self.key}, quote_via=quote)


def _base(origin: str) -> str:
    return "/".join((origin, *MANAGEMENT_PATH))


class Parameters:
    """A request's query parameters. As on Azure, their names and values ignore case."""

    def __init__(self, query: Mapping[str, str]) -> None:
        self._values = {name.lower(): value for name, value in query.items()}

    def text(self, name: str) -> str | None:
        return self._values.get(name.lower()) or None

    def flag(self, name: str, *, default: bool = False) -> bool:
        text = (self.text(name) or str(default)).lower()
        if text not in ("true", "false"):
            raise self._invalid(name, "true or false")
        return text == "true"

    def seconds(self, name: str) -> float | None:
        if (text := self.text(name)) is None:
            return None
        try:
            seconds = float(text)
        except ValueError:
            seconds = math.nan
        if not 0 <= seconds < math.inf:
            raise self._invalid(name, "a number of seconds")
        return seconds

    def page_size(self) -> int:
        try:
            size = int(self.text("top") or _DEFAULT_PAGE_SIZE)
        except ValueError:
            size = 0
        if size < 1:
            raise self._invalid("top", "a whole number above 0")
        return min(size, _LARGEST_PAGE_SIZE)

    def filter(self) -> Filter:
        names = [name.strip().lower() for name in (self.text("runtimeStatus") or "").split(",") if name.strip()]
        if not _STATUSES.keys() >= set(names):
            raise self._invalid("runtimeStatus", f"a list out of {', '.join(Status)}")
        prefix = self.text("instanceIdPrefix") or ""
        if not prefix.isprintable():
            raise self._invalid("instanceIdPrefix", "printable")
        statuses = frozenset(_STATUSES[name] for name in names)
        return Filter(self._time("createdTimeFrom"), self._time("createdTimeTo"), statuses, prefix)

    def _time(self, name: str) -> float | None:
        if (text := self.text(name)) is None:
            return None
        # On Linux the SDK writes datetime.min, the usual "since ever", with a year of one digit.
        year, dash, rest = text.partition("-")
        try:
            moment = datetime.fromisoformat(year.zfill(4) + dash + rest)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except (ValueError, OverflowError):
            raise self._invalid(name, "an ISO 8601 time such as 2030-01-31T12:00:00Z") from None

    def _invalid(self, name: str, expected: str) -> InputError:
        return InputError(f"{name} must be {expected}, not {self.text(name)!r}", field=name)


def _id_in_token(token: str) -> str:
    try:
        return base64.b64decode(token, validate=True).decode()
    except ValueError:
        raise InputError("the continuation token is not one that this host gave out") from None


class Management:
    def __init__(self, database: Database, app: App, links: Links) -> None:
        self._database = database
        self._app = app
        self._links = links

    async def handle(self, request: web.BaseRequest, path: Sequence[str], origin: str) -> web.Response:
        """Answer for the `path` below the API's prefix, with links that lead to `origin`."""
        parameters = Parameters(request.query)
        match request.method, [segment.lower() for segment in path]:
            case "POST", ["orchestrators", _] | ["orchestrators", _, _]:
                new = changes.NewInstance(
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
                return self._database.read(self._status, instance_id, parameters, origin)
            case "DELETE", []:
                return _purged(await self._database.write(changes.purge, [instance_id]))
            case "POST", ["restart"]:
                return await self._restart(instance_id, parameters, origin)
            case "POST", ["raiseevent", _]:
                if request.content_type != "application/json":
                    raise InputError("an event's body must have the content type application/json")
                await self._database.write(changes.raise_event, instance_id, path[1], await read_payload(request))
            case "POST", ["terminate"]:
                await self._database.write(changes.terminate, instance_id, parameters.text("reason"))
            case "POST", ["suspend"]:
                await self._database.write(changes.suspend, instance_id)
            case "POST", ["resume"]:
                await self._database.write(changes.resume, instance_id)
            case "POST", ["rewind"]:
                raise InputError("the embedded host does not support rewind")
            case _:
                raise NotFoundError("the management API has no such route")
        return web.Response(status=202)

    async def _start(self, new: changes.NewInstance, parameters: Parameters, origin: str) -> web.Response:
        wait_seconds = parameters.seconds("timeout")
        waits = parameters.seconds("pollingInterval") is not None
        await self._database.write(changes.start, new)
        if waits and wait_seconds and (ended := await self._wait_for_end(new.instance_id, wait_seconds)):
            body = _status_body(ended, show_input=True)
            return web.json_response(body["output"] if ended.status is Status.COMPLETED else body)
        links = self._links.for_instance(origin, new.instance_id)
        headers = {"Location": links["statusQueryGetUri"], "Retry-After": "10"}
        return web.json_response(links, status=202, headers=headers)

    async def _wait_for_end(self, instance_id: str, seconds: float) -> Instance | None:
        deadline = time.monotonic() + min(seconds, limits.MAX_HTTP_SECONDS)
        while (instance := self._database.read(queries.find_instance, instance_id)) and instance.status.is_live:
            if (seconds_left := deadline - time.monotonic()) <= 0:
                return None
            await self._database.changed(seconds_left)
        return instance

    async def _restart(self, instance_id: str, parameters: Parameters, origin: str) -> web.Response:
        if (old := self._database.read(queries.find_instance, instance_id)) is None:
            raise InputError(f"there is no instance {instance_id!r} to restart")
        new_id = uuid.uuid4().hex if parameters.flag("restartWithNewInstanceId", default=True) else old.id
        return await self._start(changes.NewInstance(new_id, old.name, old.input, old.version), parameters, origin)

    def _status(self, db: Connection, instance_id: str, parameters: Parameters, origin: str) -> web.Response:
        show_input = parameters.flag("showInput", default=True)
        if (instance := queries.find_instance(db, instance_id)) is None:
            raise NotFoundError(f"there is no instance {instance_id!r}")
        body = _status_body(instance, show_input=show_input)
        if parameters.flag("showHistory"):
            episodes = queries.read_episodes(db, instance_id)
            show_output = parameters.flag("showHistoryOutput")
            body["historyEvents"] = _history_body(instance, episodes, show_input=show_input, show_output=show_output)
        if instance.status.is_live:
            location = self._links.for_instance(origin, instance_id)["statusQueryGetUri"]
            return web.json_response(body, status=202, headers={"Location": location, "Retry-After": "5"})
        as_error = instance.status is Status.FAILED and parameters.flag("returnInternalServerErrorOnFailure")
        return web.json_response(body, status=500 if as_error else 200)

    def _list(self, parameters: Parameters, token: str) -> web.Response:
        size = parameters.page_size()
        show_input = parameters.flag("showInput", default=True)
        found = self._database.read(queries.list_instances, parameters.filter(), _id_in_token(token), size + 1)
        headers = {_TOKEN_HEADER: base64.b64encode(found[size - 1].id.encode()).decode()} if len(found) > size else {}
        page = [_status_body(instance, show_input=show_input) for instance in found[:size]]
        return web.json_response(page, headers=headers)

    async def _purge_matching(self, selection: queries.Filter) -> web.Response:
        if selection.created_from is None:
            raise InputError("purging by filter needs createdTimeFrom", field="createdTimeFrom")
        return _purged(await self._database.write(lambda db: changes.purge(db, queries.matching_ids(db, selection))))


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
    return None if text is None else load_payload(text)
