"""Lists steptrain's public surface, one item to a line. surface.txt pins it: it may grow, and never shrink.

    python -m tests.compatibility.surface --add    # pins what is new, and removes nothing

Each line stands alone, so an addition changes no other. What a caller must give is one line, so that a new demand
counts as a change. Help texts, descriptions and type annotations are left out.
"""

import ast
import asyncio
import contextlib
import enum
import functools
import importlib
import inspect
import json
import os
import re
import runpy
import sys
import textwrap
from pathlib import Path
from unittest import mock

import azure.functions as func
import typer

import steptrain
import steptrain.errors
import steptrain.host
from steptrain.spec import parse_spec

PINNED = Path(__file__).with_name("surface.txt")
PACKAGE = Path(steptrain.__file__).parent

PAYLOAD_TYPES = {
    "TrainActivity": "TrainRequest",
    "EvaluateActivity": "EvaluateRequest",
    "EstimateActivity": "EstimateRequest",
    "SearchActivity": "SearchRequest",
    "RetryActivity": "RetryRequest",
}
PROSE = {"description", "summary", "title", "examples", "tags"}
# steptrain sets these for its own jobs and tests.
INTERNAL_SETTINGS = re.compile(r"STEPTRAIN_(HARSH|JOB|HOST_DATA_DIR|RAY_PLAN|AZUREML_ORDER|AZUREML_RESOURCES)")
# Users are handed these objects and never build them. The attributes are the adapter's own.
INTERNAL_MEMBERS = {
    "Run": {"__init__"},
    "PyTorchTrialContext": {"__init__", "last_loss", "scalers"},
    "LRScheduler": {"scheduler", "mode", "frequency"},
}


def surface():
    from function_app import app

    functions = app.get_functions()
    parts = [triggers(functions), routes(functions), activities(), spec(), commands(), settings(), python_names()]
    return {line for part in parts for line in part}


@functools.cache
def sources():
    return {path: path.read_text(encoding="utf-8") for path in sorted(PACKAGE.rglob("*.py"))}


def find(name):
    """Get an internal object from whichever module defines it, so that modules can move."""
    paths = [path for path, text in sources().items() if re.search(rf"^(class |def )?{name}\b[(: ]", text, re.M)]
    if len(paths) != 1:
        raise LookupError(f"{name} is defined in {len(paths)} modules. If it was renamed, rename it in {__file__}")
    module = ".".join(paths[0].relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    return getattr(importlib.import_module(module), name)


def triggers(functions):
    for function in functions:
        for binding in map(json.loads, function.get_raw_bindings()):
            if binding["type"].endswith("Trigger"):
                route = [*binding.get("methods", []), binding.get("route"), binding.get("authLevel")]
                yield " ".join(filter(None, ["function", function.get_function_name(), binding["type"], *route]))


def routes(functions):
    (serve,) = (each.get_user_function() for each in functions if each.get_function_name() == "get_openapi")
    request = func.HttpRequest("GET", "http://localhost/api/openapi.json", body=b"")
    document = json.loads(asyncio.run(inspect.unwrap(serve)(req=request, client=None)).get_body())
    components = document["components"]
    yield from leaves("http servers", document["servers"])
    yield from leaves("http security", components["securitySchemes"])
    for name, response in components["responses"].items():
        yield from content(f"http {name}", response)

    bodies = []
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            at = f"http {path} {method.upper()}"
            yield f"{at} is {operation['operationId']}"
            yield f"{at} security {json.dumps(operation.get('security', document['security']))}"
            parameters, body = operation.get("parameters", []), operation.get("requestBody", {})
            required = [each["name"] for each in parameters if each.get("required")]
            yield requires(at, [*required, "a body"] if body.get("required") else required)
            for parameter in parameters:
                yield from schema(f"{at} {parameter['in']} {parameter['name']}", parameter["schema"])
            yield from content(f"{at} body", body)
            bodies.append(body)
            for status, response in operation["responses"].items():
                yield f"{at} {status} {response.get('$ref', '').rpartition('/')[2]}".strip()
                yield from content(f"{at} {status}", response)

    given = referenced(bodies, components["schemas"])
    for name, described in components["schemas"].items():
        yield from schema(f"schema {name}", described, is_input=name in given)


def referenced(value, definitions):
    """The names of the schemas that `value` leads to."""
    found, waiting = set(), [value]
    while waiting:
        names = set(re.findall(r'"\$ref": "[^"]*/([^"/]+)"', json.dumps(waiting.pop()))) - found
        found |= names
        waiting += [definitions[name] for name in names]
    return found


def content(at, message):
    for media_type, described in message.get("content", {}).items():
        yield from schema(f"{at} {media_type}", described.get("schema", {}))


def schema(at, described, *, is_input=True, inline=None):
    """`inline` holds the schemas whose names are not public. Their keys are listed in place of the name."""
    nested = functools.partial(schema, is_input=is_input, inline=inline)
    if not described.keys() - PROSE:
        yield f"{at} any"
    if "properties" in described and is_input:
        yield requires(at, described.get("required", []))
    for key, value in described.items():
        match key:
            case "$ref":
                name = value.rpartition("/")[2]
                yield from nested(at, inline[name]) if name in (inline or {}) else [f"{at} is {name}"]
            case "properties":
                for name, member in value.items():
                    yield from nested(f"{at}.{name}", member)
            case "anyOf" | "oneOf" | "allOf":
                for choice in value:
                    yield from nested(at, choice)
            case "items" | "additionalProperties" | "propertyNames" if isinstance(value, dict):
                yield from nested(f"{at}[{key}]", value)
            case "enum" | "const":
                yield from (f"{at} value {json.dumps(each)}" for each in (value if key == "enum" else [value]))
            case "required":
                yield from (f"{at}.{name} is always there" for name in value if not is_input)
            case "default":
                yield from leaves(f"{at} default", value)
            case _ if key not in PROSE | {"$defs"}:
                yield f"{at} {key} {json.dumps(value, sort_keys=True)}"


def requires(at, names):
    return f"{at} requires {', '.join(sorted(names)) or 'nothing'}"


def leaves(at, value, separator=" "):
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from leaves(f"{at}{separator}{key}", item, ".")
    else:
        yield f"{at} = {json.dumps(value, sort_keys=True)}"


def keys_of(at, model, *, is_input=True):
    described = model.model_json_schema(mode="validation" if is_input else "serialization")
    # The spec has lines of its own. As a route's body it is also among the schemas.
    inline = {name: each for name, each in described.get("$defs", {}).items() if name != "Spec"}
    return schema(at, described, is_input=is_input, inline=inline)


def activities():
    """Results are listed together, whatever their types. test_hashes.py checks which activity gives which key."""
    for name, payload in PAYLOAD_TYPES.items():
        yield from keys_of(f"activity {name} payload", find(payload))
    for name, result in vars(inspect.getmodule(find("TrainRequest"))).items():
        if name.endswith("Result") and hasattr(result, "model_json_schema"):
            for line in keys_of("result", result, is_input=False):
                key, _, fact = line.partition(" ")
                yield f"activity {line if fact.startswith('value ') else key}"


def spec():
    """What the schemas cannot say: defaults that are worked out, and the keys inside free-form sections."""
    cases = [{}, {"resources": {"executor": "ray"}}, {"early_stopping": True}, {"monitor": {"metric": "accuracy"}}]
    cases += [{"schedule": name} for name in ("constant", "step", "cosine", "one-cycle", "plateau")]
    cases += [{"optimizer": {"name": name}} for name in ("adamw", "sgd")]
    space = {"seed": {"type": "categorical", "vals": [1, 2]}}
    cases += [{"search": {"searcher": name, "max_trials": 2, "space": space}} for name in ("adaptive_asha", "tpe")]
    defaults = set(leaves("", parse_spec({}).model_dump(mode="json")))
    yield from (f"spec default{line}" for line in defaults)
    for case in cases:
        (given, *_) = [*leaves("", case)]
        changed = set(leaves("", parse_spec(case).model_dump(mode="json"))) - defaults
        yield from (f"spec with{given}:{line}" for line in changed)
    for name, arguments in find("NETWORK_ARGS").items():
        yield from keys_of(f"spec model {name} args", arguments)
    yield from (f"spec model {name}" for name in find("TORCHVISION"))
    yield from (f"spec data {name}" for name in find("BUILTIN_DATA"))
    yield from keys_of("spec search.space dimension", find("Dimension"))


def commands():
    """Start the program, and take its Typer app in place of running it."""
    with (
        mock.patch.object(typer.Typer, "__call__", autospec=True, return_value=0) as call,
        mock.patch.object(sys, "argv", ["steptrain"]),
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("steptrain", run_name="__main__")
    return command("cli steptrain", typer.main.get_command(call.call_args.args[0]))


def command(at, described):
    yield requires(at, [each.opts[0] for each in described.params if each.required])
    arguments = [each for each in described.params if each.param_type_name == "argument"]
    for each in described.params:
        names = [f"argument {arguments.index(each) + 1}"] if each in arguments else each.opts + each.secondary_opts
        kind = "flag" if getattr(each, "is_flag", False) else "value"
        repeats = ", repeatable" if each.multiple or each.nargs == -1 else ""
        for name in names:
            yield f"{at} {name}: {kind}{repeats} = {shown(each.default)}"
    for name, below in getattr(described, "commands", {}).items():
        yield from command(f"{at} {name}", below)


def settings():
    """The variables that the source names, whole, in a string. A mention in a message does not count."""
    name = r"STEPTRAIN_[A-Z_]*[A-Z]|MLFLOW_(TRACKING_URI|EXPERIMENT_NAME)|AzureWebJobsStorage|AzureFunctionsJobHost__"
    storage_key = r"(?:__)?(accountName|blobServiceUri|credential|clientId|managedIdentityResourceId)"
    for text in sources().values():
        strings = [node.value for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Constant)]
        for string in map(str, strings):
            if re.fullmatch(name, string) and not INTERNAL_SETTINGS.fullmatch(string):
                yield f"setting {string}"
            elif "AzureWebJobsStorage" in strings and (found := re.fullmatch(storage_key, string)):
                yield f"setting AzureWebJobsStorage__{found[1]}"


def python_names():
    for module in (steptrain, steptrain.host):
        for name in module.__all__:
            yield from member(f"python {module.__name__}.{name}", getattr(module, name))
    for name, error in vars(steptrain.errors).items():
        if inspect.isclass(error) and issubclass(error, steptrain.SteptrainError):
            yield from member(f"python steptrain.errors.{name}", error)
    for module in find("_modules")().values():  # what `import determined` gives a trial
        for name, value in vars(module).items():
            if not name.startswith("_"):
                yield from member(f"python {module.__name__}.{name}", value)
    yield from member("python determined.TrialContext.distributed", find("Distributed"))


def member(at, value):
    yield at
    if inspect.isfunction(value):
        yield from signature(at, value)
    elif isinstance(value, enum.EnumType):
        yield from (f"{at}.{each.name} = {each.value!r}" for each in value)
    elif inspect.isclass(value):
        yield from class_members(at, value)
    elif isinstance(value, str | int) and not at.endswith("__version__"):
        yield f"{at} = {value!r}"


def class_members(at, kind):
    ours = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == "steptrain"]
    if issubclass(kind, Exception):
        yield from (f"{at} is a {base.__name__}" for base in kind.__mro__[1:] if issubclass(base, Exception))
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base), *set_in_init(base))}
    for name in names - INTERNAL_MEMBERS.get(kind.__name__, set()):
        if name == "__init__" or not name.startswith("_"):
            yield from member(f"{at}.{name}", getattr(kind, name, None))


def set_in_init(kind):
    if not inspect.isfunction(init := vars(kind).get("__init__")):
        return []
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(init))))
    return [node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]


def signature(at, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield requires(at, [each.name for each in named if each.default is each.empty])
    for position, each in enumerate(parameters, 1):
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{at} parameter {position} is {each.name}"
        if each.kind is not each.POSITIONAL_ONLY:
            yield f"{at} takes {each.name}" + ("" if each.default is each.empty else f" = {shown(each.default)}")


def shown(default):
    return repr(default.value if isinstance(default, enum.Enum) else default)


def pinned():
    return set(PINNED.read_text(encoding="utf-8").splitlines())


if __name__ == "__main__":
    os.environ["STEPTRAIN_STORE"] = "unused"  # a route needs one, and this writes nothing to it
    if sys.argv[1:] == ["--add"]:
        PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | surface())), encoding="utf-8", newline="\n")
    else:
        print(*sorted(surface()), sep="\n")
