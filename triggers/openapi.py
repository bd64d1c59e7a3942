"""The API's description in OpenAPI 3.1, made from the types that its routes declare."""

import functools
import re
from http import HTTPStatus
from typing import Any

import azure.durable_functions as df
import azure.functions as func
from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaMode

import steptrain
from steptrain.spec.json_schema import SchemaGenerator
from steptrain.uploads.chunks import Hash
from triggers.web import JSON, OPERATIONS, ApiRequest, NewId, Operation, Refusal, RunId, json_response, route

blueprint = df.Blueprint()

Json = dict[str, Any]

_PATH_PARAMETERS: dict[str, tuple[Any, str]] = {
    "id": (RunId, "The id of the run, trial or dry run."),
    "checkpoint": (str, "A checkpoint's id. To describe one, also `latest` or `best`."),
    "asset": (str, "The file's name, as the page gives it."),
    "hash": (Hash, "The SHA-256 of the chunk or logged file."),
}
_OWNER = {
    "name": "x-steptrain-owner",
    "in": "header",
    "description": "A new run's owner, in percent-encoded UTF-8.",
    "schema": {"type": "string"},
}
_ERRORS = {
    400: "Malformed JSON, or a bad spec, id or query. The host itself refuses an overlong URL, in plain text.",
    401: "The key is missing or wrong. Azure sends no body.",
    403: "A foreign Origin or Host, or uploaded code on a host that runs none.",
    404: "There is no such run, checkpoint or chunk.",
    409: "The id is taken, or the request does not fit the run's status.",
    413: "The body or an upload is over its limit.",
    415: "The body has another content type.",
    500: "The host or its store needs fixing. The message says how.",
    503: "The store cannot be reached. Try again.",
}


@route(blueprint, "GET", "openapi.json", gives=Json)
async def get_openapi(request: ApiRequest) -> func.HttpResponse:
    """Get this description"""
    return json_response(describe())


@functools.cache
def describe() -> Json:
    operations = OPERATIONS.values()
    kinds: list[tuple[Any, JsonSchemaMode]] = [(Refusal, "serialization")]
    kinds += [(each.body, "validation") for each in operations]
    kinds += [(each.answer, "serialization") for each in operations]
    schemas, definitions = TypeAdapter.json_schemas(
        [(kind, mode, TypeAdapter(kind)) for kind, mode in kinds if kind and not isinstance(kind, str)],
        ref_template="#/components/schemas/{model}",
        schema_generator=SchemaGenerator,
    )

    def content(kind: Any, mode: JsonSchemaMode = "serialization") -> Json:
        return {kind or "*/*": {}} if kind is None or isinstance(kind, str) else {JSON: {"schema": schemas[kind, mode]}}

    paths: dict[str, Json] = {}
    for each in operations:
        success = {"description": HTTPStatus(each.status).phrase, "content": content(each.answer)}
        impossible = (set() if each.body else {413, 415}) | (set() if each.keyed else {401})
        errors = {str(n): {"$ref": f"#/components/responses/Error{n}"} for n in _ERRORS if n not in impossible}
        described: Json = {
            "operationId": each.name,
            "summary": each.summary,
            "description": each.details,
            "tags": [re.split(r"[/.]", each.path)[0]],
            "parameters": _parameters(each),
            "responses": {str(each.status): success} | errors,
        }
        described = {key: value for key, value in described.items() if value}
        if body := each.body:
            required = isinstance(body, str) or any(field.is_required() for field in body.model_fields.values())
            described["requestBody"] = {"required": required, "content": content(body, "validation")}
        if not each.keyed:
            described["security"] = []
        paths.setdefault(f"/{each.path}", {})[each.method.lower()] = described
    responses: Json = {f"Error{n}": {"description": why, "content": content(Refusal)} for n, why in _ERRORS.items()}
    responses["Error400"]["content"]["text/plain"] = {}
    keys = {"key": {"type": "apiKey", "in": "header", "name": "x-functions-key"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "steptrain", "version": steptrain.__version__, "description": steptrain.__doc__},
        "servers": [{"url": "/api"}],
        "security": [{"key": []}],
        "paths": paths,
        "components": {"schemas": definitions["$defs"], "responses": responses, "securitySchemes": keys},
    }


def _parameters(operation: Operation) -> list[Json]:
    found = []
    for name in re.findall(r"\{(\w+)\}", operation.path):
        kind, meaning = _PATH_PARAMETERS.get(name, (str, ""))
        schema = TypeAdapter(kind).json_schema()
        found.append({"name": name, "in": "path", "required": True, "description": meaning, "schema": schema})
    query = operation.query.model_json_schema(schema_generator=SchemaGenerator) if operation.query else {}
    for name, schema in query.get("properties", {}).items():
        meaning, required = schema.pop("description", ""), name in query.get("required", ())
        found.append(
            {"name": name, "in": "query", "required": required, "description": meaning, "schema": _no_null(schema)}
        )
    makes_a_run = operation.query is NewId and operation.path.startswith("runs")
    return [*found, _OWNER] if makes_a_run else found


def _no_null(schema: Json) -> Json:
    """Remove null from a schema, since a query leaves the name out instead."""
    choices = [choice for choice in schema.get("anyOf", []) if choice != {"type": "null"}]
    rest = {key: value for key, value in schema.items() if key != "anyOf" and value is not None}
    return rest | (choices[0] if len(choices) == 1 else {"anyOf": choices} if choices else {})
