"""Runs of uploaded code: in the test's own process, or with a new process for every step."""

import json
import textwrap
from unittest import mock

from steptrain.control import verbs
from steptrain.executors import dispatch
from steptrain.executors.local.pool import ProcessExecutor
from steptrain.spec import merge
from steptrain.spec.validation import parse
from steptrain.steps.payloads import EvaluateRequest, TrainRequest
from tests.support.rig import Rig
from tests.support.shelf import Shelf

UNCUT = {"step": {"epochs": None}}
CUT = {"step": {"batches": 4}}

# Three epochs of five batches. A test's source follows this, and defines the recipe `Mine`.
PRELUDE = """
import collections, copy, functools, itertools, os, random, types
import numpy as np, torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Subset, TensorDataset, random_split
import steptrain


def points(count, seed):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] > inputs[:, 1]).long())


class Base(steptrain.Recipe):
    def build_datasets(self):
        return {"train": points(40, 1), "validation": points(16, 2)}

    def build_model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))

    def loss(self, model, batch):
        inputs, labels = batch
        return F.cross_entropy(model(inputs + self.shift(model) if model.training else inputs), labels)

    def shift(self, model):
        return 0.0
"""


def project_files(source, **others):
    files = {"train": PRELUDE + "\n\n" + textwrap.dedent(source)} | others
    return {f"{name}.py": textwrap.dedent(text).encode() for name, text in files.items()}


class ProjectRig(Rig):
    """`others` are further modules, by name."""

    def __init__(self, store, source, changes=None, **others):
        spec = {"code": Shelf(store).bundle(project_files(source, **others)), "recipe": "train.py:Mine"}
        super().__init__(store, merge(spec, changes or {}), allow_code=True)

    @property
    def project(self):
        return self.now.spec.project

    def exactness(self):
        return self.view().exactness

    def warnings(self):
        """Without the two that these small recipes get whatever they do."""
        return [each for each in self.view().warnings if "no test data" not in each and "has no effect" not in each]

    def hash(self):
        return self.finish()[0].weights_sha256


class ProcessRig(ProjectRig):
    """STEPTRAIN_STORE and STEPTRAIN_ALLOW_CODE must be set. Without an executor, each activity gets a new process."""

    executor = None

    def deliver(self, name, payload, store=None):
        kind = {"TrainActivity": TrainRequest, "EvaluateActivity": EvaluateRequest}.get(name)
        if kind is None:
            return super().deliver(name, payload, store)
        executor = self.executor or ProcessExecutor()
        try:
            with mock.patch.multiple(dispatch, current_settings=lambda: self.settings, _executor=executor):
                return json.loads(json.dumps(dispatch.dispatch(parse(kind, payload, "payload"))))
        finally:
            if self.executor is None:
                executor.shutdown()


def finished(store, source, changes=None):
    rig = ProjectRig(store, source, changes)
    rig.finish()
    return rig


def exact(store, source, changes=None, cut=CUT):
    """Train it uncut and cut, check that the two agree, and return the cut run."""
    whole, pieces = (finished(store, source, merge(how, changes or {})) for how in (UNCUT, cut))
    assert (pieces.now.result, pieces.metrics()) == (whole.now.result, whole.metrics())
    assert pieces.exactness().status == "verified"
    return pieces


def on_two_workers(store, executor, source, changes=None, *, resumed=False):
    """With `resumed`, it is paused after one step, since a warm executor would otherwise never restore."""
    rig = ProcessRig(store, source, merge({"resources": {"workers": 2}}, changes or {}))
    rig.executor = executor
    if resumed:
        rig.deliver("TrainActivity", rig.plan().train_payload())
        verbs.pause(rig.settings, rig.record, "pause")
        rig.resume()
    rig.finish()
    return rig


def failure(store, source, changes=None):
    """The error of a run that fails before it has trained anything."""
    rig = ProjectRig(store, source, changes)
    rig.drive()
    assert (rig.now.state, rig.checkpoints()) == ("failed", [])
    return rig.now.error.message
