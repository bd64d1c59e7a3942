"""The values that the host keeps about an orchestration. Payloads are JSON text; times are Unix seconds."""

import json
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Any, Self


class Status(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    SUSPENDED = "Suspended"
    COMPLETED = "Completed"
    FAILED = "Failed"
    TERMINATED = "Terminated"
    # Never reported by this host, but valid in a filter.
    CANCELED = "Canceled"
    CONTINUED_AS_NEW = "ContinuedAsNew"

    @property
    def is_live(self) -> bool:
        return self in (Status.PENDING, Status.RUNNING, Status.SUSPENDED)


class TaskKind(StrEnum):
    ACTIVITY = "activity"
    CHILD = "sub-orchestration"
    TIMER = "timer"


class EventKind(StrEnum):
    STARTED = "ExecutionStarted"
    TASK_COMPLETED = "TaskCompleted"
    TASK_FAILED = "TaskFailed"
    CHILD_COMPLETED = "SubOrchestrationInstanceCompleted"
    CHILD_FAILED = "SubOrchestrationInstanceFailed"
    TIMER_FIRED = "TimerFired"
    RAISED = "EventRaised"

    @property
    def is_failure(self) -> bool:
        return self in (EventKind.TASK_FAILED, EventKind.CHILD_FAILED)


@dataclass(frozen=True)
class HistoryEvent:
    """Something that happened to an orchestration. `number` is that of the task it ends, if it ends one."""

    kind: EventKind
    at: float
    number: int = -1
    name: str = ""
    payload: str | None = None
    reason: str = ""
    details: str = ""

    def dump(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def load(cls, text: str) -> Self:
        fields: dict[str, Any] = json.loads(text)
        return cls(kind=EventKind(fields.pop("kind")), **fields)


@dataclass(frozen=True)
class Scheduled:
    """The record that a task was started. Replay must ask for the same task under the same number."""

    number: int
    kind: TaskKind
    name: str

    def __str__(self) -> str:
        return "a timer" if self.kind is TaskKind.TIMER else f"{self.kind} {self.name!r}"


@dataclass(frozen=True)
class Episode:
    """The record of one turn: its event, the number of actions in the SDK's reply, and the tasks started."""

    at: float
    event: HistoryEvent
    action_count: int
    scheduled: tuple[Scheduled, ...] = ()


@dataclass(frozen=True)
class Instance:
    """An orchestration instance. Its execution id changes when it is replaced or continues as new."""

    id: str
    execution_id: str
    name: str
    version: str | None
    status: Status
    input: str | None
    custom_status: str | None
    output: str | None
    created_at: float
    updated_at: float
    parent_id: str | None
    parent_task_id: int | None


@dataclass(frozen=True)
class Turn:
    """The next event of an instance, with all that is needed to replay up to it."""

    message_id: int
    instance: Instance
    episodes: tuple[Episode, ...]
    event: HistoryEvent


def iso_time(seconds: float, precision: str = "microseconds") -> str:
    moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)
    return moment.isoformat(timespec=precision).replace("+00:00", "Z")
