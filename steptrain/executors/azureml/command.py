"""A submission as an Azure ML command job.

The command is a constant. Azure ML expands `${{...}}` in a job's variables too, so all else travels in Base64.
"""

import base64
import io
import json
import math
import re
import unicodedata
import zipfile
from pathlib import Path

from azure.ai.ml import PyTorchDistribution, command
from azure.ai.ml.entities import Command, Environment, ManagedIdentityConfiguration

from steptrain.errors import InputError
from steptrain.executors.azureml import start
from steptrain.executors.azureml.cluster import Placement
from steptrain.executors.azureml.workspace import Options
from steptrain.executors.remote import package
from steptrain.executors.remote.backend import Submission

_PROGRAM = "steptrain.pyz"
_CPU_IMAGE = "mcr.microsoft.com/azureml/openmpi5.0-ubuntu24.04"
_GPU_IMAGE = "mcr.microsoft.com/azureml/openmpi5.0-cuda12.4-ubuntu22.04"
_PYTHON = "3.12"
_MAX_NAME = 250
# What pip would read in a requirements file as a variable, an option or another line.
_NOT_PLAIN = re.compile(r"\$\{|\s-|[^ -~\t]")


def command_job(submission: Submission, options: Options, placement: Placement, scratch: Path) -> Command:
    """Its code is in `scratch`, which must last until it is submitted."""
    for line in submission.requirements:
        if _NOT_PLAIN.search(line):
            raise InputError(
                f"requirements: the one that begins {line[:20]!r} holds a variable, an option or a character that "
                "is not plain ASCII, so Azure ML cannot be given it",
                field="requirements",
            )
    order = {
        "environment": dict(submission.environment),
        "resources": submission.resources.model_dump(mode="json") | {"nodes": placement.nodes},
        "install": submission.requirements if options.environment else [],
    }
    workers = submission.resources.processes
    spread = PyTorchDistribution(process_count_per_instance=workers // placement.nodes) if workers > 1 else None
    return command(
        name=submission.name,
        display_name=submission.name,
        experiment_name=_plain(submission.run_name) or _plain(submission.run_id) or "steptrain",
        tags={"steptrain_run": submission.run_id},
        command=f"python {_PROGRAM}",
        code=_write_program(scratch),
        environment=options.environment or _environment(submission.requirements, options, placement),
        environment_variables={start.ORDER: base64.b64encode(json.dumps(order).encode()).decode()},
        compute=placement.compute_id,
        instance_count=placement.nodes,
        distribution=spread,
        timeout=math.ceil(submission.timeout_seconds),
        identity=ManagedIdentityConfiguration() if start.STORE_ADDRESS in submission.environment else None,
    )


def _plain(text: str) -> str:
    """An experiment's name has ASCII letters, digits, `-` and `_`, and begins with neither of those two."""
    unaccented = "".join(char for char in unicodedata.normalize("NFKD", text) if not unicodedata.combining(char))
    return re.sub(r"[^A-Za-z0-9_-]+", "-", unaccented).strip("-_")[:_MAX_NAME]


def _environment(requirements: list[str], options: Options, placement: Placement) -> Environment:
    """The SDK versions a nameless environment by its content, and Azure ML builds each content once."""
    dependencies = [f"python={_PYTHON}", "pip", {"pip": sorted(set(requirements))}]
    return Environment(
        image=options.image or (_GPU_IMAGE if placement.uses_gpus else _CPU_IMAGE),
        conda_file={"name": "steptrain", "channels": ["conda-forge", "nodefaults"], "dependencies": dependencies},
    )


def _write_program(scratch: Path) -> str:
    """One file, since the SDK waits for ever when one of a folder's files fails to upload.

    The SDK asks for the file's hash first, and uploads only what the workspace lacks, each time to a new container.
    """
    program = io.BytesIO(package.archive())
    with zipfile.ZipFile(program, "a") as zipped:
        zipped.writestr(zipfile.ZipInfo("__main__.py"), Path(start.__file__).read_bytes())
    (scratch / _PROGRAM).write_bytes(program.getvalue())
    return str(scratch / _PROGRAM)
