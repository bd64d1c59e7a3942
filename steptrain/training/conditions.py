"""The conditions of exactness: what must stay the same for two runs to agree bit for bit."""

import contextlib
import functools
import importlib.metadata
import platform
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from steptrain.runs import exactness
from steptrain.spec import Spec
from steptrain.spec.schema import ResourcesSpec
from steptrain.system.machine import usable_cores
from steptrain.training import devices, workers
from steptrain.training.speed import spinning

Conditions = dict[str, str | int]

FEATURE_CHOICES = ("features", "features_key")
"""In a run with frozen layers: whether their outputs are kept, and where. The Learner sets them."""

# Beyond this, the threads of a small model mostly wait for each other.
_MAX_DEFAULT_THREADS = 8
# steptrain imports these itself, and they take part in training. Any other that it imports does not.
_COMPUTING_PACKAGES = {"numpy", "PIL"}
_loaded_before_user_code: set[str] = set()


def establish(
    resources: ResourcesSpec, earlier: Conditions | None, missing_kernel: str | None, warn: Callable[[str], None]
) -> tuple[torch.device, Conditions]:
    """Set this process up for a run. `earlier` are its checkpoint's conditions, whose choices it keeps."""
    if not _loaded_before_user_code:
        _loaded_before_user_code.update(_top_level_modules())
    place = workers.place()
    device = devices.choose(resources, place, warn)
    now: Conditions = {
        "torch": str(torch.__version__),
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "cpu_model": devices.cpu_model(),
        "arithmetic": resources.arithmetic,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": thread_count(resources, earlier, place),
        "workers": place.size,
        "loose_state": "saved" if earlier is None else earlier.get("loose_state", "not saved"),
    }
    now |= {name: earlier[name] for name in FEATURE_CHOICES if earlier and name in earlier}
    if device.type == "cuda":
        # The first release only asked torch to prefer deterministic kernels, and its runs keep that.
        first_choice = "required" if now["loose_state"] == "saved" else "preferred"
        chosen = (earlier or {}).get("deterministic_kernels", first_choice)
        now["deterministic_kernels"] = "preferred" if missing_kernel else chosen
    if missing_kernel:
        warn(f"On this GPU, {missing_kernel}. Training continues with another, so its bits may differ from run to run.")
    reassert(now)
    return device, now


def reassert(conditions: Conditions) -> None:
    """Call it again once users' code has been built, which may have set torch up in its own way."""
    torch.set_num_threads(int(conditions["threads"]))
    spinning.govern(int(conditions["threads"]))
    if kernels := conditions.get("deterministic_kernels"):
        torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = False, True
        # With warn_only, attention keeps its non-deterministic backward pass, although it has another.
        devices.set_deterministic(True, warn_only=kernels != "required")


@contextlib.contextmanager
def restoring_torch_settings() -> Iterator[None]:
    """A training script often sets torch up for its whole process. That must not reach the next work there."""
    threads, dtype, onednn = torch.get_num_threads(), torch.get_default_dtype(), torch.backends.mkldnn.enabled
    deterministic = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        torch.set_default_dtype(dtype)
        torch.backends.mkldnn.enabled = onednn
        devices.set_deterministic(deterministic[0], warn_only=deterministic[1])
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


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
    changed = exactness.changes(earlier, now)
    changed.pop("deterministic_kernels", None)  # which has a warning of its own
    changed.pop("features_key", None)  # which changes only with the spec, or with another condition
    if earlier.get("arithmetic") == now["arithmetic"] == "portable" or now["device"] != "cpu":
        changed.pop("cpu_model", None)
    if not changed:
        return None
    advice = f" {exactness.PORTABLE_ADVICE}" if exactness.needs_portable(changed, now) else ""
    return (
        f"The conditions of exactness changed ({', '.join(changed.values())}). Training continues correctly, "
        f"but its bits may differ from an undisturbed run's.{advice}"
    )


def environment(conditions: Conditions) -> Conditions:
    """The conditions, and the version of each package that users' code has imported, directly or not."""
    names = (_top_level_modules() - _loaded_before_user_code) | _COMPUTING_PACKAGES
    versions = {f"package {name}": _version(name) for name in sorted(names) if name in sys.modules}
    return conditions | {name: version for name, version in versions.items() if version}


def _top_level_modules() -> set[str]:
    names = {name for name in list(sys.modules) if "." not in name and not name.startswith("_")}
    return names - sys.stdlib_module_names


@functools.cache
def _version(module: str) -> str | None:
    """None for a module that is not installed, such as one of the user's own."""
    contents = getattr(sys.modules[module], "__dict__", {})
    if "-packages" not in str(contents.get("__file__")):
        return None
    if isinstance(version := contents.get("__version__"), str):
        return version
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(module)
    return None
