"""The board: a search's state between two waves, how it is stored, and the decisions that lead to the next.

The next board follows from the spec, this board and the wave's reports alone, so neither timing nor a crash can
change it.
"""

import contextlib
import functools
import math
from collections.abc import Mapping
from typing import Any, Literal

from steptrain.errors import DamagedError, NotFoundError
from steptrain.runs.lifecycle import RungReport
from steptrain.runs.records import Record, RunFolder
from steptrain.search.searchers import Bracket, brackets_of, places, propose
from steptrain.spec import Spec
from steptrain.spec.space import Space

_MAX_ERROR = 500


class Trial(Record):
    number: int
    point: list[float]
    hyperparameters: dict[str, Any]
    bracket: int
    state: Literal["running", "stopped", "completed", "failed"] = "running"
    metrics: list[float | None] = []
    """One for each rung that it has reached or failed at."""
    batches: int = 0
    compute_seconds: float = 0.0
    error: str | None = None

    @property
    def metric(self) -> float | None:
        return self.metrics[-1] if self.metrics else None


class Board(Record):
    wave: int = 0
    trials: list[Trial] = []
    """By number, from 1."""
    ended: list[int] = []
    """The trials that the last wave ended."""
    dropped: list[int] = []
    """The trials that it pushed out of the best `search.keep_best`."""

    @property
    def running(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.state == "running"]

    @property
    def is_decided(self) -> bool:
        return bool(self.trials) and not self.running


def ranked(spec: Spec, trials: list[Trial]) -> list[Trial]:
    """Sort trials, best first. Ties go to the longer trial, and then to the earlier."""
    return sorted(trials, key=lambda trial: (_loss(spec, trial.metric), -trial.batches, trial.number))


def next_board(spec: Spec, board: Board, reports: Mapping[int, RungReport], spent: Mapping[int, float]) -> Board:
    """Decide a wave. `reports` and `spent` seconds cover every running trial, by number."""
    brackets, trials = brackets_of(spec), list(board.trials)
    for number, report in reports.items():
        trials[number - 1] = _with_report(trials[number - 1], report, spent[number])
    for number in reports:
        trial = trials[number - 1]
        state = _verdict(spec, brackets[trial.bracket], trial, trials, reports)
        trials[number - 1] = trial.model_copy(update={"state": state})
    ended = sorted(number for number in reports if trials[number - 1].state != "running")
    new, dropped = _new_trials(spec, brackets, trials), _dropped(spec, trials, ended)
    return Board(wave=board.wave + 1, trials=trials + new, ended=ended, dropped=dropped)


def _loss(spec: Spec, metric: float | None) -> float:
    return math.inf if metric is None else spec.searching.sign * metric


def _with_report(trial: Trial, report: RungReport, seconds: float) -> Trial:
    error = report.error and report.error.message.partition("\n")[0][:_MAX_ERROR]
    reached = {"metrics": [*trial.metrics, report.metric], "batches": report.batches}
    return trial.model_copy(update=reached | {"compute_seconds": round(seconds, 3), "error": error})


def _verdict(spec: Spec, bracket: Bracket, trial: Trial, trials: list[Trial], wave: Mapping[int, RungReport]) -> str:
    """Decide a trial's state, with the whole wave's results counted. New results win ties with older ones."""
    if wave[trial.number].error is not None:
        return "failed"
    if len(trial.metrics) == len(bracket.rungs):
        return "completed"
    rung, own = len(trial.metrics) - 1, _loss(spec, trial.metric)
    entries = [other for other in trials if other.bracket == trial.bracket and len(other.metrics) > rung]

    def is_ahead(other: Trial) -> bool:
        loss, as_new = _loss(spec, other.metrics[rung]), other.number in wave and len(other.metrics) == rung + 1
        return loss < own or (loss == own and as_new and other.number < trial.number)

    passes = own < math.inf and sum(map(is_ahead, entries)) < places(len(entries), spec.searching.divisor)
    return "running" if passes else "stopped"


def _new_trials(spec: Spec, brackets: list[Bracket], trials: list[Trial]) -> list[Trial]:
    """Propose new trials. Each one that has ended frees a slot in its bracket."""
    slots: list[int] = []
    for index, bracket in enumerate(brackets):
        states = [trial.state for trial in trials if trial.bracket == index]
        slots += [index] * min(bracket.concurrent - states.count("running"), bracket.trials - len(states))
    space, numbers = Space(spec.searching.space), range(len(trials) + 1, len(trials) + len(slots) + 1)
    points = propose(spec, space, numbers, [(trial.point, _loss(spec, trial.metric)) for trial in trials])
    return [
        Trial(number=number, point=point, hyperparameters=space.values(point), bracket=slot)
        for number, point, slot in zip(numbers, points, slots, strict=True)
    ]


def _dropped(spec: Spec, trials: list[Trial], ended: list[int]) -> list[int]:
    if (keep := spec.searching.keep_best) is None:
        return []
    order = [trial.number for trial in ranked(spec, trials) if trial.state != "running"]
    held = {*ended, *[number for number in order if number not in ended][:keep]}
    return [number for number in order[keep:] if number in held]


def newest_board(search: RunFolder) -> Board:
    """Read the newest intact board. After a damaged one, the trials' reports lead to the same decisions again."""
    while True:
        with contextlib.suppress(NotFoundError):  # a newer board has replaced the one that was listed
            for name in reversed(search.names("boards")):
                with contextlib.suppress(DamagedError):
                    return _read_board(search, name)
            return Board()


def save_board(search: RunFolder, board: Board) -> None:
    """Store a board, and keep the last two. In a race the first wins: they differ at most in their seconds."""
    search.write_once(f"boards/{board.wave:08}", board)
    for old in search.names("boards"):
        if old < f"{board.wave - 1:08}":
            search.store.delete(search.key(f"boards/{old}"))


@functools.lru_cache(maxsize=8)
def _read_board(search: RunFolder, name: str) -> Board:
    if (board := search.read(Board, f"boards/{name}")) is None:
        raise NotFoundError(f"board {name} is gone")
    return board
