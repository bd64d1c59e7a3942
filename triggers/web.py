"""What every HTTP function shares: registering a route, guarding a request, and the shape of answers and errors."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, get_type_hints
from urllib.parse import unquote, urlsplit

import azure.durable_functions as df
import azure.functions as func
from pydantic import AfterValidator, BaseModel, Field, WithJsonSchema

from steptrain.errors import ForbiddenError, MediaTypeError, SteptrainError, TooLargeError
from steptrain.runs import catalog
from steptrain.runs.catalog import RUN_ID, RunRecord, check_run_id, new_run_id
from steptrain.runs.records import Record
from steptrain.search import trial_runs
from steptrain.settings import Settings, current_settings
from steptrain.spec import Spec, parse_spec
from steptrain.spec.document import MAX_BYTES, parse_json
from steptrain.spec.validation import Strict, parse
from steptrain.views.runs import RunView, SearchView

RunId = Annotated[str, AfterValidator(check_run_id), WithJsonSchema({"type": "string", "pattern": f"^{RUN_ID}$"})]

AnyRun = SearchView | RunView

JSON = "application/json"
BYTES = "application/octet-stream"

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
    keyed: bool = True

    @classmethod
    def of(
        cls, handler: Callable[..., object], method: str, path: str, status: int, takes: str | None, gives: Any
    ) -> "Operation":
        hints = get_type_hints(handler)
        summary, _, details = (inspect.getdoc(handler) or "").partition("\n\n")
        returned = None if hints.get("return") is func.HttpResponse else hints.get("return")
        query, body = hints.get("query"), hints.get("body", takes)
        return cls(handler.__name__, method, path, summary, details, query, body, gives or returned, status)


OPERATIONS: dict[str, Operation] = {}
"""Every route that has been registered, by its function's name."""


def parse_query(model: type[Strict], params: Mapping[str, str]) -> Strict:
    """Unknown names are passed over, since the host has some of its own, such as `code`."""
    given: dict[str, object] = {}
    for name, field in model.model_fields.items():
        text = params.get(name)
        # A blank counts as absent, as forms send it. But a start with a blank id would not be safe to repeat.
        if text or (text is not None and name == "id"):
            is_number = field.annotation is int and text.isascii() and text.isdecimal() and len(text) <= _MAX_DIGITS
            given[name] = int(text) if is_number else text
    return parse(model, given, "the query")


class Call:
    """One request, with the settings and the Durable client that serve it."""

    def __init__(self, request: func.HttpRequest, durable: df.DurableOrchestrationClient) -> None:
        self.request, self.durable = request, durable
        self.settings: Settings = current_settings()

    def body(self) -> object:
        """The JSON body, or an empty object."""
        data = self.request.get_body()
        if len(data) > MAX_BYTES:
            raise TooLargeError(f"the body has {len(data):,} bytes; the limit is 1 MiB")
        if not data.strip():
            return {}
        # A web page can send a form or plain text to any address, but JSON only where CORS lets it.
        self.require_media_type(JSON)
        return parse_json(data)

    def require_media_type(self, media_type: str) -> None:
        if self.request.headers.get("content-type", "").partition(";")[0].strip().lower() != media_type:
            raise MediaTypeError(f"send the body with the header Content-Type: {media_type}")

    def owner(self) -> str | None:
        return unquote(self.request.headers.get("x-steptrain-owner", "").encode(errors="replace"))[:200] or None

    async def record(self) -> RunRecord:
        """The run that the route names."""
        return await asyncio.to_thread(catalog.get, self.settings.store, check_run_id(self.request.route_params["id"]))

    async def subject(self, *, needed: bool = True) -> RunRecord:
        """The same, but for a search its winner. Until there is one, the search itself unless it is `needed`."""
        record, store = await self.record(), self.settings.store
        winner = await asyncio.to_thread(trial_runs.winner_of, store, record)
        if winner is None and needed:
            raise await asyncio.to_thread(trial_runs.no_winner, store, record)
        return winner or record


Handler = TypeVar("Handler", bound=Callable[..., Awaitable[func.HttpResponse | BaseModel]])


def route(
    blueprint: df.Blueprint, method: str, path: str, *, status: int = 200, takes: str | None = None, gives: Any = None
) -> Callable[[Handler], Handler]:
    """Register a handler as an HTTP function that needs a function key.

    The handler takes a Call, then `query` and `body` if it has such: they are validated by their annotations. It
    returns the model that it is annotated with. Those types and its docstring make its entry in openapi.json.
    One that reads bytes names their media type in `takes`. One that builds its own response names the media type,
    or the type of its JSON, in `gives`.
    """

    def register(handler: Handler) -> Handler:
        operation = OPERATIONS[handler.__name__] = Operation.of(handler, method, path, status, takes, gives)

        async def function(req: func.HttpRequest, client: df.DurableOrchestrationClient) -> func.HttpResponse:
            try:
                _refuse_foreign_origin(req)
                call = Call(req, client)
                result = await handler(call, **_arguments(operation, call))
            except SteptrainError as error:
                problem = Problem(code=error.code, message=error.message, field=error.field)
                return answer(Refusal(error=problem).model_dump(), error.http_status)
            return answer(result.model_dump(mode="json"), status) if isinstance(result, BaseModel) else result

        function.__name__ = handler.__name__
        expose = blueprint.route(route=path, methods=[method], auth_level=func.AuthLevel.FUNCTION)
        expose(blueprint.durable_client_input(client_name="client")(function))
        return handler

    return register


def answer(body: Any, status: int = 200) -> func.HttpResponse:
    return func.HttpResponse(
        json.dumps(body, allow_nan=False),
        status_code=status,
        mimetype=JSON,
        headers={"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"},
    )


def attachment(data: bytes) -> func.HttpResponse:
    # A browser must never take users' bytes for a page of this origin.
    headers = {"Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"}
    return func.HttpResponse(data, mimetype=BYTES, headers=headers)


def _arguments(operation: Operation, call: Call) -> dict[str, Strict]:
    arguments: dict[str, Strict] = {}
    if isinstance(operation.body, str):
        call.require_media_type(operation.body)
    elif operation.body is Spec:
        arguments["body"] = parse_spec(call.body())
    elif operation.body is not None:
        arguments["body"] = parse(operation.body, call.body(), "the body")
    if operation.query is not None:
        arguments["query"] = parse_query(operation.query, call.request.params)
    return arguments


def _refuse_foreign_origin(request: func.HttpRequest) -> None:
    """Core Tools asks for no key, so without this any web page could start runs on a developer's machine."""
    origin = request.headers.get("origin")
    own = urlsplit(request.url).netloc.lower()
    if origin is not None and origin.lower() not in {f"http://{own}", f"https://{own}"}:
        raise ForbiddenError("requests from other web pages are refused", field="Origin")
