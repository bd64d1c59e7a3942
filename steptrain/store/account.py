"""Builds the Blob client from the AzureWebJobsStorage settings. No error message quotes a setting's value."""

import base64
import copy
import io
import logging
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from azure.core.credentials import TokenCredential
from azure.core.exceptions import AzureError
from azure.core.pipeline.transport import RequestsTransport
from azure.storage.blob import ContainerClient, LinearRetry

from steptrain.errors import SettingError
from steptrain.system.host_config import get_ignoring_case
from steptrain.system.network import has_host, timed_out

_SETTING = "AzureWebJobsStorage"
_CONTAINER_NAME = re.compile(r"(?=.{3,63}\Z)[a-z0-9]+(?:-[a-z0-9]+)*")
_ACCOUNT_NAME = re.compile(r"[a-z0-9]{3,24}")
SILENCE_SECONDS = 5.0

# The service's limit for Put Blob. One request is atomic. Staged blocks are not: a writer's commit discards
# the blocks that another has staged, and a read in ranges fails when the blob is replaced under it.
_SINGLE_REQUEST_BYTES = 5000 * 2**20
_SMALL_BODY_BYTES = 64 * 2**10
# The service may still be saving a large body after its last byte has arrived.
_SAVED_BYTES_PER_SECOND = 5 * 2**20
# Records are read many at a time. Beyond its own ten, the SDK drops each connection after one use, with a warning.
_KEPT_CONNECTIONS = 64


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
    if "usedevelopmentstorage" in fields:
        # The Functions host takes "True" as well, but the SDK does not.
        fields["usedevelopmentstorage"] = fields["usedevelopmentstorage"].lower()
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
