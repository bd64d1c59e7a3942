"""Formats values and tables, such as a search's trials. Cells are `Text`, so users' text is never markup."""

import json
import re
from collections.abc import Sequence
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from steptrain.client.connection import Json
from steptrain.spec.changes import leaves
from steptrain.spec.monitor import Ranking

# Control characters but tab and newline, the marks that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
Row = Sequence[str | Text]

ENDED = ("stopped", "completed", "failed", "cancelled")

_MAX_COLUMNS = 8
_MAX_CELL = 24
_UNLIMITED_WIDTH = 10**9
_STATUS_STYLES = {"completed": "green", "failed": "bold red", "paused": "yellow", "running": "cyan"}


def printable(text: object) -> str:
    """Escape terminal control characters, since names, logs and errors come from other people."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text).replace("\r\n", "\n"))


def one_line(text: object) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", " ")


def duration(seconds: float) -> str:
    if seconds < 1:
        return "<1s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e4 else f"{value:.3g}"


def status(word: str) -> Text:
    return Text(one_line(word), _STATUS_STYLES.get(word, ""))


def facts(rows: Sequence[Row]) -> list[Text]:
    """Lay out pairs of label and value, indented."""
    return [Text("  ") + line for line in _grid([(Text(str(label), "dim"), fact) for label, fact in rows])]


def table(header: Sequence[str], rows: Sequence[Row], *, numeric: bool = False) -> list[Text]:
    """Lay out rows under a header. With `numeric`, all columns but the first are aligned to the right."""
    return _grid([[Text(one_line(word), "bold") for word in header], *rows], numeric=numeric) if rows else []


def _grid(rows: Sequence[Row], *, numeric: bool = False) -> list[Text]:
    """No borders and no wrapping, so that an id can always be copied whole and grep works."""
    grid = Table.grid(padding=(0, 2, 0, 0))
    for row in rows:
        grid.add_row(*(Text(one_line(cell)) if isinstance(cell, str) else cell for cell in row))
    for column in grid.columns[1:]:
        column.justify = "right" if numeric else "left"
    lines = as_lines(grid, Console(width=_UNLIMITED_WIDTH))
    for line in lines:
        line.rstrip()
    return lines


def as_lines(renderable: RenderableType, console: Console) -> list[Text]:
    lines = console.render_lines(renderable, pad=False)
    return [Text.assemble(*((segment.text, segment.style or "") for segment in line)) for line in lines]


def trial_table(search: Json, most_rows: int | None = None, *, live: bool = False) -> list[Text]:
    """Lay out a search's trials, best first. If `live`, running trials are the last to be left out."""
    settings = search["spec"]["search"]
    sign = Ranking(metric=settings["metric"], mode=settings["mode"]).sign

    def rank(trial: Json) -> tuple[bool, float, int]:
        return trial["metric"] is None, sign * (trial["metric"] or 0), -trial["batches"]

    trials = sorted(search["trials"], key=rank)
    first = sorted(trials, key=lambda trial: not live or trial["status"] != "running")[:most_rows]
    shown = sorted(first, key=rank)
    names = _varying(trials)

    def row(trial: Json) -> Row:
        values = dict(leaves(trial["hyperparameters"]))
        own = [trial["id"], status(trial["status"]), f"{trial['batches']:,}", number(trial["metric"])]
        return [*own, *(_cell(values.get(name)) for name in names), (trial["error"] or "")[:80]]

    lines = table(["TRIAL", "STATUS", "BATCHES", settings["metric"].upper(), *names, ""], [*map(row, shown)])
    if len(shown) < len(trials):
        lines.append(Text(f"({len(trials) - len(shown):,} more)", "dim"))
    return lines


def describe_trial(search: Json, trial: Json) -> str:
    """Describe a trial, such as "optimizer.lr 0.003, model.args.hidden 256"."""
    values = dict(leaves(trial["hyperparameters"]))
    return one_line(", ".join(f"{name} {_cell(values.get(name))}" for name in _varying(search["trials"])))


def ending_line(search: Json, trial: Json) -> str:
    outcome = trial["error"] or f"{search['spec']['search']['metric']} {number(trial['metric'])}"
    settings = describe_trial(search, trial)
    return one_line(f"{trial['id']} {trial['status']} at batch {trial['batches']:,}: {outcome}  {settings}").rstrip()


def _varying(trials: list[Json]) -> list[str]:
    """The hyperparameters that differ between trials, or all of them if none does."""
    first, *others = [dict(leaves(trial["hyperparameters"])) for trial in trials[:100]] or [{}]
    names = [name for name in first if any(other.get(name) != first[name] for other in others)]
    return (names or list(first))[:_MAX_COLUMNS]


def _cell(value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= _MAX_CELL else f"{text[: _MAX_CELL - 3]}..."
