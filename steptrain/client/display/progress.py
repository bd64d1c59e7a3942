"""Progress: one line that is redrawn in a terminal or notebook, and occasional plain lines anywhere else."""

import contextlib
import math
import sys
import time
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from steptrain.client.connection import Json
from steptrain.client.display.text import (
    ENDED,
    as_lines,
    duration,
    ending_line,
    number,
    one_line,
    printable,
    trial_table,
)

LIVE = ("pending", "running")
_BAR_CELLS = 24
_LONGEST_TEXT_CELLS = 56  # reserved, so that the bar keeps its size as the text changes
_PLAIN_EVERY_SECONDS = 10
_REDRAW_EVERY_SECONDS = 0.1


def describe(run: Json) -> str:
    """Describe a run's progress, such as "42%  step 1  epoch 3/5  loss 0.0712  35s left"."""
    progress, epochs = run["progress"], run["spec"]["epochs"]
    live = run["status"] in LIVE
    if "trials_total" in progress:
        trials = f"{progress['trials_done']:,}/{progress['trials_total']:,} trials done"
        return f"{trials}  {progress['batches_done']:,} batches  {duration(progress['compute_seconds'])} of compute"
    if not progress["batches_total"]:
        return {"pending": "waiting to start", "running": "starting"}.get(run["status"], str(run["status"]))
    parts = [
        f"{math.floor(100 * _fraction(run)):3}%",
        f"step {progress['step']}",
        f"batch {progress['batches_done']:,}/{progress['batches_total']:,}"
        if run["spec"].get("batches")
        else f"epoch {min(epochs, progress['epoch'] + live)}/{epochs}",
    ]
    if progress["loss"] is not None:
        parts.append(f"loss {number(progress['loss'])}")
    if live and _fraction(run) == 1:
        parts.append("evaluating")
    elif live and progress["seconds_left"] is not None:
        parts.append(f"{duration(progress['seconds_left'])} left")
    return "  ".join(parts)


def _fraction(run: Json) -> float:
    progress = run["progress"]
    if "trials_total" in progress:
        return float(progress["trials_done"] / progress["trials_total"])
    return min(1.0, float(progress["batches_done"] / (progress["batches_total"] or math.inf)))


class _Line:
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
            drawn = Text().join(as_lines(bar, self._console))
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


class ProgressLine(_Line):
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
        ended = {trial["id"]: trial for trial in run["trials"] if trial["status"] in ENDED}
        for trial in (trial for id, trial in ended.items() if self._ended is not None and id not in self._ended):
            self.print(ending_line(run, trial))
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


class TaskLine(_Line):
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
