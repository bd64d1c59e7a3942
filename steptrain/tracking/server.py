"""The calls to an MLflow server. Only this file imports MLflow, and only once a run is reported."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from steptrain.errors import SettingError, SteptrainError, UnavailableError
from steptrain.runs.records import sha256
from steptrain.settings import MLFLOW_DEFAULTS, TRACKING_URI, Settings
from steptrain.system import network
from steptrain.system.installation import require_extra

_QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_DISABLE_AGENT_HINT": "true"}
_NONCE_TAG = "steptrain.nonce"
_POINTS_PER_CALL = 250  # MLflow's own server takes 1,000, and others fewer


@dataclass(frozen=True)
class MlflowRun:
    """A run as the server has it."""

    id: str
    experiment_id: str
    status: str
    parameters: Mapping[str, str]
    tags: Mapping[str, str]
    last_batches: Mapping[str, int]
    """The last batch of each curve."""


def check_usable(settings: Settings) -> str:
    if settings.tracking_uri is None:
        raise SettingError(f"{TRACKING_URI} is not set on the host", field=TRACKING_URI)
    if _is_relative(settings.tracking_uri):  # the host works in the app's folder, not in the user's
        example = "such as http://HOST:5000 or sqlite:////ABSOLUTE/PATH.db"
        raise SettingError(f"{TRACKING_URI} must be an address or an absolute path, {example}", field=TRACKING_URI)
    require_extra("the host", "mlflow", {"mlflow": "mlflow-skinny"})
    return settings.tracking_uri


def _is_relative(uri: str) -> bool:
    path = uri.removeprefix("sqlite:///").removeprefix("file:")
    return ":" not in path and uri != "databricks" and not Path(path).is_absolute()


def _milliseconds(timestamp: str) -> int:
    return round(datetime.fromisoformat(timestamp).timestamp() * 1000)


class Server:
    """An MLflow client. Every method raises UnavailableError for any failure, and never quotes MLflow's messages."""

    def __init__(self, settings: Settings) -> None:
        uri = check_usable(settings)
        self.fingerprint = sha256(re.sub(r"//.*@", "//", uri).rstrip("/").encode(errors="replace"))[:16]
        """A hash of the address without its credentials."""
        for name, value in (MLFLOW_DEFAULTS | _QUIET).items():
            os.environ.setdefault(name, value)
        os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"  # it would print the password too
        with _translating_errors():
            from mlflow import MlflowClient

            self._client: Any = MlflowClient(uri)

    def read(self, run_id: str) -> MlflowRun | None:
        with _translating_errors("RESOURCE_DOES_NOT_EXIST"):
            run = self._client.get_run(run_id)
            if run.info.lifecycle_stage == "deleted":
                raise UnavailableError(f"its run {run_id} has been deleted there. Restore it in MLflow")
            last_batches = {metric.key: metric.step for metric in run.data.to_proto().metrics}
            return MlflowRun(
                run_id, run.info.experiment_id, run.info.status, run.data.params, run.data.tags, last_batches
            )
        return None

    def find_or_create(self, experiment: str, name: str, nonce: str, created_at: str) -> str:
        """Return the MLflow run's id. It exists already if a host was killed before it stored the link."""
        with _translating_errors():
            if (found := self._client.get_experiment_by_name(experiment)) is None:
                # Another host may create it first, and the error for that differs between servers.
                with contextlib.suppress(Exception):
                    self._client.create_experiment(experiment)
                found = self._client.get_experiment_by_name(experiment)
            if found is None or found.lifecycle_stage == "deleted":
                raise UnavailableError(f"the experiment {experiment!r} is deleted there, or may not be created")
            runs = self._client.search_runs([found.experiment_id], f"tags.`{_NONCE_TAG}` = '{nonce}'", max_results=1)
            tags, start = {_NONCE_TAG: nonce}, _milliseconds(created_at)
            run = runs[0] if runs else self._client.create_run(found.experiment_id, start, tags, name)
            return str(run.info.run_id)

    def delete(self, run_id: str) -> None:
        with _translating_errors():
            self._client.delete_run(run_id)

    def add_points(self, run_id: str, points: Sequence[tuple[str, int, float, str]]) -> None:
        """Send (name, batch, value, timestamp) tuples in order. After a failure, the server has a prefix of them."""
        from mlflow.entities import Metric

        for start in range(0, len(points), _POINTS_PER_CALL):
            chunk = points[start : start + _POINTS_PER_CALL]
            metrics = [Metric(name, value, _milliseconds(at), batch) for name, batch, value, at in chunk]
            with _translating_errors():
                self._client.log_batch(run_id, metrics=metrics, synchronous=True)

    def add_labels(self, run_id: str, parameters: Mapping[str, str], tags: Mapping[str, str]) -> list[str]:
        """Send parameters and tags, and return the names of those that the server refuses."""
        from mlflow.entities import Param, RunTag

        def send(**labels: list[Any]) -> bool:
            with _translating_errors("INVALID_PARAMETER_VALUE", "BAD_REQUEST"):
                self._client.log_batch(run_id, **labels, synchronous=True)
                return True
            return False

        kinds: dict[str, list[Any]] = {
            "params": [Param(*item) for item in parameters.items()],
            "tags": [RunTag(*item) for item in tags.items()],
        }
        if not (parameters or tags) or send(**kinds):
            return []
        return [label.key for kind, labels in kinds.items() for label in labels if not send(**{kind: [label]})]

    def set_status(self, run_id: str, status: str, at: str) -> None:
        with _translating_errors():
            if status == "RUNNING":
                self._client.update_run(run_id, status)
            else:
                self._client.set_terminated(run_id, status, _milliseconds(at))


@contextlib.contextmanager
def _translating_errors(*ignored_codes: str) -> Iterator[None]:
    """Replace MLflow's errors, whose messages quote the address with its password."""
    try:
        yield
    except SteptrainError:
        raise
    except Exception as error:
        if getattr(error, "error_code", None) not in ignored_codes:
            raise UnavailableError(_reason(error)) from None


def _reason(error: Exception) -> str:
    code = getattr(error, "error_code", None)
    if code in {"UNAUTHENTICATED", "PERMISSION_DENIED", "CUSTOMER_UNAUTHORIZED"}:
        return "the server refused the host's credentials"
    if type(error).__name__.startswith("Unsupported"):
        return f"MLflow cannot use this kind of {TRACKING_URI}. It may need a plugin, or the full mlflow package"
    if status := re.search(r"(?:error code|too many) (\d{3}) ", str(error)):
        return f"the server answered HTTP {status[1]}"
    if isinstance(error.__cause__ or error.__context__, OSError):
        return f"the server cannot be reached ({network.explain(error)})"
    return f"MLflow reported {code or type(error).__name__}"
