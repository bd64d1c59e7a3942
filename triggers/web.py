"""What every HTTP function shares: registering a route, guarding a request, and the shape of answers and errors."""

import asyncio
import functools
import inspect
import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, get_type_hints
from urllib.parse import unquote, urlsplit

import azure.durable_functions as df
import azure.functions as func
from pydantic import AfterValidator, BaseModel, Field, WithJsonSchema

from steptrain.control.admission import parse_posted
from steptrain.errors import ForbiddenError, InputError, MediaTypeError, SteptrainError, TooLargeError
from steptrain.runs import catalog
from steptrain.runs.catalog import RUN_ID, check_run_id, new_run_id
from steptrain.runs.records import Record
from steptrain.settings import current_settings
from steptrain.spec import Spec
from steptrain.spec.validation import MAX_BYTES, Strict, parse, parse_json
from steptrain.views.runs import RunView, SearchView

RunId = Annotated[str, AfterValidator(check_run_id), WithJsonSchema({"type": "string", "pattern": f"^{RUN_ID}$"})]

AnyRun = SearchView | RunView

JSON = "application/json"
BYTES = "application/octet-stream"
NO_CACHE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}

Params = ParamSpec("Params")
Out = TypeVar("Out")

# Longer ones stay text, and are refused as such.
_MAX_DIGITS = 18


class NewId(Strict):
    id: RunId = Field(default_factory=new_run_id, description="Naming the id makes the request safe to repeat.")


class Deleted(Record):
    id: str
    deleted: Literal[True] = True


class Problem(Record):
    code: str
    message: str
    field: str | None = Field(description="The dotted path of the key at fault, where there is one.")


class Refusal(Record):
    error: Problem


@dataclass(frozen=True)
class Operation:
    """What a route takes and gives. It both validates and describes the route."""

    name: str
    method: str
    path: str
    summary: str
    details: str = ""
    query: type[Strict] | None = None
    body: type[Strict] | str | None = None
    """The type of a JSON body, or the media type of any other."""
    answer: Any = None
    """The same for the answer. None if the handler does not say."""
    status: int = 200
    takes_record: bool = False
    keyed: bool = True


OPERATIONS: dict[str, Operation] = {}
"""Every route that has been registered, by its function's name."""


def parse_query(model: type[Strict], params: Mapping[str, str]) -> Strict:
    """Validate a query. Unknown names are ignored, since the host has some of its own, such as `code`."""
    given: dict[str, object] = {}
    for name, field in model.model_fields.items():
        text = params.get(name)
        # A blank counts as absent, as forms send it. But a start with a blank id would not be safe to repeat.
        if text or (text is not None and name == "id"):
            is_number = field.annotation is int and text.isascii() and text.isdecimal() and len(text) <= _MAX_DIGITS
            given[name] = int(text) if is_number else text
    return parse(model, given, "the query")


class ApiRequest:
    """One HTTP request, with the settings and the Durable client that serve it."""

    def __init__(self, http: func.HttpRequest, durable: df.DurableOrchestrationClient) -> None:
        # Core Tools asks for no key, so without this any web page could start runs on a developer's machine.
        origin, own = http.headers.get("origin"), urlsplit(http.url).netloc.lower()
        if origin is not None and origin.lower() not in {f"http://{own}", f"https://{own}"}:
            raise ForbiddenError("requests from other web pages are refused", field="Origin")
        self.http, self.durable, self.path = http, durable, http.route_params
        self.settings = current_settings()
        self.store = self.settings.store
        self.other_host: asyncio.Future[bool] | None = None
        """Whether another host is at work on the store, once reconcile has had to ask."""

    @property
    def owner(self) -> str | None:
        return unquote(self.http.headers.get("x-steptrain-owner", "").encode(errors="replace"))[:200] or None

    async def arguments(self, operation: Operation) -> dict[str, object]:
        """Validate what the handler takes, and look up its run."""
        arguments: dict[str, object] = {}
        # The Functions host drops a body of unknown length. Taken as empty, it would mean "use the defaults".
        if operation.body is not None and "transfer-encoding" in self.http.headers and not self.http.get_body():
            raise InputError(
                "the Functions host does not pass on a chunked body. Send it whole, with a Content-Length header and "
                "no Transfer-Encoding",
                field="Transfer-Encoding",
            )
        if isinstance(operation.body, str):
            self._require_media_type(operation.body)
        elif operation.body is not None:
            body = self._json()
            is_spec = operation.body is Spec
            arguments["body"] = parse_posted(body) if is_spec else parse(operation.body, body, "the body")
        if operation.query is not None:
            arguments["query"] = parse_query(operation.query, self.http.params)
        if operation.takes_record:
            arguments["record"] = await asyncio.to_thread(catalog.get, self.store, check_run_id(self.path["id"]))
        return arguments

    def _json(self) -> object:
        data = self.http.get_body()
        if len(data) > MAX_BYTES:
            raise TooLargeError(f"the body has {len(data):,} bytes; the limit is 1 MiB")
        if not data.strip():
            return {}
        # A web page can send a form or plain text to any address, but JSON only where CORS lets it.
        self._require_media_type(JSON)
        return parse_json(data)

    def _require_media_type(self, media_type: str) -> None:
        if self.http.headers.get("content-type", "").partition(";")[0].strip().lower() != media_type:
            raise MediaTypeError(f"send the body with the header Content-Type: {media_type}")


async def in_own_thread(function: Callable[Params, Out], /, *args: Params.args, **kwargs: Params.kwargs) -> Out:
    """Run a call that may wait. The few threads of `asyncio.to_thread` stay free to answer status calls."""
    pool = ThreadPoolExecutor(1, "waiting")
    try:
        return await asyncio.wrap_future(pool.submit(function, *args, **kwargs))
    finally:
        pool.shutdown(wait=False)


Handler = TypeVar("Handler", bound=Callable[..., Any])


def route(
    blueprint: df.Blueprint, method: str, path: str, *, status: int = 200, takes: str | None = None, gives: Any = None
) -> Callable[[Handler], Handler]:
    """Register a handler as an HTTP function that needs a function key.

    The handler takes an ApiRequest, and any of `record` (the run that the path names), `query` and `body`. Unless it
    is a coroutine, it runs in a thread. Its annotations validate the request, and with its docstring make its entry
    in openapi.json. One that reads bytes names their media type in `takes`. One that builds its own response names
    the media type, or the type of its JSON, in `gives`.
    """

    def register(handler: Handler) -> Handler:
        name, hints = handler.__name__, get_type_hints(handler)
        summary, _, details = (inspect.getdoc(handler) or "").partition("\n\n")
        query, body = hints.get("query"), hints.get("body", takes)
        answer = gives or (None if hints.get("return") is func.HttpResponse else hints.get("return"))
        operation = Operation(name, method, path, summary, details, query, body, answer, status, "record" in hints)
        OPERATIONS[name] = operation

        async def function(req: func.HttpRequest, client: df.DurableOrchestrationClient) -> func.HttpResponse:
            try:
                request = ApiRequest(req, client)
                call = functools.partial(handler, request, **await request.arguments(operation))
                in_thread = asyncio.to_thread if method == "GET" else in_own_thread
                result = await (call() if inspect.iscoroutinefunction(handler) else in_thread(call))
            except SteptrainError as error:
                return error_response(error)
            return json_response(result.model_dump(mode="json"), status) if isinstance(result, BaseModel) else result

        function.__name__ = name
        expose = blueprint.route(route=path, methods=[method], auth_level=func.AuthLevel.FUNCTION)
        expose(blueprint.durable_client_input(client_name="client")(function))
        return handler

    return register


def json_response(body: Any, status: int = 200) -> func.HttpResponse:
    return func.HttpResponse(json.dumps(body, allow_nan=False), status_code=status, mimetype=JSON, headers=NO_CACHE)


def marked_existing(answer: dict[str, Any], status: int) -> func.HttpResponse:
    """Answer a start or a fork that found its run there already."""
    return json_response(answer | {"existed": True}, status)


def error_response(error: SteptrainError) -> func.HttpResponse:
    problem = Problem(code=error.code, message=error.message, field=error.field)
    return json_response(Refusal(error=problem).model_dump(), error.http_status)


def attachment(data: bytes) -> func.HttpResponse:
    # A browser must never take users' bytes for a page of this origin.
    headers = {"Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"}
    return func.HttpResponse(data, mimetype=BYTES, headers=headers)
