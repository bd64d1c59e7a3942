"""A run's log lines and warnings."""

import re
import secrets
import time
from typing import Literal

from steptrain.errors import DamagedError, InputError
from steptrain.runs.records import Record, RunFolder, in_parallel, sha256, timestamp

Level = Literal["info", "warning", "error", "output"]

_CHUNKS_PER_PAGE = 200
_NAME = r"[0-9]{20}-[0-9a-f]{4}"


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


def warnings(run: RunFolder) -> list[str]:
    lines = filter(None, (run.read_intact(Line, f"warnings/{name}") for name in run.names("warnings")))
    return [warning.message for warning in sorted(lines, key=lambda warning: warning.time)]


def _read_chunk(run: RunFolder, name: str) -> list[Line]:
    try:
        chunk = run.read(Chunk, f"logs/{name}")
    except DamagedError as error:
        return [line("warning", f"Some lines are lost here: {error}")]
    return chunk.lines if chunk else []
