"""Progress: one line redrawn in a terminal or notebook, and a line now and then anywhere else."""

import contextlib
import math
import sys
import time
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from steptrain.client.connection import Json
from steptrain.client.display.tables import ENDED, ending_line, trial_table
from steptrain.client.display.text import duration, number, one_line, printable

_LIVE = ("pending", "running")
_BAR_CELLS = 24
_PLAIN_EVERY_SECONDS = 10
_REDRAW_EVERY_SECONDS = 0.1


def describe(run: Json) -> str:
    """Such as "42%  step 1  epoch 3/5  loss 0.0712  35s left"."""
    progress, epochs = run["progress"], run["spec"]["epochs"]
    live = run["status"] in _LIVE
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
    """Redraws with a bare carriage return, the one control that terminals and notebooks both obey."""

    def __init__(self) -> None:
        # A notebook shows stderr as an error, on red.
        notebook = "ipykernel" in type(sys.stdout).__module__ or "google.colab" in sys.modules
        self._console = Console(stderr=not notebook, force_jupyter=False, highlight=False, soft_wrap=True)
        self._redraws = notebook or (self._console.file.isatty() and not self._console.is_dumb_terminal)
        self._drawn = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        if self._drawn:
            self._write("\n")

    def _draw(self, fraction: float, words: str) -> None:
        room = self._console.width - 1
        cells = max(0, min(_BAR_CELLS, room - 56))  # by the longest words, so that the bar keeps its size
        done = math.floor(cells * fraction)
        full, empty = "#-" if self._console.options.ascii_only else "━─"
        line = Text.assemble((full * done, "cyan"), (empty * (cells - done), "dim"), " " * bool(cells), words)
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
        with contextlib.suppress(OSError):  # training goes on when nobody reads its progress any more
            print(*pieces, sep="", end="", file=self._console.file, flush=True)


class ProgressLine(_Line):
    """Follows a run."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()
        self._printed_at = -math.inf
        self._printed_epoch: int | None = None

    def show(self, run: Json) -> None:
        self._warn(run)
        live = run["status"] in _LIVE
        if not self._redraws:
            if live:
                self._print_if_due(run)
        elif live or run["progress"]["batches_total"]:
            self._draw(_fraction(run), describe(run))
        else:
            self._erase()

    def _warn(self, run: Json) -> None:
        for warning in run["warnings"]:
            if warning not in self._warned:
                self._warned.add(warning)
                self._erase()
                self._write(self._styled(Text("warning: ", "yellow")), printable(warning), "\n")

    def _print_if_due(self, run: Json) -> None:
        progress = run["progress"]
        epoch = progress["epoch"] if progress["batches_done"] else None
        waited = time.monotonic() - self._printed_at
        if waited >= _PLAIN_EVERY_SECONDS or (epoch != self._printed_epoch and waited >= 1):
            self._printed_at, self._printed_epoch = time.monotonic(), epoch
            self._write(describe(run).strip(), "\n")


class TrialsDisplay(ProgressLine):
    """Follows a search: with a live table in a terminal, and elsewhere with a line for each trial that ends."""

    def __init__(self) -> None:
        super().__init__()
        self._live: Live | None = None
        self._ended: set[str] | None = None

    def __exit__(self, *exception: object) -> None:
        self._erase()

    def show(self, run: Json) -> None:
        if self._redraws and self._console.file.isatty():
            self._warn(run)
            self._show_table(run)
            return
        ended = {trial["id"]: trial for trial in run["trials"] if trial["status"] in ENDED}
        for trial in (trial for id, trial in ended.items() if self._ended is not None and id not in self._ended):
            self._erase()
            self._write(ending_line(run, trial), "\n")
        self._ended = set(ended)
        super().show(run)

    def _show_table(self, run: Json) -> None:
        lines = [*trial_table(run, max(1, self._console.height - 5), live=True), Text(describe(run))]
        for line in lines:
            line.truncate(self._console.width - 1)
        if self._live is None:
            options: Json = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
            self._live = Live(console=self._console, transient=True, **options)
            self._live.start()
        self._live.update(Group(*lines), refresh=True)

    def _erase(self) -> None:
        super()._erase()
        if self._live is not None:
            self._live.stop()
            self._live = None


class TaskLine(_Line):
    """Follows the work before a run, such as packing and uploading. Each task ends in one line that stays."""

    def __init__(self) -> None:
        super().__init__()
        self._shown_at = time.monotonic()

    def __exit__(self, *_exception: object) -> None:
        self._erase()

    def show(self, words: str, done: int, total: int | None) -> None:
        now = time.monotonic()
        if now - self._shown_at < (_REDRAW_EVERY_SECONDS if self._redraws else _PLAIN_EVERY_SECONDS):
            return
        self._shown_at = now
        fraction = min(1.0, done / total) if total else 0.0
        words = one_line(f"{math.floor(100 * fraction):3}%  {words}" if total else words)
        if self._redraws:
            self._draw(fraction, words)
        else:
            self._write(words.strip(), "\n")

    def say(self, message: str) -> None:
        self._erase()
        self._write(printable(message), "\n")
