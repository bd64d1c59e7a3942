"""Choosing the device that a step computes on, and checking that this machine can give what the spec asks for."""

import functools
import os
import platform
from collections.abc import Callable

import torch

from steptrain.errors import InputError
from steptrain.spec.schema import ResourcesSpec
from steptrain.steps.arithmetic import PORTABLE_ENVIRONMENT
from steptrain.training import workers

CPU = torch.device("cpu")


def choose(resources: ResourcesSpec, place: workers.Place, warn: Callable[[str], None]) -> torch.device:
    if resources.arithmetic == "portable":
        _check_portable()
        return CPU
    if resources.device == "cpu":
        return CPU
    field, found = "resources.gpus" if resources.gpus else "resources.device", torch.cuda.device_count()
    if resources.gpus or (resources.device == "cuda" and place.size > 1):
        needed = place.local_size if resources.is_remote else resources.processes
        if needed > found:
            raise InputError(
                f"resources.gpus: each worker takes a GPU of its own, which makes {needed} on this machine, and torch "
                f"finds {found}. Ask for fewer, or use another executor",
                field="resources.gpus",
            )
    if found == 0:
        if resources.device == "cuda":
            raise InputError(
                "resources.device: cuda was asked for, and torch finds no GPU on this host. Use auto or cpu",
                field=field,
            )
        return CPU
    if reason := _start_cuda():
        problem = f"torch counts {found} GPU{'s' if found > 1 else ''}, but CUDA cannot start: {reason}"
        if resources.needs_gpus:
            raise InputError(f"{field}: {problem}", field=field)
        warn(f"The run trains on the CPU: {problem}")
        return CPU
    if place.size == 1:
        return torch.device("cuda")
    torch.cuda.set_device(place.gpu)
    return place.gpu


def _start_cuda() -> str | None:
    """Returns torch's reason if it cannot be done. Devices are counted without it, as with a driver that is too old."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic only with it
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except (RuntimeError, AssertionError) as error:
        return " ".join(str(error).split())
    return None


def set_deterministic(enabled: bool, *, warn_only: bool) -> None:
    """Only if it differs, since torch imports its compiler to tell that too."""
    now = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    if now != (enabled, warn_only):
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


@functools.cache
def cpu_model() -> str:
    """The vendor and model, as the CPU itself gives them. Older releases of torch do not ask it."""
    return str(_capabilities().get("cpu_name") or platform.processor() or "unknown")


def _capabilities() -> dict[str, object]:
    return dict(getattr(torch.cpu, "get_capabilities", dict)())


def _check_portable() -> None:
    field = "resources.arithmetic"
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    if not (is_x86 and _capabilities().get("avx2", True) and torch.backends.mkl.is_available()):  # type: ignore[no-untyped-call]
        raise InputError(
            f"{field}: portable needs an x86-64 CPU with AVX2, and a torch built with MKL. This is "
            f"{platform.machine()}, {cpu_model()}. Use native",
            field=field,
        )
    started_so = PORTABLE_ENVIRONMENT.items() <= os.environ.items()
    if not (started_so and torch.backends.cpu.get_cpu_capability() == "AVX2"):
        raise InputError(f"{field}: this process was not started for portable arithmetic", field=field)
