"""The loop against PyTorch's own parts, and the rules for batches."""

import copy
import functools
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

from models import cnn, lenet5, mlp
from steptrain.data.builtin.loading import load_builtin
from steptrain.settings import Settings
from steptrain.spec import merge, parse_spec
from steptrain.steps.attempt import StepContext
from steptrain.store import FolderStore
from steptrain.training import codec, seeds
from steptrain.training.loop import Loop
from steptrain.training.recipes.recipe import Recipe
from steptrain.training.runtime import Runtime
from steptrain.training.samples.base import TensorSamples, hold_out
from steptrain.training.samples.batches import Batching
from tests.support.rig import TINY, Rig, Tiny


def new_loop(changes, recipe=Tiny):
    spec = parse_spec(merge(TINY, changes))
    return Loop(Runtime(StepContext(Settings(FolderStore(Path("unused")), None)), default_recipe=recipe), spec)


def rates(changes, recipe=Tiny):
    loop, seen = new_loop(changes, recipe), []
    while not loop.finished:
        loop.advance()
        seen += [loop.cursor.lr] * (loop.cursor.batch - len(seen))
    return seen


@pytest.mark.parametrize(
    ("name", "network", "optimizer", "build"),
    [
        ("cnn", cnn.Net, {"name": "adam"}, lambda p: torch.optim.Adam(p, fused=True)),
        (
            "mlp",
            mlp.Net,
            {"name": "adamw", "betas": [0.7, 0.9]},
            lambda p: torch.optim.AdamW(p, betas=(0.7, 0.9), fused=True),
        ),
        (
            "lenet5",
            lenet5.Net,
            {"name": "sgd", "lr": 0.05, "momentum": 0.9},
            lambda p: torch.optim.SGD(p, 0.05, 0.9, fused=True),
        ),
    ],
)
def test_a_run_equals_a_plain_pytorch_loop(request, folder, tmp_path, name, network, optimizer, build):
    spec = {"model": name, "data": "mnist-sample", "optimizer": optimizer, "epochs": 2, "batch_size": 64}
    rig = Rig(folder, spec | {"step": {"batches": 70}}, Recipe)
    result = rig.drive()

    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    data = load_builtin("mnist-sample", tmp_path)
    images, labels = torch.from_numpy(data.train.inputs) / 255, torch.from_numpy(data.train.labels)
    torch.manual_seed(seeds.derive(0, "build", 1))
    model = network().to(memory_format=torch.channels_last)
    plain, batch = build(model.parameters()), 0
    for epoch in range(2):
        total = 0.0
        order = torch.randperm(6000, generator=torch.Generator().manual_seed(seeds.derive(0, "order", epoch)))
        for indices in order.split(64):
            torch.manual_seed(seeds.derive(0, "forward", epoch, batch, 0))
            plain.zero_grad()
            loss = nn.functional.cross_entropy(model(images[indices]), labels[indices])
            loss.backward()
            plain.step()
            total, batch = total + loss.item() * len(indices), batch + 1
    scores = model.eval()(torch.from_numpy(data.test.inputs) / 255)

    assert result["weights_sha256"] == codec.weights_sha256(model.state_dict())
    assert result["final_loss"] == total / 6000
    assert result["accuracy"] == (scores.argmax(1).numpy() == data.test.labels).sum() / 1000
    assert result["accuracy"] > 0.8


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("optimizer", ["adam", {"name": "sgd", "momentum": 0.9}])
@pytest.mark.slow
def test_a_built_in_network_resumes_exactly_in_mixed_precision(folder, precision, optimizer):
    model = {"name": "cnn", "args": {"channels": [2, 2], "hidden": 4}}
    data = {"source": "mnist-sample", "image_size": 8}
    spec = {
        "model": model,
        "data": data,
        "epochs": 1,
        "batch_size": 1500,
        "optimizer": optimizer,
        "precision": precision,
    }
    assert Rig(folder, spec | {"step": {"batches": 1}}, Recipe).finish() == Rig(folder, spec, Recipe).finish()


@pytest.mark.parametrize(
    ("network", "args", "parameters"),
    [(cnn.Net, {}, 80_202), (lenet5.Net, {}, 61_706), (mlp.Net, {}, 101_770), (mlp.Net, {"hidden": [4]}, 3190)],
)
def test_the_networks_have_their_stated_sizes(network, args, parameters):
    assert sum(parameter.numel() for parameter in network(**args).parameters()) == parameters


@pytest.mark.parametrize(
    ("schedule", "reference", "per_batch"),
    [
        ("cosine", lambda o: lr_scheduler.CosineAnnealingLR(o, 30), True),
        ({"name": "cosine", "min_lr": 0.01}, lambda o: lr_scheduler.CosineAnnealingLR(o, 30, 0.01), True),
        ("one-cycle", lambda o: lr_scheduler.OneCycleLR(o, 0.1, 30, cycle_momentum=False), True),
        ({"name": "step", "every_epochs": 2, "gamma": 0.5}, lambda o: lr_scheduler.StepLR(o, 2, 0.5), False),
        ({"name": "step", "milestones": [1, 4]}, lambda o: lr_scheduler.MultiStepLR(o, [1, 4]), False),
    ],
)
def test_schedules_agree_with_torch(schedule, reference, per_batch):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler, expected = reference(optimizer), []
    for batch in range(1, 31):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if per_batch or batch % 5 == 0:
            scheduler.step()
    assert rates({"epochs": 6, "optimizer": {"lr": 0.1}, "schedule": schedule}) == pytest.approx(expected)


def scripted(values):
    """A recipe whose validation loss in each epoch is the given one."""

    class Scripted(Tiny):
        def metrics(self, model, batch):
            epoch = int(model[1].num_batches_tracked) // 4 - 1
            return {"loss": values[epoch] if len(batch[1]) < 20 else 0.0, "accuracy": 0.5}

    return Scripted


def test_plateau_agrees_with_torch():
    losses = [1.0, 0.9, 0.95, 0.89999, 0.91, 0.5, 0.6, 0.6, 0.6, 0.6, 0.6]
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler, expected = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, min_lr=0.02), []
    for loss in losses:
        expected += [optimizer.param_groups[0]["lr"]] * 4
        scheduler.step(loss)
    schedule = {"name": "plateau", "gamma": 0.5, "patience": 1, "min_lr": 0.02}
    spec = {"epochs": 11, "optimizer": {"lr": 0.1}, "schedule": schedule, "data": {"validation": 0.2}}
    assert rates(spec, scripted(losses)) == pytest.approx(expected)
    assert expected[-1] == 0.02


def test_warm_up_rises_to_the_peak_and_hands_over():
    seen = rates({"optimizer": {"lr": 1.0}, "schedule": {"name": "cosine", "warmup_epochs": 1}})
    assert seen[:7] == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, 1, (1 + math.cos(math.pi / 10)) / 2])


def test_the_rate_drops_on_time_after_a_resume(folder):
    schedule = {"name": "step", "milestones": [4], "gamma": 0.1}
    rig = Rig(
        folder, {"epochs": 5, "optimizer": {"lr": 100, "name": "adam"}, "schedule": schedule, "step": {"epochs": 2}}
    )
    rig.drive()
    assert [row["lr"] for row in rig.metrics("epoch")] == [100, 100, 100, 100, 10]


def test_the_best_epoch_is_found_after_a_nan(folder):
    spec = {"epochs": 4, "data": {"validation": 0.2}, "checkpoint": {"keep_last": 1}, "step": {"epochs": 9}}
    rig = Rig(folder, spec, scripted([math.nan, 0.5, 0.4, 0.7]))
    assert rig.drive()["best"] == {"metric": "loss", "value": 0.4, "epoch": 3}
    assert [row["validation"]["loss"] for row in rig.metrics("epoch")] == [None, 0.5, 0.4, 0.7]
    assert [(kept.epoch, kept.best) for kept in rig.checkpoints()] == [(4, False), (3, True)]


def test_early_stopping_ends_the_run_when_patience_runs_out(folder):
    spec = {"epochs": 9, "data": {"validation": 0.2}, "early_stopping": {"patience": 2, "min_delta": 0.05}}
    result = Rig(folder, spec, scripted([1.0, 0.5, 0.48, 0.47, 0.1])).drive()
    assert (result["total_epochs"], result["stopped_early"]) == (4, True)


def test_monitoring_holds_data_out_and_says_so(folder):
    rig = Rig(folder, {"monitor": "accuracy"})
    best = rig.drive()["best"]
    assert best["value"] == max(row["validation"]["accuracy"] for row in rig.metrics("epoch"))
    assert "10% of the training data is held out" in rig.view().warnings[0]


def test_held_out_data_is_stratified_and_apart():
    samples = TensorSamples(torch.arange(101), torch.tensor([0] * 80 + [1] * 20 + [2]))
    kept, held = hold_out(samples, 0.25)
    assert samples.labels[held.indices].bincount().tolist() == [20, 5]
    assert sorted(kept.indices.tolist() + held.indices.tolist()) == list(range(101))


class Plain(Tiny):
    def build_model(self):
        return nn.Linear(6, 3)


def final_weights(changes):
    loop = new_loop({"optimizer": {"name": "sgd", "lr": 0.1}} | changes, Plain)
    while not loop.finished:
        loop.advance()
    return loop.learner.model.weight.detach()


def test_accumulation_gives_the_whole_batch_gradient_even_with_uneven_parts():
    torch.testing.assert_close(final_weights({"micro_batch_size": 3}), final_weights({}))


def test_clipping_bounds_the_update():
    loop = new_loop({"optimizer": {"name": "sgd", "lr": 1.0}, "clip_norm": 0.01}, Plain)
    before = nn.utils.parameters_to_vector(loop.learner.model.parameters())
    loop.advance()
    moved = nn.utils.parameters_to_vector(loop.learner.model.parameters()) - before
    assert moved.norm().item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_close_to_full_precision_but_not_the_same(precision):
    mixed, full = final_weights({"precision": precision}), final_weights({})
    assert mixed.dtype == torch.float32
    assert not torch.equal(mixed, full)
    assert torch.cosine_similarity(mixed.flatten(), full.flatten(), 0) > 0.99


def test_in_mixed_precision_a_recipe_that_makes_its_own_update_sees_it(folder):
    outputs = []

    class Own(Tiny):
        def train_batch(self, model, batch, optimizer):
            loss = super().train_batch(model, batch, optimizer)
            outputs.extend([model[0](batch[0]), copy.deepcopy(model[0])(batch[0])])
            return loss

    Rig(folder, {"precision": "bf16", "epochs": 1, "optimizer": {"lr": 0.1}}, Own).finish()
    assert torch.equal(outputs[0], outputs[1])


@pytest.mark.parametrize(
    ("samples", "drop_last", "batches"), [(65, False, 1), (10, False, 1), (10, True, 1), (130, True, 2)]
)
def test_batchnorm_never_gets_one_sample_and_small_data_still_trains(folder, samples, drop_last, batches):
    recipe = type("Sized", (Tiny,), {"samples": samples})
    rig = Rig(folder, {"batch_size": 64, "epochs": 1, "data": {"drop_last": drop_last}}, recipe)
    rig.finish()
    progress = rig.view().progress
    assert progress.batches_done == progress.batches_total == batches


@given(st.integers(1, 40), st.integers(1, 9), st.booleans(), st.booleans())
def test_the_count_of_batches_is_the_number_that_is_cut(samples, size, drop_last, no_singles):
    batching, remaining, cut = Batching(size, drop_last, no_singles), samples, 0
    while cut == 0 or not batching.exhausted(remaining):
        remaining, cut = remaining - batching.take(remaining), cut + 1
    assert batching.count(samples) == cut


def test_a_model_too_large_for_the_host_is_refused_before_it_is_built(folder):
    rig = Rig(folder, {"model": {"name": "mlp", "args": {"hidden": 10**9}}, "data": "mnist-sample"}, Recipe)
    rig.drive()
    assert "Use smaller layers" in rig.view().error.message
    assert len(rig.calls) == 1
