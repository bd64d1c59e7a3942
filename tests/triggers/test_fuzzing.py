"""schemathesis against the embedded host: no server error, and every answer as described.

PYTEST_FUZZ_EXAMPLES=300 makes a long pass, with other examples each time.
"""

import contextlib
import hashlib
import itertools
import os
import re

import pytest
import requests
import schemathesis
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks
from torch import nn
from torch.utils.data import TensorDataset

import function_app  # noqa: F401  (importing it registers the routes)
from steptrain.control import verbs
from steptrain.errors import DataError
from steptrain.store import open_store
from tests.support.programs import idle_host
from tests.support.rig import Rig, Tiny, raising, troubled
from tests.support.search_rig import SearchRig
from tests.support.server import Server
from triggers.web import BYTES, OPERATIONS

pytestmark = pytest.mark.slow

LONG_PASS = int(os.environ.get("PYTEST_FUZZ_EXAMPLES", 0))
SETTINGS = settings(
    max_examples=LONG_PASS or 15,
    derandomize=not LONG_PASS,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # requests change the host, so a failure cannot be replayed to shrink it
    suppress_health_check=list(HealthCheck),
)
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
CHUNK = b"some bytes"
DIGEST = hashlib.sha256(CHUNK).hexdigest()
RATES = {"optimizer.lr": {"type": "categorical", "vals": [0.01, 0.1]}}
# What a request needs beyond a path in order to succeed.
REQUIRED = {
    "extend_run": {"body": {"epochs": 4}},
    "find_missing_chunks": {"body": {"chunks": [DIGEST]}},
    "get_trial_curves": {"query": {"trials": "1,2,3"}},
    "put_chunk": {"body": CHUNK, "media_type": BYTES},
}


class Pictures(Tiny):
    def build_datasets(self):
        data = TensorDataset(torch.rand(24, 1, 4, 4), torch.arange(24) % 3)
        return {"train": data, "validation": data, "test": data}

    def build_model(self):
        return nn.Sequential(nn.Flatten(), nn.Linear(16, 3))

    def on_epoch_end(self, model, metrics):
        self.log("gap", metrics["loss"] - metrics["train_loss"])
        self.log_image("weights", model[1].weight)


class Api:
    def __init__(self, server):
        self.server, self.store = server, open_store({"STEPTRAIN_STORE": str(server.home.store)})
        self.schema = schemathesis.openapi.from_dict(server.json("GET", "/api/openapi.json"))
        self.session = requests.Session()
        self.session.trust_env = False
        self.session.headers["x-functions-key"] = server.home.key()
        self._numbers, self._stock = itertools.count(), None

    def operation(self, name):
        return self.schema[f"/{OPERATIONS[name].path}"][OPERATIONS[name].method]

    def send(self, case):
        response = case.call(f"{self.server.url}/api", self.session, timeout=60, allow_redirects=False)
        case.validate_response(response, checks=CHECKS)
        return response

    def places(self, name):
        """Path parameters that lead somewhere. Runs are made anew once a request may have changed them."""
        described = OPERATIONS[name]
        if described.path.startswith("estimates/"):
            return [{"id": self.server.json("POST", "/api/estimates", {}, 202)["id"]}]
        if described.path.startswith("uploads") and "{hash}" in described.path:
            self.send(self.operation("put_chunk").Case(path_parameters={"hash": DIGEST}, **REQUIRED["put_chunk"]))
            return [{"hash": DIGEST}]
        if described.path.startswith("uploads"):
            return [{}]
        if "{asset}" in described.path:
            page = self.server.call("GET", "/api/dashboard").text
            return [{"asset": name} for name in re.findall(r'(?:src|href)="[^"]*dashboard/([^"?]+)', page)]
        rigs = self._stock or self._runs_of_every_status()
        self._stock = rigs if described.method == "GET" or described.path in {"runs", "estimates"} else None
        if "{hash}" in described.path:
            digest = self.server.json("GET", f"/api/runs/{rigs[0].record.id}/files")["files"][0]["sha256"]
            return [{"id": rig.record.id, "hash": digest} for rig in rigs]
        if "{checkpoint}" in described.path:
            kept = [(rig, [each.id for each in rig.checkpoints()[:1]]) for rig in rigs]
            return [{"id": rig.record.id, "checkpoint": which} for rig, ids in kept for which in [*ids, "best"]]
        return [{"id": rig.record.id} for rig in rigs] if "{id}" in described.path else [{}]

    def _runs_of_every_status(self):
        def new(status, changes=None, recipe=Pictures, kind=Rig):
            return kind(self.store, {"epochs": 2} | (changes or {}), recipe, run_id=f"{status}{next(self._numbers)}")

        completed, pending = new("completed", {"monitor": "accuracy", "tags": {"a": "b"}}), new("pending")
        paused = new("paused", recipe=troubled({4: lambda *_: paused.pause()}, Pictures))
        failed = new("failed", recipe=troubled({4: raising(DataError("no data"))}, Pictures))
        search = new("search", {"epochs": 1, "search": {"searcher": "grid", "space": RATES}}, kind=SearchRig)
        unbegun, cancelled = new("unbegun", {"search": {"searcher": "grid", "space": RATES}}), new("cancelled")
        verbs.cancel(cancelled.settings, cancelled.record)
        for rig in (completed, paused, failed, search):
            rig.drive()
        assert [rig.now.state for rig in (completed, paused, failed, search)] == [
            "completed", "paused", "failed", "completed",
        ]  # fmt: skip
        return [completed, paused, failed, search.trial(1), search, unbegun, pending, cancelled]


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzzed")
    command = (idle_host.__file__, "serve", "--port", "0")
    with Server(folder, {"MLFLOW_TRACKING_URI": ""}, command) as server:
        running = Api(server)
        with contextlib.closing(running.session):
            yield running
        assert server.process.poll() is None
        assert server.step_processes() == []


@pytest.mark.parametrize("name", sorted(OPERATIONS, key=lambda name: OPERATIONS[name].method != "GET"))
def test_a_route_answers_anything_as_described(api, name):
    operation, places = api.operation(name), api.places(name)
    described = OPERATIONS[name]
    takes_input = described.query or described.body or "{" in described.path

    def send_plain():
        cases = [operation.Case(path_parameters=place, **REQUIRED.get(name, {})) for place in places]
        expected = 409 if name == "track_run" else described.status  # this host has no MLflow server
        assert expected in [api.send(case).status_code for case in cases]

    @SETTINGS
    @given(st.one_of([operation.as_strategy(mode) for mode in GenerationMode]), st.sampled_from([*places, {}]))
    def send_generated(case, place):
        case.path_parameters = case.path_parameters | place
        api.send(case)

    send_plain()
    if described.body:
        places = api.places(name)
    if takes_input:
        send_generated()


@pytest.mark.parametrize("name", ["start_run", "start_estimate", "resume_run", "fork_run"])
def test_generated_specs_get_past_their_first_mistake(api, name):
    """Hardly any is valid as a whole. So the key that is refused is dropped, until the rest is taken."""
    operation, places, taken = api.operation(name), api.places(name), []

    @SETTINGS
    @given(api.operation("start_run").as_strategy(), st.sampled_from(places[:3]))
    def send(generated, place):
        spec = dict(generated.body) if isinstance(generated.body, dict) else {}
        while True:
            response = api.send(operation.Case(path_parameters=place, body={"spec": spec} if place else spec))
            field = response.json()["error"]["field"] if response.status_code >= 400 else None
            if (key := (field or "").removeprefix("spec.").partition(".")[0]) not in spec:
                break
            del spec[key]
        if response.status_code < 400:
            taken.append(spec)
            if name == "resume_run":
                api.send(api.operation("pause_run").Case(path_parameters=place))

    send()
    assert any(taken)
    api.send(api.operation("list_runs").Case())
    api.send(api.operation("list_summaries").Case())
