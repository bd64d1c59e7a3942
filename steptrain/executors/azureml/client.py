"""Calls Azure ML's SDK with a deadline and retries, silences its logs, and turns its errors into ours."""

import functools
import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import tenacity
from azure.ai.ml import MLClient
from azure.ai.ml.exceptions import MlException
from azure.core.credentials import TokenCredential
from azure.core.exceptions import AzureError, ClientAuthenticationError, HttpResponseError
from azure.identity import DefaultAzureCredential

from steptrain.errors import SettingError, SteptrainError, UnavailableError
from steptrain.executors.azureml.workspace import CONFIG, RESOURCE_GROUP, SUBSCRIPTION, WORKSPACE, Workspace
from steptrain.system.network import explain

IDENTITY = "AZURE_CLIENT_ID"
# The SDK would sleep for as long as any Retry-After asks, so `call` retries in its place.
TRANSPORT: dict[str, Any] = {"retry_total": 0, "connection_timeout": 5, "read_timeout": 20}

_DEADLINE_SECONDS = 50.0
_PAUSES_SECONDS = (1.0, 3.0)
_LONGEST_PAUSE_SECONDS = 10
_TRANSIENT_STATUSES = {408, 409, 429}
_NOT_FOUND_CODES = {
    "SubscriptionNotFound": (SUBSCRIPTION, "subscription"),
    "InvalidSubscriptionId": (SUBSCRIPTION, "subscription"),
    "ResourceGroupNotFound": (RESOURCE_GROUP, "resource group"),
    "ResourceNotFound": (WORKSPACE, "workspace"),
    "ParentResourceNotFound": (WORKSPACE, "workspace"),
}
# These log each request's address.
_NOISY_LOGGERS = ("azure.ai.ml", "azure.identity", "azure.core.pipeline.policies.http_logging_policy")
# Addresses, resource ids, and JSON in Base64, which is what a token and a job's settings are.
_PRIVATE = re.compile(r"""(?i:https?://|/subscriptions/)[^\s"'\\]+|\beyJ[\w+/=.-]{20,}""")

_T = TypeVar("_T")


class NoTokenError(UnavailableError):
    """The host could not sign in, which may be an outage or may be permanent."""


def masked(text: str) -> str:
    return _PRIVATE.sub("***", text)


def call(workspace: Workspace, action: Callable[[MLClient], _T]) -> _T:
    """`action` must be safe to repeat, and to finish late: the SDK's uploads and sign-ins have no timeout."""
    outcome: Future[_T] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(_with_retries(workspace, action))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, name="azureml", daemon=True).start()
    if not wait([outcome], _DEADLINE_SECONDS).done:
        raise UnavailableError("Azure ML did not answer in time")
    return outcome.result()


def _with_retries(workspace: Workspace, action: Callable[[MLClient], _T]) -> _T:
    def should_retry(error: BaseException) -> bool:
        transient = isinstance(error, AzureError) and type(_translate(workspace, _root(error))) is UnavailableError
        return transient and _retry_after_seconds(error) <= _LONGEST_PAUSE_SECONDS

    def pause_seconds(attempt: tenacity.RetryCallState) -> float:
        planned = tenacity.wait_chain(*map(tenacity.wait_fixed, _PAUSES_SECONDS))(attempt)
        return max(planned, _retry_after_seconds(attempt.outcome.exception() if attempt.outcome else None))

    stop = tenacity.stop_after_attempt(len(_PAUSES_SECONDS) + 1) | tenacity.stop_before_delay(_DEADLINE_SECONDS)
    retry = tenacity.retry_if_exception(should_retry)
    try:
        retrying = tenacity.Retrying(retry=retry, wait=pause_seconds, stop=stop, reraise=True)
        return retrying(lambda: action(_client(workspace)))
    except AzureError as error:
        raise _translate(workspace, _root(error)) from None


@functools.lru_cache(maxsize=1)
def _client(workspace: Workspace) -> MLClient:
    """The client is cached for its token and its connections."""
    for name in _NOISY_LOGGERS:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    place = (workspace.subscription, workspace.resource_group, workspace.name)
    return MLClient(_credential(workspace), *place, None, enable_telemetry=False, show_progress=False, **TRANSPORT)


def _credential(workspace: Workspace) -> TokenCredential:
    if workspace.client_id:
        return DefaultAzureCredential(managed_identity_client_id=workspace.client_id)
    return DefaultAzureCredential()


def _root(error: AzureError) -> AzureError:
    """The SDK wraps a connection that broke during an upload in an error of its own."""
    while isinstance(error, MlException) and isinstance(error.__cause__, AzureError):
        error = error.__cause__
    return error


def _retry_after_seconds(error: BaseException | None) -> int:
    response = getattr(_root(error), "response", None) if isinstance(error, AzureError) else None
    headers = getattr(response, "headers", {})
    return int(text) if (text := headers.get("Retry-After", "")).isdecimal() else 0


def _translate(workspace: Workspace, error: AzureError) -> SteptrainError:
    if isinstance(error, MlException):
        return SettingError(f"Azure ML's SDK refuses the job: {masked(error.message)[:500]}")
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
    if code in _NOT_FOUND_CODES:
        name, what = _NOT_FOUND_CODES[code]
        name = CONFIG if workspace.from_config else name
        return SettingError(f"{name}: Azure has no such {what}, or the host's identity may not see it", field=name)
    reason = error.error.message if error.error else error.reason
    return SettingError(f"Azure ML refuses the request ({status}): {masked(str(reason))[:500]}")
