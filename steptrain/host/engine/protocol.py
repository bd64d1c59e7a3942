"""The SDK's JSON protocol, schema V3: the request that replays an orchestrator, and its reply."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from steptrain.errors import InputError
from steptrain.host.engine.history import EventKind, HistoryEvent, TaskKind, Turn, iso_time
from steptrain.host.limits import load_payload

_SCHEMA_V3 = 2
# The SDK appends a failed orchestrator's reply to its exception, after this.
FAILURE_MARKER = "\n\n$OutOfProcData$:"
_ORCHESTRATOR_STARTED = 12
_REFUSED_ACTIONS = {7: "call_entity", 8: "call_http", 9: "signal_entity"}


@dataclass(frozen=True)
class CallAction:
    kind: TaskKind
    name: str
    input: str
    instance_id: str | None
    version: str | None
    attempts: int | None  # None for a call without retry
    retry_seconds: float


@dataclass(frozen=True)
class Timer:
    fire_at: float
    cancelled: bool = False
    kind = TaskKind.TIMER
    name = ""


@dataclass(frozen=True)
class EventWait:
    name: str


@dataclass(frozen=True)
class Compound:
    needs_all: bool
    children: tuple["Action", ...]


@dataclass(frozen=True)
class ContinueAsNew:
    input: str


Action = CallAction | Timer | EventWait | Compound | ContinueAsNew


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


def _episode(at: float, event: HistoryEvent, version: str | None, *, played: bool) -> list[dict[str, object]]:
    common: dict[str, object] = {"EventId": -1, "IsPlayed": played, "Timestamp": iso_time(at)}
    result = {"TaskScheduledId": event.number, "Result": event.payload}
    failure = {"TaskScheduledId": event.number, "Reason": event.reason, "Details": event.details}
    fields: dict[EventKind, dict[str, object]] = {
        EventKind.STARTED: {"EventType": 0, "Name": event.name, "Version": version},
        EventKind.TASK_COMPLETED: {"EventType": 5, **result},
        EventKind.TASK_FAILED: {"EventType": 6, **failure},
        EventKind.CHILD_COMPLETED: {"EventType": 8, **result},
        EventKind.CHILD_FAILED: {"EventType": 9, **failure},
        EventKind.TIMER_FIRED: {"EventType": 11, "TimerId": event.number},
        EventKind.RAISED: {"EventType": 15, "Name": event.name, "Input": event.payload},
    }
    return [common | {"EventType": _ORCHESTRATOR_STARTED}, common | fields[event.kind]]


def _action(action: dict[str, Any]) -> Action:
    match action["actionType"]:
        case 0 | 1 | 2 | 3 as number:
            retry = action.get("retryOptions") or {}
            return CallAction(
                kind=TaskKind.ACTIVITY if number < 2 else TaskKind.CHILD,
                name=action["functionName"],
                input=action["input"],
                instance_id=action.get("instanceId"),
                version=action.get("version"),
                attempts=retry.get("maxNumberOfAttempts"),
                retry_seconds=retry.get("firstRetryIntervalInMilliseconds", 0) / 1000,
            )
        case 4:
            return ContinueAsNew(action["input"])
        case 5:
            return Timer(datetime.fromisoformat(action["fireAt"]).timestamp(), action["isCanceled"])
        case 6:
            return EventWait(action["externalEventName"])
        case 11 | 12 as number:
            return Compound(number == 12, tuple(_action(child) for child in action["compoundActions"]))
        case number:
            name = _REFUSED_ACTIONS.get(number, f"actions of type {number}")
            raise InputError(f"the embedded host does not support {name}")
