"""Turns a submission into an Azure ML command job, and works out how many of a cluster's nodes it needs.

The command is a constant. Azure ML expands `${{...}}` in a job's variables too, so everything else is sent in Base64.
"""

import base64
import io
import json
import math
import re
import unicodedata
import zipfile
from dataclasses import dataclass
from pathlib import Path

from azure.ai.ml import MLClient, PyTorchDistribution, command
from azure.ai.ml.entities import AmlCompute, Command, Environment, ManagedIdentityConfiguration
from azure.core.exceptions import HttpResponseError, ResourceNotFoundError

from steptrain.errors import InputError, SettingError, SteptrainError
from steptrain.executors.azureml import start
from steptrain.executors.azureml.workspace import COMPUTE, GPUS_PER_NODE, Workspace
from steptrain.executors.remote import package
from steptrain.executors.remote.backend import Submission
from steptrain.spec.schema import ResourcesSpec

_PROGRAM = "steptrain.pyz"
_CPU_IMAGE = "mcr.microsoft.com/azureml/openmpi5.0-ubuntu24.04"
_GPU_IMAGE = "mcr.microsoft.com/azureml/openmpi5.0-cuda12.4-ubuntu22.04"
_PYTHON = "3.12"
_MAX_NAME = 250
# What pip would read in a requirements file as a variable, an option or another line.
_NOT_PLAIN = re.compile(r"\$\{|\s-|[^ -~\t]")


@dataclass(frozen=True)
class Placement:
    compute_id: str
    nodes: int
    uses_gpus: bool


def place(client: MLClient, resources: ResourcesSpec, workspace: Workspace, *, needs_identity: bool) -> Placement:
    """Choose the cluster and the number of nodes. Raise if the cluster could never run such a job."""
    name = resources.compute or workspace.compute
    if name is None:
        raise InputError(
            f"resources.compute: name one of the workspace's compute clusters, or set {COMPUTE} on the host",
            field="resources.compute",
        )
    try:
        cluster = client.compute.get(name)
    except ResourceNotFoundError:
        client.workspaces.get()  # raises if it is the workspace that is missing
        raise _cluster_error(resources, f"the workspace has no compute cluster named {name}") from None
    if not isinstance(cluster, AmlCompute):
        raise _cluster_error(resources, f"{name} is not a compute cluster. Its type is {cluster.type}")
    if cluster.provisioning_state in {"Failed", "Deleting", "Canceled"}:
        raise _cluster_error(resources, f"cluster {name} takes no jobs: its state is {cluster.provisioning_state}")
    if needs_identity and (cluster.identity is None or cluster.identity.type.lower() == "none"):
        raise _cluster_error(
            resources,
            f"cluster {name} has no managed identity, so its jobs cannot sign in to the store. Give it one that has "
            "the role Storage Blob Data Contributor on the store's container",
        )
    gpus_per_node = 0 if resources.device == "cpu" else _gpus_per_node(client, cluster)
    if gpus_per_node is None and (workspace.compute or name).lower() == name.lower():
        gpus_per_node = workspace.gpus_per_node
    nodes = _nodes(resources, cluster, gpus_per_node)
    return Placement(str(cluster.id), nodes, resources.needs_gpus or gpus_per_node != 0)


def _nodes(resources: ResourcesSpec, cluster: AmlCompute, gpus_per_node: int | None) -> int:
    """Return `resources.nodes`, or else the fewest nodes that share the workers evenly and have a GPU for each."""
    workers, most = resources.processes, cluster.max_instances or 0
    if (resources.nodes or 1) > most:
        raise InputError(
            f"resources.nodes: the run needs {resources.nodes or 1}, and cluster {cluster.name} grows to {most}. "
            "Ask for fewer, or raise the cluster's maximum",
            field="resources.nodes",
        )
    if resources.needs_gpus and gpus_per_node is None and workers > 1 and resources.nodes is None:
        raise InputError(
            f"resources.nodes: the host cannot find out how many GPUs a node of cluster {cluster.name} "
            f"({cluster.size}) has, so it cannot place {workers} workers. Give resources.nodes, or set "
            f"{GPUS_PER_NODE} on the host for its default cluster, or give it the role Reader on the subscription",
            field="resources.nodes",
        )
    if not resources.needs_gpus or gpus_per_node is None:
        return resources.nodes or 1
    for nodes in [resources.nodes] if resources.nodes else range(1, most + 1):
        if workers % nodes == 0 and workers // nodes <= gpus_per_node:
            return nodes
    field = "resources.gpus" if resources.gpus else "resources.device"
    where = f"{resources.nodes} of its nodes" if resources.nodes else f"its {most} nodes or fewer"
    raise InputError(
        f"{field}: cluster {cluster.name} ({cluster.size}) has {gpus_per_node} GPUs on a node, and the run's {workers} "
        f"cannot be spread evenly over {where}. Ask for another number, or another cluster in resources.compute",
        field=field,
    )


def _gpus_per_node(client: MLClient, cluster: AmlCompute) -> int | None:
    """Return None if it is unknown: listing VM sizes needs a role on the whole subscription."""
    size = str(cluster.size).lower()
    if not size.startswith("standard_n"):  # only the N family has GPUs
        return 0
    try:
        sizes = client.compute.list_sizes(location=cluster.location)
    except HttpResponseError as error:
        if error.status_code == 403:
            return None
        raise
    return next((known.gpus for known in sizes if str(known.name).lower() == size), None)


def _cluster_error(resources: ResourcesSpec, problem: str) -> SteptrainError:
    if resources.compute:
        return InputError(f"resources.compute: {problem}", field="resources.compute")
    return SettingError(f"{COMPUTE}: {problem}", field=COMPUTE)


def command_job(submission: Submission, workspace: Workspace, placement: Placement, scratch: Path) -> Command:
    """Define the job. Its code is written to `scratch`, which must exist until the job is submitted."""
    for line in submission.requirements:
        if _NOT_PLAIN.search(line):
            raise InputError(
                f"requirements: the one that begins {line[:20]!r} holds a variable, an option or a character that "
                "is not plain ASCII, so Azure ML cannot be given it",
                field="requirements",
            )
    job_options = {
        "environment": dict(submission.environment),
        "resources": submission.resources.model_dump(mode="json") | {"nodes": placement.nodes},
        "install": submission.requirements if workspace.environment else [],
    }
    workers = submission.resources.processes
    distribution = PyTorchDistribution(process_count_per_instance=workers // placement.nodes) if workers > 1 else None
    return command(
        name=submission.name,
        display_name=submission.name,
        experiment_name=_experiment_name(submission.run_name) or _experiment_name(submission.run_id) or "steptrain",
        tags={"steptrain_run": submission.run_id},
        command=f"python {_PROGRAM}",
        code=_write_program(scratch),
        environment=workspace.environment or _environment(submission.requirements, workspace, placement),
        environment_variables={start.JOB_OPTIONS: base64.b64encode(json.dumps(job_options).encode()).decode()},
        compute=placement.compute_id,
        instance_count=placement.nodes,
        distribution=distribution,
        timeout=math.ceil(submission.timeout_seconds),
        identity=ManagedIdentityConfiguration() if start.STORE_ADDRESS in submission.environment else None,
    )


def _experiment_name(text: str) -> str:
    """Make a valid name: ASCII letters, digits, `-` and `_`, beginning with a letter or a digit."""
    unaccented = "".join(char for char in unicodedata.normalize("NFKD", text) if not unicodedata.combining(char))
    return re.sub(r"[^A-Za-z0-9_-]+", "-", unaccented).strip("-_")[:_MAX_NAME]


def _environment(requirements: list[str], workspace: Workspace, placement: Placement) -> Environment:
    """Define a nameless environment. The SDK versions it by its content, so Azure ML builds it only once."""
    dependencies = [f"python={_PYTHON}", "pip", {"pip": sorted(set(requirements))}]
    return Environment(
        image=workspace.image or (_GPU_IMAGE if placement.uses_gpus else _CPU_IMAGE),
        conda_file={"name": "steptrain", "channels": ["conda-forge", "nodefaults"], "dependencies": dependencies},
    )


def _write_program(scratch: Path) -> str:
    """Write the code as one file, since the SDK waits for ever when one of a folder's files fails to upload.

    The SDK asks for the file's hash first, and uploads only what the workspace lacks, each time to a new container.
    """
    program = io.BytesIO(package.archive())
    with zipfile.ZipFile(program, "a") as zipped:
        zipped.writestr(zipfile.ZipInfo("__main__.py"), Path(start.__file__).read_bytes())
    (scratch / _PROGRAM).write_bytes(program.getvalue())
    return str(scratch / _PROGRAM)
