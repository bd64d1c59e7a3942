"""Fixtures: one host in a project with a plain network and a recipe, and runs that were trained there."""

import pytest

import steptrain
from tests.support import photos
from tests.support.desk import Desk
from tests.support.server import SMALL, Server

NET = """
import os
import torch
from torch import nn

print("importing net")
os.write(1, b"below Python\\n")
torch.set_num_threads(1)


class Net(nn.Module):
    def __init__(self, features=72):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Dropout(0.3), nn.Flatten())
        self.head = nn.Linear(features, 5)

    def forward(self, images):
        print("in forward")
        return self.head(self.body(images))


def compiled():
    net = Net()
    net.body = torch.compile(net.body, backend="eager")
    return net
"""

LANGUAGE = """
from torch import nn


class Tied(nn.Module):
    def __init__(self, letters):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(letters, 8), nn.Dropout(0.1)
        self.head = nn.Linear(8, letters, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.dropout(self.embedding(tokens)))
"""

RECIPE = """
import os
import torch
import steptrain
from language import Tied


class Letters(steptrain.Recipe):
    def build_datasets(self):
        text = self.files["text.txt"].read_text()
        self.letters = sorted(set(text))
        tokens = torch.tensor([self.letters.index(letter) for letter in text])
        return {"train": [{"text": window} for window in tokens.unfold(0, 7, 3)]}

    def build_model(self):
        model = Tied(len(self.letters))
        if os.environ.get("BRANCH_ON_VALUES"):
            model.register_forward_hook(lambda _model, _inputs, out: out if out.sum() > 0 else -out)
        if os.environ.get("LOOP_OVER_SAMPLES"):
            model.register_forward_hook(lambda _model, _inputs, out: torch.stack([out[n] for n in range(len(out))]))
        return model

    def loss(self, model, batch):
        return torch.nn.functional.cross_entropy(model(batch["text"][:, :-1]).mT, batch["text"][:, 1:])

    def export(self, model, folder):
        (folder / "letters.txt").write_text("".join(self.letters) + os.environ.get("MORE_LETTERS", ""))
        if os.environ.get("FAIL_EXPORT"):
            raise ValueError("no more letters")
"""

RESOURCES = SMALL["resources"]
LETTERS = {"recipe": "train.py:Letters", "files": ["text.txt"], "epochs": 2, "batch_size": 8, "resources": RESOURCES}


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("project")) as server:
        yield server


@pytest.fixture(scope="session")
def desk(server):
    with Desk(server.home.path.parent) as desk:
        desk.environ["STEPTRAIN_HOST"] = server.url
        texts = {"net.py": NET, "language.py": LANGUAGE, "train.py": RECIPE, "text.txt": "a bad cab " * 12}
        for name, text in texts.items():
            (desk.folder / name).write_text(text)
        photos.fill(desk.folder / "photos", {"=1+1": 10, "007": 10, "猫": 10})
        yield desk


@pytest.fixture(scope="session")
def train(desk):
    def train(spec):
        with desk.seated():
            run = steptrain.Client(key=desk.home.key()).start(spec).wait(400)
        assert run.status == "completed", run.error
        return run

    return train


@pytest.fixture(scope="session")
def photo_run(train):
    data = {"source": "photos", "normalize": True}
    return train({"model": "net.py:compiled", "data": data, "epochs": 2, "batch_size": 12, "resources": RESOURCES})


@pytest.fixture(scope="session")
def letters_run(train):
    """Resumed from a checkpoint every third batch."""
    return train(LETTERS | {"step": {"batches": 3}})


@pytest.fixture(scope="session")
def unbroken_letters_run(train):
    return train(LETTERS)


@pytest.fixture(scope="session")
def digits_run(train):
    """Its model file takes two pieces, and its best epoch by this odd measure is the first."""
    data = {"source": "mnist-sample", "image_size": 20, "normalize": True}
    monitor = {"metric": "train_loss", "mode": "max"}
    model = {"name": "mlp", "args": {"hidden": 3000}}
    return train(SMALL | {"model": model, "data": data, "epochs": 2, "batch_size": 256, "monitor": monitor})
