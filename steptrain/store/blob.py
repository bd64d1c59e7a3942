"""A store in an Azure Blob container: one block blob per key."""

import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from azure.core.exceptions import (
    AzureError,
    ClientAuthenticationError,
    HttpResponseError,
    ResourceExistsError,
    ResourceNotFoundError,
)
from azure.storage.blob import ContainerClient
from requests import RequestException

from steptrain.errors import UnavailableError
from steptrain.store.base import (
    KeyInfo,
    Page,
    Store,
    check_key,
    check_limit,
    check_prefix,
    decode_cursor,
    encode_cursor,
    is_key,
)
from steptrain.system.network import explain

# The most that the service lists in one answer.
_PAGE_KEYS = 5000
_DELETE_THREADS = 8


class BlobStore(Store):
    """The first write creates the container. Until then the store reads as empty."""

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
        with self._translating_errors(), suppress(ResourceNotFoundError):
            if self._upload(key, data, overwrite=False, metadata={"creator": mark}):
                return True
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

    def page(self, prefix: str, limit: int, cursor: str | None = None) -> Page:
        check_prefix(prefix)
        check_limit(limit)
        marker = None if cursor is None else decode_cursor(prefix, cursor)
        keys: list[str] = []
        with self._translating_errors(), suppress(ResourceNotFoundError):
            # At the edge of a partition the service answers with fewer names than it has, or with none.
            while len(keys) < limit:
                wanted = min(limit - len(keys), _PAGE_KEYS)
                names = self.container.list_blob_names(name_starts_with=prefix, results_per_page=wanted)
                pages = names.by_page(marker)
                keys += filter(is_key, next(pages))
                marker = pages.continuation_token  # type: ignore[attr-defined]
                if not marker:
                    break
        return Page(keys, encode_cursor(prefix, marker) if marker else None)

    def clear(self, prefix: str) -> None:
        keys = [entry.key for entry in self.entries(prefix)]
        with ThreadPoolExecutor(_DELETE_THREADS) as pool:
            list(pool.map(self.delete, keys))

    def sweep(self, prefix: str, older_than: float) -> None:
        """An unfinished upload leaves no blob, and the service discards whatever it had received."""
        check_prefix(prefix)

    def _upload(self, key: str, data: bytes, *, overwrite: bool, metadata: dict[str, str] | None = None) -> bool:
        """Return False if the blob exists and may not be overwritten."""
        blob = self.container.get_blob_client(check_key(key))
        try:
            try:
                blob.upload_blob(data, overwrite=overwrite, metadata=metadata)
            except ResourceNotFoundError:
                with suppress(ResourceExistsError):
                    self.container.create_container()
                blob.upload_blob(data, overwrite=overwrite, metadata=metadata)
        except HttpResponseError as error:
            if _error_code(error) == "BlobAlreadyExists":
                return False
            raise self._unavailable(error) from None
        return True

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (AzureError, RequestException, TimeoutError) as error:
            # The SDK's own messages can quote a signed URL, so they stay out of tracebacks too.
            raise self._unavailable(error) from None

    def _unavailable(self, error: Exception) -> UnavailableError:
        return UnavailableError(
            f"Cannot use the store in {self}: {_cause(error)}. "
            "Check AzureWebJobsStorage, and that the account (or Azurite) is up and grants access."
        )


def _error_code(error: HttpResponseError) -> str:
    code = getattr(error, "error_code", None) or error.reason
    return str(getattr(code, "value", code))


def _cause(error: BaseException) -> str:
    if isinstance(error, HttpResponseError) and (error.status_code or 0) >= 300:
        return f"it answered {error.status_code} {_error_code(error)}"
    if isinstance(error, ClientAuthenticationError):
        return "no token could be obtained for the app's identity"
    return explain(error)
