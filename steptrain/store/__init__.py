"""Where specs, checkpoints, metrics and logs live: a folder or a Blob container."""

from collections.abc import Mapping
from pathlib import Path

from steptrain.errors import SettingError
from steptrain.store.base import KeyInfo, Page, Store
from steptrain.store.folder import FolderStore

__all__ = ["FolderStore", "KeyInfo", "Page", "Store", "open_store"]


def open_store(environ: Mapping[str, str]) -> Store:
    """Return the store that STEPTRAIN_STORE names. Nothing is reached or created until it is used."""
    setting = environ.get("STEPTRAIN_STORE", "").strip() or "blob:steptrain"
    if setting.lower().startswith("blob:"):
        # Imported here because the Azure libraries are slow to load, and a folder needs none of them.
        from steptrain.store.blob import BlobStore, container_client

        return BlobStore(container_client(environ, setting[len("blob:") :]))

    # A URL or connection string would make a valid folder name, but is never meant as one.
    if any(mark in setting.lower() for mark in ("://", "accountkey=", "usedevelopmentstorage=")):
        raise SettingError(
            "STEPTRAIN_STORE must be a folder or blob:CONTAINER. The account goes in AzureWebJobsStorage.",
            field="STEPTRAIN_STORE",
        )
    return FolderStore(Path(setting).expanduser())
