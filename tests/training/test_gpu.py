"""These run wherever there is a CUDA device."""

import pytest
import torch

from steptrain.training.recipes.recipe import Recipe
from steptrain.training.samples import base
from steptrain.training.samples.base import TensorSamples
from tests.support.project_rig import CUT, UNCUT, ProcessRig, ProjectRig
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


def test_attention_gets_its_deterministic_backward_pass(folder):
    source = """
        class Attending(nn.Module):
            def __init__(self):
                super().__init__()
                self.places, self.head = nn.Parameter(torch.randn(2048, 64)), nn.Linear(64, 2)
                self.embed, self.attend = nn.Linear(4, 64), nn.MultiheadAttention(64, 1, batch_first=True)
            def forward(self, inputs):
                tokens = self.embed(inputs)[:, None] + self.places
                return self.head(self.attend(tokens, tokens, tokens, need_weights=False)[0].mean(1))
        class Mine(Base):
            def build_model(self):
                return Attending()
    """
    for precision in ("fp32", "bf16"):
        rig = ProjectRig(folder, source, ON_GPU | CUT | {"precision": precision})
        assert rig.hash() == ProjectRig(folder, source, ON_GPU | UNCUT | {"precision": precision}).hash()
        assert (rig.exactness().status, rig.warnings()) == ("verified", [])
        assert rig.checkpoints()[0].conditions["deterministic_kernels"] == "required"


@pytest.mark.filterwarnings("ignore:.*does not have a deterministic implementation")
def test_an_operation_with_no_deterministic_kernel_trains_with_a_warning(folder):
    source = """
        class Mine(Base):
            def build_model(self):
                spread = nn.Linear(4, 25), nn.Unflatten(1, (1, 5, 5))
                return nn.Sequential(*spread, nn.AdaptiveAvgPool2d((2, 1)), nn.Flatten())
    """
    rig = ProjectRig(folder, source, ON_GPU | CUT)
    rig.finish()
    assert "no deterministic kernel for adaptive_avg_pool2d_backward" in rig.warnings()[0]
    assert rig.checkpoints()[0].conditions["deterministic_kernels"] == "preferred"
    assert rig.waits == []


def test_restored_state_returns_to_the_device_that_it_came_from(folder):
    source = """
        class Mine(Base):
            def __init__(self):
                self.noise = torch.Generator(self.device)
                self.kept = {"gpu": torch.zeros(4, device=self.device), "cpu": torch.zeros(())}
                self.loose = self.on_host = None
            def shift(self, model):
                assert self.kept["gpu"].is_cuda and self.kept["cpu"].is_cpu
                assert self.loose is None or (self.loose.is_cuda and self.on_host.is_cpu)
                self.kept = {name: value + 0.1 for name, value in self.kept.items()}
                self.loose = self.kept["gpu"] + (0 if self.loose is None else self.loose / 2)
                self.on_host = self.loose.cpu()
                return self.loose + torch.rand(4, device=self.device, generator=self.noise)
            def collate(self, samples):  # so that the loader worker is used
                return super().collate(samples)
            def state_dict(self):
                return self.kept
            def load_state_dict(self, state):
                self.kept = state
    """
    rig = ProjectRig(folder, source, ON_GPU | CUT | {"data": {"loader_workers": 1}})
    assert rig.hash() == ProjectRig(folder, source, ON_GPU | UNCUT).hash()
    assert rig.exactness().status == "verified"


@pytest.mark.parametrize("loader_workers", [0, 1])
def test_an_expanded_tensor_reaches_the_gpu(folder, loader_workers):
    class Masked(Tiny):
        def collate(self, samples):
            inputs, labels = super().collate(samples)
            return inputs[:, :1].expand(-1, 6), labels

    assert Rig(folder, ON_GPU | {"data": {"loader_workers": loader_workers}}, Masked).finish()[0].total_epochs == 3


def test_a_counted_gpu_that_cannot_start_fails_the_run(process_store, tmp_path, monkeypatch):
    """Torch counts devices through NVML, and only then reads this setting."""
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "no_such_option:1")
    rig = ProcessRig(process_store, "Mine = Base", {"resources": {"gpus": 1, "device": "auto"}})
    rig.drive()
    assert "resources.gpus: torch counts" in rig.view().error.message and "no_such_option" in rig.view().error.message
