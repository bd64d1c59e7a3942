"""Values, tables and progress, formatted for people. Cells are `Text`, so users' text is never markup.

Progress is one line that is redrawn in a terminal or notebook, and occasional plain lines anywhere else.
"""

import contextlib
import json
import math
import re
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from datetime import date, datetime
from typing import Any, Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from steptrain.client.connection import Json
from steptrain.spec.changes import leaves
from steptrain.spec.monitor import Ranking

# Control characters but tab and newline, the marks that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;:]*[mK]")
Row = Sequence[str | Text]

_ENDED = ("stopped", "completed", "failed", "cancelled")

_MAX_COLUMNS = 8
_MAX_CELL = 24
_MAX_CAUSES = 10
_UNLIMITED_WIDTH = 10**9
_STATUS_STYLES = {"completed": "green", "failed": "bold red", "paused": "yellow", "running": "cyan"}
LIVE = ("pending", "running")
_BAR_CELLS = 24
_LONGEST_TEXT_CELLS = 56  # reserved, so that the bar keeps its size as the text changes
_PLAIN_EVERY_SECONDS = 10
_REDRAW_EVERY_SECONDS = 0.1


def printable(text: object) -> str:
    """Escape terminal control characters, since names, logs and errors come from other people."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text).replace("\r\n", "\n"))


def without_colours(text: str) -> str:
    return _COLOUR_CODE.sub("", text)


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


def metric_value(name: str, value: float | None) -> str:
    """An accuracy is a percentage wherever it is shown, as in the dashboard."""
    return f"{value:.2%}" if value is not None and name.endswith("accuracy") and 0 <= value <= 1 else number(value)


def shown_status(run: Json) -> str:
    """A trial that its search has stopped is `completed` in the API."""
    trial = run.get("trial")
    return "stopped" if trial and trial["stopped"] and run["status"] == "completed" else str(run["status"])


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
    lines = _as_lines(grid, Console(width=_UNLIMITED_WIDTH))
    for line in lines:
        line.rstrip()
    return lines


def _as_lines(renderable: RenderableType, console: Console) -> list[Text]:
    lines = console.render_lines(renderable, pad=False)
    return [Text.assemble(*((segment.text, segment.style or "") for segment in line)) for line in lines]


def trial_table(search: Json, most_rows: int | None = None, *, live: bool = False) -> list[Text]:
    """Lay out a search's trials in the dashboard's order: best first, and stopped ones below the rest.

    If `live`, running trials are the last to be left out.
    """
    metric = search["spec"]["search"]["metric"]
    sign = Ranking(metric=metric, mode=search["spec"]["search"]["mode"]).sign
    winner = (search.get("result") or {}).get("best_trial")

    def rank(trial: Json) -> tuple[bool, bool, int, float, int]:
        tier = {"completed": 0, "stopped": 2}.get(trial["status"], 1)
        return trial["id"] != winner, trial["metric"] is None, tier, sign * (trial["metric"] or 0), -trial["batches"]

    trials = sorted(search["trials"], key=rank)
    first = sorted(trials, key=lambda trial: not live or trial["status"] != "running")[:most_rows]
    shown = sorted(first, key=rank)
    names = _varying(trials)

    def row(trial: Json) -> Row:
        values = dict(leaves(trial["hyperparameters"]))
        own = [trial["id"], status(trial["status"]), f"{trial['batches']:,}", metric_value(metric, trial["metric"])]
        return [*own, *(_cell(values.get(name)) for name in names)]

    lines = table(["TRIAL", "STATUS", "BATCHES", metric.upper(), *names], [*map(row, shown)])
    if len(shown) < len(trials):
        lines.append(Text(f"({len(trials) - len(shown):,} more)", "dim"))
    return lines


def trial_failures(search: Json) -> list[Text]:
    """Give each cause of a failure in full, once, with the trials that met it."""
    causes = defaultdict[str, list[str]](list)
    for trial in search["trials"]:
        if trial["error"]:
            causes[trial["error"]].append(trial["id"])
    lines = []
    for cause, (first, *others) in list(causes.items())[:_MAX_CAUSES]:
        who = f"{first} and {len(others):,} more" if others else first
        lines.append(Text.assemble((f"{who} failed: ", "red"), one_line(cause)))
    if len(causes) > _MAX_CAUSES:
        lines.append(Text(f"({len(causes) - _MAX_CAUSES:,} more causes: see --json)", "dim"))
    return lines


def repeats_table(search: Json, most_rows: int) -> list[Text]:
    """Lay out each setting's mean and spread, if trials repeat settings with other seeds or folds."""
    settings = search["repeats"]["settings"] if search.get("repeats") else []
    if not any(each["trials"] > 1 for each in settings):
        return []
    metric, names = search["spec"]["search"]["metric"], list(settings[0]["hyperparameters"])

    def row(setting: Json) -> Row:
        trials = f"{setting['trials']:,}"
        trials += f" of {setting['trials'] + setting['left_out']:,}" if setting["left_out"] else ""
        figures = (metric_value(metric, setting[key]) for key in ("mean", "std", "min", "max"))
        return [*(_cell(setting["hyperparameters"][name]) for name in names), trials, *figures]

    heading = Text(one_line(f"Validation {metric} over {' and '.join(search['repeats']['over'])}:"))
    lines = [heading, *table([*names, "TRIALS", "MEAN", "STD", "MIN", "MAX"], [*map(row, settings[:most_rows])])]
    if len(settings) > most_rows:
        lines.append(Text(f"({len(settings) - most_rows:,} more)", "dim"))
    return lines


def describe_trial(search: Json, trial: Json) -> str:
    """Describe a trial, such as "optimizer.lr 0.003, model.args.hidden 256"."""
    values = dict(leaves(trial["hyperparameters"]))
    return one_line(", ".join(f"{name} {_cell(values.get(name))}" for name in _varying(search["trials"])))


def _ending_line(search: Json, trial: Json) -> str:
    metric = search["spec"]["search"]["metric"]
    outcome = trial["error"] or f"{metric} {metric_value(metric, trial['metric'])}"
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


def describe(run: Json) -> str:
    """Describe a run's progress, such as "42%  step 1  epoch 3/5  loss 0.0712  35s left", and what it waits for."""
    if not (waiting := run.get("waiting")):
        return _describe_progress(run)
    words = _describe_waiting(waiting)
    return f"{_describe_progress(run)}  {words}" if run["progress"]["batches_done"] else words


def _describe_waiting(waiting: Json) -> str:
    since = datetime.fromisoformat(waiting["since"]).astimezone()
    day = "" if since.date() == date.today() else f"{since:%Y-%m-%d} "
    return one_line(f"{waiting['message']} Since {day}{since:%H:%M:%S}.")


def _describe_progress(run: Json) -> str:
    progress, epochs = run["progress"], run["spec"]["epochs"]
    live = run["status"] in LIVE
    at_work = live and not run.get("waiting")
    if "trials_total" in progress:
        trials = f"{progress['trials_done']:,}/{progress['trials_total']:,} trials done"
        return f"{trials}  {progress['batches_done']:,} batches  {duration(progress['compute_seconds'])} of compute"
    if (share := progress.get("features_done")) is not None:
        return f"computing the frozen layers' features: {math.floor(100 * share)}%"
    if not progress["batches_total"]:
        return {"pending": "waiting to start", "running": "starting"}.get(run["status"], str(run["status"]))
    parts = [
        f"{math.floor(100 * _fraction(run)):3}%",
        *([f"step {progress['step']}"] if progress["step"] else []),
        f"batch {progress['batches_done']:,}/{progress['batches_total']:,}"
        if run["spec"].get("batches")
        else f"epoch {min(epochs, progress['epoch'] + live)}/{epochs}",
    ]
    if progress["loss"] is not None:
        parts.append(f"loss {number(progress['loss'])}")
    if at_work and _fraction(run) == 1:
        parts.append("evaluating")
    elif at_work and progress["seconds_left"] is not None:
        parts.append(f"{duration(progress['seconds_left'])} left")
    return "  ".join(parts)


def _fraction(run: Json) -> float:
    progress = run["progress"]
    if "trials_total" in progress:
        return float(progress["trials_done"] / progress["trials_total"])
    if (share := progress.get("features_done")) is not None:
        return float(share)
    return min(1.0, float(progress["batches_done"] / (progress["batches_total"] or math.inf)))


class _ProgressWriter:
    """Redraws with a carriage return, which terminals and notebooks both obey. rich's Live needs ipywidgets there."""

    def __init__(self) -> None:
        # A notebook shows stderr as an error, on red.
        notebook = "ipykernel" in type(sys.stdout).__module__ or "google.colab" in sys.modules
        self._console = Console(stderr=not notebook, force_jupyter=False, highlight=False, soft_wrap=True)
        self._redraws = notebook or (self._console.file.isatty() and not self._console.is_dumb_terminal)
        self._drawn = ""
        self._stays = False
        """Whether the last line stays on the screen at the end."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        if self._stays and self._drawn:
            self._write("\n")
        else:
            self._erase()

    def print(self, message: str | Text) -> None:
        """Write a line that stays, in place of the progress."""
        self._erase()
        self._write(printable(message) if isinstance(message, str) else self._styled(message), "\n")

    def _draw(self, fraction: float, text: str) -> None:
        room = self._console.width - 1
        line = Text(text)
        if (cells := min(_BAR_CELLS, room - _LONGEST_TEXT_CELLS)) > 0:
            bar = ProgressBar(total=1, completed=fraction, width=cells, complete_style="cyan", finished_style="cyan")
            drawn = Text().join(_as_lines(bar, self._console))
            drawn.align("left", cells + 1)  # without colours, rich draws only the completed part
            line = drawn + line
        line.truncate(room)  # a line that wrapped could not be drawn over
        if line.plain != self._drawn:
            stale, self._drawn = len(self._drawn) - len(line), line.plain
            self._write("\r", self._styled(line), " " * stale)

    def _erase(self) -> None:
        if self._drawn:
            self._write("\r", " " * len(self._drawn), "\r")
            self._drawn = ""

    def _styled(self, text: Text) -> str:
        with self._console.capture() as capture:
            self._console.print(text, end="")
        return capture.get()

    def _write(self, *pieces: str) -> None:
        with contextlib.suppress(OSError):  # training continues if the reader has closed the pipe
            print(*pieces, sep="", end="", file=self._console.file, flush=True)


class ProgressLine(_ProgressWriter):
    """Follows a run. A search gets a live table in a terminal, and elsewhere a line for each trial that ends."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()
        self._printed_at = -math.inf
        self._printed_epoch: int | None = None
        self._table: Live | None = None
        self._ended: set[str] | None = None

    def show(self, run: Json) -> None:
        is_search, live = bool(run["spec"].get("search")), run["status"] in LIVE
        has_table = is_search and self._redraws and self._console.file.isatty()
        self._stays = not is_search
        if is_search and not has_table:
            self._print_endings(run)
        for warning in run["warnings"]:
            if warning not in self._warned:
                self._warned.add(warning)
                self.print(Text.assemble(("warning: ", "yellow"), printable(warning)))
        if has_table:
            self._show_table(run)
        elif self._redraws and (live or run["progress"]["batches_total"]):
            self._draw(_fraction(run), describe(run))
        elif live:
            self._print_if_due(run)
        else:
            self._erase()

    def _print_if_due(self, run: Json) -> None:
        progress = run["progress"]
        epoch = progress["epoch"] if progress["batches_done"] else None
        waited = time.monotonic() - self._printed_at
        if waited >= _PLAIN_EVERY_SECONDS or (epoch != self._printed_epoch and waited >= 1):
            self._printed_at, self._printed_epoch = time.monotonic(), epoch
            self.print(describe(run).strip())

    def _print_endings(self, run: Json) -> None:
        ended = {trial["id"]: trial for trial in run["trials"] if trial["status"] in _ENDED}
        for trial in (trial for id, trial in ended.items() if self._ended is not None and id not in self._ended):
            self.print(_ending_line(run, trial))
        self._ended = set(ended)

    def _show_table(self, run: Json) -> None:
        lines = [*trial_table(run, max(1, self._console.height - 5), live=True), Text(describe(run))]
        for line in lines:
            line.truncate(self._console.width - 1)
        if self._table is None:
            options: Json = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
            self._table = Live(console=self._console, transient=True, **options)
            self._table.start()
        self._table.update(Group(*lines), refresh=True)

    def _erase(self) -> None:
        super()._erase()
        if self._table is not None:
            self._table.stop()
            self._table = None


class TaskLine(_ProgressWriter):
    """Follows a task such as packing or uploading. Its progress is erased, and only what `print` writes stays."""

    def __init__(self) -> None:
        super().__init__()
        self._shown_at = time.monotonic()

    def show(self, text: str, done: int, total: int | None) -> None:
        now = time.monotonic()
        if now - self._shown_at < (_REDRAW_EVERY_SECONDS if self._redraws else _PLAIN_EVERY_SECONDS):
            return
        self._shown_at = now
        fraction = min(1.0, done / total) if total else 0.0
        text = one_line(f"{math.floor(100 * fraction):3}%  {text}" if total else text)
        if self._redraws:
            self._draw(fraction, text)
        else:
            self.print(text.strip())
