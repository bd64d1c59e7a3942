"""What a Recipe can supply, and that each part resumes exactly."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from steptrain import Recipe
from steptrain.runs.scores import Report
from steptrain.training import codec
from tests.support.rig import Killed, Rig, Tiny, raising, troubled

EVERY_BATCH = {"step": {"batches": 1}}


def recipe(base=Tiny, **members):
    return type("Made", (base,), members)


def failure(folder, made, changes=None):
    rig = Rig(folder, changes, made)
    rig.drive()
    assert len(rig.calls) == 1, "it was tried again"
    return rig.view().error.message


class Jittered(Dataset):
    """Large enough for a mean to be shared out over threads."""

    def __len__(self):
        return 40

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(70_001).mean()
        return torch.arange(6.0).roll(index) + noise, index % 3


def test_random_transforms_are_exact_with_or_without_workers(folder):
    made = recipe(build_datasets=lambda _: {"train": Jittered()})
    spec = {"resources": {"threads": 2}, "checkpoint": {"every_batches": 1}}
    expected = Rig(folder, spec, made).finish()
    for workers in (0, 2):
        killed = troubled(dict.fromkeys([8, 12], raising(Killed())), made)
        assert Rig(folder, spec | {"data": {"loader_workers": workers}}, killed).finish() == expected


class Regression(Recipe):
    def build_datasets(self):
        inputs = torch.randn(60, 2)
        return {"train": TensorDataset(inputs, inputs.sum(1, keepdim=True))}

    def build_model(self):
        return nn.LazyLinear(1)

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])


def test_regression_needs_only_a_loss(folder):
    spec = {"optimizer": {"lr": 0.2}, "epochs": 6, "data": {"validation": 0.2}}
    rig = Rig(folder, spec | EVERY_BATCH, Regression)
    assert rig.finish() == Rig(folder, spec, Regression).finish()
    result = rig.view().result
    assert (result.accuracy, result.per_class, list(result.metrics["validation"])) == (None, None, ["loss"])
    assert result.metrics["validation"]["loss"] < 0.05
    assert "measured on the validation data" in rig.view().warnings[0]


def test_with_nothing_to_evaluate_on_the_result_has_no_scores(folder):
    result = Rig(folder, {}, Regression).drive()
    assert (result["accuracy"], result["metrics"], result["total_epochs"]) == (None, {}, 3)


class Words(Recipe):
    """Texts of different lengths, a collate function, and sparse gradients."""

    def build_datasets(self):
        texts = [("ab" * (1 + n % 4), 0) if n % 2 else ("cd" * (1 + n % 3), 1) for n in range(40)]
        return {"train": texts, "val": texts[:10], "test": texts[:6]}

    def collate(self, samples):
        codes = [torch.tensor(list(text.encode())) - 96 for text, _ in samples]
        return nn.utils.rnn.pad_sequence(codes, batch_first=True), torch.tensor([label for _, label in samples])

    def build_model(self):
        return nn.Sequential(nn.EmbeddingBag(5, 4, padding_idx=0, sparse=True), nn.Linear(4, 2))

    def build_optimizer(self, model):
        return [torch.optim.SparseAdam(model[0].parameters(), 0.1), torch.optim.Adam(model[1].parameters(), 0.1)]

    def metrics(self, model, batch):
        return {**super().metrics(model, batch), "val_f1": 0.5}


def test_text_trains_with_several_optimizers_and_metrics_of_its_own(folder):
    rig = Rig(folder, EVERY_BATCH, Words)
    assert rig.finish() == Rig(folder, {}, Words).finish()
    result = rig.view().result
    assert (result.accuracy, result.metrics["test"]["val_f1"], result.confusion_matrix[1][:2]) == (1, 0.5, [0, 3])


class Averaging(Tiny):
    """Makes its own update, and keeps state that is not the model's."""

    def __init__(self):
        self.updates, self.average = 0, torch.zeros(3, 12)

    def train_batch(self, model, batch, optimizer):
        self.updates += 1
        loss = self.loss(model, batch) + (model[4].weight - self.average).square().sum() / self.updates
        loss.backward()
        optimizer.step()
        self.average.lerp_(model[4].weight.detach(), 0.1)
        return loss

    def state_dict(self):
        return {"updates": self.updates, "average": self.average}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_recipes_own_update_and_state_survive_cuts_and_exceptions(folder):
    expected = Rig(folder, {}, Averaging).finish()
    rig = Rig(folder, {"step": {"batches": 4}}, troubled({7: raising(ValueError("once"))}, Averaging))
    assert rig.finish() == expected
    assert codec.decode(rig.newest().model)["recipe"]["updates"] == 15


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("seen", torch.ones(()), persistent=False)

    def forward(self, inputs):
        self.seen = self.seen + self.training
        return super().forward(inputs) / self.seen


def test_a_buffer_that_the_state_dict_leaves_out_is_kept_too(folder):
    made = recipe(build_model=lambda _: Counting())
    assert Rig(folder, EVERY_BATCH, made).finish() == Rig(folder, {}, made).finish()


SCHEDULERS = {
    "one-cycle": lambda self, optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, self.total_batches),
    "lambda": lambda self, optimizer: lr_scheduler.LambdaLR(optimizer, lambda batch: 1 / (1 + batch)),
    "plateau": lambda self, optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9),
    "sequential": lambda self, optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)], [4]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_torchs_schedulers_resume_exactly(folder, name):
    made = recipe(build_scheduler=SCHEDULERS[name], scheduler_interval="batch")
    rig = Rig(folder, EVERY_BATCH, made)
    assert rig.finish() == Rig(folder, {}, made).finish()
    assert len({row["lr"] for row in rig.metrics("epoch")}) > 1
    assert rig.view().warnings == []


def test_an_epoch_scheduler_drops_on_time_after_a_resume(folder):
    made = recipe(scheduler_interval="epoch", build_scheduler=lambda _, o: lr_scheduler.MultiStepLR(o, [4], 0.1))
    rig = Rig(folder, {"epochs": 5, "optimizer": {"name": "adam", "lr": 100}, "step": {"epochs": 2}}, made)
    rig.finish()
    assert [row["lr"] for row in rig.metrics("epoch")] == [100, 100, 100, 100, 10]


def test_extending_a_recipes_one_cycle_lays_it_out_anew(folder):
    made = recipe(build_scheduler=SCHEDULERS["one-cycle"], scheduler_interval="batch")
    rig, longer = Rig(folder, {"epochs": 2}, made), Rig(folder, {"epochs": 4}, made)
    rig.finish()
    rig.resume(epochs=4)
    assert [row["lr"] for row in rig.finish()[2][2:]] == [row["lr"] for row in longer.finish()[2][2:]]
    assert "built again" in rig.view().warnings[0]


@pytest.mark.parametrize(
    ("build", "interval", "rates"),
    [
        (lambda _, o: lr_scheduler.StepLR(o, 2, 0.5), "epoch", [1, 1, 0.5]),
        (lambda _, o: lr_scheduler.StepLR(o, 5, 0.5), "batch", [1, 0.5, 0.25]),
        (lambda _, o: lr_scheduler.ExponentialLR(o, 0.5), "epoch", [1, 0.5, 0.25]),
    ],
)
def test_an_interval_that_is_not_given_is_guessed_and_said(folder, build, interval, rates):
    rig = Rig(folder, {"optimizer": {"lr": 1}}, recipe(build_scheduler=build))
    assert [row["lr"] for row in rig.finish()[2]] == rates
    assert f"after each {interval}, which is a guess" in rig.view().warnings[0]


def test_a_plateau_scheduler_that_points_the_wrong_way_is_refused(folder):
    made = recipe(build_scheduler=lambda _, o: lr_scheduler.ReduceLROnPlateau(o, "max"))
    assert "points the other way" in failure(folder, made, {"data": {"validation": 0.2}})


class Adversarial(Regression):
    """The discriminator and a temperature are trained, and are no part of the model."""

    def build_model(self):
        self.critic = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        self.temperature = nn.Parameter(torch.ones(()))
        return nn.Sequential(nn.Linear(2, 4), nn.LazyBatchNorm1d(), nn.Linear(4, 1))

    def build_optimizer(self, model):
        return torch.optim.Adam(model.parameters()), torch.optim.Adam([*self.critic.parameters(), self.temperature])

    loss = Recipe.loss

    def train_batch(self, model, batch, optimizers):
        for sign, optimizer in zip((1, -1), optimizers, strict=True):
            optimizer.zero_grad()
            loss = sign * self.temperature * (self.critic(model(batch[0])) - self.critic(batch[1])).square().mean()
            (loss + self.critic[1].running_mean.sum() * model[2].bias.sum()).backward()
            optimizer.step()
        return loss


class Thawing(Tiny):
    """Begins with the head alone, and adds a layer to the optimizer later."""

    def build_optimizer(self, model):
        model[0].requires_grad_(False)
        return torch.optim.Adam(model[4].parameters())

    def train_batch(self, model, batch, optimizer):
        if model[1].num_batches_tracked == 6:
            optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.1})
        return super().train_batch(model, batch, optimizer)


@pytest.mark.parametrize(("made", "spec"), [(Adversarial, {}), (Thawing, {"schedule": "cosine"})])
def test_what_the_optimizers_train_is_kept_wherever_it_is_and_whenever_it_is_added(folder, made, spec):
    rig = Rig(folder, spec | {"step": {"batches": 4}, "optimizer": "adam"}, made)
    assert rig.finish() == Rig(folder, spec, made).finish()
    assert rig.view().warnings == []


def test_data_that_the_default_metrics_cannot_score_is_named_before_training(folder):
    made = recipe(Adversarial, build_datasets=lambda _: dict.fromkeys(["train", "test"], torch.ones(9, 2)))
    assert "Give the recipe a metrics method" in failure(folder, made)


class Forgetful(Tiny):
    def __init__(self):
        self.words, self.seen = random.SystemRandom().sample(range(99), 99), 0

    def configure_optimizers(self):
        return None

    def build_schedulers(self, optimizer):
        return None

    def after_forward(self, model, loss):
        self.seen += 1  # which is saved only for uploaded code
        return loss * self.seen


def test_mistakes_that_would_pass_in_silence_are_warned_of(folder):
    rig = Rig(folder, {"step": {"epochs": 2}, "model": "mlp"}, Forgetful)
    rig.finish()
    said = "\n".join(rig.view().warnings)
    for words in (
        "configure_optimizers. Did you mean build_optimizer?",
        "build_schedulers. Did you mean build_scheduler?",
        "The spec's model has no effect",
        "did not resume exactly at batch 11",
        "self.words is not what it was",
    ):
        assert words in said


def test_another_kind_of_optimizer_is_said_to_start_afresh(folder):
    rig = Rig(folder)
    rig.finish()
    rig.resume({"optimizer": "sgd"}, epochs=4)
    rig.finish()
    assert "moments start afresh" in rig.view().warnings[0]


class Stream(IterableDataset):
    def __iter__(self):
        yield 1


@pytest.mark.parametrize(
    ("members", "complaint"),
    [
        ({"build_datasets": lambda _: {"train": Stream()}}, "Set batches"),
        ({"build_datasets": lambda _: {"train": DataLoader([1])}}, "Return its .dataset"),
        ({"build_datasets": lambda _: {"train": []}}, "holds no samples"),
        ({"build_datasets": lambda _: {"train": [1], "tset": [1]}}, "not the keys ['train', 'tset']"),
        ({"build_model": lambda _: None}, "must be a torch.nn.Module"),
        ({"build_optimizer": lambda *_: None}, "must return a torch optimizer"),
        ({"loss": lambda _, model, batch: model(batch[0])}, "as one number: not shape [8, 3]"),
        ({"state_dict": lambda _: 1}, "Define both"),
        ({"state_dict": lambda _: {"f": print}, "load_state_dict": print}, "recipe.f is a builtin_function"),
        ({"build_model": lambda _: raising(SystemExit(2))()}, "SystemExit in set-up"),
    ],
)
def test_a_recipe_that_breaks_the_contract_is_told_how(folder, members, complaint):
    assert complaint in failure(folder, recipe(**members))


def test_keys_that_an_own_update_would_ignore_are_refused(folder):
    assert "clip_norm" in failure(folder, Averaging, {"clip_norm": 1})


def test_a_monitored_metric_that_is_not_reported_lists_those_that_are(folder):
    assert "Choose from loss, train_loss" in failure(folder, Regression, {"monitor": "accuracy"})


def test_missing_requirements_are_named_with_the_command_that_installs_them(folder):
    wanted = ["torch>=2", "no-such-thing", "numpy<1", "other; python_version < '3'"]
    message = failure(folder, Tiny, {"requirements": wanted})
    assert 'pip install "no-such-thing" "numpy<1"`' in message
    assert "DEPLOY_REQUIREMENTS" in message


def test_precision_recall_and_confusions_agree_with_a_count_by_hand(folder):
    rig = Rig(folder, {"optimizer": {"lr": 0.05}, "step": {"seconds": 1e-9}})
    result = rig.drive()
    model, test = Tiny().build_model(), Tiny().build_datasets()["test"]
    model.load_state_dict(rig.weights())
    predicted = model.eval()(test.inputs).argmax(1)
    counts = torch.bincount(10 * test.labels + predicted, minlength=100).view(10, 10)  # the spec's data has ten
    assert result["confusion_matrix"] == counts.tolist()
    for name, totals in [("recall", counts.sum(1)), ("precision", counts.sum(0))]:
        expected = (counts.diag() / totals)[:3].tolist()
        assert [score[name] for score in result["per_class"]] == pytest.approx(expected + [None] * 7, abs=1e-6)


def test_a_report_on_many_classes_stays_out_of_the_result():
    report = Report.of("test", [(n, n, 1) for n in range(500)], None)
    assert (len(report.per_class), report.for_result()) == (500, {})
