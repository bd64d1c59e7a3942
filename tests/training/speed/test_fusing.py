"""Fused optimizers give what torch's default ones give, and step aside where they would not."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

from steptrain.training.speed import fusing, uncompiled


class Late(nn.Module):
    """Its second layer gets a gradient only from the third batch on."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.calls = nn.Linear(4, 4), nn.Linear(4, 4), 0

    def forward(self, inputs):
        self.calls += 1
        return self.first(inputs) if self.calls < 3 else self.second(self.first(inputs))


def transposed():
    layer = nn.Linear(4, 4)
    layer.weight = nn.Parameter(torch.randn(4, 4).t())
    return layer


def adam(parameters):
    return torch.optim.Adam(parameters, 0.1)


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.9)


CASES = {
    "dense": (lambda: nn.Linear(4, 4), torch.rand(2, 4), adam, True),
    "channels-last": (
        lambda: nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last),
        torch.rand(1, 2, 3, 3),
        adam,
        True,
    ),
    "lazy": (lambda: nn.LazyLinear(4), torch.rand(2, 4), adam, True),
    "sparse": (lambda: nn.Embedding(5, 4, sparse=True), torch.tensor([1, 3]), sgd, None),
    "complex": (lambda: nn.Linear(4, 4, dtype=torch.cfloat), torch.rand(2, 4, dtype=torch.cfloat), adam, None),
    "transposed": (transposed, torch.rand(2, 4), adam, None),
    "late momentum": (Late, torch.rand(2, 4), sgd, None),
    "chosen": (lambda: nn.Linear(4, 4), torch.rand(2, 4), lambda p: torch.optim.Adam(p, foreach=True), None),
}


@pytest.mark.parametrize("case", CASES)
def test_the_updates_are_torchs_own(case):
    build, inputs, optimize, fused = CASES[case]
    ours = build()
    theirs = copy.deepcopy(ours)
    optimizers = [optimize(model.parameters()) for model in (ours, theirs)]
    fusing.fuse(optimizers[0])
    for model, optimizer in zip((ours, theirs), optimizers, strict=True):
        torch.manual_seed(0)
        for _ in range(5):
            optimizer.zero_grad()
            model(inputs).abs().square().mean().backward()
            optimizer.step()
    assert optimizers[0].param_groups[0]["fused"] is fused
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_closure_is_not_fused_since_its_gradients_cannot_be_checked():
    model = nn.Embedding(5, 4, sparse=True)
    before, optimizer = model.weight.detach().clone(), sgd(model.parameters())
    fusing.fuse(optimizer)
    optimizer.step(lambda: model(torch.tensor([1])).sum().backward())
    torch.testing.assert_close(model.weight[1], before[1] - 0.1)


def test_the_default_optimizer_is_copied_as_torchs_own():
    optimizer = uncompiled._subclass(torch.optim.Adam)([torch.zeros(1, requires_grad=True)], lr=0.5)
    twin = pickle.loads(pickle.dumps(optimizer))
    assert uncompiled.original_class(optimizer) is torch.optim.Adam
    assert (type(twin), twin.param_groups[0]["lr"]) == (torch.optim.Adam, 0.5)


@pytest.mark.slow
def test_a_run_does_not_wait_for_torchs_compiler(tmp_path):
    program = """
import pathlib, sys
from steptrain.store import FolderStore
from tests.support.rig import Recipe, Rig
spec = {"data": "mnist-sample", "epochs": 1, "batch_size": 3000, "step": {"batches": 1}}
Rig(FolderStore(pathlib.Path(sys.argv[1])), spec, Recipe).finish()
print("torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True) == "False\n"
