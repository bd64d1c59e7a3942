"""The settings that a job gets: enough to reach the store, and no more of the host's than its run needs."""

import re
from datetime import UTC, datetime, timedelta

from steptrain.executors.local.pool import STEP_ENVIRONMENT
from steptrain.settings import ALLOW_CODE, MAX_COMPUTE_HOURS, SECRETS, Settings
from steptrain.spec import Spec
from steptrain.store import FolderStore

JOB = "STEPTRAIN_JOB"
"""`<nonce>/<key>`: the ticket that says what to do."""
HOST_DATA_DIR = "STEPTRAIN_HOST_DATA_DIR"

_STORAGE = "AzureWebJobsStorage"
_PASSED_ON = (ALLOW_CODE, MAX_COMPUTE_HOURS, "STEPTRAIN_DATA_MIRROR")
_SIGNED = re.compile(r"(?i)\b(sig|accountkey)=[^&;\s'\"]+")


def for_job(settings: Settings, spec: Spec, job: str, lifetime_seconds: float) -> dict[str, str]:
    passed = {name: settings.environ[name] for name in _PASSED_ON if settings.environ.get(name)}
    secrets = {name: settings.secrets[name] for name in spec.secrets}
    own = {JOB: job, HOST_DATA_DIR: str(settings.data_dir)} | ({SECRETS: ",".join(secrets)} if secrets else {})
    return STEP_ENVIRONMENT | passed | secrets | own | _store(settings, lifetime_seconds)


def without_credentials(text: str) -> str:
    return _SIGNED.sub(r"\1=***", text)


def _store(settings: Settings, lifetime_seconds: float) -> dict[str, str]:
    """An account's key stays on the host. Where the host has an identity, the job uses one of its own."""
    if isinstance(settings.store, FolderStore):
        return {"STEPTRAIN_STORE": str(settings.store.root)}
    from azure.storage.blob import generate_container_sas  # slow to load, and a folder needs none of it

    from steptrain.store.blob import BlobStore

    assert isinstance(settings.store, BlobStore)
    container = settings.store.container
    address, _, signature = container.url.partition("?")
    service = address.rstrip("/").rpartition("/")[0]
    named = {"STEPTRAIN_STORE": f"blob:{container.container_name}"}
    if key := getattr(container.credential, "account_key", None):
        expiry = datetime.now(UTC) + timedelta(seconds=lifetime_seconds)
        account = container.credential.account_name
        signature = generate_container_sas(account, container.container_name, key, permission="rcwdl", expiry=expiry)
    if not signature:
        return named | {f"{_STORAGE}__blobServiceUri": service}
    return named | {_STORAGE: f"BlobEndpoint={service};SharedAccessSignature={signature}"}
