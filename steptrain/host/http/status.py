"""An instance's status and condensed history, in the shape that Azure's management API gives them."""

from collections.abc import Sequence

from steptrain.host.engine.history import Episode, EventKind, Instance, TaskKind, iso_time
from steptrain.host.limits import load_payload

_SCHEDULING_EVENTS = {
    TaskKind.ACTIVITY: "TaskScheduled",
    TaskKind.CHILD: "SubOrchestrationInstanceCreated",
    TaskKind.TIMER: "TimerCreated",
}


def status_body(instance: Instance, *, show_input: bool) -> dict[str, object]:
    return {
        "name": instance.name,
        "instanceId": instance.id,
        "runtimeStatus": instance.status,
        "input": _value(instance.input) if show_input else None,
        "customStatus": _value(instance.custom_status),
        "output": _value(instance.output),
        "createdTime": iso_time(instance.created_at, "seconds"),
        "lastUpdatedTime": iso_time(instance.updated_at, "seconds"),
    }


def history_body(
    instance: Instance, episodes: Sequence[Episode], *, show_input: bool, show_output: bool
) -> list[dict[str, object]]:
    """A finished task appears once, as its outcome; an open one as its scheduling event."""
    scheduled = {note.number: (note, episode.at) for episode in episodes for note in episode.scheduled}
    ended = {episode.event.number for episode in episodes}
    entries: list[dict[str, object]] = []
    for episode in episodes:
        event = episode.event
        entry: dict[str, object] = {"EventType": event.kind, "Timestamp": iso_time(event.at)}
        if event.kind is EventKind.STARTED:
            entry["FunctionName"] = event.name
        elif event.kind is EventKind.RAISED:
            entry["Name"] = event.name
            if show_input:
                entry["Input"] = _value(event.payload)
        elif event.kind is not EventKind.TIMER_FIRED:
            note, at = scheduled[event.number]
            entry |= {"FunctionName": note.name, "ScheduledTime": iso_time(at)}
            if event.kind.is_failure:
                entry |= {"Reason": event.reason, "Details": event.details}
            elif show_output:
                entry["Result"] = _value(event.payload)
        entries.append(entry)
        for note in episode.scheduled:
            if note.number not in ended:
                entry = {"EventType": _SCHEDULING_EVENTS[note.kind], "Timestamp": iso_time(episode.at)}
                entries.append(entry | {"FunctionName": note.name} if note.name else entry)
    if not instance.status.is_live:
        entry = {
            "EventType": "ExecutionCompleted",
            "Timestamp": iso_time(instance.updated_at),
            "OrchestrationStatus": instance.status,
        }
        entries.append(entry | {"Result": _value(instance.output)} if show_output else entry)
    return entries


def _value(text: str | None) -> object:
    return None if text is None else load_payload(text)
