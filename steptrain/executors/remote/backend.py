"""What a service that runs jobs must offer. `supervision` does all the rest, alike for each."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import ClassVar, Literal

from steptrain.settings import Settings
from steptrain.spec.resources import ResourcesSpec

_MODULES = {"ray": "steptrain.executors.ray.cluster", "azureml": "steptrain.executors.azureml.workspace"}


@dataclass(frozen=True)
class Submission:
    name: str
    """Lower-case letters, digits and hyphens. No other job has it, in any run."""
    run_id: str
    run_name: str
    resources: ResourcesSpec
    requirements: list[str]
    """All that the job needs installed: steptrain's own dependencies, then the run's."""
    environment: Mapping[str, str] = field(repr=False)
    """For every worker. It holds credentials, which belong in no command and no message."""
    queue_seconds: float
    timeout_seconds: float
    """From its start. The service must end the job then, since nobody may be left to stop it."""


@dataclass(frozen=True)
class JobStatus:
    state: Literal["absent", "live", "ended"]
    """`live` includes waiting for machines."""
    detail: str = ""
    """How the service describes it, such as "Queued"."""
    hopeless: bool = False
    """It ended in a way that another job would repeat, as when the requirements cannot be installed."""


class Backend(ABC):
    """Every method returns within a minute or so.

    It raises UnavailableError where asking again may help, and otherwise SettingError or InputError with the setting
    or the spec key as its field. No message quotes an address or a credential. A backend keeps nothing about a job,
    since the next call may be made on another machine.

    A job runs `package.files()` with `steptrain.executors.remote.work.work` called once in each worker, after the
    workers have joined torch's default process group.
    """

    title: ClassVar[str]
    poll_seconds: ClassVar[float]
    """The shortest pause between two looks at a job."""

    @abstractmethod
    def check(self, resources: ResourcesSpec) -> None:
        """Raise if the service cannot be reached, or could never run such a job."""

    @abstractmethod
    def submit(self, submission: Submission) -> None:
        """Idempotent: if a job has that name already, also through a call made at the same time, nothing happens."""

    @abstractmethod
    def status(self, name: str) -> JobStatus: ...

    @abstractmethod
    def stop(self, name: str) -> None:
        """Ask for the job's end, without waiting for it. One that has ended or is absent is no error."""

    @abstractmethod
    def output(self, name: str) -> str:
        """The end of what the job's processes printed, or nothing."""


def open_backend(executor: str, settings: Settings) -> Backend:
    """Raises SettingError if the host is not set up for it. Nothing is reached yet."""
    backend: Backend = import_module(_MODULES[executor]).from_settings(settings)
    return backend
