"""A run's attempts and changes of state in order of time."""

import re
from typing import Any

from steptrain.control import history
from steptrain.errors import InputError
from steptrain.runs import heartbeat, lifecycle, logs
from steptrain.runs.journal import END, NAME
from steptrain.runs.lifecycle import Transition
from steptrain.runs.logs import Event, brief
from steptrain.runs.records import Record, RunFolder, in_parallel
from steptrain.spec import Spec
from steptrain.spec.changes import changes_between

EVENTS_PER_PAGE = 200

# The last event and transition seen, and the retries among the first release's events, so that they are counted once.
_CURSOR = re.compile(rf"({NAME})?\.([0-9]{{8}})(?:\.([0-9]{{1,9}}))?")
_KINDS: dict[str, Any] = {"paused": "pause", "cancelled": "cancel", "completed": "complete", "failed": "fail"}
_CAUSES = {
    "interrupt": "Ctrl-C was pressed.",
    "compute_limit": "The compute limit was reached.",
    "rung": "It reached a rung of its search.",
}


class Change(Record):
    """Of one key of the spec, by a resume, an extension or the fork that made the run."""

    key: str
    old: Any
    new: Any
    after_batch: int


class Timeline(Record):
    events: list[Event]
    changes: list[Change] = []
    """Those of this answer's events, oldest first."""
    cursor: str
    earlier: str | None
    repeated_batches: int
    retries: int
    environment: dict[str, str | int]


def read(run: RunFolder, cursor: str | None = None, before: str | None = None) -> Timeline:
    """Read the newest events, those after an earlier answer's `cursor`, or those before its `earlier`."""
    seen = _CURSOR.fullmatch(cursor or ".00000000")
    if seen is None:
        raise InputError("cursor: send back the cursor of an earlier answer, or none", field="cursor")
    if before and not re.fullmatch(NAME, before):
        raise InputError("before: send back `earlier` from an earlier answer, or nothing", field="before")
    # First, so that an attempt which ends meanwhile is in the listing.
    beat = heartbeat.read(run)
    events, transitions = logs.events(run), run.names("transitions")
    seen_event, seen_transition, counted = seen.groups("")
    old_retries = int(counted) if counted else len(logs.old_retries(events))
    if cursor:
        page, earlier = events.after(seen_event, EVENTS_PER_PAGE), None
    else:
        older = events.before(before or END, EVENTS_PER_PAGE + 1)
        page = older[-EVENTS_PER_PAGE:]
        earlier = page[0] if len(older) > len(page) else None

    found: dict[str, Event] = {}
    if beat is not None and beat.working and beat.attempt is not None and not before:
        found[beat.attempt.id] = beat.attempt if beat.alive else beat.attempt.lost(beat.at)
    for event in in_parallel(lambda name: run.read_intact(Event, events.path(name)), page):
        if event and not (event.outcome == "lost" and event.id in found):  # a duplicate's guess
            found[event.id] = event
    unseen = [] if before else [name for name in transitions if name > seen_transition]
    moments, changes = _moments(run, unseen)
    last_event = events.cursor_after(page[-1] if page else seen_event)
    return Timeline(
        events=sorted([*found.values(), *moments], key=lambda event: event.at),
        changes=changes,
        cursor=f"{last_event}.{transitions[-1] if transitions else '0' * 8}.{old_retries}",
        earlier=earlier,
        repeated_batches=beat.repeated_batches if beat else 0,
        retries=old_retries + logs.retries(run).count,
        environment=beat.environment if beat else {},
    )


def _moments(run: RunFolder, names: list[str]) -> tuple[list[Event], list[Change]]:
    """The events of these transitions, and what they changed in the spec."""
    events, changes = [], list[Change]()
    for name in names:
        transition = run.read_intact(Transition, f"transitions/{name}")
        if transition is None or transition.state == "restarting":
            continue
        kind = _KINDS.get(transition.state, "start" if transition.number == 1 else "resume")
        message = brief(transition.error.message) if transition.error else _CAUSES.get(transition.cause or "")
        if transition.state == "running" and (old := _spec_before(run, transition)):
            batch = history.start_of(transition).batch
            message = history.describe(old, transition.spec, batch)
            found = changes_between(old, transition.spec).items()
            changes += (Change(key=key, old=was, new=now, after_batch=batch) for key, (was, now) in found)
        events.append(Event(id=f"transition-{transition.number}", kind=kind, at=transition.at, message=message))
    return events, changes


def _spec_before(run: RunFolder, transition: Transition) -> Spec | None:
    if transition.number == 1:
        return transition.earlier_spec
    before = run.read_intact(Transition, lifecycle.name_of(transition.number - 1))
    return before.spec if before else None
