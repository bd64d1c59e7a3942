"""The interface to a service that runs jobs. `supervision` does the rest, in the same way for every service."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import ClassVar, Literal

from steptrain.settings import Settings
from steptrain.spec.schema import ResourcesSpec


@dataclass(frozen=True)
class Submission:
    name: str
    """Lower-case letters, digits and hyphens. No other job has it, in any run."""
    run_id: str
    run_name: str
    resources: ResourcesSpec
    requirements: list[str]
    """What the job needs installed: steptrain's own dependencies, then the run's."""
    environment: Mapping[str, str] = field(repr=False)
    """The variables of every worker. They hold credentials, so they must not appear in a command or a message."""
    queue_seconds: float
    timeout_seconds: float
    """Counted from the job's start. The service must end the job then, since nobody may be left to stop it."""


@dataclass(frozen=True)
class JobStatus:
    phase: Literal["absent", "live", "ended"]
    """`live` includes waiting for machines."""
    detail: str = ""
    """How the service describes it, such as "Queued"."""
    permanent: bool = False
    """A retry would fail in the same way, as when the requirements cannot be installed."""


class Backend(ABC):
    """A service that runs jobs. Every method returns within a minute or so.

    It raises UnavailableError where a retry may help, and otherwise SettingError or InputError with the setting
    or the spec key as its field. No message quotes an address or a credential. A backend keeps nothing about a job,
    since the next call may be made on another machine.

    A job runs `package.files()` with `steptrain.executors.remote.work.work` called once in each worker, after the
    workers have joined torch's default process group.
    """

    title: ClassVar[str]
    poll_seconds: ClassVar[float]
    """The shortest time between two polls of a job."""

    @abstractmethod
    def check(self, resources: ResourcesSpec) -> None:
        """Raise if the service cannot be reached, or could never run such a job."""

    @abstractmethod
    def submit(self, submission: Submission) -> None:
        """Submit the job, unless one with that name exists, even one that a concurrent call has just submitted."""

    @abstractmethod
    def status(self, name: str) -> JobStatus: ...

    @abstractmethod
    def stop(self, name: str) -> None:
        """Ask the service to stop the job, without waiting. A job that has ended or is absent is no error."""

    @abstractmethod
    def output(self, name: str) -> str:
        """Return the tail of the job's output, which may be empty."""


def open_backend(executor: str, settings: Settings) -> Backend:
    """Return the backend, without contacting its service. Raise SettingError if the host is not set up for it."""
    backend: Backend = import_module(f"steptrain.executors.{executor}.backend").from_settings(settings)
    return backend
