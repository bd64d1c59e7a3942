"""On Flex no two functions need share a process or a disk. Here they share Azurite and nothing else."""

import contextlib
import json
import shutil

import pytest

import steptrain
from steptrain.system.installation import app_root
from tests.support.programs import scattered_host
from tests.support.server import SMALL, Server

pytestmark = pytest.mark.slow

RECIPE = """
import json, os, pathlib, tempfile
import steptrain
from torch import nn


class Witness(steptrain.Recipe):
    def build_model(self):
        disk = {"home": str(pathlib.Path.home()), "tmp": tempfile.gettempdir()}
        print("WHERE", json.dumps(disk | {"step": os.getpid(), "worker": os.getppid()}))
        width = int(self.files["width"].read_text())
        return nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 5))
"""
SPEC = {
    "recipe": "train.py:Witness",
    "files": {"width": "width.txt"},
    "data": {"source": "rings.csv", "label_column": "ring", "test": 0.2, "normalize": True},
    "epochs": 2,
    "batch_size": 16,
    "schedule": "cosine",
    "resources": SMALL["resources"],
}
# The cut falls inside an epoch, and no state travels in a message.
CUT = {"step": {"batches": 20}, "checkpoint": {"inline_limit_bytes": 0}}


@contextlib.contextmanager
def instance(folder, settings):
    environ = settings | {"STEPTRAIN_ALLOW_CODE": "1"} | scattered_host.own_disk(folder)
    with Server(folder, environ, (scattered_host.__file__,)) as host:
        yield host
    shutil.rmtree(folder)


def upload(host, project):
    with contextlib.chdir(project):
        return steptrain.Client(host.url, host.home.key()).upload(SPEC)


@pytest.mark.real_processes
def test_a_run_whose_every_activity_has_a_new_process_and_disk_ends_undisturbed(server, tmp_path, blob_settings):
    project = tmp_path / "project"
    project.mkdir()
    (project / "train.py").write_text(RECIPE)
    (project / "width.txt").write_text("12")
    shutil.copy(app_root() / "examples/table/rings.csv", project)
    expected = server.outcome(server.submit(upload(server, project)))

    with instance(tmp_path / "receiver", blob_settings) as receiver:
        spec = upload(receiver, project)
    shutil.rmtree(project)

    with instance(tmp_path / "starter", blob_settings) as starter:
        run_id = starter.submit(spec | CUT)
        called = [event["FunctionName"] for event in starter.history(run_id) if event["EventType"] == "TaskCompleted"]
        assert called == ["TrainActivity", "TrainActivity", "EvaluateActivity"], starter.log(run_id)
        kept = {path.parent for path in (tmp_path / "starter").rglob("*") if path.is_file()}
        assert kept == {starter.home.path}, "only the host's own files outlast a function"

    with instance(tmp_path / "reader", blob_settings) as reader:
        assert reader.outcome(run_id) == expected
        run, log = reader.show(run_id), reader.log(run_id)
    assert [step["batches"] for step in run["steps"]] == [20, 10]
    assert not any("damaged" in warning or "missing" in warning for warning in run["warnings"])
    places = [json.loads(line.removeprefix("WHERE ")) for line in log.splitlines() if line.startswith("WHERE ")]
    for what in ("home", "tmp", "step", "worker"):
        assert len({place[what] for place in places}) == len(called), what
