"""What every process that computes a step needs, local or remote: its environment and its logging."""

import logging
import os
import sys
from collections.abc import Mapping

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


def environment(inherited: Mapping[str, str], arithmetic: str = "native") -> dict[str, str]:
    """What is inherited may overrule the defaults, but not what the weights depend on."""
    # With this seed a set of words, and a vocabulary made from it, has the same order in every step process.
    required = {"PYTHONHASHSEED": "0"} | (PORTABLE_ENVIRONMENT if arithmetic == "portable" else {})
    return _DEFAULTS | dict(inherited) | required


def command(module: str) -> list[str]:
    """Runs the module's `main`. On Azure the packages are on the worker's sys.path alone, so that is handed on."""
    boot = f"import sys; sys.path[:] = sys.argv[1:]; from {module} import main; main()"
    return [sys.executable, "-c", boot, *(os.path.abspath(entry) for entry in sys.path)]  # noqa: PTH100


def enable_info_logging() -> None:
    """Show INFO without a handler of ours, so that users who add their own see no line twice."""
    assert logging.lastResort is not None
    logging.lastResort.setLevel(logging.INFO)
    logging.root.setLevel(logging.INFO)
    for name in ("azure", "filelock", "msal", "urllib3"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for name in _HTTP_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
