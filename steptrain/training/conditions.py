"""The conditions of exactness: what must stay the same for two runs to agree bit for bit."""

import os
import platform
from typing import Any

import torch

from steptrain.errors import InputError
from steptrain.spec import Spec
from steptrain.spec.schema import ResourcesSpec
from steptrain.system.machine import usable_cores
from steptrain.training import workers
from steptrain.training.speed import spinning

Conditions = dict[str, str | int]

# Beyond this, the threads of a small model mostly wait for each other.
_MAX_DEFAULT_THREADS = 8


def establish(resources: ResourcesSpec, earlier: Conditions | None) -> tuple[torch.device, Conditions]:
    """Set this process up for a run."""
    place = workers.place()
    threads = thread_count(resources, earlier, place)
    torch.set_num_threads(threads)
    spinning.govern(threads)
    device = _device(resources, place)
    return device, {
        "torch": str(torch.__version__),
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": threads,
        "workers": place.size,
    }


def thread_count(resources: ResourcesSpec, earlier: Conditions | None, place: workers.Place) -> int:
    """It is chosen once, then taken from the checkpoints. Another number of workers changes the bits anyway."""
    if resources.threads:
        return resources.threads
    if earlier and "threads" in earlier and earlier.get("workers", 1) == place.size:
        return int(earlier["threads"])
    if resources.executor == "ray":  # which reserves one CPU for each worker
        return 1
    return max(1, min(usable_cores() // place.local_size, _MAX_DEFAULT_THREADS))


def for_followers(spec: Spec, earlier: Conditions | None) -> dict[str, Any]:
    """The spec with the leader's thread count, since other nodes may have other cores."""
    document = spec.model_dump(mode="json")
    document["resources"]["threads"] = thread_count(spec.resources, earlier, workers.place())
    return document


def outside_a_run(spec: Spec) -> Spec:
    """For work that the host does itself, which need not have the GPUs of the run's cluster."""
    resources = spec.resources
    if not (resources.is_remote and resources.needs_gpus):
        return spec
    relaxed = resources.model_copy(update={"workers": resources.processes, "gpus": None, "device": "auto"})
    return spec.model_copy(update={"resources": relaxed})


def describe_change(earlier: Conditions, now: Conditions) -> str | None:
    changes = [f"{key} from {earlier[key]} to {now[key]}" for key in now if earlier.get(key, now[key]) != now[key]]
    if not changes:
        return None
    return (
        f"The conditions of exactness changed ({', '.join(changes)}). Training continues correctly, "
        "but its bits may differ from an undisturbed run's."
    )


def _device(resources: ResourcesSpec, place: workers.Place) -> torch.device:
    wanted = resources.device
    if resources.gpus or (wanted == "cuda" and place.size > 1):
        needed = place.local_size if resources.is_remote else resources.processes
        if needed > (found := torch.cuda.device_count()):
            raise InputError(
                f"resources.gpus: each worker takes a GPU of its own, which makes {needed} on this machine, and torch "
                f"finds {found}. Ask for fewer, or use another executor",
                field="resources.gpus",
            )
    if wanted == "cpu" or not torch.cuda.is_available():
        if wanted == "cuda":
            raise InputError(
                "resources.device: cuda was asked for, and torch finds no GPU on this host. Use auto or cpu",
                field="resources.device",
            )
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic only with it
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.cuda.init()  # type: ignore[no-untyped-call]
    if place.size == 1:
        return torch.device("cuda")
    torch.cuda.set_device(place.gpu)
    return place.gpu
