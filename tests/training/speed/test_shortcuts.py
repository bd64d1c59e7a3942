"""Each shortcut does what torch would have done, or is not taken."""

import copy

import pytest
import torch
from torch import nn

from steptrain.training.speed import fusing, shortcuts, uncompiled


def backward(model, seed):
    model(torch.randn(5, 4, generator=torch.Generator().manual_seed(seed))).square().sum().backward()


@pytest.mark.parametrize(
    ("kind", "settings", "is_taken"),
    [
        (torch.optim.Adam, {"weight_decay": 0.1}, True),
        (torch.optim.AdamW, {"weight_decay": 0.1, "maximize": True, "betas": (0.5, 0.9)}, True),
        (torch.optim.Adam, {"decoupled_weight_decay": True, "weight_decay": 0.1}, True),
        (torch.optim.Adam, {"amsgrad": True}, False),
        (torch.optim.Adam, {"fused": False}, False),
        (torch.optim.SGD, {"momentum": 0.9}, False),
    ],
)
def test_the_steps_are_torchs_bit_for_bit(kind, settings, is_taken):
    models = [model := nn.Sequential(nn.Linear(4, 40), nn.Linear(40, 2)), copy.deepcopy(model)]
    ours, torchs = (
        uncompiled.optimizer_class(kind)(
            [{"params": each[0].parameters(), "lr": 0.1}, {"params": each[1].parameters()}], **settings
        )
        for each in models
    )
    fusing.fuse(ours)
    fusing.fuse(torchs)
    taken = []
    for seed in range(4):
        shortcuts.zero_grad(ours)
        torchs.zero_grad()
        for each in models:
            each[0].bias.requires_grad_(seed != 2)
            backward(each, seed)
        taken.append(shortcuts.step(ours))
        if not taken[-1]:
            ours.step()
        torchs.step()
    assert taken == [False, *[is_taken] * 3]
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(ours.state_dict()["state"], torchs.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.parametrize(
    "meddle",
    [
        lambda optimizer, weight: optimizer.register_step_pre_hook(lambda *_: None),
        lambda optimizer, weight: optimizer.register_step_post_hook(lambda *_: None),
        lambda optimizer, weight: setattr(optimizer, "step", print),
        lambda optimizer, weight: setattr(weight, "grad", weight.grad.t().contiguous().t()),
    ],
)
def test_an_optimizer_that_does_more_makes_its_own_step(meddle):
    model = nn.Linear(4, 2)
    optimizer = uncompiled.optimizer_class(torch.optim.Adam)(model.parameters(), fused=True)
    backward(model, 0)
    optimizer.step()
    assert shortcuts.step(optimizer)
    meddle(optimizer, model.weight)
    assert not shortcuts.step(optimizer)


def test_a_modules_own_train_method_has_the_last_word():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            return super().train(False)

    model = nn.Sequential(nn.Sequential(nn.Dropout()), Frozen(nn.Dropout())).eval()
    shortcuts.train(model)
    assert [part.training for part in model.modules()] == [True, True, True, False, False]
