"""A run's log lines, warnings and timeline events. They are only for display: no decision depends on them."""

import contextlib
import json
import re
import secrets
from collections.abc import Iterable, Iterator
from typing import Literal

from steptrain.errors import DamagedError, InputError
from steptrain.runs.journal import END, NAME, Journal
from steptrain.runs.records import Record, RunFolder, in_parallel, sha256, timestamp

Level = Literal["info", "warning", "error", "output"]

_CHUNKS_PER_PAGE = 200
# A page's lines as JSON. With the rest of the answer that is under 1 MiB.
_PAGE_BYTES = 1_000_000
# A line that fits no page is cut into lines of this length. A character takes up to 12 bytes of JSON.
_PIECE_CHARACTERS = 2**16
# A chunk's name, and for a place within the chunk the number of lines before it.
_POSITION = rf"{NAME}(?:\.[0-9]{{1,9}})?"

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
    for batch in batches(piece for each in lines for piece in _pieces(each)):
        _log(run).append(Chunk(lines=batch))


def batches(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """Group lines so that each group fits a page. `write` stores such a group whole or not at all."""
    batch: list[Line] = []
    total = 0
    for each in lines:
        size = _size(each)
        if batch and total + size > _PAGE_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(each)
        total += size
    if batch:
        yield batch


def read(run: RunFolder, cursor: str = "", before: str = "") -> LogPage:
    """Read the first page after `cursor`, or the last page before `before`: "end", or an answer's `earlier`."""
    if cursor and not re.fullmatch(_POSITION, cursor):
        raise InputError("cursor: send back the cursor of an earlier answer, or none", field="cursor")
    if before and not re.fullmatch(f"{END}|{_POSITION}", before):
        raise InputError("before: send `end`, or `earlier` from an earlier answer", field="before")
    log = _log(run)
    (first, skipped), (last, kept) = cursor.partition(".")[::2], before.partition(".")[::2]
    # In the order of reading, with one chunk more than a page takes, to tell whether there are more.
    if before:
        names = [*([last] if kept else []), *reversed(log.before(last, _CHUNKS_PER_PAGE + 1))]
        names = [name for name in names if name > first or (name == first and skipped)]
    else:
        names = [*([first] if skipped else []), *log.after(first, _CHUNKS_PER_PAGE + 1)]
    page = _fitting(log, names[:_CHUNKS_PER_PAGE])

    def lines_of(name: str) -> list[tuple[str, int, Line]]:
        start = int(skipped) if name == first else 0
        stop = int(kept) if name == last else None
        try:
            lines = _read_chunk(run, log.path(name))
        except DamagedError as error:
            return [(name, start, line("warning", f"Some lines are lost here: {error}"))]
        wanted = [(name, index, each) for index, each in enumerate(lines)][start:stop]
        return wanted[::-1] if before else wanted

    found = [each for chunk in in_parallel(lines_of, page) for each in chunk]
    lines = next(batches(each for _, _, each in found), [])
    # Where reading stopped, if anything lies beyond.
    edge = page[-1] if len(names) > len(page) else None
    if len(lines) < len(found):
        name, index, _ = found[len(lines)]
        edge = f"{name}.{index + 1 if before else index}"
    if not before:
        return LogPage(logs=lines, cursor=edge or log.cursor_after(page[-1] if page else first), more=bool(edge))
    if page and kept:
        return LogPage(logs=lines[::-1], cursor=before, more=True, earlier=edge)
    cursor = log.cursor_after(page[0]) if page else cursor or log.cursor_after("")
    return LogPage(logs=lines[::-1], cursor=cursor, more=bool(log.after(cursor.partition(".")[0], 1)), earlier=edge)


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
    lines = []
    for entry in run.listed("warnings").values():
        with contextlib.suppress(DamagedError):
            lines.append(run.read_listed(Line, entry))
    return [warning.message for warning in sorted(filter(None, lines), key=lambda warning: warning.time)]


def _log(run: RunFolder) -> Journal:
    return Journal(run, "log", old_folder="logs")


def _size(line: Line) -> int:
    """An upper bound on the bytes that a line takes in an answer."""
    return len(json.dumps(line.message)) + len(line.time) + len('{"time": "", "level": "warning", "message": }, ')


def _pieces(line: Line) -> list[Line]:
    if _size(line) <= _PAGE_BYTES:
        return [line]
    starts = range(0, len(line.message), _PIECE_CHARACTERS)
    return [line.model_copy(update={"message": line.message[at : at + _PIECE_CHARACTERS]}) for at in starts]


def _fitting(log: Journal, names: list[str]) -> list[str]:
    """The first chunks that together fit a page, and at least one."""
    total = 0
    for count, name in enumerate(names):
        total += log.size(name)
        if count and total > _PAGE_BYTES:
            return names[:count]
    return names


def _read_chunk(run: RunFolder, path: str) -> list[Line]:
    if (chunk := run.read(Chunk, path)) is None:
        raise DamagedError(f"{run.key(path)} is missing")
    return [piece for each in chunk.lines for piece in _pieces(each)]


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
    exactness: Literal["verified", "broken"] | None = None
    """How its first batch compared with the restored checkpoint's witness. None if they were not compared."""

    def lost(self, last_heard: float) -> "Event":
        return self.model_copy(update={"outcome": "lost", "until": timestamp(last_heard)})


def new_event(kind: AttemptKind | Literal["retry"], message: str | None = None) -> Event:
    return Event(id=secrets.token_hex(6), kind=kind, at=timestamp(), message=message and brief(message))


def brief(message: str) -> str:
    return message.encode(errors="replace").decode().strip().partition("\n")[0][:_MAX_MESSAGE]


def events(run: RunFolder) -> Journal:
    return Journal(run, "timeline", old_folder="events")


def retries(run: RunFolder) -> Journal:
    """The retries among the numbered events again, so that they can be counted without reading the rest."""
    return Journal(run, "retries")


def old_retries(events: Journal) -> list[str]:
    """The retries among the first release's events, whose names end in their kind."""
    return [name for name in events.old_names() if name.endswith("-retry")]


def write_event(run: RunFolder, event: Event) -> None:
    events(run).append(event)
    if event.kind == "retry":
        retries(run).append(event)


def newest_retry(run: RunFolder) -> Event | None:
    journal = retries(run)
    if not (names := journal.before(END, 1)):
        journal = events(run)
        names = old_retries(journal)
    return run.read_intact(Event, journal.path(names[-1])) if names else None


def retried_since(run: RunFolder, attempt: Event) -> bool:
    """Whether the newest retry came after the attempt began."""
    newest = newest_retry(run)
    return newest is not None and newest.at > attempt.at
