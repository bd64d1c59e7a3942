"""The hosted app: finds the functions and routes of function_app.py through the SDK's metadata, and calls them."""

import asyncio
import concurrent.futures
import importlib.util
import inspect
import json
import re
import sys
import threading
import traceback
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.parse import unquote

import azure.functions as func

from steptrain.errors import InputError, SettingError

# Not "function_app": the SDK indexes an app object only once, so the host needs a copy of its own.
_MODULE_NAME = "_hosted_function_app"
_TRIGGERS = ("httpTrigger", "orchestrationTrigger", "activityTrigger")

# The kinds of segment in a route, each with the pattern that it stands for. Where two routes match, the earlier
# kind wins, so `runs/latest` wins over `runs/{id}`.
_SEGMENT_KINDS = (
    (r"([^{}]+)", "/{}"),
    (r"\{(\w+)\}", "/(?P<{}>[^/]+)"),
    (r"\{(\w+)\?\}", "(?:/(?P<{}>[^/]+))?"),
    (r"\{\*{1,2}(\w+)\??\}", "(?:/(?P<{}>.*))?"),
)


@dataclass(frozen=True)
class Function:
    name: str
    code: Callable[..., Any]
    trigger_parameter: str
    client_parameters: tuple[str, ...]
    takes_context: bool


@dataclass(frozen=True)
class Endpoint:
    function: Function
    pattern: re.Pattern[str]
    precedence: tuple[int, ...]
    methods: frozenset[str]  # empty means all
    anonymous: bool


@dataclass(frozen=True)
class App:
    """An app's functions. As on Azure, names and routes ignore case."""

    endpoints: tuple[Endpoint, ...]
    orchestrators: Mapping[str, Function]
    activities: Mapping[str, Function]

    def find_endpoint(self, method: str, path: Sequence[str]) -> tuple[Endpoint | None, dict[str, str] | None]:
        """Return the endpoint for a path below /api, with its route parameters."""
        escaped = "".join("/" + segment.replace("%", "%25").replace("/", "%2F") for segment in path)
        for endpoint in self.endpoints:
            if (not endpoint.methods or method in endpoint.methods) and (match := endpoint.pattern.fullmatch(escaped)):
                return endpoint, {name: unquote(value) for name, value in match.groupdict().items() if value}
        return None, None

    def orchestrator(self, name: str) -> Function:
        return _named(self.orchestrators, name, "orchestrator")

    def activity(self, name: str) -> Function:
        return _named(self.activities, name, "activity")


def load_app(root: Path) -> App:
    """Index the app under `root`, which must be on `sys.path` already."""
    endpoints: list[Endpoint] = []
    orchestrators: dict[str, Function] = {}
    activities: dict[str, Function] = {}
    for declared in _declared_functions(root / "function_app.py"):
        bindings = [json.loads(text) for text in declared.get_raw_bindings()]
        function, trigger = _describe(str(declared.get_function_name()), declared.get_user_function(), bindings)
        if trigger["type"] == "httpTrigger":
            endpoints.append(_endpoint(function, trigger))
        elif trigger["type"] == "orchestrationTrigger":
            orchestrators[(trigger.get("orchestration") or function.name).lower()] = function
        else:
            activities[(trigger.get("activity") or function.name).lower()] = function
    endpoints.sort(key=lambda endpoint: endpoint.precedence)
    return App(tuple(endpoints), orchestrators, activities)


def _declared_functions(script: Path) -> list[func.Function]:
    spec = importlib.util.spec_from_file_location(_MODULE_NAME, script)
    if spec is None or spec.loader is None or not script.is_file():
        raise SettingError(f"{script} does not exist")
    module = sys.modules[_MODULE_NAME] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        apps = [value for value in vars(module).values() if isinstance(value, func.FunctionRegister)]
        if len(apps) != 1:
            raise ValueError(f"it must hold exactly one app object, not {len(apps)}")
        return apps[0].get_functions()
    except Exception as error:
        raise SettingError(f"{script} cannot be loaded: {type(error).__name__}: {error}") from error


def _describe(name: str, code: Callable[..., Any], bindings: list[dict[str, Any]]) -> tuple[Function, dict[str, Any]]:
    for binding in bindings:
        if binding["type"] not in (*_TRIGGERS, "http", "durableClient"):
            raise SettingError(f"function {name}: the embedded host does not support {binding['type']} bindings")
    trigger = next(binding for binding in bindings if binding["type"] in _TRIGGERS)
    clients = tuple(binding["name"] for binding in bindings if binding["type"] == "durableClient")
    bound = {binding["name"] for binding in bindings} - {"$return"}
    if outputs := bound - {trigger["name"], *clients}:
        raise SettingError(f"function {name}: the embedded host does not support the output binding {min(outputs)}")
    parameters = set(inspect.signature(code).parameters)
    if unmatched := (parameters - bound - {"context"}) | (bound - parameters):
        raise SettingError(f"function {name}: its parameters and bindings differ in {', '.join(sorted(unmatched))}")
    return Function(name, code, trigger["name"], clients, "context" in parameters - bound), trigger


def _endpoint(function: Function, trigger: dict[str, Any]) -> Endpoint:
    """Parse a route such as `runs/{id}/pause`: literals, `{name}`, and a final `{name?}` or `{*name}`."""
    route, pattern, precedence = trigger["route"], "", []
    if route.lower().lstrip("/").startswith(("admin", "runtime")):
        raise SettingError(f"route {route!r}: Azure reserves routes that begin with admin or runtime")
    for segment in filter(None, route.split("/")):
        for rank, (form, template) in enumerate(_SEGMENT_KINDS):
            if match := re.fullmatch(form, segment):
                pattern += template.format(re.escape(match[1]))
                precedence.append(rank)
                break
        else:
            raise SettingError(f"route {route!r}: the embedded host does not support {segment}")
    methods = frozenset(method.upper() for method in trigger.get("methods") or ())
    anonymous = trigger.get("authLevel", "").lower() == "anonymous"
    return Endpoint(function, re.compile(pattern, re.IGNORECASE | re.DOTALL), tuple(precedence), methods, anonymous)


def _named(functions: Mapping[str, Function], name: str, kind: str) -> Function:
    if (function := functions.get(name.lower())) is None:
        known = ", ".join(sorted(function.name for function in functions.values())) or "none"
        raise InputError(f"the app has no {kind} named {name!r} (it has {known})")
    return function


_KEY_IN_URL = re.compile(r"(?<=[?&]code=)[^&\s'\"]+")
# Anything shorter would also match ordinary words.
_SHORTEST_SECRET = 8


class FunctionTimeoutError(Exception):
    """A function exceeded its time limit. Its thread cannot be stopped, so it keeps running and its result is lost."""


@dataclass(frozen=True)
class Invoker:
    """Calls a function: an `async def` on the host's loop, a plain `def` on a thread."""

    app_root: Path
    client_binding: str
    timeout_seconds: float | None
    secrets: tuple[str, ...]

    async def call(self, function: Function, argument: object) -> Any:
        arguments = {function.trigger_parameter: argument}
        arguments.update(dict.fromkeys(function.client_parameters, self.client_binding))
        if function.takes_context:  # the part of func.Context that applies to this host
            arguments["context"] = SimpleNamespace(
                invocation_id=str(uuid.uuid4()), function_name=function.name, function_directory=str(self.app_root)
            )
        try:
            async with asyncio.timeout(self.timeout_seconds) as timeout:
                if inspect.iscoroutinefunction(function.code):
                    return await function.code(**arguments)
                return await _on_own_thread(function.name, lambda: function.code(**arguments))
        except TimeoutError:
            if not timeout.expired():
                raise
            raise FunctionTimeoutError(
                f"{function.name} exceeded functionTimeout ({self.timeout_seconds:g} s)"
            ) from None
        except (SystemExit, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) is not None and task.cancelling():
                raise
            raise RuntimeError(f"{function.name} raised {error!r}") from error

    def redact(self, text: str) -> str:
        """Mask the host's keys, which end up in exceptions that quote a URL."""
        for secret in self.secrets:
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        return _KEY_IN_URL.sub("***", text)

    def traceback(self, error: BaseException) -> str:
        return self.redact("".join(traceback.format_exception(error)))


def _on_own_thread(name: str, call: Callable[[], Any]) -> asyncio.Future[Any]:
    # No pool: long or abandoned activities would fill it and starve the rest, and Python joins a pool's
    # threads at exit.
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            # Unless they are wrapped, these would end the event loop or look like a cancellation.
            if isinstance(error, StopIteration | concurrent.futures.CancelledError) or not isinstance(error, Exception):
                cause, error = error, RuntimeError(f"{name} raised {error!r}")
                error.__cause__ = cause
            outcome.set_exception(error)

    future = asyncio.wrap_future(outcome)
    threading.Thread(target=run, name=f"function-{name}", daemon=True).start()
    return future
