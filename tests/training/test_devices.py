"""Which device and which arithmetic a step gets, and what it refuses."""

import platform
import shutil
import sys

import pytest
import torch

from steptrain.control import doctor
from steptrain.errors import InputError
from steptrain.executors.local.pool import ProcessExecutor
from steptrain.executors.remote import package
from steptrain.runs import exactness
from steptrain.spec import parse_spec
from steptrain.steps.arithmetic import PORTABLE_ENVIRONMENT
from steptrain.steps.payloads import EvaluateRequest, TrainRequest
from tests.support.project_rig import UNCUT, ProcessRig
from tests.support.rig import Rig, Tiny
from tests.support.server import SMALL
from tests.support.startup import forks

PORTABLE = {"resources": {"arithmetic": "portable"}}
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)."
# Convolutions, BatchNorm, attention and NumPy, each of which has kernels for particular CPUs.
MIXED = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.spread = nn.Sequential(nn.Linear(4, 3 * 64), nn.Unflatten(1, (3, 8, 8)))
            self.convolve = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.GELU(), nn.Conv2d(16, 32, 3))
            self.attend, self.head = nn.TransformerEncoderLayer(16, 2, 64, batch_first=True), nn.Linear(16, 2)
        def forward(self, inputs):
            return self.head(self.attend(self.convolve(self.spread(inputs)).flatten(2)).mean(1))
    class Mine(Base):
        def build_model(self):
            return Net()
        def shift(self, model):
            return float(np.exp(np.random.rand(64).astype("float32")).mean())
"""

needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 CPU, on Linux")


@pytest.fixture
def cuda_cannot_start(monkeypatch):
    def fail():
        raise RuntimeError(OLD_DRIVER)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", fail)


@pytest.mark.parametrize(
    ("resources", "field"),
    [({"gpus": 1, "device": "auto"}, "resources.gpus"), ({"device": "cuda"}, "resources.device")],
)
def test_a_gpu_that_cannot_start_fails_the_run_with_torchs_reason(folder, cuda_cannot_start, resources, field):
    rig = Rig(folder, {"resources": resources})
    rig.drive()
    assert rig.view().error.message == f"{field}: torch counts 1 GPU, but CUDA cannot start: {OLD_DRIVER}"


def test_without_a_wish_for_it_the_run_warns_and_uses_the_cpu(folder, cuda_cannot_start):
    rig = Rig(folder, {"resources": {"device": "auto"}})
    assert rig.finish() == Rig(folder).finish()
    assert OLD_DRIVER in rig.view().warnings[0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.slow
def test_doctor_sees_a_gpu_that_cannot_start(monkeypatch):
    monkeypatch.setattr(
        doctor, "_TORCH_PROBE", f"import torch; torch.cuda.device_count = lambda: 2{doctor._TORCH_PROBE}"
    )
    finding = doctor.check_torch()
    assert finding.status == "broken" and "counts 2 GPUs, but CUDA cannot start: " in finding.detail


def test_a_missing_deterministic_kernel_is_allowed_with_a_warning_and_no_failure(folder):
    class Pooling(Tiny):
        def after_forward(self, model, loss):
            if self._recipe_context.cursor.batch == 2 and not rig.job.missing_kernel:
                torch.use_deterministic_algorithms(True)  # as on a GPU
                torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
            return loss

    rig = Rig(folder, UNCUT, Pooling)
    assert rig.finish() == Rig(folder).finish()
    assert "no deterministic kernel for put_" in rig.view().warnings[0]
    assert rig.waits == [] and "Traceback" not in rig.log()


def test_portable_arithmetic_is_refused_by_name_where_it_cannot_hold(folder, monkeypatch):
    with pytest.raises(InputError, match="cannot go with a GPU") as refusal:
        parse_spec({"resources": {"arithmetic": "portable", "gpus": 1}})
    assert refusal.value.field == "resources.arithmetic"
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    rig = Rig(folder, PORTABLE)
    rig.drive()
    assert rig.view().error.message.startswith("resources.arithmetic: portable needs an x86-64 CPU with AVX2")


def test_a_remote_job_starts_with_the_arithmetic_of_its_spec(folder):
    settings = Rig(folder).settings
    native, portable = (package.environment(settings, parse_spec(spec), "job", 60) for spec in ({}, PORTABLE))
    assert portable == native | PORTABLE_ENVIRONMENT and PORTABLE_ENVIRONMENT.keys().isdisjoint(native)


@needs_x86
@pytest.mark.slow
def test_a_warm_process_of_one_kind_never_serves_the_other(process_store):
    executor = ProcessExecutor()
    request = TrainRequest(num_epochs=1, batch_size=3000, spec=parse_spec(SMALL | PORTABLE))
    assert "not started for portable" in executor.run(request, None, slots=2, stall_seconds=60).error.message
    trained = executor.run(request, None, slots=2, stall_seconds=60, arithmetic="portable")
    assert trained.model_state.arithmetic == "portable"
    scored = executor.run(EvaluateRequest(model_state=trained.model_state), None, slots=2, stall_seconds=60)
    assert "not started for portable" in scored.error.message
    assert len(executor._idle) == 2
    executor.shutdown()


@pytest.fixture
def moved_run(process_store, tmp_path, monkeypatch):
    """Gives a run whose middle step is on an emulated Intel Haswell, and the hash of one that stays here."""
    if not (qemu := shutil.which("qemu-x86_64")):
        pytest.skip("needs qemu-x86_64, which Debian's qemu-user has")
    haswell = tmp_path / "python-on-haswell"
    command = f'{qemu} -cpu Haswell {sys.executable} "$@" 2>>{tmp_path}/qemu.log'
    haswell.write_text(f"#!/bin/sh\nunset {forks.FOLDER_VARIABLE}\nexec {command}\n")
    haswell.chmod(0o755)
    there = ProcessExecutor()  # kept warm, since importing torch there takes most of a minute

    def train(resources):
        spec = {"epochs": 1, "resources": resources}
        expected, rig = (ProcessRig(process_store, MIXED, spec | {"step": {"batches": size}}) for size in (5, 2))
        expected.executor = rig.executor = here = ProcessExecutor()
        try:
            rig.deliver("TrainActivity", rig.plan().train_payload())
            with monkeypatch.context() as emulated:
                emulated.setattr(sys, "executable", str(haswell))
                emulated.setattr(rig, "executor", there)
                rig.deliver("TrainActivity", rig.plan().train_payload())
            assert "Intel" in rig.checkpoints()[0].conditions["cpu_model"], rig.log()
            rig.finish()
            return rig, expected.hash()
        finally:
            here.shutdown()

    yield train
    there.shutdown()


@needs_x86
@pytest.mark.slow
def test_portable_arithmetic_gives_the_same_bits_on_another_cpu(moved_run):
    for threads in (1, 2):
        rig, expected = moved_run({"arithmetic": "portable", "threads": threads})
        assert rig.now.result.weights_sha256 == expected, threads
        assert (rig.exactness().status, rig.exactness().checks, rig.warnings()) == ("verified", 2, []), threads


@needs_x86
@pytest.mark.slow
def test_under_native_arithmetic_the_move_is_reported(moved_run):
    rig, expected = moved_run({"threads": 1})
    assert any("cpu_model from" in each and exactness.PORTABLE_ADVICE in each for each in rig.warnings())
    assert rig.exactness().status == ("verified" if rig.now.result.weights_sha256 == expected else "broken")
