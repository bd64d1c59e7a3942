"""The SDK's JSON protocol, schema V3: the request that replays an orchestrator, and its reply."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from steptrain.errors import InputError
from steptrain.host.engine.history import EventKind, HistoryEvent, TaskKind, Turn, iso_time
from steptrain.host.limits import load_payload

_SCHEMA_V3 = 2
_FAILURE_MARKER = "\n\n$OutOfProcData$:"
_ORCHESTRATOR_STARTED = 12
_EVENT_TYPES = {
    EventKind.STARTED: 0,
    EventKind.TASK_COMPLETED: 5,
    EventKind.TASK_FAILED: 6,
    EventKind.CHILD_COMPLETED: 8,
    EventKind.CHILD_FAILED: 9,
    EventKind.TIMER_FIRED: 11,
    EventKind.RAISED: 15,
}
_REFUSED_ACTIONS = {7: "call_entity", 8: "call_http", 9: "signal_entity"}


@dataclass(frozen=True)
class Retry:
    interval_seconds: float
    attempts: int


@dataclass(frozen=True)
class CallAction:
    kind: TaskKind
    name: str
    input: str
    retry: Retry | None
    instance_id: str | None
    version: str | None


@dataclass(frozen=True)
class Timer:
    fire_at: float
    cancelled: bool = False


@dataclass(frozen=True)
class Wait:
    name: str


@dataclass(frozen=True)
class Compound:
    needs_all: bool
    children: tuple["Action", ...]


@dataclass(frozen=True)
class ContinueAsNew:
    input: str


Action = CallAction | Timer | Wait | Compound | ContinueAsNew


@dataclass(frozen=True)
class Reply:
    """`actions` has one entry for each yield since the execution began."""

    actions: tuple[Action, ...]
    done: bool
    output: object
    error: str | None
    custom_status: object


def replay_request(turn: Turn, now: float) -> str:
    # Scheduling events and OrchestratorCompleted are left out: the SDK ignores them, yet parsing their
    # timestamps would double the cost of a replay.
    history: list[dict[str, object]] = []
    for episode in turn.episodes:
        history += _episode(episode.at, episode.event, turn.instance.version, played=True)
    history += _episode(now, turn.event, turn.instance.version, played=False)
    # Without maximumShortTimerDuration the SDK leaves long timers whole, and SQLite holds any date.
    return json.dumps(
        {
            "history": history,
            "instanceId": turn.instance.id,
            "parentInstanceId": turn.instance.parent_id,
            "isReplaying": bool(turn.episodes),
            "input": json.loads(turn.instance.input or "null"),
            "upperSchemaVersion": 1,
            "upperSchemaVersionNew": _SCHEMA_V3,
        }
    )


def parse_reply(text: str) -> Reply:
    reply = load_payload(text)
    return Reply(
        actions=tuple(_action(action) for actions in reply["actions"] for action in actions),
        done=reply["isDone"],
        output=reply.get("output"),
        error=reply.get("error"),
        custom_status=reply.get("customStatus"),
    )


def reply_within(error: Exception) -> str | None:
    """Return the reply that the SDK appends to a failed orchestrator's exception, if there is one."""
    _, marker, text = str(error).rpartition(_FAILURE_MARKER)
    return text if marker else None


def _episode(at: float, event: HistoryEvent, version: str | None, *, played: bool) -> list[dict[str, object]]:
    common = {"EventId": -1, "IsPlayed": played, "Timestamp": iso_time(at)}
    fields: dict[str, object]
    if event.kind is EventKind.STARTED:
        fields = {"Name": event.name, "Version": version}
    elif event.kind is EventKind.RAISED:
        fields = {"Name": event.name, "Input": event.payload}
    elif event.kind is EventKind.TIMER_FIRED:
        fields = {"TimerId": event.number}
    elif event.kind.is_failure:
        fields = {"TaskScheduledId": event.number, "Reason": event.reason, "Details": event.details}
    else:
        fields = {"TaskScheduledId": event.number, "Result": event.payload}
    return [
        {"EventType": _ORCHESTRATOR_STARTED, **common},
        {"EventType": _EVENT_TYPES[event.kind], **common, **fields},
    ]


def _action(action: dict[str, Any]) -> Action:
    match action["actionType"]:
        case 0 | 1:
            return _call(TaskKind.ACTIVITY, action)
        case 2 | 3:
            return _call(TaskKind.CHILD, action)
        case 4:
            return ContinueAsNew(action["input"])
        case 5:
            return Timer(datetime.fromisoformat(action["fireAt"]).timestamp(), action["isCanceled"])
        case 6:
            return Wait(action["externalEventName"])
        case 11 | 12 as number:
            return Compound(number == 12, tuple(_action(child) for child in action["compoundActions"]))
        case number:
            name = _REFUSED_ACTIONS.get(number, f"actions of type {number}")
            raise InputError(f"the embedded host does not support {name}")


def _call(kind: TaskKind, action: dict[str, Any]) -> CallAction:
    retry = None
    if options := action.get("retryOptions"):
        retry = Retry(options["firstRetryIntervalInMilliseconds"] / 1000, options["maxNumberOfAttempts"])
    version = action.get("version")
    return CallAction(kind, action["functionName"], action["input"], retry, action.get("instanceId"), version)
