"""The Functions host hands a function the header of a chunked request, and no body."""

import asyncio
import json

import azure.functions as func
import pytest

import function_app  # noqa: F401  # registers the routes
from steptrain.errors import InputError
from triggers.web import JSON, OPERATIONS, ApiRequest

pytestmark = pytest.mark.usefixtures("process_store")


def arguments(operation, body, **headers):
    headers["Content-Type"] = operation.body if isinstance(operation.body, str) else JSON
    http = func.HttpRequest(operation.method, "http://localhost:7071/api/any", headers=headers, body=body)
    return asyncio.run(ApiRequest(http, None).arguments(operation))


CHUNKED = {"Transfer-Encoding": "chunked"}
START = next(each for each in OPERATIONS.values() if (each.method, each.path) == ("POST", "runs"))


@pytest.mark.parametrize("name", [name for name, each in OPERATIONS.items() if each.body])
def test_a_dropped_body_is_refused_on_every_route_that_takes_one(name):
    with pytest.raises(InputError, match="with a Content-Length header"):
        arguments(OPERATIONS[name], b"", **CHUNKED)


def test_a_chunked_body_that_arrives_is_used_and_an_empty_post_means_the_defaults():
    assert arguments(START, json.dumps({"seed": 7}).encode(), **CHUNKED)["body"].seed == 7
    assert arguments(START, b"")["body"].seed == 0
