"""PyTorchTrial files, unedited, on a real host."""

import importlib.util
import json

import pytest
import torch

import steptrain
from tests.support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.preloaded("torchvision")]

BASE = """
import torch
from torch import nn
import determined as det
from determined import pytorch
from determined.pytorch import DataLoader, LRScheduler, PyTorchCallback, PyTorchTrial

class Points(torch.utils.data.Dataset):
    def __init__(self, count):
        self.x = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    def __len__(self):
        return len(self.x)
    def __getitem__(self, index):
        return {"x": self.x[index] + 0.01 * torch.randn(4), "y": (self.x[index].sum() > 0).long()}

class Base(PyTorchTrial):
    def __init__(self, context: det.pytorch.PyTorchTrialContext):
        self.context = context
        self.model = context.wrap_model(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 2)))
        self.optimizer = context.wrap_optimizer(torch.optim.Adam(self.model.parameters(), context.get_hparam("lr")))
    def build_training_data_loader(self):
        return DataLoader(Points(50), batch_size=self.context.get_per_slot_batch_size(), shuffle=True)
    def build_validation_data_loader(self):
        return DataLoader(Points(25), batch_size=10)
    def train_batch(self, batch, epoch_idx, batch_idx):
        loss = nn.functional.cross_entropy(self.model(batch["x"]), batch["y"])
        self.context.backward(loss)
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

class Plain(Base):
    def evaluate_batch(self, batch: pytorch.TorchData):
        return {"accuracy": (self.model(batch["x"]).argmax(1) == batch["y"]).float().mean().item()}

class Watcher(PyTorchCallback):
    def __init__(self, trial):
        self.trial, self.seen = trial, 0
    def on_validation_end(self, metrics):
        self.seen += 1
        self.trial.plateau.step(self.seen)
        self.trial.context.set_stop_requested(self.seen == 4)
    def state_dict(self):
        return {"seen": self.seen}
    def load_state_dict(self, state):
        self.seen = state["seen"]

class Stateful(Plain):
    def __init__(self, context, hparams):
        super().__init__(context)
        self.critic, self.calls = context.wrap_model(nn.Linear(2, 1)), 0
        self.second = context.wrap_optimizer(torch.optim.SGD(self.critic.parameters(), hparams["lr"], momentum=0.9))
        schedulers, modes = torch.optim.lr_scheduler, LRScheduler.StepMode
        context.wrap_lr_scheduler(schedulers.StepLR(self.optimizer, 1, 0.5), modes.STEP_EVERY_EPOCH)
        plateau = schedulers.ReduceLROnPlateau(self.second, patience=1)
        self.plateau = context.wrap_lr_scheduler(plateau, modes.MANUAL_STEP)
    def build_callbacks(self):
        return {"watcher": Watcher(self)}
    def train_batch(self, batch, epoch_idx, batch_idx):
        assert (self.calls, epoch_idx) == (batch_idx, batch_idx // 5)
        self.calls += 1
        self.context.backward(self.critic(self.model(batch["x"])).square().mean())
        self.context.step_optimizer(self.second, clip_grads=lambda p: nn.utils.clip_grad_norm_(p, 1))
        return super().train_batch(batch, epoch_idx, batch_idx)["loss"]

class Careless(Base):
    def __init__(self, context):
        super().__init__(context)
        self.head, self.average = nn.Linear(2, 2), torch.zeros(2)
        self.optimizer.add_param_group({"params": self.head.parameters()})
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 3, 0.5)
        assert context.get_hparams()["global_batch_size"] == 64
    def train_batch(self, batch, epoch_idx, batch_idx):
        scores = self.head(self.model(batch["x"])) - self.average
        self.average = 0.9 * self.average + 0.1 * scores.detach().mean(0)
        self.context.backward(nn.functional.cross_entropy(scores, batch["y"]))
        self.context.step_optimizer(self.optimizer)
        self.scheduler.step()
        return {}
    def evaluate_batch(self, batch):
        return {"note": "text", "test_accuracy": 0.0, "val_accuracy": self.head(self.model(batch["x"])).mean()}

class Summing(Base):
    def evaluate_batch(self, batch, batch_idx):
        return {"accuracy": batch_idx, "samples": len(batch["y"])}
    def evaluation_reducer(self):
        return {"accuracy": pytorch.Reducer.AVG, "samples": pytorch.Reducer.SUM}

class Whole(Base):
    def evaluate_full_dataset(self, data_loader):
        return {"accuracy": sum(len(batch["y"]) for batch in data_loader) / 100}

class Importing(Plain):
    def __init__(self, context):
        from determined.pytorch import Trainer

class Uploading(Plain):
    def build_callbacks(self):
        return {"up": type("Up", (PyTorchCallback,), {"on_checkpoint_upload_end": print})()}
"""
CONFIG = {
    "hyperparameters": {"global_batch_size": 10, "lr": 0.05},
    "searcher": {
        "name": "single",
        "metric": "validation_accuracy",
        "smaller_is_better": False,
        "max_length": {"epochs": 2},
    },
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "model_def.py").write_text(BASE)
    return folder


@pytest.fixture(scope="module")
def train(tmp_path_factory, project):
    with Server(tmp_path_factory.mktemp("host")) as host:

        def run(trial, searcher=None, **changes):
            config = CONFIG | {"entrypoint": f"model_def:{trial}", "searcher": CONFIG["searcher"] | (searcher or {})}
            (project / "const.json").write_text(json.dumps(config | changes))
            return steptrain.Client(host.url, host.home.key()).start(project / "const.json").wait(400)

        yield run


def test_a_trial_learns_and_its_metric_is_found_under_another_name(train):
    run = train("Plain", {"max_length": {"batches": 23}})
    assert run.result["accuracy"] > 0.8, run.error
    assert run.progress["batches_done"] == 23
    assert (
        "searcher.metric is validation_accuracy, which the trial does not report. Its accuracy is used." in run.warnings
    )
    assert isinstance(run.load_model(), torch.nn.Sequential)
    assert importlib.util.find_spec("determined") is None


def test_all_of_a_trials_state_resumes_exactly(train):
    changes = {"optimizations": {"aggregation_frequency": 2}, "checkpoint_storage": {"save_trial_latest": 99}}
    whole = train("Stateful", {"max_length": {"epochs": 9}}, min_checkpoint_period={"batches": 3}, **changes)
    assert (whole.result["total_epochs"], whole.result["stopped_early"]) == (4, True), whole.error
    assert [row["lr"] for row in whole.metrics()] == [0.025, 0.025, 0.00625, 0.00625]
    first = whole.checkpoints()[-1]
    cut = whole.fork({"step": {"batches": 1}}, checkpoint=first["id"]).wait(400)
    assert (first["batch"], len(cut.steps)) == (3, 17)
    assert (cut.result, cut.metrics()) == (whole.result, whole.metrics())


def test_what_a_trial_never_wraps_resumes_exactly_too(train):
    whole, cut = (
        train(
            "Careless", {"max_length": {"epochs": 8}}, hyperparameters={"lr": 0.05}, min_checkpoint_period={"epochs": n}
        )
        for n in (8, 1)
    )
    assert (len(cut.steps), cut.result) == (8, whole.result), cut.error
    assert whole.result["accuracy"] == whole.result["metrics"]["validation"]["val_accuracy"]
    assert "never calls context.wrap_model on self.head" in " ".join(whole.warnings)
    assert "1.weight" in whole.load_model().state_dict()


def test_batch_numbers_reducers_and_whole_data_sets(train):
    assert train("Summing").result["metrics"]["validation"] == {"accuracy": 0.8, "samples": 25}
    assert train("Whole").result["accuracy"] == 0.25


@pytest.mark.parametrize(
    ("trial", "name"),
    [
        ("Importing", "determined.pytorch.Trainer"),
        ("Uploading", "PyTorchCallback.on_checkpoint_upload_end"),
    ],
)
def test_an_api_that_is_lacking_fails_by_name(train, trial, name):
    assert train(trial).error["message"].startswith(f"{name} is a part of Determined that steptrain does not provide")


def test_a_search_for_a_metric_that_is_not_reported_fails_at_once(train):
    search = train("Plain", {"name": "random", "max_trials": 500, "max_concurrent_trials": 1, "metric": "f1"})
    assert "searcher.metric: f1 is not reported. The trial reports accuracy" in search.error["message"]
    assert [trial["batches"] for trial in search.trials] == [0]
