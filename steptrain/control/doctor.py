"""A host's checks of itself. Each tries the real thing, and none raises."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from typing import Literal

from steptrain.control.findings import Finding
from steptrain.control.repair import check_runs
from steptrain.data.names import plural
from steptrain.errors import InputError, SteptrainError, UnavailableError
from steptrain.executors.remote.backend import open_backend
from steptrain.runs.records import in_parallel
from steptrain.settings import ALLOW_CODE, MAX_COMPUTE_HOURS, Settings
from steptrain.spec.schema import ResourcesSpec
from steptrain.steps.limits import code_refusal
from steptrain.store import FolderStore
from steptrain.system.host_config import ACTIVITY_SLOTS, OVERRIDE_PREFIX
from steptrain.system.installation import app_root
from steptrain.system.machine import usable_cores, usable_memory_bytes

# An HTTP function must answer within 230 s.
_PROBE_SECONDS = 150
_STEP_PROCESS_BYTES = 650e6
_LEAST_DISK_BYTES = 300e6
_LEAST_TIMEOUT_SECONDS = 60
_REINSTALL = "Install again in the project's folder with `pip install -e .`, or deploy again with `azd up`."

# In a process of its own, as a step is. A torchvision for another build of torch fails on import.
_TORCH_PROBE = """
import json, torch, torchvision
torch.ones(2, requires_grad=True).sum().backward()
gpus, cuda_fault = torch.cuda.device_count(), None
try:
    gpus and torch.cuda.init()
except (RuntimeError, AssertionError) as error:
    cuda_fault = " ".join(str(error).split())
print(json.dumps([torch.__version__, torchvision.__version__, gpus, cuda_fault]))
"""
# Each takes as much memory as a step process does.
_one_torch_probe = threading.Lock()

Remote = Literal["ray", "azureml"]
_EXECUTORS: dict[Remote, str] = {
    "ray": "STEPTRAIN_RAY_ADDRESS",
    "azureml": "STEPTRAIN_AZUREML_WORKSPACE or STEPTRAIN_AZUREML_CONFIG",
}


def examine(settings: Settings, *, repair: bool = False) -> list[Finding]:
    checks: dict[str, Callable[[], Finding]] = {
        "store": partial(_check_store, settings),
        "runs": partial(_check_runs, settings, repair),
        "torch": check_torch,
        "limits": partial(_check_limits, settings),
        **{name: partial(_check_executor, name, settings) for name in _EXECUTORS},
    }
    return in_parallel(lambda name: _guarded(name, checks[name]), checks)


def without_values(finding: Finding, settings: Settings) -> Finding:
    """Replace the values of settings by their names, for a caller on another machine."""
    # Shorter ones, such as 1 or true, would match words that have nothing to do with them.
    names = {value: name for name, value in settings.environ.items() if len(value) > 5}
    detail = finding.detail.replace(f" in {settings.store}", "")
    for value in sorted(names, key=len, reverse=True):
        detail = detail.replace(value, f"<{names[value]}>")
    return finding.model_copy(update={"detail": settings.mask(detail)})


def check_torch() -> Finding:
    try:
        with _one_torch_probe:
            torch, torchvision, gpus, cuda_fault = json.loads(_probe(_TORCH_PROBE))
    except UnavailableError as error:
        remedy = f"torch and torchvision must be of one build, and fit in memory. {_REINSTALL}"
        return Finding(check="torch", status="broken", detail=f"It does not load: {error.message}", remedy=remedy)
    found = plural(gpus, "GPU") if gpus else "no GPU"
    if cuda_fault:
        detail = f"torch {torch} counts {found}, but CUDA cannot start: {cuda_fault}"
        remedy = "Install the build of torch that fits the driver, or update the driver. Until then, runs use the CPU."
        return Finding(check="torch", status="broken", detail=detail, remedy=remedy)
    detail = f"torch {torch} and torchvision {torchvision} load, with {found}."
    return Finding(check="torch", status="ok", detail=detail)


def check_app() -> Finding:
    """Check that a host which is not running could load the function app."""
    try:
        functions = _probe("import function_app; print(len(function_app.app.get_functions()))", str(app_root()))
    except UnavailableError as error:
        detail = f"The function app does not load: {error.message}"
        return Finding(check="host", status="broken", detail=detail, remedy=_REINSTALL)
    detail = f"The embedded host starts when it is needed. Its app loads, with {functions} functions."
    return Finding(check="host", status="ok", detail=detail)


def _guarded(name: str, check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except Exception as error:  # its text may quote a setting, so only its type is given
        return Finding(check=name, status="broken", detail=f"Unexpected {type(error).__name__}.", remedy=_REINSTALL)


def _probe(code: str, *first_on_path: str) -> str:
    """Run code in a new process, and return its last line. It gets our path, since Azure's is not site-packages."""
    path = [*first_on_path, *(os.path.abspath(entry) for entry in sys.path)]  # noqa: PTH100
    command = [sys.executable, "-c", f"import sys; sys.path[:] = sys.argv[1:]\n{code}", *path]
    try:
        ended = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise UnavailableError(f"it took more than {_PROBE_SECONDS} s") from None
    except OSError as error:
        raise UnavailableError(f"no process could be started ({error.strerror})") from None
    last_line = (ended.stderr if ended.returncode else ended.stdout).strip().rpartition("\n")[2]
    if ended.returncode:
        raise UnavailableError(last_line or f"its process ended with code {ended.returncode}")
    return last_line


def _check_store(settings: Settings) -> Finding:
    store = settings.store
    if isinstance(store, FolderStore):
        kind, remedy = "The folder", "Set STEPTRAIN_STORE to a folder that can be written to."
    else:
        kind = "The Blob container"
        remedy = "An identity needs the role Storage Blob Data Contributor, and a new role takes minutes to apply."
    found = partial(Finding, check="store")
    if isinstance(store, FolderStore) and not os.path.isdir(store.root):  # noqa: PTH112
        parent = next(filter(os.path.lexists, [store.root, *store.root.parents]), store.root)
        try:  # without making it, since a check must not create a home
            with tempfile.TemporaryFile(dir=parent):
                return found(status="ok", detail="The folder can be made, which the first run will do.")
        except OSError as error:
            return found(status="broken", detail=f"The folder cannot be made: {error.strerror}.", remedy=remedy)
    key, data = f"checkups/{secrets.token_hex(8)}", secrets.token_bytes(16)
    try:
        store.create(key, data)
        try:
            sound = store.read(key) == data and key in [entry.key for entry in store.entries("checkups/")]
        finally:
            store.delete(key)
    except SteptrainError as error:
        return found(status="broken", detail=error.message, remedy=remedy)
    if not sound:
        return found(status="broken", detail=f"{kind} does not give back what was written.", remedy=remedy)
    return found(status="ok", detail=f"{kind} can be written, read, listed and deleted from.")


def _check_runs(settings: Settings, repair: bool) -> Finding:
    try:
        return check_runs(settings.store, repair=repair)
    except UnavailableError:
        return Finding(check="runs", status="skipped", detail="Not checked until the store can be used.")


def _check_limits(settings: Settings) -> Finding:
    cores, slots, timeout = usable_cores(), settings.activity_slots, settings.function_timeout_seconds
    memory, disk = usable_memory_bytes(), shutil.disk_usage(tempfile.gettempdir()).free
    facts = [
        plural(cores, "core"),
        f"{memory / 1e9:,.1f} GB of memory",
        f"{disk / 1e9:,.1f} GB of temporary disk",
        f"{plural(slots, 'step')} at a time",
        f"functionTimeout {timeout:g} s" if timeout else "no functionTimeout",
        f"{'a' if settings.max_compute_hours else 'no'} ceiling in {MAX_COMPUTE_HOURS}",
        f"uploaded code {'allowed' if settings.allow_code else f'refused without {ALLOW_CODE}'}",
    ]
    remedies = []
    if slots > cores or memory < slots * _STEP_PROCESS_BYTES:
        remedies.append(
            f"Each step needs a core and about {_STEP_PROCESS_BYTES / 1e6:g} MB. Take a larger machine, or lower "
            f"{OVERRIDE_PREFIX}{ACTIVITY_SLOTS}."
        )
    try:
        if settings.allow_code and (refusal := code_refusal(settings)):
            remedies.append(f"Uploaded code is still refused: {refusal}.")
    except UnavailableError as error:
        remedies.append(f"Uploaded code is still refused: {error.message}.")
    if timeout and timeout < _LEAST_TIMEOUT_SECONDS:
        remedies.append("Steps this short spend their time on starting. Raise functionTimeout in host.json.")
    if disk < _LEAST_DISK_BYTES:
        remedies.append("Data sets are unpacked in the temporary folder. Free some of its disk, or set TMPDIR.")
    status: Literal["ok", "warning"] = "warning" if remedies else "ok"
    return Finding(check="limits", status=status, detail=", ".join(facts) + ".", remedy=" ".join(remedies) or None)


def _check_executor(name: Remote, settings: Settings) -> Finding:
    found, prefix = partial(Finding, check=name), f"STEPTRAIN_{name.upper()}_"
    if not any(setting.startswith(prefix) and value.strip() for setting, value in settings.environ.items()):
        return found(status="skipped", detail=f"The host has no {_EXECUTORS[name]}.")
    try:
        backend = open_backend(name, settings)
        backend.check(ResourcesSpec(executor=name))
    except InputError as error:  # a spec with other resources may work
        return found(status="warning", detail=error.message, remedy="Set `resources` in each spec to fit.")
    except SteptrainError as error:
        remedy = f"Check the service and {error.field or prefix + '*'}, or unset {prefix}* if it is not used."
        return found(status="broken", detail=error.message, remedy=remedy)
    if isinstance(settings.store, FolderStore):
        return found(
            status="warning",
            detail=f"{backend.title} answers, but the store is a folder, which its machines may not see.",
            remedy="Set STEPTRAIN_STORE=blob:CONTAINER, unless they all have that folder at the same path.",
        )
    return found(status="ok", detail=f"{backend.title} answers, and could run a job with one worker.")
