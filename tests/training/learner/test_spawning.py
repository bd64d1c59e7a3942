"""Loader workers that are spawned, as on macOS and Windows, give the weights of forked ones."""

import multiprocessing
from unittest import mock

import pytest

from steptrain.training.learner import spawning
from tests.support.project_rig import UNCUT, ProcessRig, ProjectRig
from tests.training.adapters.determined.test_trials import BASE as TRIAL

pytestmark = pytest.mark.slow

WORKERS = UNCUT | {"epochs": 2, "data": {"loader_workers": 1}}

HELPER = """
import threading
import numpy as np
RNG, LOCK, SCALE = np.random.default_rng(3), threading.Lock(), None
"""

# Each term of `noise` is lost or frozen in a worker that only imports the code and unpickles the data set.
ORDINARY = """
import helper, multiprocessing
from random import uniform
multiprocessing.set_start_method("spawn", force=True)
Batch = collections.namedtuple("Batch", "inputs labels")

class Settings:
    batches = 0

class Mine(Base):
    def build_datasets(self):
        helper.SCALE, self.offset = 0.5, 0.25
        source = points(40, 1)

        class Local(torch.utils.data.Dataset):
            transform, file, own = staticmethod(lambda x: x * 2), None, torch.Generator()
            def __len__(self):
                return 40
            def __getitem__(self, index):
                self.file = self.file or open(os.devnull, "wb")
                if index == 0 and torch.utils.data.get_worker_info():
                    print("in a worker")
                with helper.LOCK:
                    noise = helper.RNG.random() * helper.SCALE + uniform(0, 1) + Settings.batches
                noise += np.random.default_rng().random() + torch.rand(1, generator=self.own)
                return self.transform(source[index][0]) + noise, source[index][1]

        return {"train": Local()}

    def collate(self, samples):
        inputs, labels = super().collate(samples)
        return Batch(inputs + self.offset, labels)

    def shift(self, model):
        Settings.batches += 1
        return 0.0
"""

STUBBORN = """
import threading
def scaled(x, scale=[1]):
    return x * scale[0]

class Data:
    def __len__(self):
        return 40
    def __getitem__(self, index):
        return scaled(torch.rand(4)), index % 2

class Mine(Base):
    def build_datasets(self):
        data = Data()
        TROUBLE
        return {"train": data}
"""


def spawn(monkeypatch):
    monkeypatch.setattr(
        multiprocessing.context._default_context, "_actual_context", multiprocessing.get_context("spawn")
    )


def test_ordinary_code_gives_the_same_weights_when_spawned(process_store):
    forked = ProjectRig(process_store, ORDINARY.replace("multiprocessing.set", "# "), WORKERS, helper=HELPER)
    spawned = ProcessRig(process_store, ORDINARY, WORKERS, helper=HELPER)
    assert spawned.hash() == forked.hash()
    assert "loader_workers" not in spawned.log()
    assert spawned.log().count("in a worker") == 2


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ("data.lock = threading.Lock()", "cannot be sent to a new process (cannot pickle '_thread.lock' object)"),
        ("scaled.__defaults__[0][0] = 2", "gives another batch in a new process"),
    ],
)
def test_a_data_set_that_cannot_be_spawned_is_fetched_by_the_step(folder, monkeypatch, trouble, reason):
    source = STUBBORN.replace("TROUBLE", trouble)
    expected = ProjectRig(folder, source, WORKERS).hash()
    spawn(monkeypatch)
    rig = ProjectRig(folder, source, WORKERS)
    assert rig.hash() == expected
    assert sum(reason in warning for warning in rig.view().warnings) == 1


def test_a_determined_trials_workers_can_import_determined(folder, monkeypatch):
    source = TRIAL.replace("shuffle=True", "shuffle=True, num_workers=1").replace('"accuracy"', '"loss"')
    recipe = {"name": "train.py:Plain", "args": {"lr": 0.01, "global_batch_size": 8}}
    spec = {"epochs": 1, "recipe": recipe, "determined": {}, "resources": {"threads": 2}}
    expected = ProjectRig(folder, source, spec).hash()
    spawn(monkeypatch)
    monkeypatch.setattr(spawning, "load", load := mock.Mock(wraps=spawning.load))
    rig = ProjectRig(folder, source, spec)
    assert rig.hash() == expected
    assert load.called and "loader_workers" not in rig.log()
