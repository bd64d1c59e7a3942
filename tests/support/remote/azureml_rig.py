"""Aims the Azure ML backend at the stand-in, alone or under a whole run."""

import contextlib
import dataclasses
import textwrap
import uuid
import zipfile
from types import SimpleNamespace

import pytest

from steptrain.executors.remote.backend import Submission, open_backend
from steptrain.settings import Settings
from steptrain.spec import merge, parse_spec
from steptrain.store import open_store
from tests.support.azurite import Azurite
from tests.support.desk import until
from tests.support.network import loopback_only
from tests.support.remote.azureml import ENDED, Credential, StandIn, error
from tests.support.remote.remote_rig import RemoteRig
from tests.support.remote.socket_guard import guarded
from tests.support.shelf import Shelf

CLIENT = "steptrain.executors.azureml.jobs"
AWKWARD = '${{inputs.x}} $(exit 1) "é"\nline'
RECIPE = textwrap.dedent("""
    import os, pathlib, signal, steptrain, sys, torch
    from torch import nn

    class Points(steptrain.Recipe):
        batches = 0

        def build_datasets(self):
            inputs = torch.randn(40, 6, generator=torch.Generator().manual_seed(5))
            return {"train": torch.utils.data.TensorDataset(inputs, (inputs[:, 0] > 0).long())}

        def build_model(self):
            return nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Dropout(0.3), nn.Linear(12, 2))

        def loss(self, model, batch):
            self.batches += model.training
            if self.args and self.batches == 1:
                import greeting
                assert os.environ["PHRASE"] == bytes.fromhex(self.args["phrase"]).decode()
                assert os.environ["HOME"] in steptrain.__file__ and not sys.flags.hash_randomization
                print(greeting.TEXT, "from one of", os.environ.get("WORLD_SIZE", 1))
            if "grave" in self.args and self.batches == 8 and not pathlib.Path(self.args["grave"]).exists():
                pathlib.Path(self.args["grave"]).touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return nn.functional.cross_entropy(model(batch[0]), batch[1])
""")


@contextlib.contextmanager
def stand_in_for_azure(folder):
    """The SDK first runs once only loopback can be reached, and never with a credential of its own."""
    with (
        loopback_only(),
        guarded() as refused,
        Azurite(folder / "azurite") as azurite,
        StandIn(folder, azurite) as stand_in,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in (stand_in.sdk_environ | {"AZUREML_CURRENT_CLOUD": "AzureCloud"}).items():
            patch.setenv(name, value)
        patch.setattr(f"{CLIENT}._credential", lambda _workspace: Credential())
        patch.setattr(f"{CLIENT}._PAUSES_SECONDS", (0, 0))
        with zipfile.ZipFile(stand_in.nodes.wheels / "greeting-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr("greeting.py", "TEXT = 'hello'")
            wheel.writestr("greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
            wheel.writestr("greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr("greeting-1.0.dist-info/RECORD", "")
        storage = {"STEPTRAIN_STORE": "blob:runs", "AzureWebJobsStorage": azurite.connection_string}
        stand_in.store = open_store(storage)
        yield stand_in
    assert refused == []


def backend(azure, store=None, **changes):
    environ = azure.settings | {f"STEPTRAIN_AZUREML_{name}": str(value) for name, value in changes.items()}
    return open_backend("azureml", Settings(store or azure.store, None, environ=environ))


def resources(**keys):
    return parse_spec({"resources": keys}).resources


def submission(**changes):
    plain = Submission(f"job-{uuid.uuid4().hex}", "run-1", "mlp", resources(), ["torch"], {}, 600, 4499.5)
    return dataclasses.replace(plain, **changes)


def submitted(azure, job, **settings):
    backend(azure, **settings).submit(job)
    return azure.jobs[job.name]


def rig_for(azure, changes, **settings):
    """At each of its timers, the orchestrator sleeps until the jobs have ended."""
    azure.runs_jobs = True
    service = SimpleNamespace(on_timer=lambda: until(lambda: states(azure) <= ENDED, 250))
    changes = merge(changes, {"resources": {"executor": "azureml"}})
    environ = azure.settings | settings | {"STEPTRAIN_ALLOW_CODE": "1"}
    return RemoteRig(azure.store, service, changes, environ=environ, allow_code=True, secrets={"PHRASE": AWKWARD})


def states(azure):
    return {job["status"] for job in azure.jobs.values()}


def own_code(azure, **args):
    code = Shelf(azure.store).bundle({"train.py": RECIPE.encode()})
    recipe = {"name": "train.py:Points", "args": {"phrase": AWKWARD.encode().hex(), **args}}
    return {"recipe": recipe, "code": code, "requirements": ["greeting==1.0"], "secrets": ["PHRASE"]}


def throttle(azure, times, seconds=0, where=""):
    answers = iter([error(429, "TooManyRequests", **{"Retry-After": seconds})] * times)
    azure.intercept = lambda _method, path: next(answers, None) if where in path else None
