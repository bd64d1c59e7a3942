"""Channels-last reaches users' models, and breaks none."""

import copy

import pytest
import torch
from torch import nn

from steptrain.runs import checkpoints
from steptrain.training import codec
from steptrain.training.samples.base import TensorSamples
from steptrain.training.speed import layout
from tests.support.rig import Rig, Tiny

pytestmark = pytest.mark.skipif(not layout._has_onednn(), reason="the layout pays only with oneDNN")


class Net(nn.Module):
    fast = []

    def __init__(self, flatten):
        super().__init__()
        self.conv, self.head, self.flatten = nn.Conv2d(3, 4, 3), nn.Linear(64, 3), flatten

    def forward(self, images):
        features = self.conv(images)
        Net.fast.append(not features.is_contiguous())
        return self.head(nn.functional.dropout(self.flatten(features), 0.2, self.training))


def recipe_with(flatten):
    class Images(Tiny):
        def build_datasets(self):
            generator = torch.Generator().manual_seed(1)
            samples = TensorSamples(torch.randn(40, 3, 6, 6, generator=generator), torch.arange(40) % 3)
            return {"train": samples, "test": samples}

        def build_model(self):
            return Net(flatten)

    return Images


def in_memory_order(features):
    return features.as_strided((len(features), 64), (64, 1))


def only_contiguous(features):
    assert features.is_contiguous()
    return features.flatten(1)


def written_through_a_view(features):
    features.view(len(features), -1)[:, :32] = 0
    return features.flatten(1)


FLATTENERS = {
    "flatten": (lambda features: features.flatten(1), "channels_last"),
    "view": (lambda features: features.view(features.size(0), -1), "channels_last"),
    "strides": (in_memory_order, "plain"),
    "assertion": (only_contiguous, "plain"),
    "write": (written_through_a_view, "plain"),
}


@pytest.mark.parametrize("name", FLATTENERS)
def test_a_model_gets_the_layout_only_if_it_computes_the_same(folder, monkeypatch, name):
    flatten, expected = FLATTENERS[name]
    rig = Rig(folder, {"step": {"batches": 4}}, recipe_with(flatten))
    assert rig.finish() == Rig(folder, {}, recipe_with(flatten)).finish()
    assert codec.decode(rig.newest().model)["layout"] == expected
    assert Net.fast[-1] == (expected == "channels_last")

    monkeypatch.setattr(layout, "_has_onednn", lambda: False)
    plain = Rig(folder, {}, recipe_with(flatten))
    plain.finish()
    torch.testing.assert_close(rig.weights(), plain.weights(), rtol=1e-3, atol=1e-5)


def late(trouble):
    """A recipe whose model makes that trouble from its fourth batch on, in training only."""

    class Late(Net):
        def __init__(self):
            super().__init__(self.troubled)
            self.register_buffer("batches", torch.tensor(0))
            self.register_buffer("carried", torch.zeros(8, 4, 4, 4))

        def troubled(self, features):
            self.batches += self.training
            return (trouble(self, features) if self.training and self.batches > 3 else features).flatten(1)

    return type("Images", (recipe_with(None),), {"build_model": lambda _: Late()})


def carry(net, features):
    features = features + nn.functional.dropout(net.carried, 0.5)
    net.carried = features.detach()
    return features


def mask(_net, features):
    keep = torch.ones_like(features)
    keep.view(len(keep), -1)[:, :32] = 0
    return features * keep


def view_in_backward(_net, features):
    features.register_hook(lambda _: features.view(-1) is None or None)
    return features


@pytest.mark.parametrize(
    ("trouble", "expected"), [(carry, "channels_last"), (mask, "plain"), (view_in_backward, "plain")]
)
def test_what_shows_only_later_is_met_then_and_resumes_exactly(folder, trouble, expected):
    rig = Rig(folder, {"step": {"batches": 1}, "checkpoint": {"keep_last": 99}}, late(trouble))
    assert rig.finish() == Rig(folder, {}, late(trouble)).finish()
    first = checkpoints.load(rig.run, rig.checkpoints()[-1].id)
    assert [codec.decode(each.model)["layout"] for each in (first, rig.newest())] == ["channels_last", expected]
    assert rig.weights()["batches"] == 15


@pytest.mark.parametrize("reason", ["spec", "hook", "state"])
def test_the_layout_stays_plain(folder, reason):
    class Images(recipe_with(FLATTENERS["flatten"][0])):
        def build_model(self):
            model = super().build_model()
            if reason == "hook":
                model.conv.register_forward_hook(lambda *_: None)
            return model

    if reason == "state":
        Images.state_dict, Images.load_state_dict = lambda _: {}, lambda *_: None
    rig = Rig(folder, {"resources": {"layout": "plain" if reason == "spec" else "auto"}}, Images)
    rig.finish()
    assert codec.decode(rig.newest().model)["layout"] == "plain"


def test_later_steps_keep_the_first_steps_choice(folder, monkeypatch):
    tried, agrees = [], layout.Layout._agrees
    monkeypatch.setattr(layout.Layout, "_agrees", lambda *args: tried.append(1) or agrees(*args))
    Rig(folder, {"step": {"batches": 2}}, recipe_with(FLATTENERS["view"][0])).finish()
    assert tried == [1]


def test_a_copy_of_the_model_resumes_exactly(folder):
    class Distilled(recipe_with(FLATTENERS["view"][0])):
        def build_optimizer(self, model):
            self.teacher = copy.deepcopy(model)
            return super().build_optimizer(model)

        def loss(self, model, batch):
            loss = super().loss(model, batch)
            return loss + (model(batch[0]) - self.teacher(batch[0]).detach()).abs().mean() if model.training else loss

    assert Rig(folder, {"step": {"batches": 4}}, Distilled).finish() == Rig(folder, {}, Distilled).finish()


def test_without_torchs_internals_the_layout_is_plain(folder, monkeypatch):
    monkeypatch.setattr(layout, "_TORCH_HAS_INTERNALS", False)
    rig = Rig(folder, {}, recipe_with(FLATTENERS["view"][0]))
    rig.finish()
    assert codec.decode(rig.newest().model)["layout"] == "plain"
    assert not Net.fast[-1]
