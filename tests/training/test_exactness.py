"""However a run is cut, killed or paused, it ends with the same weights, optimizer state and metrics."""

import random
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from steptrain.steps.attempt import StepContext
from steptrain.store import FolderStore
from steptrain.training.samples.base import TensorSamples
from steptrain.training.work.committer import Committer
from tests.support.rig import Killed, Rig, Tiny, raising, troubled

INSTANT = 1e-9

trainings = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 3),
        "batch_size": st.sampled_from([3, 8, 13]),
        "optimizer": st.sampled_from(["adam", "adamw", {"name": "sgd", "momentum": 0.9, "lr": 0.05}]),
        "schedule": st.sampled_from(
            ["one-cycle", "step", {"name": "cosine", "warmup_epochs": 0.5}, {"name": "plateau", "patience": 0}]
        ),
        "precision": st.sampled_from(["fp32", "bf16", "fp16"]),
        "clip_norm": st.sampled_from([None, 0.5]),
        "micro_batch_size": st.sampled_from([None, 4]),
        "data": st.fixed_dictionaries({"validation": st.sampled_from([None, 0.4]), "drop_last": st.booleans()}),
        "early_stopping": st.sampled_from([None, {"patience": 1, "min_delta": 0.05}]),
    }
)
cuttings = st.fixed_dictionaries(
    {
        "step": st.fixed_dictionaries(
            {
                "epochs": st.none() | st.integers(1, 3),
                "batches": st.none() | st.integers(1, 9),
                "seconds": st.sampled_from([None, INSTANT]),
            }
        ),
        "checkpoint": st.fixed_dictionaries(
            {
                "every_batches": st.none() | st.integers(1, 4),
                "keep_last": st.integers(1, 2),
                "inline_limit_bytes": st.sampled_from([0, 16384]),
            }
        ),
    }
)
mishaps = st.dictionaries(st.integers(1, 30), st.sampled_from(["kill", "sigterm", "pause"]), max_size=4)


# Shrinking a failure takes longer than the whole suite may.
@pytest.mark.slow
@settings(max_examples=40, deadline=None, phases=[Phase.reuse, Phase.generate])
@given(trainings, cuttings, mishaps)
def test_any_cutting_and_any_mishaps_give_the_undisturbed_result(training, cutting, mishaps):
    with tempfile.TemporaryDirectory() as root:
        store = FolderStore(Path(root))
        expected = Rig(store, training | {"step": {"epochs": None}}).finish()

        actions = {
            "kill": raising(Killed()),
            "sigterm": lambda *_: setattr(rig.job, "interruption", "sigterm"),
            "pause": lambda *_: rig.pause(),
        }
        rig = Rig(store, training | cutting, troubled({call: actions[name] for call, name in mishaps.items()}))
        while rig.drive() == {"status": "paused"}:
            rig.resume()

        assert rig.outcome() == expected
        shown = rig.view()
        assert sum(step["batches"] for step in shown.steps) == shown.progress.batches_done
        assert sum(step["epochs"] for step in shown.steps) == shown.result.total_epochs


def test_the_comparison_can_fail(folder):
    first, second = Rig(folder).finish(), Rig(folder, {"seed": 1}).finish()
    assert all(a != b for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("batch", range(1, 16))
@pytest.mark.slow
def test_a_kill_in_any_batch_changes_nothing(folder, batch):
    recipe = troubled({batch: raising(Killed())})
    assert Rig(folder, {"checkpoint": {"every_batches": 1}}, recipe).finish() == Rig(folder).finish()
    assert recipe.calls == 16


def test_steps_are_cut_at_the_first_limit(folder):
    rig = Rig(folder, {"step": {"epochs": 1, "batches": 3}})
    rig.finish()
    assert [(step["epochs"], step["batches"]) for step in rig.view().steps] == [(0, 3), (1, 2)] * 3


def test_with_no_time_at_all_every_step_still_does_one_batch(folder):
    spec = {"batch_size": 4, "epochs": 1, "data": {"validation": 0.5}}
    rig = Rig(folder, spec, function_timeout_seconds=INSTANT)
    assert rig.finish() == Rig(folder, spec).finish()
    names = [name for name, _ in rig.calls]
    assert (names.count("TrainActivity"), names.count("EvaluateActivity")) == (5 + 2, 6)


def test_a_step_leaves_room_under_the_function_timeout(folder, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(
        "tests.support.rig.StepContext", lambda settings: StepContext(settings, lambda: now[0], waited_seconds=25)
    )
    recipe = troubled({call: lambda *_: now.append(now.pop() + 10) for call in range(1, 16)})
    rig = Rig(folder, {"checkpoint": {"every_seconds": None}}, recipe, function_timeout_seconds=100)
    rig.finish()
    assert [step["batches"] for step in rig.view().steps] == [6, 6, 3]


def test_checkpoints_follow_the_clock(folder, monkeypatch):
    now = [time.monotonic()]
    monkeypatch.setattr("tests.support.rig.StepContext", lambda settings: StepContext(settings, lambda: now[0]))
    monkeypatch.setattr(Committer, "busy", lambda commits: bool(commits.wait()))  # on this clock a write takes no time
    recipe = troubled({call: lambda *_: now.append(now.pop() + 8) for call in range(1, 16)})
    rig = Rig(folder, {"checkpoint": {"keep_last": 9}}, recipe)
    rig.finish()
    assert [(kept.batch, kept.kind) for kept in rig.checkpoints()] == [
        (15, "step"),
        (12, "periodic"),
        (8, "periodic"),
        (4, "periodic"),
    ]


def test_long_metrics_are_neither_doubled_nor_lost(folder):
    spec = {"epochs": 230, "batch_size": 20}
    recipe = troubled({call: raising(Killed()) for call in (150, 290, 420)})
    rig = Rig(folder, spec | {"step": {"epochs": 40}}, recipe)
    assert rig.finish() == Rig(folder, spec | {"step": {"epochs": None}}).finish()
    assert [row["epoch"] for row in rig.metrics("epoch")] == list(range(1, 231))
    assert [row["batch"] for row in rig.metrics("batch")] == list(range(50, 460, 50))


class Noisy(Tiny):
    """Draws from all three global generators, as random transforms do."""

    class Samples(TensorSamples):
        def fetch(self, indices, device):
            inputs, labels = super().fetch(indices, device)
            return inputs + random.random() + np.random.rand() + torch.rand(()), labels

    def build_datasets(self):
        return {name: self.Samples(split.inputs, split.labels) for name, split in super().build_datasets().items()}


class Tied(Tiny):
    def build_model(self):
        model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 3))
        model[2].weight = model[0].weight
        return model


class ChannelsLast(Tiny):
    def build_model(self):
        layers = [nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 4, (2, 1)), nn.Flatten(), nn.Linear(8, 3)]
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def build_optimizer(self, model):
        return torch.optim.Adam(model.parameters(), 0.01, fused=True)


@pytest.mark.parametrize("call", [8, 11])
@pytest.mark.parametrize("recipe", [Noisy, Tied, ChannelsLast])
def test_awkward_recipes_resume_exactly(folder, recipe, call):
    killed = troubled({call: raising(Killed())}, recipe)
    assert Rig(folder, {"checkpoint": {"every_batches": 1}}, killed).finish() == Rig(folder, {}, recipe).finish()


def test_the_thread_count_is_kept_and_a_change_is_reported(folder, monkeypatch):
    recipe = troubled({4: lambda *_: rig.pause(), 8: lambda *_: rig.pause()})
    rig = Rig(folder, {"resources": {"threads": None}}, recipe)
    monkeypatch.setattr("steptrain.training.conditions.usable_cores", lambda: 2)
    rig.drive()
    monkeypatch.setattr("steptrain.training.conditions.usable_cores", lambda: 1)
    rig.resume()
    rig.drive()
    assert (rig.checkpoints()[0].conditions["threads"], rig.view().warnings) == (2, [])

    rig.resume({"resources": {"threads": 1}})
    rig.finish()
    assert "threads from 2 to 1" in rig.view().warnings[0]


def test_asking_for_a_missing_gpu_fails_at_once(folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    rig = Rig(folder, {"resources": {"device": "cuda"}})
    rig.drive()
    assert "resources.device" in rig.view().error.message
    assert len(rig.calls) == 1
