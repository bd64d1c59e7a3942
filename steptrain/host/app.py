"""Imports function_app.py, and finds its functions and routes through the SDK's binding metadata."""

import importlib.util
import inspect
import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, Self

import azure.functions as func

from steptrain.errors import InputError, SettingError

# Not "function_app": the SDK indexes an app object only once, so the host needs a copy of its own.
_MODULE_NAME = "_hosted_function_app"
_TRIGGERS = ("httpTrigger", "orchestrationTrigger", "activityTrigger")

_PARAMETER = re.compile(r"\{(\*{0,2})(\w+)(\??)\}")


class _Kind(IntEnum):
    """In order of precedence, so that `runs/latest` wins over `runs/{id}`."""

    LITERAL = 0
    REQUIRED = 1
    OPTIONAL = 2
    REST = 3


@dataclass(frozen=True)
class Route:
    """A template such as `runs/{id}/pause`: literals, `{name}`, and a final `{name?}` or `{*name}`."""

    parts: tuple[tuple[_Kind, str], ...]

    @classmethod
    def parse(cls, template: str) -> Self:
        if template.lower().lstrip("/").startswith(("admin", "runtime")):
            raise SettingError(f"route {template!r}: Azure reserves routes that begin with admin or runtime")
        parts = []
        for text in filter(None, template.split("/")):
            if match := _PARAMETER.fullmatch(text):
                parts.append((_Kind.REST if match[1] else _Kind.OPTIONAL if match[3] else _Kind.REQUIRED, match[2]))
            elif "{" in text or "}" in text:
                raise SettingError(f"route {template!r}: the embedded host does not support {text}")
            else:
                parts.append((_Kind.LITERAL, text.lower()))
        return cls(tuple(parts))

    @property
    def precedence(self) -> tuple[int, ...]:
        return tuple(kind for kind, _ in self.parts)

    def match(self, segments: Sequence[str]) -> dict[str, str] | None:
        """Return the route's parameters if it matches the path, else None."""
        values: dict[str, str] = {}
        for index, (kind, text) in enumerate(self.parts):
            if index == len(segments):
                return values if kind >= _Kind.OPTIONAL else None
            if kind is _Kind.REST:
                return values | {text: "/".join(segments[index:])}
            if kind is _Kind.LITERAL:
                if segments[index].lower() != text:
                    return None
            elif segments[index]:
                values[text] = segments[index]
            else:
                return None
        return values if len(segments) == len(self.parts) else None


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
    route: Route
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
        for endpoint in self.endpoints:
            allowed = not endpoint.methods or method in endpoint.methods
            if allowed and (route_params := endpoint.route.match(path)) is not None:
                return endpoint, route_params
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
            methods = frozenset(method.upper() for method in trigger.get("methods") or ())
            anonymous = trigger.get("authLevel", "").lower() == "anonymous"
            endpoints.append(Endpoint(function, Route.parse(trigger["route"]), methods, anonymous))
        elif trigger["type"] == "orchestrationTrigger":
            orchestrators[(trigger.get("orchestration") or function.name).lower()] = function
        else:
            activities[(trigger.get("activity") or function.name).lower()] = function
    endpoints.sort(key=lambda endpoint: endpoint.route.precedence)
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


def _named(functions: Mapping[str, Function], name: str, kind: str) -> Function:
    if (function := functions.get(name.lower())) is None:
        known = ", ".join(sorted(function.name for function in functions.values())) or "none"
        raise InputError(f"the app has no {kind} named {name!r} (it has {known})")
    return function
