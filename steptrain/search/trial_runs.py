"""A search's trials as runs in the store. Every change here can be repeated, and made by two callers at once."""

from dataclasses import dataclass

from steptrain.errors import ConflictError, InputError
from steptrain.runs import catalog, checkpoints, heartbeat, lifecycle
from steptrain.runs.catalog import RunRecord, trial_id
from steptrain.runs.lifecycle import Failure, Leg, State, Transition
from steptrain.runs.records import RunFolder
from steptrain.search.blame import blame_for
from steptrain.search.board import Board, Trial, newest_board, ranked
from steptrain.spec import Spec
from steptrain.spec.changes import trial_spec
from steptrain.steps import generations, limits
from steptrain.store import Store


@dataclass(frozen=True)
class TrialRun:
    store: Store
    search: RunRecord
    number: int

    @property
    def id(self) -> str:
        return trial_id(self.search.id, self.number)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.store, catalog.trial_nonce(self.search, self.number))

    def spent_seconds(self) -> float:
        beat = heartbeat.read(self.folder)
        transition = None if beat else lifecycle.current(self.folder)
        return limits.spent_seconds(checkpoints.newest_manifest(self.folder, transition) if transition else None, beat)

    def begin(self, spec: Spec, trial: Trial, leg: Leg) -> Transition | None:
        """Have the trial train for this leg, and return the transition that starts it, or None if it is done."""
        while True:
            # In this order. A step reports before it ends its generation, and a later one takes our number.
            transition = lifecycle.current(self.folder)
            if not leg.final and lifecycle.read_rung(self.folder, leg.rung) is not None:
                return None
            if transition is None:
                self._create(spec, trial, leg)
                continue
            state, last = transition.state, transition.leg
            if state == "running" and last and (last.rung, last.final) == (leg.rung, leg.final):
                return transition
            has_won = last and last.final and (state == "completed" or not leg.final)
            if has_won or (state == "failed" and blame_for(transition) == "trial"):
                return None
            if state == "running":  # so that its step, if it has one, stops pruning before we list
                following = transition.then("paused", cause="rung")
            else:
                inherited, generation = checkpoints.counted_ids(self.folder, transition), transition.generation + 1
                moved = generations.moved_like(transition.spec, spec)  # the search may have been resumed elsewhere
                following = transition.then("running", generation=generation, inherited=inherited, leg=leg, spec=moved)
            lifecycle.append(self.folder, following)

    def halt(self, state: State) -> None:
        """Pause or cancel it with its search. One that waits at a rung is paused already."""
        open_states = {"running"} if state == "paused" else {"running", "paused"}
        while (transition := lifecycle.current(self.folder)) and transition.state in open_states:
            lifecycle.append(self.folder, transition.then(state, cause="pause" if state == "paused" else "cancel"))

    def complete(self, rung: int) -> None:
        """Complete the trial at its last checkpoint, with the validation metrics of that rung as its result."""
        while (transition := lifecycle.current(self.folder)) and transition.state in {"running", "paused"}:
            report = lifecycle.read_rung(self.folder, rung)
            newest = checkpoints.newest_manifest(self.folder, transition)
            if report is None or newest is None or (transition.leg and transition.leg.final):
                return
            result = generations.result_of(transition.spec, newest, {"validation": report.validation})
            lifecycle.append(self.folder, transition.then("completed", result=result))

    def drop_checkpoints(self) -> None:
        transition = lifecycle.current(self.folder)
        if transition is None or (newest := checkpoints.newest_manifest(self.folder, transition)) is None:
            return
        for name in checkpoints.stored_ids(self.folder):
            if name != newest.id:
                checkpoints.delete(self.folder, name)
        checkpoints.empty(self.folder, newest)

    def remove(self) -> None:
        if catalog.owns_id(self.folder, self.id):
            catalog.release(self.store, self.id)
        self.folder.clear()

    def _create(self, spec: Spec, trial: Trial, leg: Leg) -> None:
        try:
            first = lifecycle.first_transition(trial_spec(spec, self.number, trial.hyperparameters), [])
        except InputError as error:
            failure = Failure(code=error.code, message=f"these values do not go together. {error.message}")
            first = lifecycle.first_transition(trial_spec(spec, self.number, {}), [])
            first = first.model_copy(update={"state": "failed", "error": failure})
        search, nonce = self.search, self.folder.nonce
        record = RunRecord(id=self.id, nonce=nonce, owner=search.owner, spec=first.spec, search=search.id)
        if not catalog.publish(self.store, record) and catalog.get(self.store, self.id).nonce != nonce:
            raise ConflictError(f"the search needs the id {self.id} for a trial. Delete that run, then resume")
        lifecycle.append(self.folder, first.model_copy(update={"leg": leg}))


def open_trials(store: Store, search: RunRecord, board: Board | None = None) -> list[TrialRun]:
    """List the trials that may be running: the current wave, or else the winner."""
    board = board or newest_board(RunFolder(store, search.nonce))
    trials = board.running or ranked(search.spec, board.trials)[:1]
    return [TrialRun(store, search, trial.number) for trial in trials]


def working_folders(store: Store, record: RunRecord) -> list[RunFolder]:
    """List the folders in which steps may be running: a run's own, or those of a search's open trials."""
    if record.spec.search is None:
        return [RunFolder(store, record.nonce)]
    return [trial.folder for trial in open_trials(store, record)]


def settle_trials(store: Store, search: RunRecord, board: Board | None = None) -> None:
    """Halt the trials of a search that is not running, and remove those begun since it was deleted."""
    folder = RunFolder(store, search.nonce)
    transition = lifecycle.current(folder)
    if transition is None and not catalog.owns_id(folder, search.id):
        for trial in open_trials(store, search, board):
            trial.remove()
        folder.clear()
    elif transition is not None and transition.state not in {"running", "completed"}:
        for trial in open_trials(store, search, board):
            trial.halt("cancelled" if transition.state == "cancelled" else "paused")


def all_trials(store: Store, search: RunRecord) -> list[TrialRun]:
    trials = [TrialRun(store, search, trial.number) for trial in newest_board(RunFolder(store, search.nonce)).trials]
    # A board that is lost has begun more.
    while search.spec.search and (later := TrialRun(store, search, len(trials) + 1)).folder.names("transitions"):
        trials.append(later)
    return trials


def winner_of(store: Store, record: RunRecord, *, required: bool = True) -> RunRecord:
    """Return a completed search's winner, or a plain run itself. An unfinished search raises if `required`."""
    folder = RunFolder(store, record.nonce)
    transition = lifecycle.current(folder) if record.spec.search else None
    if transition and transition.result and transition.result.best_trial:
        # By number, since a repair may have given the search another id.
        return catalog.get(store, trial_id(record.id, int(transition.result.best_trial.rpartition("-t")[2])))
    if record.spec.search is None or not required:
        return record
    best = ranked(record.spec, newest_board(folder).trials)[:1]
    hint = f" The best so far is {trial_id(record.id, best[0].number)}" if best and best[0].metric is not None else ""
    raise ConflictError(f"the search {record.id} has no winner until it is completed. Name one of its trials.{hint}")
