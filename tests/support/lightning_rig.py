"""LightningModules, run by steptrain and by Lightning's own Trainer."""

import textwrap

import lightning
import pytest
import torch
from lightning.pytorch.loggers import Logger

from steptrain.spec import merge
from tests.support.project_rig import ProcessRig, ProjectRig, project_files

# Three epochs of five batches, the last of them short. A test's source follows this, and defines the module `Mine`.
PRELUDE = """
import lightning as L, torchmetrics
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader

NOISE = 0.0


class Data(L.LightningDataModule):
    def __init__(self, size=8):
        super().__init__()
        self.size = size
    def setup(self, stage):
        if stage == "fit":
            self.train, self.validation = points(37, 1), points(21, 2)
        else:
            self.test = points(19, 3)
    def train_dataloader(self):
        return DataLoader(self.train, self.size, shuffle=bool(NOISE))
    def val_dataloader(self):
        return DataLoader(self.validation, 8)
    def test_dataloader(self):
        return DataLoader(self.test, 8)
    def predict_dataloader(self):
        return DataLoader(self.test.tensors[0], 8)


def network(*sizes):
    layers = [nn.Linear(*pair) for pair in itertools.pairwise(sizes)]
    for seed, parameter in enumerate(nn.ModuleList(layers).parameters()):
        parameter.data = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed)) / 2
    return nn.Sequential(layers[0], nn.Tanh(), nn.Dropout(NOISE), *layers[1:])


class Plain(L.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net = network(4, 8, 2)
    def forward(self, inputs):
        return self.net(inputs)
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])
    def validation_step(self, batch):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.9)
"""
WITH_DATA = {"recipe": {"datamodule": "train.py:Data"}}


def source_of(module, noise=0.0):
    return PRELUDE.replace("NOISE = 0.0", f"NOISE = {noise}") + textwrap.dedent(module)


def lightning_rig(store, module, changes=None, noise=0.0, executor=None):
    rig = (ProcessRig if executor else ProjectRig)(store, source_of(module, noise), merge(WITH_DATA, changes or {}))
    rig.executor = executor
    return rig


def imported(module):
    namespace = {"__name__": "reference"}
    exec(project_files(source_of(module))["train.py"], namespace)
    return namespace


class Recording(Logger):
    name = version = "recording"

    def __init__(self):
        super().__init__()
        self.values = {}

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step):
        for name, value in metrics.items():
            self.values.setdefault(name, []).append(value)


def by_lightning(module, **arguments):
    """The trained module, and all the values that it logged, by name."""
    classes, logger = imported(module), Recording()
    quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    arguments = {"max_epochs": 3, "num_sanity_val_steps": 0, "log_every_n_steps": 1, "logger": logger} | arguments
    trainer, trained = lightning.Trainer(accelerator="cpu", **quiet | arguments), classes["Mine"]()
    trainer.fit(trained, classes["Data"]())
    if "test_step" in vars(classes["Mine"]):
        trainer.test(trained, classes["Data"](), verbose=False)
    logger.values.pop("epoch", None)
    return trained, logger.values


def assert_like_lightning(rig, module, **arguments):
    """Weights, and every value logged for an epoch. A value of each batch is compared by its mean over the epoch."""
    rig.finish()
    trained, expected = by_lightning(module, **arguments)
    torch.testing.assert_close(dict(rig.weights()), dict(trained.state_dict()), rtol=1e-4, atol=1e-5)
    rows, found = rig.metrics("epoch"), {}
    for values in [
        *(row.get("logged", {}) | (row["validation"] or {}) for row in rows),
        rig.now.result.metrics.get("test", {}),
    ]:
        for name, value in values.items():
            found.setdefault(name, []).append(value)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        if len(values) == 5 * len(rows):
            values = (torch.tensor(values).view(-1, 5) @ torch.tensor([8.0, 8, 8, 8, 5]) / 37).tolist()
        assert found[name] == pytest.approx(values, rel=1e-4, abs=1e-5), name
