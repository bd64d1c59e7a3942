"""These run wherever there is a CUDA device."""

import pytest
import torch

from steptrain.training.recipes.recipe import Recipe
from steptrain.training.samples import base
from steptrain.training.samples.base import TensorSamples
from tests.support.rig import Rig, Tiny, troubled

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

ON_GPU = {"resources": {"device": "auto"}}
DIGITS = ON_GPU | {"data": {"source": "mnist-sample", "normalize": True}, "epochs": 1, "batch_size": 64}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_resume_is_exact(folder, precision):
    spec = DIGITS | {"precision": precision}
    rig = Rig(folder, spec | {"step": {"batches": 40}}, Recipe)
    assert rig.finish() == Rig(folder, spec, Recipe).finish()
    assert rig.checkpoints()[0].conditions["device"] == torch.cuda.get_device_name()
    assert rig.now.result.accuracy > 0.8


def test_data_that_fits_is_kept_on_the_device():
    data, device = TensorSamples(torch.arange(8.0), torch.arange(8)), torch.device("cuda")
    assert data.fetch(torch.tensor([5, 2]), device)[0].tolist() == [5, 2]
    assert data._copies[device][0].is_cuda


def test_data_that_does_not_fit_trains_to_the_same_weights(folder, monkeypatch):
    resident = Rig(folder, ON_GPU).finish()
    monkeypatch.setattr(base, "_RESIDENT_SHARE", 0)
    assert Rig(folder, ON_GPU).finish() == resident


def test_loader_workers_with_pinned_memory_change_nothing(folder):
    class Listed(Tiny):
        def build_datasets(self):
            return {name: [data[n] for n in range(len(data))] for name, data in super().build_datasets().items()}

    assert (
        Rig(folder, ON_GPU | {"data": {"loader_workers": 1}}, Listed).finish() == Rig(folder, ON_GPU, Listed).finish()
    )


def test_a_loss_that_is_read_late_still_names_the_batch_that_diverged(folder):
    rig = Rig(folder, ON_GPU, troubled({3: lambda _model, loss: loss * torch.nan}))
    rig.drive()
    assert "at batch 3" in rig.view().error.message
