"""Runs on a real Ray cluster, through a real host, with Azurite as the store."""

import dataclasses
import json
import textwrap
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import steptrain
from steptrain.errors import InputError, SettingError, UnavailableError
from steptrain.executors.remote.backend import Submission, open_backend
from steptrain.settings import Settings
from steptrain.spec import parse_spec
from tests.support.azurite import KEY
from tests.support.desk import posix_only, until
from tests.support.network import free_port, loopback_only
from tests.support.remote.ray_cluster import RayCluster
from tests.support.server import Server

pytestmark = [pytest.mark.slow, posix_only]

RECIPE = """
    import os, pathlib, signal, steptrain

    class Fragile(steptrain.Recipe):
        batches = 0

        def loss(self, model, batch):
            self.batches += model.training
            if self.args and self.batches == 1 and model.training:
                import greeting
                print(greeting.TEXT, "from worker", os.environ["RANK"])
            if self.args and self.batches == 25 and os.environ["RANK"] == "1":
                if not (grave := pathlib.Path(self.args["grave"])).exists():
                    grave.touch()
                    os.kill(os.getpid(), signal.SIGKILL)
            return super().loss(model, batch)
"""


@pytest.fixture(scope="module")
def cluster():
    with loopback_only(), RayCluster() as running:
        yield running


def backend(environ):
    return open_backend("ray", Settings(None, None, environ=environ))


def resources(**keys):
    return parse_spec({"resources": keys}).resources


def write_wheel(folder):
    with zipfile.ZipFile(folder / "greeting-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "TEXT = 'hello'")
        wheel.writestr("greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        wheel.writestr("greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("greeting-1.0.dist-info/RECORD", "")


def test_two_workers_of_which_one_is_killed_end_with_the_undisturbed_hash(cluster, own_azurite, tmp_path, monkeypatch):
    write_wheel(cluster.wheels)
    (tmp_path / "project").mkdir()
    (tmp_path / "project/train.py").write_text(textwrap.dedent(RECIPE))
    monkeypatch.chdir(tmp_path / "project")
    spec = {
        "recipe": "train.py:Fragile",
        "model": {"name": "mlp", "args": {"hidden": 16, "dropout": 0.2}},
        "data": "mnist-sample",
        "epochs": 1,
        "checkpoint": {"every_batches": 10},
        "resources": {"workers": 2, "threads": 1, "device": "cpu"},
    }
    on_ray = {
        "recipe": {"name": "train.py:Fragile", "args": {"grave": str(tmp_path / "grave")}},
        "requirements": ["greeting==1.0"],
        "resources": spec["resources"] | {"executor": "ray"},
    }
    store = {"STEPTRAIN_STORE": "blob:runs", "AzureWebJobsStorage": own_azurite.connection_string}
    with Server(tmp_path / "host", cluster.settings | store) as host:
        client = steptrain.Client(host.url, host.home.key())
        run, undisturbed = client.start(spec | on_ray), client.start(spec)
        run.wait(800)
        log, history = host.log(run.id), json.dumps(host.history(run.id))
        assert run.status == "completed", log
        assert (run.result, run.metrics()) == (undisturbed.wait(400).result, undisturbed.metrics())

    assert "hello from worker 0" in log
    assert "starts from checkpoint g1-b" in log
    jobs = sorted((job for job in cluster.get("/api/jobs/") if job["metadata"]), key=lambda job: job["start_time"])
    jobs = [job for job in jobs if job["metadata"].get("steptrain_run") == run.id]
    assert [job["status"] for job in jobs][1:] == ["SUCCEEDED"]
    seen = log + history + "".join(job["entrypoint"] for job in jobs)
    assert [secret for secret in (cluster.token, cluster.address, KEY, "sig=") if secret in seen] == []


def test_a_job_is_submitted_once_however_often_it_is_asked_for_and_can_be_stopped(cluster):
    ray = backend(cluster.settings)
    job = Submission("twice", "run", "a name", resources(workers=99), [], {}, queue_seconds=600, timeout_seconds=600)
    assert ray.status(job.name).phase == "absent"
    ray.stop(job.name)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(ray.submit, [job] * 3))
    assert [each["submission_id"] for each in cluster.get("/api/jobs/")].count(job.name) == 1
    assert ray.status(job.name).phase == "live"
    until(lambda: ray.stop(job.name) or ray.status(job.name).detail.startswith("STOPPED"))

    forgotten = dataclasses.replace(job, name="forgotten", queue_seconds=0.1, timeout_seconds=0.1)
    ray.submit(forgotten)
    until(lambda: ray.status(forgotten.name).phase == "ended")


@pytest.mark.parametrize(
    ("changes", "asked", "kind", "field"),
    [
        ({"STEPTRAIN_RAY_ADDRESS": ""}, {}, SettingError, "STEPTRAIN_RAY_ADDRESS"),
        ({"STEPTRAIN_RAY_ADDRESS": "ray://127.0.0.1:10001"}, {}, SettingError, "STEPTRAIN_RAY_ADDRESS"),
        ({"STEPTRAIN_RAY_ADDRESS": "127.0.0.1:{closed}"}, {}, UnavailableError, "STEPTRAIN_RAY_ADDRESS"),
        ({"STEPTRAIN_RAY_TOKEN": "not-the-token"}, {}, SettingError, "STEPTRAIN_RAY_TOKEN"),
        ({"STEPTRAIN_RAY_TOKEN": ""}, {}, SettingError, "STEPTRAIN_RAY_TOKEN"),
        ({}, {"gpus": 1}, InputError, "resources.gpus"),
        ({}, {"nodes": 2}, InputError, "resources.nodes"),
        ({}, {"workers": 2, "threads": 2}, InputError, "resources.workers"),
    ],
)
def test_what_cannot_work_is_refused_early_by_name(cluster, changes, asked, kind, field):
    environ = cluster.settings | {name: value.format(closed=free_port()) for name, value in changes.items()}
    with pytest.raises(kind, match=field) as raised:
        backend(environ).check(resources(**asked))
    assert raised.value.field == field
    assert not any(value and value in raised.value.message for value in environ.values())


def test_a_cluster_that_grows_on_demand_is_not_judged_by_its_present_size(cluster):
    assert backend(cluster.settings | {"STEPTRAIN_RAY_AUTOSCALES": "1"}).check(resources(gpus=8)) is None


def test_a_folder_is_no_store_for_a_cluster_elsewhere_unless_the_host_says_that_it_is_shared(folder):
    elsewhere = {"STEPTRAIN_RAY_ADDRESS": "https://ray.invalid"}  # opening a backend reaches nothing
    with pytest.raises(SettingError, match="STEPTRAIN_STORE is a folder"):
        open_backend("ray", Settings(folder, None, environ=elsewhere))
    shared = elsewhere | {"STEPTRAIN_RAY_SHARES_STORE": "1"}
    assert open_backend("ray", Settings(folder, None, environ=shared)).title == "Ray"
