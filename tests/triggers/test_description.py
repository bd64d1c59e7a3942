import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema_rs
import pytest
from ruamel.yaml import YAML

import function_app  # noqa: F401  (importing it registers the routes)
from steptrain.errors import InputError
from steptrain.spec import parse_spec
from triggers.openapi import describe
from triggers.runs import RunsQuery
from triggers.web import OPERATIONS, parse_query

ROOT = Path(__file__).parents[2]

# In a process of its own, because an app lists its functions only once.
LIST_BINDINGS = """
import json
from function_app import app

print(json.dumps([json.loads(binding) for function in app.get_functions() for binding in function.get_raw_bindings()]))
"""


@pytest.fixture(scope="module")
def document():
    return describe()


@pytest.fixture(scope="module")
def operations(document):
    return {(method.upper(), path): each for path, item in document["paths"].items() for method, each in item.items()}


@pytest.fixture(scope="module")
def specs(document, operations):
    schema = operations["POST", "/runs"]["requestBody"]["content"]["application/json"]["schema"]
    return jsonschema_rs.Draft202012Validator(schema | {"components": document["components"]})


@pytest.mark.slow
def test_it_is_valid_openapi(document):
    import schemathesis

    schemathesis.openapi.from_dict(json.loads(json.dumps(document, allow_nan=False))).validate()
    for schema in document["components"]["schemas"].values():
        jsonschema_rs.meta.validate(schema)


def test_every_http_function_is_described_with_its_need_for_a_key(operations):
    bindings = json.loads(subprocess.check_output([sys.executable, "-c", LIST_BINDINGS], cwd=ROOT))
    registered = {
        (method, "/" + re.sub(r"[*?]", "", binding["route"])): binding["authLevel"].lower() == "anonymous"
        for binding in bindings
        if binding["type"] == "httpTrigger"
        for method in binding["methods"]
    }
    assert registered == {place: each.get("security") == [] for place, each in operations.items()}


def test_every_route_says_what_it_does_and_gives():
    assert [each.name for each in OPERATIONS.values() if not (each.summary and each.answer)] == []


def test_the_manual_lists_every_route(operations):
    page = (ROOT / "docs" / "http-api.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| `([A-Z]+) /api(\S+)`", page, re.MULTILINE)) == set(operations)


@pytest.mark.parametrize(
    "spec",
    [
        {"model": "cnn", "data": "mnist", "optimizer": "sgd", "schedule": "cosine", "monitor": "accuracy"},
        {"early_stopping": True, "step": None, "tags": None},
        {"recipe": "a.py:R", "files": ["x/y.txt"], "requirements": "six", "secrets": "KEY"},
        {"model": {"name": "resnet18", "freeze": "backbone"}, "data": {"augment": "flip", "image_size": 32}},
        {"data": {"augment": ["flip", "crop"], "normalize": {"mean": 0.5, "std": 0.2}}},
        {"data": {"augment": True, "normalize": True}},
        *(YAML(typ="safe").load(file.read_bytes()) for file in sorted(ROOT.glob("examples/*.yaml"))),
    ],
)
def test_specs_fit_the_description_as_people_write_them_and_in_full(specs, spec):
    specs.validate(spec)
    specs.validate(parse_spec(spec).to_json())


@pytest.mark.parametrize(
    "spec", [{"epocs": 1}, {"epochs": 0}, {"optimizer": "adan"}, {"model": 3}, {"resources": {"threads": 2000}}]
)
def test_what_the_host_refuses_does_not_fit(specs, spec):
    assert not specs.is_valid(spec)
    with pytest.raises(InputError):
        parse_spec(spec)


def test_a_query_passes_over_blanks_and_the_hosts_own_names():
    assert parse_query(RunsQuery, {"limit": "7", "cursor": "", "code": "key"}) == RunsQuery(limit=7)


@pytest.mark.parametrize("text", ["-1", "1.5", "1e2", " 1", "\N{ARABIC-INDIC DIGIT ONE}", "9" * 5000])
def test_a_number_in_a_query_is_plain_digits(text):
    with pytest.raises(InputError, match="limit: must be of type integer"):
        parse_query(RunsQuery, {"limit": text})
