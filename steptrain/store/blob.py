"""A store in an Azure Blob container: one block blob per key.

The AzureWebJobsStorage settings name the account. No error message quotes a setting's value.
"""

import base64
import copy
import io
import logging
import re
import secrets
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from azure.core.credentials import TokenCredential
from azure.core.exceptions import (
    AzureError,
    ClientAuthenticationError,
    HttpResponseError,
    ResourceExistsError,
    ResourceNotFoundError,
)
from azure.core.pipeline.transport import RequestsTransport
from azure.storage.blob import ContainerClient, LinearRetry
from requests import RequestException

from steptrain.errors import SettingError, UnavailableError
from steptrain.store.base import KeyInfo, Store, check_key, check_prefix, is_key
from steptrain.system.host_config import get_ignoring_case
from steptrain.system.network import explain, has_host, timed_out

# The most that the service lists in one answer.
_PAGE_KEYS = 5000
_DELETE_THREADS = 8
_SETTING = "AzureWebJobsStorage"
_CONTAINER_NAME = re.compile(r"(?=.{3,63}\Z)[a-z0-9]+(?:-[a-z0-9]+)*")
_ACCOUNT_NAME = re.compile(r"[a-z0-9]{3,24}")
SILENCE_SECONDS = 5.0
# Azurite's published account. The SDK knows UseDevelopmentStorage only from 12.28, which azureml-mlflow rules out.
_AZURITE = {
    "accountname": "devstoreaccount1",
    "accountkey": "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw==",
    "blobendpoint": "http://127.0.0.1:10000/devstoreaccount1",
}

# The service's limit for Put Blob. One request is atomic. Staged blocks are not: a writer's commit discards
# the blocks that another has staged, and a read in ranges fails when the blob is replaced under it.
_SINGLE_REQUEST_BYTES = 5000 * 2**20
_SMALL_BODY_BYTES = 64 * 2**10
# The service may still be saving a large body after its last byte has arrived.
_SAVED_BYTES_PER_SECOND = 5 * 2**20
# Records are read many at a time. Beyond its own ten, the SDK drops each connection after one use, with a warning.
_KEPT_CONNECTIONS = 64


class BlobStore(Store):
    """The first write creates the container. Until then the store reads as empty."""

    is_remote = True

    def __init__(self, container: ContainerClient) -> None:
        self.container = container

    def __str__(self) -> str:
        # Not the client's URL, which may hold a shared access signature.
        return f"Blob container {self.container.container_name} at {self.container.primary_hostname}"

    def read(self, key: str) -> bytes | None:
        with self._translating_errors(), suppress(ResourceNotFoundError):
            return self.container.download_blob(check_key(key)).readall()
        return None

    def read_range(self, key: str, offset: int, size: int) -> bytes | None:
        with self._translating_errors(), suppress(ResourceNotFoundError):
            try:
                return self.container.download_blob(check_key(key), offset, size).readall()
            except HttpResponseError as error:
                if error.status_code != 416:  # the range starts past the end
                    raise
                return b""
        return None

    def write(self, key: str, data: bytes) -> None:
        with self._translating_errors():
            self._upload(key, data, overwrite=True)

    def create(self, key: str, data: bytes) -> bool:
        # When the answer to an upload is lost, its retry finds the blob taken. The mark identifies the writer.
        mark = secrets.token_hex(16)
        with self._translating_errors():
            try:
                self._upload(key, data, overwrite=False, metadata={"creator": mark})
                return True
            except HttpResponseError as error:
                if _error_code(error) != "BlobAlreadyExists":
                    raise
            with suppress(ResourceNotFoundError):
                return self.container.get_blob_client(key).get_blob_properties().metadata.get("creator") == mark
        return False

    def delete(self, key: str) -> None:
        with self._translating_errors(), suppress(ResourceNotFoundError):
            self.container.delete_blob(check_key(key), delete_snapshots="include")

    def entries(self, prefix: str) -> list[KeyInfo]:
        with self._translating_errors(), suppress(ResourceNotFoundError):
            return [
                KeyInfo(blob.name, blob.size, blob.last_modified.timestamp())
                for blob in self.container.list_blobs(check_prefix(prefix))
                if is_key(blob.name)
            ]
        return []

    def _page(self, prefix: str, limit: int, position: str | None) -> tuple[list[str], str | None]:
        keys: list[str] = []
        with self._translating_errors(), suppress(ResourceNotFoundError):
            # At the edge of a partition the service answers with fewer names than it has, or with none.
            while len(keys) < limit:
                wanted = min(limit - len(keys), _PAGE_KEYS)
                names = self.container.list_blob_names(name_starts_with=prefix, results_per_page=wanted)
                pages = names.by_page(position)
                keys += filter(is_key, next(pages))
                position = pages.continuation_token  # type: ignore[attr-defined]
                if not position:
                    break
        return keys, position

    def clear(self, prefix: str) -> None:
        keys = [entry.key for entry in self.entries(prefix)]
        with ThreadPoolExecutor(_DELETE_THREADS) as pool:
            list(pool.map(self.delete, keys))

    def sweep(self, prefix: str, older_than: float) -> None:
        """Do nothing. An unfinished upload leaves no blob, and the service discards whatever it had received."""
        check_prefix(prefix)

    def _upload(self, key: str, data: bytes, **options: Any) -> None:
        blob = self.container.get_blob_client(check_key(key))
        try:
            blob.upload_blob(data, **options)
        except ResourceNotFoundError:
            with suppress(ResourceExistsError):
                self.container.create_container()
            blob.upload_blob(data, **options)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (AzureError, RequestException, TimeoutError) as error:
            # The SDK's own messages can quote a signed URL, so they stay out of tracebacks too.
            raise UnavailableError(
                f"Cannot use the store in {self}: {_cause(error)}. "
                "Check AzureWebJobsStorage, and that the account (or Azurite) is up and grants access."
            ) from None


def _error_code(error: HttpResponseError) -> str:
    code = getattr(error, "error_code", None) or error.reason
    return str(getattr(code, "value", code))


def _cause(error: BaseException) -> str:
    if isinstance(error, HttpResponseError) and (error.status_code or 0) >= 300:
        return f"it answered {error.status_code} {_error_code(error)}"
    if isinstance(error, ClientAuthenticationError):
        return "no token could be obtained for the app's identity"
    return explain(error)


def container_client(environ: Mapping[str, str], container: str) -> ContainerClient:
    if not _CONTAINER_NAME.fullmatch(container):
        raise _invalid(
            "STEPTRAIN_STORE",
            "must name a container after blob:, in 3 to 63 lower-case letters, digits and single hyphens",
        )
    if connection_string := get_ignoring_case(environ, _SETTING):
        return _from_connection_string(connection_string, container)
    return ContainerClient(_service_url(environ), container, _credential(environ), **_client_options())


def _from_connection_string(text: str, container: str) -> ContainerClient:
    pairs = (part.partition("=") for part in text.split(";") if part.strip())
    fields = {name.strip().lower(): value.strip() for name, _, value in pairs}
    if fields.get("usedevelopmentstorage", "").lower() == "true":
        fields = _AZURITE
    try:
        base64.b64decode(fields.get("accountkey", ""), validate=True)
        normalized = ";".join(f"{name}={value}" for name, value in fields.items())
        client = ContainerClient.from_connection_string(normalized, container, **_client_options())
        # With no key the SDK would connect anonymously, and a private container would read as empty.
        if not has_host(client.url) or not (client.credential or urlsplit(client.url).query):
            raise ValueError
    except ValueError:
        raise _invalid(
            _SETTING,
            "is not a storage connection string. Copy it whole from the account's access keys, "
            "or use UseDevelopmentStorage=true for Azurite",
        ) from None
    return client


def _service_url(environ: Mapping[str, str]) -> str:
    url_setting, name_setting = f"{_SETTING}__blobServiceUri", f"{_SETTING}__accountName"
    if url := get_ignoring_case(environ, url_setting):
        if not url.lower().startswith("https://") or not has_host(url):
            raise _invalid(url_setting, "must be an https:// URL")
        return url
    if name := get_ignoring_case(environ, name_setting).lower():
        if not _ACCOUNT_NAME.fullmatch(name):
            raise _invalid(name_setting, "must be a storage account's name: 3 to 24 letters and digits")
        return f"https://{name}.blob.core.windows.net"
    raise _invalid(
        _SETTING,
        f"is not set, nor is {name_setting} or {url_setting}. Set one of them to use Blob Storage, "
        "or set STEPTRAIN_STORE to a folder",
    )


def _credential(environ: Mapping[str, str]) -> TokenCredential:
    # Imported here because it is slow to load, and a connection string does not need it.
    from azure import identity

    kind, client_id, resource_id = (
        get_ignoring_case(environ, f"{_SETTING}__{name}")
        for name in ("credential", "clientId", "managedIdentityResourceId")
    )
    if not kind:
        return identity.DefaultAzureCredential(managed_identity_client_id=client_id or None)
    if kind.lower() != "managedidentity":
        raise _invalid(f"{_SETTING}__credential", "must be managedidentity, or be left unset")
    if client_id and resource_id:
        raise _invalid(f"{_SETTING}__clientId", f"cannot be set beside {_SETTING}__managedIdentityResourceId")
    if resource_id:
        return identity.ManagedIdentityCredential(identity_config={"resource_id": resource_id})
    return identity.ManagedIdentityCredential(client_id=client_id or None)


def _invalid(setting: str, problem: str) -> SettingError:
    return SettingError(f"{setting} {problem}.", field=setting)


def _client_options() -> dict[str, Any]:
    """Configure the SDK so that an unreachable account is noticed in seconds, and any blob takes one request."""
    # At INFO the SDK logs every request's headers, and the Functions host would keep them all.
    request_log = logging.getLogger(__name__)
    request_log.setLevel(logging.WARNING)
    transport = _Transport(connection_timeout=SILENCE_SECONDS, connection_data_block_size=2**18)
    transport.open()
    for adapter in transport.session.adapters.values():
        adapter.init_poolmanager(connections=1, maxsize=_KEPT_CONNECTIONS)
    return {
        "transport": transport,
        # Enough for a dropped connection or a busy moment. Longer outages wait on durable timers.
        "retry_policy": LinearRetry(backoff=0, random_jitter_range=1, retry_total=2),
        "max_single_put_size": _SINGLE_REQUEST_BYTES,
        "max_single_get_size": _SINGLE_REQUEST_BYTES,
        "logger": request_log,
    }


class _Transport(RequestsTransport):  # type: ignore[misc]  # The SDK exports it lazily, without its type.
    """Limits how long the service may be silent, not how long a transfer may take."""

    def send(self, request: Any, **options: Any) -> Any:
        size = len(request.body) if isinstance(request.body, bytes) else 0
        if size > _SMALL_BODY_BYTES:
            # Bytes must be sent whole within the socket's timeout, whereas a file is sent piece by piece.
            request = copy.copy(request)
            request.data = io.BytesIO(request.body)
        options["read_timeout"] = SILENCE_SECONDS + size / _SAVED_BYTES_PER_SECOND
        try:
            return super().send(request, **options)
        except AzureError as error:
            if not timed_out(error):
                raise
            # Not an AzureError, so it bypasses the SDK's two retry loops, which would wait nine times as long.
            raise TimeoutError from None
