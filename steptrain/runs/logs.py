"""A run's log lines, warnings and timeline events. They are only for display: no decision depends on them."""

import re
import secrets
import time
from typing import Literal

from steptrain.errors import DamagedError, InputError
from steptrain.runs.records import Record, RunFolder, in_parallel, sha256, timestamp

Level = Literal["info", "warning", "error", "output"]

_CHUNKS_PER_PAGE = 200
_NAME = r"[0-9]{20}-[0-9a-f]{4}"

AttemptKind = Literal["step", "evaluation"]
Outcome = Literal["running", "finished", "stopped", "failed", "lost"]

_MAX_MESSAGE = 500


class Line(Record):
    time: str
    level: Level
    message: str


class Chunk(Record):
    lines: list[Line]


class LogPage(Record):
    logs: list[Line]
    cursor: str
    more: bool
    earlier: str | None = None


def line(level: Level, message: str) -> Line:
    return Line(time=timestamp(), level=level, message=message.encode(errors="replace").decode())


def write(run: RunFolder, lines: list[Line]) -> None:
    run.write(f"logs/{time.time_ns():020}-{secrets.token_hex(2)}", Chunk(lines=lines))


def read(run: RunFolder, cursor: str = "", before: str = "") -> LogPage:
    """Read the first page after `cursor`, or the last page before `before`: "end", or an answer's `earlier`."""
    if cursor and not re.fullmatch(_NAME, cursor):
        raise InputError("cursor: send back the cursor of an earlier answer, or none", field="cursor")
    if before and not re.fullmatch(f"end|{_NAME}", before):
        raise InputError("before: send `end`, or `earlier` from an earlier answer", field="before")
    newer = [name for name in run.names("logs") if name > cursor]
    older = [name for name in newer if name < before]  # "end" sorts after every digit
    page = older[-_CHUNKS_PER_PAGE:] if before else newer[:_CHUNKS_PER_PAGE]
    lines = [each for chunk in in_parallel(lambda name: _read_chunk(run, name), page) for each in chunk]
    last = page[-1] if page else cursor
    earlier = page[0] if len(older) > len(page) else None
    return LogPage(logs=lines, cursor=last, more=bool(newer) and newer[-1] > last, earlier=earlier)


def warn(run: RunFolder, message: str) -> None:
    """Add a sentence to the run's warnings and its log, unless it is there already."""
    warning = line("warning", message)
    if run.create(f"warnings/{sha256(warning.message.encode())[:24]}", warning):
        write(run, [warning])


def first_mentions(run: RunFolder, subjects: list[str]) -> list[str]:
    """Those that have not been passed here before, in the run's whole life."""
    keys = {f"{run.prefix}mentions/{sha256(each.encode(errors='replace'))[:24]}": each for each in subjects}
    known = {entry.key for entry in run.store.entries(f"{run.prefix}mentions/")} if keys else set()
    return [subject for key, subject in keys.items() if key not in known and run.store.create(key, b"")]


def warnings(run: RunFolder) -> list[str]:
    lines = filter(None, (run.read_intact(Line, f"warnings/{name}") for name in run.names("warnings")))
    return [warning.message for warning in sorted(lines, key=lambda warning: warning.time)]


def _read_chunk(run: RunFolder, name: str) -> list[Line]:
    try:
        chunk = run.read(Chunk, f"logs/{name}")
    except DamagedError as error:
        return [line("warning", f"Some lines are lost here: {error}")]
    return chunk.lines if chunk else []


class Event(Record):
    id: str
    """An attempt may be recorded twice under its id. The later record wins."""
    kind: AttemptKind | Literal["start", "retry", "pause", "resume", "cancel", "complete", "fail"]
    at: str
    until: str | None = None
    step: int | None = None
    from_batch: int | None = None
    to_batch: int | None = None
    repeated_batches: int = 0
    """Batches that an earlier attempt had trained and lost. The count may be up to one heartbeat short."""
    outcome: Outcome | None = None
    breakpoint: str | None = None
    """The cause of the breakpoint checkpoint that it ended with."""
    message: str | None = None

    def lost(self, last_heard: float) -> "Event":
        return self.model_copy(update={"outcome": "lost", "until": timestamp(last_heard)})


def new_event(kind: AttemptKind | Literal["retry"], message: str | None = None) -> Event:
    return Event(id=secrets.token_hex(6), kind=kind, at=timestamp(), message=message and brief(message))


def brief(message: str) -> str:
    return message.encode(errors="replace").decode().strip().partition("\n")[0][:_MAX_MESSAGE]


def write_event(run: RunFolder, event: Event) -> None:
    """Write an event. Its name holds the time and the kind, so that readers can page and count by listing."""
    run.write(f"events/{time.time_ns():020}-{event.kind}", event)


def retried_since(run: RunFolder, attempt: Event) -> bool:
    """Whether the newest retry came after the attempt began."""
    retries = [name for name in run.names("events") if name.endswith("-retry")]
    newest = run.read(Event, f"events/{retries[-1]}") if retries else None
    return newest is not None and newest.at > attempt.at
