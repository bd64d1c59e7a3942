"""Tables for a terminal. Users' text goes in as `Text`, and so is never markup."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from steptrain.client.connection import Json
from steptrain.client.display.text import number, one_line
from steptrain.spec.monitor import Ranking

Row = Sequence[str | Text]

_STATUS_STYLES = {"completed": "green", "failed": "bold red", "paused": "yellow", "running": "cyan"}


def status(word: str) -> Text:
    return Text(one_line(word), _STATUS_STYLES.get(word, ""))


def facts(rows: Sequence[Row]) -> list[Text]:
    return [Text("  ") + line for line in _columns([(Text(str(label), "dim"), fact) for label, fact in rows])]


def table(header: Sequence[str], rows: Sequence[Row]) -> list[Text]:
    return _columns([[Text(one_line(word), "bold") for word in header], *rows]) if rows else []


def _columns(rows: Sequence[Row]) -> list[Text]:
    """Padded rather than boxed or wrapped, so that an id can always be copied whole and grep works."""
    cells = [[Text(one_line(cell)) if isinstance(cell, str) else cell for cell in row] for row in rows]
    widths = [max(cell_len(cell.plain) for cell in column) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        line = Text()
        for cell, width in zip(row, widths, strict=True):
            line += cell
            line += " " * (width - cell.cell_len + 2)
        line.rstrip()
        lines.append(line)
    return lines


ENDED = ("stopped", "completed", "failed", "cancelled")

_MAX_COLUMNS = 8
_MAX_CELL = 24


def trial_table(search: Json, most_rows: int | None = None, *, live: bool = False) -> list[Text]:
    """Best first. While `live`, the trials at work are kept in sight."""
    settings = search["spec"]["search"]
    sign = Ranking(metric=settings["metric"], mode=settings["mode"]).sign

    def rank(trial: Json) -> tuple[bool, float, int]:
        return trial["metric"] is None, sign * (trial["metric"] or 0), -trial["batches"]

    trials = sorted(search["trials"], key=rank)
    first = sorted(trials, key=lambda trial: not live or trial["status"] != "running")[:most_rows]
    shown = sorted(first, key=rank)
    names = _varying(trials)

    def row(trial: Json) -> Row:
        values = dict(_leaves(trial["hyperparameters"]))
        own = [trial["id"], status(trial["status"]), f"{trial['batches']:,}", number(trial["metric"])]
        return [*own, *(_cell(values.get(name)) for name in names), (trial["error"] or "")[:80]]

    lines = table(["TRIAL", "STATUS", "BATCHES", settings["metric"].upper(), *names, ""], [*map(row, shown)])
    return lines + [Text(f"({len(trials) - len(shown):,} more)", "dim")] * (len(shown) < len(trials))


def settings_of(search: Json, trial: Json) -> str:
    """Such as "optimizer.lr 0.003, model.args.hidden 256"."""
    values = dict(_leaves(trial["hyperparameters"]))
    return one_line(", ".join(f"{name} {_cell(values.get(name))}" for name in _varying(search["trials"])))


def ending_line(search: Json, trial: Json) -> str:
    outcome = trial["error"] or f"{search['spec']['search']['metric']} {number(trial['metric'])}"
    settings = settings_of(search, trial)
    return one_line(f"{trial['id']} {trial['status']} at batch {trial['batches']:,}: {outcome}  {settings}").rstrip()


def _varying(trials: list[Json]) -> list[str]:
    sample = [dict(_leaves(trial["hyperparameters"])) for trial in trials[:100]]
    names = [name for name in sample[0] if any(each.get(name) != sample[0][name] for each in sample)] if sample else []
    return (names or [name for each in sample[:1] for name in each])[:_MAX_COLUMNS]


def _leaves(tree: Json, above: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from _leaves(value, f"{above}{key}.") if isinstance(value, dict) and value else [(above + key, value)]


def _cell(value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= _MAX_CELL else f"{text[: _MAX_CELL - 3]}..."
