"""The API's description in OpenAPI 3.1, made from the types that its routes declare."""

import functools
import re
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any

import azure.durable_functions as df
import azure.functions as func
from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaMode

import steptrain
from steptrain.spec.json_schema import WithShortForms
from steptrain.spec.validation import Strict
from steptrain.uploads.chunks import Hash
from triggers.web import JSON, OPERATIONS, Call, NewId, Operation, Refusal, RunId, answer, route

blueprint = df.Blueprint()

Json = dict[str, Any]

_PATH_PARAMETERS: dict[str, tuple[Any, str]] = {
    "id": (RunId, "The id of the run, trial or dry run."),
    "checkpoint": (str, "A checkpoint's id. To describe one, also `latest` or `best`."),
    "asset": (str, "The file's name, as the page gives it."),
    "hash": (Hash, "The chunk's SHA-256."),
}
_OWNER = {
    "name": "x-steptrain-owner",
    "in": "header",
    "description": "A new run's owner, in percent-encoded UTF-8.",
    "schema": {"type": "string"},
}
_REFUSALS = {
    400: "Malformed JSON, or a bad spec, id or query. The host itself refuses an overlong URL, in plain text.",
    401: "The key is missing or wrong. Azure sends no body.",
    403: "A foreign Origin or Host, or uploaded code on a host that runs none.",
    404: "There is no such run, checkpoint or chunk.",
    409: "The id is taken, or the request does not fit the run's status.",
    413: "The body or an upload is over its limit.",
    415: "The body has another content type.",
    500: "The host or its store needs mending. The message says how.",
    503: "The store cannot be reached. Try again.",
}


@route(blueprint, "GET", "openapi.json", gives=Json)
async def get_openapi(call: Call) -> func.HttpResponse:
    """Get this description"""
    return answer(_description())


@functools.cache
def _description() -> Json:
    return describe(OPERATIONS.values())


class _Generator(WithShortForms):
    def field_is_required(self, field: Any, total: bool) -> bool:
        """An answer has every key, also those with defaults."""
        return self.mode == "serialization" or super().field_is_required(field, total)

    def tuple_schema(self, schema: Any) -> Json:
        """As a list of fixed length, since many tools cannot read prefixItems."""
        described = super().tuple_schema(schema)
        if members := described.pop("prefixItems", None):
            described["items"] = self.get_flattened_anyof(members)
        return described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def describe(operations: Iterable[Operation]) -> Json:
    operations = list(operations)
    kinds: list[tuple[Any, JsonSchemaMode]] = [(Refusal, "serialization")]
    kinds += [(each.body, "validation") for each in operations] + [
        (each.answer, "serialization") for each in operations
    ]
    schemas, definitions = TypeAdapter.json_schemas(
        [(kind, mode, TypeAdapter(kind)) for kind, mode in kinds if kind and not isinstance(kind, str)],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Generator,
    )

    def content(kind: Any, mode: JsonSchemaMode) -> Json:
        return {kind or "*/*": {}} if kind is None or isinstance(kind, str) else {JSON: {"schema": schemas[kind, mode]}}

    paths: dict[str, Json] = {}
    for each in operations:
        success = {"description": HTTPStatus(each.status).phrase, "content": content(each.answer, "serialization")}
        refusals = {str(status): {"$ref": f"#/components/responses/{_name(status)}"} for status in _statuses(each)}
        described: Json = {
            "operationId": each.name,
            "summary": each.summary,
            "description": each.details,
            "tags": [re.split(r"[/.]", each.path)[0]],
            "parameters": _parameters(each),
            "requestBody": each.body
            and {"required": _is_required(each.body), "content": content(each.body, "validation")},
            "responses": {str(each.status): success} | refusals,
        }
        described = {key: value for key, value in described.items() if value}
        paths.setdefault(f"/{each.path}", {})[each.method.lower()] = described | (
            {} if each.keyed else {"security": []}
        )
    responses: Json = {
        _name(status): {"description": cause, "content": content(Refusal, "serialization")}
        for status, cause in _REFUSALS.items()
    }
    responses[_name(400)]["content"]["text/plain"] = {}
    return {
        "openapi": "3.1.0",
        "info": {"title": "steptrain", "version": steptrain.__version__, "description": steptrain.__doc__},
        "servers": [{"url": "/api"}],
        "security": [{"key": []}],
        "paths": paths,
        "components": {
            "schemas": definitions["$defs"],
            "responses": responses,
            "securitySchemes": {"key": {"type": "apiKey", "in": "header", "name": "x-functions-key"}},
        },
    }


def _name(status: int) -> str:
    return f"Error{status}"


def _statuses(operation: Operation) -> list[int]:
    impossible = {413, 415} if operation.body is None else set()
    return [status for status in _REFUSALS if status not in impossible and (operation.keyed or status != 401)]


def _is_required(body: type[Strict] | str) -> bool:
    return isinstance(body, str) or any(field.is_required() for field in body.model_fields.values())


def _parameters(operation: Operation) -> list[Json]:
    found = []
    for name in re.findall(r"\{(\w+)\}", operation.path):
        kind, meaning = _PATH_PARAMETERS.get(name, (str, ""))
        schema = TypeAdapter(kind).json_schema()
        found.append({"name": name, "in": "path", "required": True, "description": meaning, "schema": schema})
    query = operation.query.model_json_schema(schema_generator=_Generator) if operation.query else {}
    for name, schema in query.get("properties", {}).items():
        meaning, required = schema.pop("description", ""), name in query.get("required", ())
        found.append(
            {"name": name, "in": "query", "required": required, "description": meaning, "schema": _no_null(schema)}
        )
    makes_a_run = operation.query is NewId and operation.path.startswith("runs")
    return [*found, _OWNER] if makes_a_run else found


def _no_null(schema: Json) -> Json:
    """A query cannot say null: it leaves the name out."""
    choices = [choice for choice in schema.get("anyOf", []) if choice != {"type": "null"}]
    rest = {key: value for key, value in schema.items() if key != "anyOf" and value is not None}
    return rest | (choices[0] if len(choices) == 1 else {"anyOf": choices} if choices else {})
