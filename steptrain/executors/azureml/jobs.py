"""Azure ML as a backend: each step is a command job."""

import contextlib
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from azure.ai.ml import MLClient
from azure.ai.ml.exceptions import ValidationException
from azure.core.exceptions import AzureError, HttpResponseError, ResourceNotFoundError
from azure.storage.blob import BlobClient

from steptrain.errors import SettingError
from steptrain.executors.azureml.client import TRANSPORT, NoTokenError, call, masked
from steptrain.executors.azureml.command import Placement, command_job, place
from steptrain.executors.azureml.workspace import ENVIRONMENT, Options
from steptrain.executors.remote.backend import Backend, JobStatus, Submission
from steptrain.spec.schema import ResourcesSpec
from steptrain.store import Store
from steptrain.store.blob import BlobStore
from steptrain.system.network import is_localhost

# The SDK counts NotResponding and Paused as ends too. But such a job may hold its nodes, so it must still be stopped.
_ENDED = {"Completed", "Failed", "Canceled"}
_BUILD_FAILED = "image build failed"
_WORKER_LOG = re.compile(r"user_logs/std_log.*\.txt")
_BUILD_LOG = re.compile(r"azureml-logs/.*image_build_log\.txt")
_MAX_LOGS = 4
_MAX_LINES = 48
_TAIL_BYTES = 32_000
# The SDK's own switch to a service on this machine.
_LOCAL_SERVICE = "AZUREML_DEV_URL_MFE"


class AzureMl(Backend):
    title = "Azure ML"
    poll_seconds = 10.0

    def __init__(self, options: Options, store: Store) -> None:
        self._options, self._workspace, self._store = options, options.workspace, store

    def check(self, resources: ResourcesSpec) -> None:
        def verify(client: MLClient) -> None:
            self._place(client, resources)
            self._check_environment(client)

        try:
            call(self._workspace, verify)
        except NoTokenError as error:  # once a run is under way, it is more likely an outage
            raise SettingError(error.message, field=error.field) from None

    def submit(self, submission: Submission) -> None:
        def create(client: MLClient) -> None:
            if _state(client, submission.name) is not None:
                return
            placement = self._place(client, submission.resources)
            with tempfile.TemporaryDirectory(prefix="steptrain-") as scratch:
                job = command_job(submission, self._options, placement, Path(scratch))
                try:
                    client.jobs.create_or_update(job)
                except HttpResponseError as error:
                    # If a concurrent call created the job first, the service refuses to change it.
                    if error.status_code not in {400, 409} or _state(client, submission.name) is None:
                        raise

        call(self._workspace, create)

    def status(self, name: str) -> JobStatus:
        def read(client: MLClient) -> JobStatus:
            if (state := _state(client, name)) is None:
                return JobStatus("absent")
            if state != "Failed":
                return JobStatus("ended" if state in _ENDED else "live", state)
            error = ""
            with contextlib.suppress(AzureError, ValueError):
                error = _error(_details(client, name))
            if _BUILD_FAILED in error.lower():
                detail = "requirements: Azure ML could not build an image with them. The run's log has what it said"
                return JobStatus("ended", detail, permanent=True)
            return JobStatus("ended", f"{state}: {error}".partition("\n")[0].removesuffix(": "))

        return call(self._workspace, read)

    def stop(self, name: str) -> None:
        def cancel(client: MLClient) -> None:
            try:
                client.jobs.begin_cancel(name, polling=False)
            except HttpResponseError:
                if _state(client, name) not in {None, "CancelRequested", *_ENDED}:
                    raise

        call(self._workspace, cancel)

    def output(self, name: str) -> str:
        def read(client: MLClient) -> str:
            try:
                details = _details(client, name)
            except (ResourceNotFoundError, ValueError):
                return ""
            files = details.log_files or {}
            paths = sorted(filter(_WORKER_LOG.fullmatch, files)) or sorted(filter(_BUILD_LOG.fullmatch, files))
            lines, paths = _error(details).splitlines()[:10], paths[:_MAX_LOGS]
            for path in paths:
                lines += [f"{path}:", *_tail(files[path]).splitlines()[-(_MAX_LINES // len(paths) - 1) :]]
            return masked("\n".join(lines))

        return call(self._workspace, read)

    def _place(self, client: MLClient, resources: ResourcesSpec) -> Placement:
        container = self._store.container if isinstance(self._store, BlobStore) else None
        local = container is not None and is_localhost(container.url)
        if container is None or (local and _LOCAL_SERVICE not in os.environ):
            raise SettingError(
                f"STEPTRAIN_STORE is {'an emulator' if local else 'a folder'} on this machine, which Azure ML's nodes "
                "cannot see. Use STEPTRAIN_STORE=blob:steptrain, with AzureWebJobsStorage naming an account on Azure",
                field="STEPTRAIN_STORE",
            )
        by_identity = hasattr(container.credential, "get_token")
        return place(client, resources, self._options.compute, needs_identity=by_identity)

    def _check_environment(self, client: MLClient) -> None:
        """Check that a workspace environment exists. One in a registry is looked up only when a job is submitted."""
        named = re.fullmatch(r"(?:azureml:)?(?!AzureML-)([\w.-]+)([:@])([\w.-]+)", self._options.environment or "")
        if named is None:
            return
        try:
            client.environments.get(named[1], **{"version" if named[2] == ":" else "label": named[3]})
        except (ResourceNotFoundError, ValidationException):
            raise SettingError(f"{ENVIRONMENT}: the workspace has no {named[0]}", field=ENVIRONMENT) from None


def _state(client: MLClient, name: str) -> str | None:
    try:
        state = client.jobs.get(name).status
    except ResourceNotFoundError:
        return None
    return str(getattr(state, "value", state) or "Unknown")


def _details(client: MLClient, name: str) -> Any:
    """Fetch a job's error and log URLs. The SDK's public calls only print logs, or download them all in full."""
    return client.jobs._runs_operations.get_run_details(name)


def _error(details: Any) -> str:
    return masked(details.error.error.message or "") if details.error and details.error.error else ""


def _tail(signed_url: str) -> str:
    try:
        with BlobClient.from_blob_url(signed_url, **TRANSPORT) as blob:
            size = blob.get_blob_properties().size
            data = blob.download_blob(max(size - _TAIL_BYTES, 0)).readall() if size else b""
    except AzureError:
        return "(the host cannot read this file from the workspace's storage)"
    return data.decode(errors="replace")
