"""Finding where a model's frozen start ends."""

import pytest
import torch
import torchvision
from torch import nn

from models import cnn
from steptrain.training.features.cut import CutModel, NotKept
from steptrain.training.learner import fine_tuning
from steptrain.training.samples.base import one_thread


@one_thread()
def cut(model, freeze="backbone", shape=(3, 32, 32)):
    norms = fine_tuning.freeze(model, freeze.split())
    network = CutModel(model, lambda: [model.train(), *(norm.eval() for norm in norms)])
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    inputs = torch.randn(2, *shape)
    try:
        place = network.find(inputs)
    finally:
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    network.eval()
    features = network.features(inputs)
    assert torch.equal(network(features.clone()), model(inputs))
    return place, tuple(features.shape[1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "args", "freeze", "shape"),
    [
        ("resnet18", {}, "backbone", (512,)),
        ("resnet18", {}, "conv1 bn1 layer[123]", (256, 2, 2)),
        ("resnet18", {}, "conv1 bn1 layer1 layer2.0.conv1", (64, 8, 8)),
        ("mobilenet_v3_small", {}, "backbone", (1024,)),
        ("efficientnet_b0", {"stochastic_depth_prob": 0.0}, "backbone", (1280,)),
    ],
)
def test_torchvision_networks_are_cut_as_late_as_they_can_be(name, args, freeze, shape):
    assert cut(torchvision.models.get_model(name, num_classes=3, **args), freeze)[1] == shape


def test_a_transformer_is_cut_after_its_class_token():
    assert cut(torchvision.models.VisionTransformer(32, 16, 2, 2, 8, 8))[1] == (8,)


def test_dropout_among_the_dense_layers_is_left_to_training():
    place, shape = cut(cnn.Net(), shape=(1, 28, 28))
    assert shape == (512,)
    assert "classifier.1 (Dropout) is random" in place


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.norm, self.head = nn.Linear(4, 4), middle, nn.LayerNorm(4), nn.Linear(4, 2)

    def forward(self, inputs):
        hidden = self.first(inputs)
        hidden = self.middle(hidden) if isinstance(self.middle, nn.Module) else self.middle(self, hidden)
        return self.head(self.norm(hidden))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, hidden):
        return hidden + self.calls.add_(self.training)


class ByMode(nn.Module):
    def forward(self, hidden):
        return hidden.flip(1) if self.training else hidden


def unlike_its_trace(_, hidden):
    return hidden.flip(1) if isinstance(hidden, torch.Tensor) else hidden


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (nn.Sequential(nn.ReLU(), nn.Dropout(1e-9)), r"middle.1 \(Dropout\) is random"),
        (torchvision.ops.StochasticDepth(1e-9, "row"), "StochasticDepth"),
        (nn.BatchNorm1d(4, affine=False), "statistics of middle"),
        (nn.BatchNorm1d(4, track_running_stats=False), "statistics of middle"),
        (Counting(), "changes its buffers"),
        (ByMode(), "depend on the training mode"),
        (lambda net, hidden: nn.functional.dropout(hidden, 0.1, net.training), "works differently in training"),
        (lambda _, hidden: hidden + hidden.roll(1, 0).square(), "rest of the batch"),
        (lambda _, hidden: hidden if hidden.sum() > 0 else -hidden, "cannot trace"),
        (unlike_its_trace, "other results"),
    ],
)
def test_what_would_give_other_results_is_refused(middle, reason):
    torch.manual_seed(0)
    model = Net(middle)
    nn.init.zeros_(model.head.weight)  # as in torchvision's transformers, so that the outputs alone prove nothing
    with pytest.raises(NotKept, match=reason):
        cut(model, shape=(4,))


def test_frozen_layers_behind_a_trained_one_are_refused():
    with pytest.raises(NotKept, match="does not begin with frozen layers"):
        cut(Net(nn.ReLU()), "norm", (4,))
