"""A run's attempts and changes of state on one line of time."""

import contextlib
import re
from collections.abc import Iterator

from steptrain.errors import DamagedError, InputError
from steptrain.runs import heartbeat
from steptrain.runs.events import Event, brief
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import Record, RunFolder

EVENTS_PER_PAGE = 200

_NAME = r"\d{20}-[a-z]{1,20}"
_CAUSES = {
    "interrupt": "Ctrl-C was pressed.",
    "compute_limit": "The compute limit was reached.",
    "rung": "It reached a rung of its search.",
}


class Timeline(Record):
    events: list[Event]
    cursor: str
    earlier: str | None
    repeated_batches: int
    retries: int
    environment: dict[str, str | int]


def read(run: RunFolder, cursor: str | None = None, before: str | None = None) -> Timeline:
    """The newest events, those after an earlier answer's `cursor`, or those before its `earlier`."""
    if cursor and not re.fullmatch(rf"(?:{_NAME})?\.\d{{8}}", cursor):
        raise InputError("cursor: send back the cursor of an earlier answer, or none", field="cursor")
    if before and not re.fullmatch(_NAME, before):
        raise InputError("before: send back `earlier` from an earlier answer, or nothing", field="before")
    # First, so that an attempt which ends meanwhile is in the listing.
    beat = heartbeat.read(run)
    names, transitions = run.names("events"), run.names("transitions")
    seen_event, _, seen_transition = (cursor or ".").partition(".")
    if cursor:
        page, earlier = [name for name in names if name > seen_event][:EVENTS_PER_PAGE], None
    else:
        older = [name for name in names if not before or name < before]
        page = older[-EVENTS_PER_PAGE:]
        earlier = page[0] if len(older) > len(page) else None

    found: dict[str, Event] = {}
    if beat is not None and beat.working and beat.attempt is not None and not before:
        found[beat.attempt.id] = beat.attempt if beat.alive else beat.attempt.lost(beat.at)
    for event in run.read_each(Event, [f"events/{name}" for name in page]):
        if isinstance(event, Event) and not (event.outcome == "lost" and event.id in found):  # a duplicate's guess
            found[event.id] = event
    changes = [] if before else list(_changes(run, [name for name in transitions if name > seen_transition]))
    return Timeline(
        events=sorted([*found.values(), *changes], key=lambda event: event.at),
        cursor=f"{page[-1] if page else seen_event}.{transitions[-1] if transitions else '0' * 8}",
        earlier=earlier,
        repeated_batches=beat.repeated_batches if beat else 0,
        retries=sum(name.endswith("-retry") for name in names),
        environment=beat.environment if beat else {},
    )


def _changes(run: RunFolder, names: list[str]) -> Iterator[Event]:
    for name in names:
        with contextlib.suppress(DamagedError):
            transition = run.read(Transition, f"transitions/{name}")
            if transition is not None and transition.state != "restarting":
                begun = "start" if transition.number == 1 else "resume"
                kinds = {"paused": "pause", "cancelled": "cancel", "completed": "complete", "failed": "fail"}
                message = brief(transition.error.message) if transition.error else _CAUSES.get(transition.cause or "")
                yield Event.model_validate(
                    {
                        "id": f"transition-{transition.number}",
                        "kind": kinds.get(transition.state, begun),
                        "at": transition.at,
                    }
                    | {"message": message}
                )
