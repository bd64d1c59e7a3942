"""The Azure ML backend. It calls the SDK with a deadline and retries, and turns the SDK's errors into ours."""

import contextlib
import functools
import logging
import os
import re
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

import tenacity
from azure.ai.ml import MLClient
from azure.ai.ml.exceptions import MlException, ValidationException
from azure.core.credentials import TokenCredential
from azure.core.exceptions import AzureError, ClientAuthenticationError, HttpResponseError, ResourceNotFoundError
from azure.identity import DefaultAzureCredential
from azure.storage.blob import BlobClient

from steptrain.errors import SettingError, SteptrainError, UnavailableError
from steptrain.executors.azureml.command import Placement, command_job, place
from steptrain.executors.azureml.workspace import CONFIG, ENVIRONMENT, NOT_FOUND_CODES, Workspace
from steptrain.executors.remote.backend import Backend, JobStatus, Submission
from steptrain.spec.schema import ResourcesSpec
from steptrain.store import Store
from steptrain.store.blob import BlobStore
from steptrain.system.network import explain, is_localhost

IDENTITY = "AZURE_CLIENT_ID"
# The SDK would sleep for as long as any Retry-After asks, so `_with_retries` retries in its place.
TRANSPORT: dict[str, Any] = {"retry_total": 0, "connection_timeout": 5, "read_timeout": 20}

_DEADLINE_SECONDS = 50.0
_PAUSES_SECONDS = (1.0, 3.0)
_LONGEST_PAUSE_SECONDS = 10
_TRANSIENT_STATUSES = {408, 409, 429}
# These log each request's address.
_NOISY_LOGGERS = ("azure.ai.ml", "azure.identity", "azure.core.pipeline.policies.http_logging_policy")
# Addresses, resource ids, and JSON in Base64, which is what a token and a job's settings are.
_PRIVATE = re.compile(r"""(?i:https?://|/subscriptions/)[^\s"'\\]+|\beyJ[\w+/=.-]{20,}""")
# The SDK counts NotResponding and Paused as ended too. But such a job may hold its nodes, so it must still be stopped.
_ENDED = {"Completed", "Failed", "Canceled"}
_BUILD_FAILED = "image build failed"
_WORKER_LOG = re.compile(r"user_logs/std_log.*\.txt")
_BUILD_LOG = re.compile(r"azureml-logs/.*image_build_log\.txt")
_MAX_LOGS = 4
_MAX_LINES = 48
_TAIL_BYTES = 32_000
# The SDK's own switch to a service on this machine.
_LOCAL_SERVICE = "AZUREML_DEV_URL_MFE"

_T = TypeVar("_T")


class NoTokenError(UnavailableError):
    """The host could not sign in, which may be an outage or may be permanent."""


def _masked(text: str) -> str:
    return _PRIVATE.sub("***", text)


def _with_deadline(method: Callable[..., _T]) -> Callable[..., _T]:
    """Run a method of the backend with retries, on a thread that is abandoned at the deadline.

    The method must be safe to repeat, and to finish late: the SDK's uploads and sign-ins have no timeout.
    """

    def call(backend: "AzureMl", argument: object) -> _T:
        outcome: Future[_T] = Future()

        def attempt() -> None:
            try:
                outcome.set_result(_with_retries(backend._workspace, lambda: method(backend, argument)))
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=attempt, name="azureml", daemon=True).start()
        if not wait([outcome], _DEADLINE_SECONDS).done:
            raise UnavailableError("Azure ML did not answer in time")
        return outcome.result()

    return call


def _with_retries(workspace: Workspace, action: Callable[[], _T]) -> _T:
    def should_retry(error: BaseException) -> bool:
        transient = isinstance(error, AzureError) and type(_translate(workspace, _root(error))) is UnavailableError
        return transient and _retry_after_seconds(error) <= _LONGEST_PAUSE_SECONDS

    def pause_seconds(attempt: tenacity.RetryCallState) -> float:
        planned = tenacity.wait_chain(*map(tenacity.wait_fixed, _PAUSES_SECONDS))(attempt)
        return max(planned, _retry_after_seconds(attempt.outcome.exception() if attempt.outcome else None))

    stop = tenacity.stop_after_attempt(len(_PAUSES_SECONDS) + 1) | tenacity.stop_before_delay(_DEADLINE_SECONDS)
    retry = tenacity.retry_if_exception(should_retry)
    try:
        return tenacity.Retrying(retry=retry, wait=pause_seconds, stop=stop, reraise=True)(action)
    except AzureError as error:
        raise _translate(workspace, _root(error)) from None


@functools.lru_cache(maxsize=1)
def _connect(workspace: Workspace) -> MLClient:
    """Return the SDK's client, cached for its token and its connections."""
    for name in _NOISY_LOGGERS:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    place = (workspace.subscription, workspace.resource_group, workspace.name)
    return MLClient(_credential(workspace), *place, None, enable_telemetry=False, show_progress=False, **TRANSPORT)


def _credential(workspace: Workspace) -> TokenCredential:
    if workspace.client_id:
        return DefaultAzureCredential(managed_identity_client_id=workspace.client_id)
    return DefaultAzureCredential()


def _root(error: AzureError) -> AzureError:
    """Unwrap the error that the SDK puts around a connection that broke during an upload."""
    while isinstance(error, MlException) and isinstance(error.__cause__, AzureError):
        error = error.__cause__
    return error


def _retry_after_seconds(error: BaseException | None) -> int:
    response = getattr(_root(error), "response", None) if isinstance(error, AzureError) else None
    headers = getattr(response, "headers", {})
    return int(text) if (text := headers.get("Retry-After", "")).isdecimal() else 0


def _translate(workspace: Workspace, error: AzureError) -> SteptrainError:
    if isinstance(error, MlException):
        return SettingError(f"Azure ML's SDK refuses the job: {_masked(error.message)[:500]}")
    status = error.status_code if isinstance(error, HttpResponseError) else None
    if not isinstance(error, HttpResponseError) or status is None or status < 400:
        if isinstance(error, ClientAuthenticationError):
            return NoTokenError(
                f"the host cannot sign in to Azure. On Azure, set {IDENTITY} to the client id of the app's identity. "
                "Elsewhere, run `az login`",
                field=IDENTITY,
            )
        return UnavailableError(f"Azure ML cannot be reached: {explain(error)}")
    code = error.error.code if error.error else None
    if status in _TRANSIENT_STATUSES or status >= 500:
        return UnavailableError(f"Azure ML answered {status}{' (too many requests)' if status == 429 else ''}")
    if status in {401, 403}:
        return SettingError(
            f"Azure ML refuses the host's identity ({code or status}). The identity that {IDENTITY} names, or whoever "
            "ran `az login`, needs the role AzureML Data Scientist on the workspace, and a network path to its storage",
            field=IDENTITY,
        )
    if code in NOT_FOUND_CODES:
        name, what = NOT_FOUND_CODES[code]
        name = CONFIG if workspace.from_config else name
        return SettingError(f"{name}: Azure has no such {what}, or the host's identity may not see it", field=name)
    reason = error.error.message if error.error else error.reason
    return SettingError(f"Azure ML refuses the request ({status}): {_masked(str(reason))[:500]}")


class AzureMl(Backend):
    title = "Azure ML"
    poll_seconds = 10.0

    def __init__(self, workspace: Workspace, store: Store) -> None:
        self._workspace, self._store = workspace, store

    @property
    def _client(self) -> MLClient:
        return _connect(self._workspace)

    def check(self, resources: ResourcesSpec) -> None:
        try:
            self._check(resources)
        except NoTokenError as error:  # once a run is under way, it is more likely an outage
            raise SettingError(error.message, field=error.field) from None

    @_with_deadline
    def submit(self, submission: Submission) -> None:
        if _status(self._client, submission.name) is not None:
            return
        placement = self._place(submission.resources)
        with tempfile.TemporaryDirectory(prefix="steptrain-") as scratch:
            job = command_job(submission, self._workspace, placement, Path(scratch))
            try:
                self._client.jobs.create_or_update(job)
            except HttpResponseError as error:
                # If a concurrent call created the job first, the service refuses to change it.
                if error.status_code not in {400, 409} or _status(self._client, submission.name) is None:
                    raise

    @_with_deadline
    def status(self, name: str) -> JobStatus:
        if (status := _status(self._client, name)) is None:
            return JobStatus("absent")
        if status != "Failed":
            return JobStatus("ended" if status in _ENDED else "live", status)
        error = ""
        with contextlib.suppress(AzureError, ValueError):
            error = _error(_details(self._client, name))
        if _BUILD_FAILED in error.lower():
            detail = "requirements: Azure ML could not build an image with them. The run's log has its output"
            return JobStatus("ended", detail, permanent=True)
        return JobStatus("ended", f"{status}: {error}".partition("\n")[0].removesuffix(": "))

    @_with_deadline
    def stop(self, name: str) -> None:
        try:
            self._client.jobs.begin_cancel(name, polling=False)
        except HttpResponseError:
            if _status(self._client, name) not in {None, "CancelRequested", *_ENDED}:
                raise

    @_with_deadline
    def output(self, name: str) -> str:
        try:
            details = _details(self._client, name)
        except (ResourceNotFoundError, ValueError):
            return ""
        files = details.log_files or {}
        paths = sorted(filter(_WORKER_LOG.fullmatch, files)) or sorted(filter(_BUILD_LOG.fullmatch, files))
        lines, paths = _error(details).splitlines()[:10], paths[:_MAX_LOGS]
        for path in paths:
            lines += [f"{path}:", *_tail(files[path]).splitlines()[-(_MAX_LINES // len(paths) - 1) :]]
        return _masked("\n".join(lines))

    def _place(self, resources: ResourcesSpec) -> Placement:
        container = self._store.container if isinstance(self._store, BlobStore) else None
        local = container is not None and is_localhost(container.url)
        if container is None or (local and _LOCAL_SERVICE not in os.environ):
            raise SettingError(
                f"STEPTRAIN_STORE is {'an emulator' if local else 'a folder'} on this machine, which Azure ML's nodes "
                "cannot see. Use STEPTRAIN_STORE=blob:steptrain, with AzureWebJobsStorage naming an account on Azure",
                field="STEPTRAIN_STORE",
            )
        by_identity = hasattr(container.credential, "get_token")
        return place(self._client, resources, self._workspace, needs_identity=by_identity)

    @_with_deadline
    def _check(self, resources: ResourcesSpec) -> None:
        """Check the cluster and the environment. One in a registry is looked up only when a job is submitted."""
        self._place(resources)
        named = re.fullmatch(r"(?:azureml:)?(?!AzureML-)([\w.-]+)([:@])([\w.-]+)", self._workspace.environment or "")
        if named is None:
            return
        try:
            self._client.environments.get(named[1], **{"version" if named[2] == ":" else "label": named[3]})
        except (ResourceNotFoundError, ValidationException):
            raise SettingError(f"{ENVIRONMENT}: the workspace has no {named[0]}", field=ENVIRONMENT) from None


def _status(client: MLClient, name: str) -> str | None:
    try:
        status = client.jobs.get(name).status
    except ResourceNotFoundError:
        return None
    return str(getattr(status, "value", status) or "Unknown")


def _details(client: MLClient, name: str) -> Any:
    """Fetch a job's error and log URLs. The SDK's public calls only print logs, or download them all in full."""
    return client.jobs._runs_operations.get_run_details(name)


def _error(details: Any) -> str:
    return _masked(details.error.error.message or "") if details.error and details.error.error else ""


def _tail(signed_url: str) -> str:
    try:
        with BlobClient.from_blob_url(signed_url, **TRANSPORT) as blob:
            size = blob.get_blob_properties().size
            data = blob.download_blob(max(size - _TAIL_BYTES, 0)).readall() if size else b""
    except AzureError:
        return "(the host cannot read this file from the workspace's storage)"
    return data.decode(errors="replace")
