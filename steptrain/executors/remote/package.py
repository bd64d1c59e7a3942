"""What a job is given: the host's own copy of steptrain, and only those of the host's settings that it needs."""

import functools
import io
import re
import zipfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from steptrain.executors import step_process
from steptrain.settings import ALLOW_CODE, MAX_COMPUTE_HOURS, SECRETS, Settings
from steptrain.spec import Spec
from steptrain.store import FolderStore
from steptrain.system.installation import PACKAGE_FOLDER, app_root

# The dependencies that a step imports. Keep their bounds in line with pyproject.toml.
REQUIREMENTS = [
    "azure-identity>=1.19",
    "azure-storage-blob>=12.27.1",
    "charset-normalizer>=3.4",
    "cloudpickle>=3",
    "filelock>=3.16",
    "numpy>=1.26",
    "packaging>=24",
    "Pillow>=11",
    "psutil>=6",
    "pydantic>=2.9,<3",
    "requests>=2.32",
    "safetensors>=0.5",
    "tenacity>=9",
    "torch>=2.6,<2.15",
    "torchvision>=0.21,<0.30",
    "xxhash>=3.4",
]

_LEFT_OUT = {"_app", "__pycache__", "dashboard"}

JOB = "STEPTRAIN_JOB"
"""`<nonce>/<key>`: the ticket that says what to do."""
HOST_DATA_DIR = "STEPTRAIN_HOST_DATA_DIR"

_STORAGE = "AzureWebJobsStorage"
_PASSED_ON = (ALLOW_CODE, MAX_COMPUTE_HOURS, "STEPTRAIN_DATA_MIRROR")
_SIGNED = re.compile(r"(?i)\b(sig|accountkey)=[^&;\s'\"]+")


def files() -> dict[str, Path]:
    """Return the code's files by their paths in the job's working folder, which is laid out like the wheel."""
    app = app_root()
    own = {file.relative_to(PACKAGE_FOLDER.parent): file for file in PACKAGE_FOLDER.rglob("*") if file.is_file()}
    found = {path.as_posix(): file for path, file in own.items() if _LEFT_OUT.isdisjoint(path.parts)}
    for file in [app / "host.json", *(app / "models").glob("*.py")]:
        found[f"steptrain/_app/{file.relative_to(app).as_posix()}"] = file
    return dict(sorted(found.items()))


@functools.cache
def archive() -> bytes:
    """Return the code as a zip file, which has the same bytes on every instance of one deployment."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for path, file in files().items():
            zipped.writestr(zipfile.ZipInfo(path), file.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def environment(settings: Settings, spec: Spec, job: str, lifetime_seconds: float) -> dict[str, str]:
    passed = {name: settings.environ[name] for name in _PASSED_ON if settings.environ.get(name)}
    secrets = {name: settings.secrets[name] for name in spec.secrets}
    own = {JOB: job, HOST_DATA_DIR: str(settings.data_dir)} | ({SECRETS: ",".join(secrets)} if secrets else {})
    variables = passed | secrets | own | _store_access(settings, lifetime_seconds)
    return step_process.environment(variables, spec.resources.arithmetic)


def without_credentials(text: str) -> str:
    return _SIGNED.sub(r"\1=***", text)


def _store_access(settings: Settings, lifetime_seconds: float) -> dict[str, str]:
    """Give a signature in place of the account's key. If the host uses an identity, the job uses its own."""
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
