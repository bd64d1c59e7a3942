"""What an Azure ML compute cluster can hold, and how a run's workers are laid out on it."""

from dataclasses import dataclass

from azure.ai.ml import MLClient
from azure.ai.ml.entities import AmlCompute
from azure.core.exceptions import HttpResponseError, ResourceNotFoundError

from steptrain.errors import InputError, SettingError, SteptrainError
from steptrain.executors.azureml.workspace import COMPUTE
from steptrain.spec.resources import ResourcesSpec


@dataclass(frozen=True)
class Placement:
    compute_id: str
    nodes: int
    uses_gpus: bool


def place(client: MLClient, resources: ResourcesSpec, default: str | None, *, needs_identity: bool) -> Placement:
    """Raises if the cluster could never run such a job."""
    name = resources.compute or default
    if name is None:
        raise InputError(
            f"resources.compute: name one of the workspace's compute clusters, or set {COMPUTE} on the host",
            field="resources.compute",
        )
    try:
        cluster = client.compute.get(name)
    except ResourceNotFoundError:
        client.workspaces.get()  # raises if it is the workspace that is missing
        raise _unfit(resources, f"the workspace has no compute cluster named {name}") from None
    if not isinstance(cluster, AmlCompute):
        raise _unfit(resources, f"{name} is not a compute cluster. Its type is {cluster.type}")
    if cluster.provisioning_state in {"Failed", "Deleting", "Canceled"}:
        raise _unfit(resources, f"cluster {name} takes no jobs: its state is {cluster.provisioning_state}")
    if needs_identity and (cluster.identity is None or cluster.identity.type.lower() == "none"):
        raise _unfit(
            resources,
            f"cluster {name} has no managed identity, so its jobs cannot sign in to the store. Give it one that has "
            "the role Storage Blob Data Contributor on the store's container",
        )
    gpus_per_node = 0 if resources.device == "cpu" else _gpus_per_node(client, cluster)
    nodes = _nodes(resources, cluster, gpus_per_node)
    return Placement(str(cluster.id), nodes, resources.needs_gpus or gpus_per_node != 0)


def _nodes(resources: ResourcesSpec, cluster: AmlCompute, gpus_per_node: int | None) -> int:
    """Unless the spec says, the fewest that share the workers evenly and have a GPU for each."""
    workers, most = resources.processes, cluster.max_instances or 0
    if (resources.nodes or 1) > most:
        raise InputError(
            f"resources.nodes: the run needs {resources.nodes or 1}, and cluster {cluster.name} grows to {most}. "
            "Ask for fewer, or raise the cluster's maximum",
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
    """None if it is not known: listing sizes takes a role on the whole subscription."""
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


def _unfit(resources: ResourcesSpec, problem: str) -> SteptrainError:
    if resources.compute:
        return InputError(f"resources.compute: {problem}", field="resources.compute")
    return SettingError(f"{COMPUTE}: {problem}", field=COMPUTE)
