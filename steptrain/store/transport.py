"""How the Blob SDK is set up, so that a dead account is noticed in seconds and any blob is one request."""

import copy
import io
import logging
from typing import Any

from azure.core.exceptions import AzureError
from azure.core.pipeline.transport import RequestsTransport
from azure.storage.blob import LinearRetry

from steptrain.system.network import timed_out

SILENCE_SECONDS = 5.0

# The service's limit for Put Blob. One request is atomic. Staged blocks are not: a writer's commit discards
# the blocks that another has staged, and a read in ranges fails when the blob is replaced under it.
_SINGLE_REQUEST_BYTES = 5000 * 2**20
_SMALL_BODY_BYTES = 64 * 2**10
# The service may still be saving a large body after its last byte has arrived.
_SAVED_BYTES_PER_SECOND = 5 * 2**20
# Records are read many at a time. Beyond its own ten, the SDK drops each connection after one use, with a warning.
_KEPT_CONNECTIONS = 64


def client_options() -> dict[str, Any]:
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
            # Not an AzureError, so it passes the SDK's two retry loops, which would wait nine times as long.
            raise TimeoutError from None
