"""What every process that computes a step needs, local or remote: its environment and its logging."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from steptrain.steps.arithmetic import PORTABLE_ENVIRONMENT

_DEFAULTS = {
    # Otherwise glibc maps and unmaps every large activation, which costs a third of a small model's time.
    "MALLOC_MMAP_THRESHOLD_": str(256 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "PYTHONIOENCODING": "utf-8",
    # Otherwise Python writes to a Windows console with calls that fail once the descriptor is redirected to a file.
    "PYTHONLEGACYWINDOWSSTDIO": "1",
    # What Python or C has in a buffer is lost in a crash.
    "PYTHONUNBUFFERED": "1",
}
# At INFO these log requests, whose addresses may be signed, or where credentials were found.
_HTTP_LOGGERS = ("aiobotocore", "aiohttp", "boto3", "botocore", "httpcore", "httpcore2", "httpx", "httpx2", "requests")
# The Functions worker's package, up to Python 3.12 and from 3.13.
_WORKER_PACKAGES = ("azure_functions_worker", "proxy_worker")


def environment(inherited: Mapping[str, str], arithmetic: str = "native") -> dict[str, str]:
    """What is inherited may overrule the defaults, but not what the weights depend on."""
    # With this seed a set of words, and a vocabulary made from it, has the same order in every step process.
    required = {"PYTHONHASHSEED": "0"} | (PORTABLE_ENVIRONMENT if arithmetic == "portable" else {})
    if search_path := inherited.get("PYTHONPATH"):
        required["PYTHONPATH"] = os.pathsep.join(_without_functions_worker(search_path.split(os.pathsep)))
    return _DEFAULTS | dict(inherited) | required


def command(module: str) -> list[str]:
    """Runs the module's `main`. On Azure the packages are on the worker's sys.path alone, so that is handed on."""
    boot = f"import sys; sys.path[:] = sys.argv[1:]; from {module} import main; main()"
    return [sys.executable, "-c", boot, *map(os.path.abspath, _without_functions_worker(sys.path))]


def _without_functions_worker(search_path: Iterable[str]) -> list[str]:
    """Leave out the Functions worker's folder, whose own protobuf and grpcio would hide the user's."""

    def is_workers(folder: Path) -> bool:
        with contextlib.suppress(OSError):  # it may not be readable
            return (folder / "worker.py").is_file() and any((folder / name).is_dir() for name in _WORKER_PACKAGES)
        return False

    return [entry for entry in search_path if not is_workers(Path(entry))]


def enable_info_logging() -> None:
    """Show INFO without a handler of ours, so that users who add their own see no line twice."""
    assert logging.lastResort is not None
    logging.lastResort.setLevel(logging.INFO)
    logging.root.setLevel(logging.INFO)
    for name in ("azure", "filelock", "msal", "urllib3"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for name in _HTTP_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
