"""The first thing that each worker of an Azure ML job runs, as the `__main__` of the archive that holds steptrain.

It needs only the standard library. It ends with an exec, since Python reads some variables only at start-up.
"""

import base64
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from steptrain.executors.remote.refusals import refusal

JOB_OPTIONS = "STEPTRAIN_AZUREML_ORDER"
RESOURCES = "STEPTRAIN_AZUREML_RESOURCES"
STORE_ADDRESS = "AzureWebJobsStorage__blobServiceUri"
"""Set if the job signs in to the store with its own identity, and so gets no signature."""

_LEAST_PYTHON = (3, 11)


def worker_environment(node: dict[str, str], folder: str) -> dict[str, str]:
    options = json.loads(base64.b64decode(node[JOB_OPTIONS]))
    result = {name: value for name, value in node.items() if name != JOB_OPTIONS}
    result.update(options["environment"])
    result[RESOURCES] = json.dumps(options["resources"])
    result["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, node.get("PYTHONPATH")]))
    if STORE_ADDRESS in result:
        result["AzureWebJobsStorage__credential"] = "managedidentity"
        result["AzureWebJobsStorage__clientId"] = node.get("DEFAULT_IDENTITY_CLIENT_ID", "")
    return result


def _install(requirements: list[str]) -> None:
    """Install into the ready environment that the host's settings name. A node's workers share it, so they lock."""
    import fcntl  # not at the top, since a host on Windows imports this module for its names

    with (Path(tempfile.gettempdir()) / "steptrain-pip.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-input"]
        if subprocess.run([*pip, "--", *requirements]).returncode != 0:
            sys.exit(refusal("bad_setting", "requirements: pip could not install them. The run's log has its output"))


def main() -> None:
    if sys.version_info < _LEAST_PYTHON:
        sys.exit(refusal("bad_setting", "STEPTRAIN_AZUREML_ENVIRONMENT: its Python is older than 3.11"))
    if requirements := json.loads(base64.b64decode(os.environ[JOB_OPTIONS]))["install"]:
        _install(requirements)
    folder = tempfile.mkdtemp(prefix="steptrain-")  # a node's workers share their working folder
    with zipfile.ZipFile(sys.argv[0]) as archive:
        archive.extractall(folder)
    worker = [sys.executable, "-u", "-m", "steptrain.executors.azureml.worker"]
    os.execve(sys.executable, worker, worker_environment(dict(os.environ), folder))


if __name__ == "__main__":
    main()
