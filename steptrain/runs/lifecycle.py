"""A run's state, as a numbered series of transitions, and what a trial reported at each rung.

Each transition is written with create-if-absent. When two race (a pause and a finish, two resumes), exactly one
takes the next number, and the other is decided again.
"""

import contextlib
import re
from typing import Any, Literal, Self

from pydantic import Field

from steptrain.errors import DamagedError, SteptrainError, UnavailableError
from steptrain.runs.records import Record, RunFolder, timestamp
from steptrain.runs.scores import ClassScore
from steptrain.spec import Spec
from steptrain.store import Store

# "restarting" is the moment between a resume and the next generation, while the last step commits.
State = Literal["running", "restarting", "paused", "cancelled", "completed", "failed"]


class Failure(Record):
    code: str
    message: str
    traceback: str | None = None

    @classmethod
    def of(cls, error: SteptrainError) -> Self:
        return cls(code=error.code, message=error.message)


class Best(Record):
    metric: str
    value: float
    epoch: int


class Result(Record):
    total_epochs: int
    final_loss: float | None
    accuracy: float | None
    weights_sha256: str
    stopped_early: bool
    best: Best | None
    metrics: dict[str, dict[str, Any]]
    per_class: list[ClassScore] | None = None
    confusion_matrix: list[list[int]] | None = None
    best_trial: str | None = None


class Leg(Record):
    """What a search asks of one generation of a trial."""

    rung: int
    length: int | None
    """Where to stop and report, in the unit of the spec's length. None is the run's end."""
    metric: str
    final: bool = False
    """The trial has won, so it is to be evaluated at its last checkpoint."""
    search_generation: int
    compute_seconds: float | None = None
    """The trial's share of the search's limit, with what it has used before."""


class Transition(Record):
    number: int
    at: str = Field(default_factory=timestamp)
    state: State
    generation: int
    spec: Spec
    inherited: list[str] = []
    """The checkpoints of older generations that this one builds on. Their later commits do not count."""
    anchor: str | None = None
    """The checkpoint that `spec` cannot reproduce, because other settings led to it. It is never pruned."""
    earlier_spec: Spec | None = None
    """The spec under which the newest inherited checkpoint was trained, if it is not `spec`."""
    leg: Leg | None = None
    next_spec: Spec | None = None
    cause: str | None = None
    error: Failure | None = None
    result: Result | None = None
    shared_fault: bool | None = None
    """True if `error` would fail every trial of a search, although its code does not say so."""

    def then(self, state: State, **changes: object) -> "Transition":
        cleared = dict.fromkeys(("next_spec", "cause", "error", "result", "shared_fault"))
        following = {"number": self.number + 1, "at": timestamp(), "state": state}
        return self.model_copy(update=cleared | following | changes)


def first_transition(spec: Spec, inherited: list[str]) -> Transition:
    base = inherited[0] if inherited else None
    return Transition(number=1, state="running", generation=1, spec=spec, inherited=inherited, anchor=base)


def current(run: RunFolder) -> Transition | None:
    """The newest transition, or None once the run is deleted."""
    if not (listed := run.listed("transitions")):
        return None
    name, newest = listed.popitem()
    try:
        return run.read_listed(Transition, newest)
    except DamagedError as error:
        if (before := read(run, int(name) - 1)) is None:
            raise
        return _in_place_of_damage(run, before, error)


def has_successor(run: RunFolder, transition: Transition) -> bool:
    """One read, which Azure bills at a tenth of the listing in `current`. It does not notice a deletion."""
    return run.store.read(run.key(name_of(transition.number + 1))) is not None


def name_of(number: int) -> str:
    return f"transitions/{number:08}"


def read(run: RunFolder, number: int) -> Transition | None:
    return run.read(Transition, name_of(number))


def is_stored(run: RunFolder, transition: Transition) -> bool:
    """False for a transition that stands in for a lost one."""
    return run.read_intact(Transition, name_of(transition.number)) is not None


def checked(run: RunFolder, posted: Spec, at_work: int | None = None) -> Transition | None:
    """Like `current`, but it also notices a newest transition that is missing. That costs a listing.

    Without it, a run whose pause or end was lost would look as if it should be training. `at_work` is a generation
    whose step has just reported that it is in force, which saves the listing.
    """
    try:
        transition = current(run)
    except DamagedError as error:
        if run.names("transitions") != [f"{1:08}"]:
            raise
        return _in_place_of_first(run, posted, error)
    if transition is not None and transition.state == "running" and transition.generation == at_work:
        return transition
    # An announcement is removed only once a later transition has been written.
    written = min(_announcements(run), default=0)
    if written > (transition.number if transition else 0):
        transition = current(run)  # it may have been written just now
    if transition is None and not _announcements(run):  # deleted meanwhile
        return None
    if (lost := written - (transition.number if transition else 0)) <= 0:
        return transition
    missing = DamagedError(f"{run.key(name_of(written))} is missing")
    if lost > 1:
        raise DamagedError(f"{missing.message}, and so is the record before it. Restore the store from a copy")
    return _in_place_of_damage(run, transition, missing) if transition else _in_place_of_first(run, posted, missing)


def _in_place_of_damage(run: RunFolder, before: Transition, error: DamagedError) -> Transition:
    """Stand in for a damaged transition. A failed run costs nothing, and can be resumed or forked."""
    if before.state != "restarting":
        return before.then("failed", error=_resumable(error))
    # The lost one began a generation, whose checkpoints count.
    inherited = [*before.inherited, *_written_by(run, before.generation)]
    begun = {"generation": before.generation + 1, "inherited": inherited, "spec": before.next_spec}
    return before.then("failed", error=_resumable(error), **begun)


def _in_place_of_first(run: RunFolder, posted: Spec, error: DamagedError) -> Transition:
    """Stand in for a run's first transition. A fork's copies are of generation 0, and it starts from the furthest."""
    copies = sorted(_written_by(run, 0), key=lambda name: [*map(int, re.findall(r"\d+", name[:-9]))], reverse=True)
    return first_transition(posted, copies).model_copy(update={"state": "failed", "error": _resumable(error)})


def _resumable(error: DamagedError) -> Failure:
    return Failure(code=error.code, message=f"{error.message}. The run's checkpoints stand: resume it")


def _written_by(run: RunFolder, generation: int) -> list[str]:
    return [name for name in run.names("checkpoints") if name.startswith(f"g{generation}-")]


def append(run: RunFolder, transition: Transition) -> bool:
    """Write a transition. False if another transition took that number first."""
    name = name_of(transition.number)
    if transition.leg is not None:  # a trial is not listed
        return run.create(name, transition)
    # Before the transition, so that no crash can hide a change from the list of runs.
    earlier = [number for number in _announcements(run) if number < transition.number]
    if not earlier and transition.number > 1:  # alone, the new one would say that its transition is lost
        earlier = [transition.number - 1]
        run.store.write(f"{run.announcements}{earlier[0]}", b"")
    run.store.write(f"{run.announcements}{transition.number}", b"")
    if not run.create(name, transition):
        return False
    with contextlib.suppress(UnavailableError):
        for number in earlier:
            run.store.delete(f"{run.announcements}{number}")
    return True


def _announcements(run: RunFolder) -> list[int]:
    names = (entry.key.rpartition("/")[2] for entry in run.store.entries(run.announcements))
    return [int(name) for name in names if name.isdecimal()]


def announced(store: Store) -> dict[str, int]:
    """Return an upper bound on each run's transition number, by nonce, from one listing."""
    numbers: dict[str, int] = {}
    for entry in store.entries("changes/"):
        nonce, _, number = entry.key.removeprefix("changes/").partition("/")
        if number.isdecimal():
            numbers[nonce] = max(int(number), numbers.get(nonce, 0))
    return numbers


def end(run: RunFolder, generation: int, state: State, **details: object) -> Transition | None:
    """End the generation if it is still running, and return the newest transition."""
    while (transition := current(run)) and transition.state == "running" and transition.generation == generation:
        append(run, transition.then(state, **details))
    return transition


class RungReport(Record):
    metric: float | None = None
    """None if it is not finite, or the trial failed."""
    validation: dict[str, float | None] = {}
    batches: int = 0
    error: Failure | None = None


def write_rung(run: RunFolder, rung: int, report: RungReport) -> None:
    """The first report wins, so that a search always repeats its decision."""
    run.write_once(f"rungs/{rung:02}", report)


def read_rung(run: RunFolder, rung: int) -> RungReport | None:
    """A damaged report counts as missing. The trial then reports again, from its checkpoint at that rung."""
    return run.read_intact(RungReport, f"rungs/{rung:02}")
