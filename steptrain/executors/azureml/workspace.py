"""Reads the settings of the Azure ML backend, without importing its SDK."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from steptrain.errors import SettingError
from steptrain.settings import Settings
from steptrain.system.host_config import get_ignoring_case

SUBSCRIPTION = "STEPTRAIN_AZUREML_SUBSCRIPTION"
RESOURCE_GROUP = "STEPTRAIN_AZUREML_RESOURCE_GROUP"
WORKSPACE = "STEPTRAIN_AZUREML_WORKSPACE"
CONFIG = "STEPTRAIN_AZUREML_CONFIG"
COMPUTE = "STEPTRAIN_AZUREML_COMPUTE"
GPUS_PER_NODE = "STEPTRAIN_AZUREML_GPUS_PER_NODE"
IMAGE = "STEPTRAIN_AZUREML_IMAGE"
ENVIRONMENT = "STEPTRAIN_AZUREML_ENVIRONMENT"

# For each of Azure's error codes, the setting to blame and what it names.
NOT_FOUND_CODES = {
    "SubscriptionNotFound": (SUBSCRIPTION, "subscription"),
    "InvalidSubscriptionId": (SUBSCRIPTION, "subscription"),
    "ResourceGroupNotFound": (RESOURCE_GROUP, "resource group"),
    "ResourceNotFound": (WORKSPACE, "workspace"),
    "ParentResourceNotFound": (WORKSPACE, "workspace"),
}
_CONFIG_KEYS = {SUBSCRIPTION: "subscription_id", RESOURCE_GROUP: "resource_group", WORKSPACE: "workspace_name"}
_SCOPE = re.compile(r"(?i)/subscriptions/([^/]+)/resourceGroups/([^/]+)/providers/[^/]+/workspaces/([^/]+)/?")
_FORMS = {
    SUBSCRIPTION: (r"[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}", "a subscription's id, which is a GUID"),
    RESOURCE_GROUP: (r"[-\w.()]{0,89}[-\w()]", "a resource group's name"),
    WORKSPACE: (r"[A-Za-z0-9][A-Za-z0-9_-]{2,32}", "a workspace's name"),
    COMPUTE: (r"[A-Za-z][A-Za-z0-9-]{0,63}", "a compute cluster's name"),
    GPUS_PER_NODE: (r"[1-9][0-9]?", "a whole number from 1 to 99"),
    IMAGE: (r"[A-Za-z0-9](?!.*://)[\w./:@-]*", "a container image, as registry/name:tag"),
    ENVIRONMENT: (
        r"(azureml:)?[\w.-]+[:@][\w.-]+|azureml://registries/[\w-]+/environments/[\w.-]+/(versions|labels)/[\w.-]+",
        "an Azure ML environment, as name:version, name@latest or azureml://registries/...",
    ),
}


@dataclass(frozen=True)
class Workspace:
    """The workspace, and the host's settings for jobs in it."""

    subscription: str
    resource_group: str
    name: str
    from_config: bool
    client_id: str | None
    """The id of the host's user-assigned identity."""
    compute: str | None
    gpus_per_node: int | None
    """Of the cluster `compute`, or of any cluster if that is None."""
    image: str | None
    environment: str | None


def read_workspace(settings: Settings) -> Workspace:
    given = {name: value for name in (*_FORMS, CONFIG) if (value := settings.environ.get(name, "").strip())}
    values = (_read_config(Path(given[CONFIG]).expanduser()) if CONFIG in given else {}) | given
    for name, (pattern, meaning) in _FORMS.items():
        if name in values and re.fullmatch(pattern, values[name]):
            continue
        if name in given:
            raise SettingError(f"{name} must be {meaning}", field=name)
        if name in _CONFIG_KEYS and CONFIG in given:
            raise SettingError(f'{CONFIG}: in that file, "{_CONFIG_KEYS[name]}" must be {meaning}', field=CONFIG)
        if name in _CONFIG_KEYS:
            raise SettingError(
                f"resources.executor is azureml, and the host has no {name}. Set {', '.join(_CONFIG_KEYS)}, or set "
                f"{CONFIG} to the path of the workspace's config.json",
                field=name,
            )
    if IMAGE in given and ENVIRONMENT in given:
        raise SettingError(f"{IMAGE} cannot be set beside {ENVIRONMENT}, which has an image of its own", field=IMAGE)
    return Workspace(
        subscription=values[SUBSCRIPTION],
        resource_group=values[RESOURCE_GROUP],
        name=values[WORKSPACE],
        from_config=WORKSPACE not in given,
        client_id=get_ignoring_case(settings.environ, "AzureWebJobsStorage__clientId") or None,
        compute=given.get(COMPUTE),
        gpus_per_node=int(given[GPUS_PER_NODE]) if GPUS_PER_NODE in given else None,
        image=given.get(IMAGE),
        environment=given.get(ENVIRONMENT),
    )


def _read_config(path: Path) -> dict[str, str]:
    """Read config.json as the portal gives it, or as SDK v1 wrote it, with the three names in one "Scope"."""
    try:
        if path.is_dir():
            path = path / (".azureml/config.json" if (path / ".azureml").is_dir() else "config.json")
        document = json.loads(path.read_bytes())  # from bytes, so that a byte order mark and UTF-16 are understood
    except OSError as error:
        raise SettingError(f"{CONFIG}: {path} cannot be read: {error.strerror}", field=CONFIG) from None
    except ValueError:
        document = None
    if not isinstance(document, dict):
        raise SettingError(f"{CONFIG}: {path} is not a JSON object. Download config.json again", field=CONFIG)
    if scope := _SCOPE.fullmatch(str(document.get("Scope"))):
        return dict(zip(_CONFIG_KEYS, scope.groups(), strict=True))
    return {name: value.strip() for name, key in _CONFIG_KEYS.items() if isinstance(value := document.get(key), str)}
