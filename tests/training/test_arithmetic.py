"""Weighted losses, averaged models, frozen layers, unusual outputs, and other libraries' optimizers and schedulers."""

import pytest
import torch

from steptrain.errors import InputError
from steptrain.spec import parse_spec
from steptrain.training.inference.export import export
from steptrain.training.inference.trained import Trained
from steptrain.uploads.chunks import store_fetch
from tests.support.project_rig import CUT, ProcessRig, exact, failure, finished, on_two_workers

SGD = {"optimizer": {"name": "sgd", "lr": 0.1}}
WEIGHTED = {
    "classes": """
        class Mine(Base):
            weights = torch.tensor([1.0, 20.0])

            def loss(self, model, batch):
                loss = F.cross_entropy(model(batch[0]), batch[1], weight=self.weights)
                return {"loss": loss, "again": loss}

            def loss_weight(self, batch):
                return self.weights[batch[1]].sum()
    """,
    "tokens": """
        class Mine(Base):
            def build_datasets(self):
                tokens = torch.randint(8, (40, 12), generator=torch.Generator().manual_seed(0))
                labels = tokens.masked_fill(torch.arange(12) >= (torch.arange(40) % 3 * 6)[:, None], -100)
                return dict.fromkeys(("train", "validation"), TensorDataset(tokens, labels))

            def build_model(self):
                return nn.Embedding(8, 8)

            def loss(self, model, batch):
                return F.cross_entropy(model(batch[0]).transpose(1, 2), batch[1])

            def loss_weight(self, batch):
                return (batch[1] >= 0).sum()
    """,
    "closure": """
        class Mine(Base):
            def build_optimizer(self, model):
                return torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=2, history_size=3)
    """,
}


def assert_agree(one, other, within=1e-5):
    torch.testing.assert_close(one.weights(), other.weights(), rtol=0, atol=within)
    for row, other_row in zip(one.metrics(), other.metrics(), strict=True):
        assert row["loss"] == pytest.approx(other_row["loss"], abs=within)
        assert row["validation"] == pytest.approx(other_row["validation"], abs=within)


@pytest.mark.parametrize("kind", ["classes", "tokens"])
def test_micro_batches_match_the_full_batch_given_loss_weight(folder, kind):
    assert_agree(exact(folder, WEIGHTED[kind], SGD | {"micro_batch_size": 1}), finished(folder, WEIGHTED[kind], SGD))


@pytest.mark.slow
@pytest.mark.parametrize("kind", WEIGHTED)
def test_workers_match_the_full_batch(process_store, warm, kind):
    team = on_two_workers(process_store, warm, WEIGHTED[kind], SGD | CUT | {"micro_batch_size": 3}, resumed=True)
    assert_agree(team, finished(process_store, WEIGHTED[kind], SGD), 1e-3 if kind == "closure" else 1e-5)
    assert team.exactness().status == "verified"


AVERAGED = """
    from torch.optim import swa_utils

    class Mine(Base):
        def build_optimizer(self, model):
            self.average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
            return super().build_optimizer(model)

        def after_update(self, model):
            self.average.update_parameters(model)

        def scored_model(self, model):
            return self.average
"""
SAVED_BY_HAND = """
        def state_dict(self):
            return self.average.state_dict()

        def load_state_dict(self, state):
            self.average.load_state_dict(state)
"""


@pytest.mark.parametrize("source", [AVERAGED, AVERAGED + SAVED_BY_HAND], ids=["loose", "state_dict"])
def test_the_scored_model_is_the_one_that_is_validated_evaluated_exported_and_loaded(folder, tmp_path, source):
    rig = exact(folder, source, {"optimizer": {"lr": 0.05}, "clip_norm": 1})
    trained = Trained(rig.newest().model, store_fetch(folder))
    model = trained.load_model()
    inputs = torch.randn(16, 4, generator=torch.Generator().manual_seed(2))
    loss = torch.nn.functional.cross_entropy(model(inputs), (inputs[:, 0] > inputs[:, 1]).long()).item()
    scores = rig.now.result.metrics["validation"]["loss"], rig.metrics()[-1]["validation"]["loss"]
    assert scores == pytest.approx((loss, loss))
    export(trained, tmp_path / "model.pt", "pt", {})
    torch.testing.assert_close(torch.load(tmp_path / "model.pt", weights_only=True), dict(model.state_dict()))
    assert not torch.allclose(model[0].weight, rig.weights()["0.weight"], atol=1e-2)


def test_a_recipe_keeps_what_it_has_under_a_later_hooks_name(folder):
    own = """
        class Mine(Base):
            scored_model = "best"

            def __init__(self):
                self.loss_weight, self.updates = 1.0, 0

            def after_update(self, model):
                self.updates += 1
                assert self.updates == self._recipe_context.cursor.batch + 1

            def train_batch(self, model, batch, optimizer):
                loss = self.loss_weight * super().train_batch(model, batch, optimizer)
                self.after_update(model)
                return loss
    """
    assert exact(folder, own).hash() == finished(folder, "Mine = Base").hash()


@pytest.mark.parametrize(
    ("hook", "value"), [("loss_weight", "torch.ones(3)"), ("loss_weight", "-1"), ("scored_model", "None")]
)
def test_a_hook_that_returns_the_wrong_thing_is_named_before_any_training(folder, hook, value):
    source = f"class Mine(Base):\n    def {hook}(self, _):\n        return {value}"
    assert f"the recipe's {hook} must return" in failure(folder, source)


def test_a_norm_that_was_frozen_and_left_in_eval_mode_stays_so_and_a_trainable_one_trains(folder):
    source = """
        class Mine(Base):
            def build_model(self):
                frozen = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.BatchNorm1d(4, affine=False))
                return nn.Sequential(frozen.requires_grad_(False), nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()
    """
    weights = exact(folder, source).weights()
    assert [bool((weights[f"{name}.running_var"] == 1).all()) for name in ("0.1", "0.2", "1")] == [True, True, False]


OUTPUT = """
    class Net(nn.Linear):
        def forward(self, inputs):
            scores = super().forward(inputs)
            return {output}

    class Mine(Base):
        loss = steptrain.Recipe.loss

        def build_model(self):
            return Net(4, {width})
"""


@pytest.mark.parametrize(
    "output",
    ["(scores, -scores) if self.training else scores", "{'logits': scores}", "types.SimpleNamespace(logits=scores)"],
)
def test_the_logits_are_found_in_a_tuple_a_dict_or_an_object(folder, output):
    wrapped, plain = (finished(folder, OUTPUT.format(output=each, width=2)) for each in (output, "scores"))
    assert wrapped.now.result == plain.now.result


@pytest.mark.parametrize("output", ["scores", "scores[:, 0]"])
def test_one_logit_is_a_binary_classifier(folder, output):
    rig = finished(folder, OUTPUT.format(output=output, width=1), {"optimizer": {"lr": 0.2}})
    inputs = torch.randn(16, 4, generator=torch.Generator().manual_seed(2))
    logits, labels = inputs @ rig.weights()["weight"][0] + rig.weights()["bias"], inputs[:, 0] > inputs[:, 1]
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.float()).item()
    assert rig.now.result.metrics["validation"]["loss"] == pytest.approx(loss)
    assert rig.now.result.accuracy == ((logits > 0) == labels).float().mean() > 0.8


def test_a_model_that_ends_in_softmax_gets_a_warning(folder):
    assert "softmax" in finished(folder, OUTPUT.format(output="scores.softmax(1)", width=2)).warnings()[0]
    assert "sigmoid" in finished(folder, OUTPUT.format(output="scores.sigmoid()[:, 0]", width=1)).warnings()[0]
    assert finished(folder, OUTPUT.format(output="scores.relu()", width=2)).warnings() == []


def test_ignored_labels_count_neither_as_mistakes_nor_in_the_loss(folder):
    source = """
        class Mine(Base):
            def build_datasets(self):
                inputs, labels = points(90, 2).tensors
                keep = (torch.arange(90) % 3 == 0) & (torch.arange(90) >= 32)
                ignoring = TensorDataset(inputs, labels.masked_fill(~keep, -100))
                kept = TensorDataset(inputs[keep], labels[keep])
                return {"train": points(40, 1), "validation": ignoring, "test": kept}
    """
    rig = finished(folder, source)
    assert rig.metrics()[-1]["validation"] == pytest.approx(rig.now.result.metrics["test"])


def test_accumulating_by_hand_gets_a_warning_that_names_micro_batch_size(folder):
    source = """
        class Mine(Base):
            seen = 0

            def train_batch(self, model, batch, optimizer):
                self.seen += 1
                (loss := self.loss(model, batch)).backward()
                if self.seen % {every} == 0:
                    optimizer.step()
                return loss
    """
    assert "micro_batch_size" in finished(folder, source.format(every=4)).warnings()[0]
    assert finished(folder, source.format(every=1)).warnings() == []


SCHEDULED = """
    from torch.optim.lr_scheduler import *

    class Warm(LRScheduler):
        def __init__(self, optimizer, after):
            self.after = after
            super().__init__(optimizer)

        def step(self):
            self.after.step() if self.last_epoch >= 0 else super().step()

        def get_lr(self):
            return self.base_lrs

    class Mine(Base):
        scheduler_interval = {interval}

        def build_scheduler(self, optimizer):
            {imports}
            return {scheduler}
"""
TIMM = "from timm.scheduler import StepLRScheduler"


@pytest.mark.parametrize(
    ("scheduler", "interval", "rates"),
    [
        ("SequentialLR(optimizer, [ConstantLR(optimizer, 0.5, 1), StepLR(optimizer, 1)], [1])", None, [0.5, 1, 0.1]),
        ("ChainedScheduler([ConstantLR(optimizer, 0.5, 2), StepLR(optimizer, 10)])", None, [1, 1, 0.1]),
        (
            "SequentialLR(optimizer, [ConstantLR(optimizer, 1, 4), ExponentialLR(optimizer, 0.5)], [4])",
            None,
            [1, 2**-5, 2**-10],
        ),
        ("Warm(optimizer, StepLR(optimizer, 2))", "epoch", [1, 1, 0.1]),
        pytest.param("StepLRScheduler(optimizer, 1, 0.5)", None, [1, 0.5, 0.25], marks=pytest.mark.slow),
        pytest.param(
            "StepLRScheduler(optimizer, 10, 0.5, t_in_epochs=False)", None, [1, 1, 0.5], marks=pytest.mark.slow
        ),
    ],
)
def test_nested_schedulers_and_timms_move_at_their_own_pace(folder, scheduler, interval, rates):
    imports = TIMM if scheduler.startswith("StepLRScheduler") else ""
    rig = exact(folder, SCHEDULED.format(scheduler=scheduler, interval=repr(interval), imports=imports))
    assert [row["lr"] * 1000 for row in rig.metrics()] == pytest.approx(rates)


def test_an_optimizer_that_needs_a_closure_is_given_one(folder):
    by_hand = """
            def train_batch(self, model, batch, optimizer):
                def closure():
                    optimizer.zero_grad()
                    (loss := self.loss(model, batch)).backward()
                    return loss
                return optimizer.step(closure)
    """
    assert_agree(exact(folder, WEIGHTED["closure"]), finished(folder, WEIGHTED["closure"] + by_hand))


LIBRARIES = {
    "lookahead": """
        from pytorch_optimizer import Lookahead

        class Mine(Base):
            def build_optimizer(self, model):
                return Lookahead(torch.optim.Adam(model.parameters(), lr=0.02), k=3)
    """,
    "schedule-free": """
        from schedulefree import AdamWScheduleFree

        class Mine(Base):
            def build_optimizer(self, model):
                self.optimizer = AdamWScheduleFree(model.parameters(), lr=0.05)
                return self.optimizer

            def train_batch(self, model, batch, optimizer):
                optimizer.train()
                return super().train_batch(model, batch, optimizer)

            def metrics(self, model, batch):
                self.optimizer.eval()
                return super().metrics(model, batch)
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
def test_other_libraries_optimizers_train_exactly(folder, library):
    rig = exact(folder, LIBRARIES[library])
    assert rig.now.result.metrics["validation"] == rig.metrics()[-1]["validation"]


@pytest.mark.parametrize("metric", ["miou", "mIoU", "psnr", "ssim", "rouge", "rougeL", "rouge_1", "reward", "macro_f1"])
def test_the_usual_scores_are_maximised(metric):
    spec = parse_spec({"recipe": "r.py:R", "monitor": metric})
    assert (spec.monitor.direction, spec.notes) == ("max", [])


def test_a_metric_of_unknown_direction_gets_a_warning_unless_its_mode_is_set():
    notes = [
        parse_spec({"recipe": "r.py:R", "monitor": monitor}).notes
        for monitor in ("goodness", {"metric": "goodness", "mode": "min"}, "rmse", "dice_loss")
    ]
    assert ("monitor.mode" in notes[0][0], notes[1:]) == (True, [[], [], []])


def test_a_validation_split_cannot_be_cut_from_rows_that_were_trained_on(folder):
    without = finished(folder, "class Mine(Base):\n    build_datasets = lambda self: {'train': points(40, 1)}")
    with pytest.raises(InputError, match="rows that it has trained on"):
        without.resume({"early_stopping": True}, epochs=5)
    with_one = finished(folder, "Mine = Base")
    with_one.resume({"early_stopping": True}, epochs=5)
    assert with_one.finish()[0].total_epochs == 5


@pytest.mark.slow
@pytest.mark.parametrize(("setup_seconds", "state"), [(60, "completed"), (1, None)])
def test_building_has_an_allowance_of_its_own(process_store, warm, setup_seconds, state):
    source = """
        import time

        class Mine(Base):
            def build_datasets(self):
                time.sleep(4)
                return super().build_datasets()
    """
    limits = {"stall_seconds": 3, "setup_seconds": setup_seconds, "failures": 1}
    rig = ProcessRig(process_store, source, {"epochs": 1, "limits": limits})
    rig.executor = warm
    assert (rig.drive() and rig.now.state) == state
    assert state or "(limits.setup_seconds) on build_datasets" in rig.failure
