"""A search's trials as runs in the store. Every change here can be repeated, and made by two callers at once."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from steptrain.errors import ConflictError, InputError
from steptrain.runs import catalog, checkpoints, continuation, heartbeat, lifecycle
from steptrain.runs.catalog import RunRecord
from steptrain.runs.lifecycle import Failure, Leg, State, Transition
from steptrain.runs.records import RunFolder, sha256, timestamp
from steptrain.search.board import Board, Trial, newest_board, ranked
from steptrain.spec import Spec
from steptrain.spec.trials import trial_spec
from steptrain.steps import generations, limits
from steptrain.store import Store
from steptrain.uploads.holds import STORE_THREADS

# These say nothing of a trial's hyperparameters, and every other trial would meet them too.
_COMMON_FAULTS = {
    "unknown_metric",
    "unsupported",
    "bad_setting",
    "bad_data",
    "forbidden",
    "damaged",
    "newer_format",
    "queue_timeout",
}
_COMMON_EXCEPTIONS = ("ModuleNotFoundError in set-up", "ImportError in set-up", "SyntaxError in set-up")


def trial_id(search_id: str, number: int) -> str:
    return f"{search_id}-t{number}"


def is_final_failure(failed: Transition) -> bool:
    """Whether it counts against the trial. Otherwise it fails the search, and a resume tries the trial again."""
    if failed.leg is None or failed.leg.final or failed.error is None:
        return False
    return failed.error.code not in _COMMON_FAULTS and not failed.error.message.startswith(_COMMON_EXCEPTIONS)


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
        """Derived, so that a search finds all that it has begun without a list of it."""
        return RunFolder(self.store, sha256(f"{self.search.nonce}/{self.number}".encode())[:24])

    def spent_seconds(self) -> float:
        beat = heartbeat.read(self.folder)
        transition = None if beat else lifecycle.current(self.folder)
        return limits.spent_seconds(checkpoints.newest_manifest(self.folder, transition) if transition else None, beat)

    def begin(self, spec: Spec, trial: Trial, leg: Leg) -> Transition | None:
        """Have the trial train for this leg, and return the generation that does. None if there is no need."""
        while True:
            # In this order. A step reports before it ends its generation, and a later one takes our number.
            transition = lifecycle.current(self.folder)
            if not leg.final and lifecycle.read_rung(self.folder, leg.rung) is not None:
                return None
            if transition is None:
                self._create(spec, trial, leg)
            elif (
                transition.state == "running"
                and transition.leg
                and (transition.leg.rung, transition.leg.final) == (leg.rung, leg.final)
            ):
                return transition
            elif (transition.leg and transition.leg.final and (transition.state == "completed" or not leg.final)) or (
                transition.state == "failed" and is_final_failure(transition)
            ):
                return None
            elif transition.state == "running":  # so that its step, if it has one, stops pruning before we list
                lifecycle.append(self.folder, transition.then("paused", cause="rung"))
            else:
                inherited = checkpoints.counted_ids(self.folder, transition)
                moved = continuation.moved_like(transition.spec, spec)  # the search may have been resumed elsewhere
                following = transition.then(
                    "running", generation=transition.generation + 1, inherited=inherited, leg=leg, spec=moved
                )
                lifecycle.append(self.folder, following)

    def halt(self, state: State) -> None:
        """Pause or cancel it with its search. One that waits at a rung is paused already."""
        open_states = {"running"} if state == "paused" else {"running", "paused"}
        while (transition := lifecycle.current(self.folder)) and transition.state in open_states:
            lifecycle.append(self.folder, transition.then(state, cause="pause" if state == "paused" else "cancel"))

    def complete(self, rung: int) -> None:
        """End it where it stands, with the validation metrics of that rung as its result."""
        while (transition := lifecycle.current(self.folder)) and transition.state in {"running", "paused"}:
            report, newest = (
                lifecycle.read_rung(self.folder, rung),
                checkpoints.newest_manifest(self.folder, transition),
            )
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
        record = catalog.find(self.store, self.id)
        if record is not None and record.nonce == self.folder.nonce:
            catalog.release(self.store, self.id)
        self.folder.clear()

    def _create(self, spec: Spec, trial: Trial, leg: Leg) -> None:
        try:
            first = lifecycle.first_transition(trial_spec(spec, self.number, trial.hyperparameters), [])
        except InputError as error:
            failure = Failure(code=error.code, message=f"these values do not go together. {error.message}")
            first = lifecycle.first_transition(trial_spec(spec, self.number, {}), [])
            first = first.model_copy(update={"state": "failed", "error": failure})
        self._publish(first.spec)
        lifecycle.append(self.folder, first.model_copy(update={"leg": leg}))

    def _publish(self, spec: Spec) -> None:
        search, nonce = self.search, self.folder.nonce
        record = RunRecord(
            id=self.id,
            nonce=nonce,
            created_at=timestamp(),
            owner=search.owner,
            parent=None,
            spec=spec,
            search=search.id,
        )
        if not catalog.publish(self.store, record) and catalog.get(self.store, self.id).nonce != nonce:
            raise ConflictError(f"the search needs the id {self.id} for a trial. Delete that run, then resume")


def open_trials(store: Store, search: RunRecord, board: Board | None = None) -> list[TrialRun]:
    """Those that may be at work: the present wave, or else the winner."""
    board = board or newest_board(RunFolder(store, search.nonce))
    trials = board.running or ranked(search.spec, board.trials)[:1]
    return [TrialRun(store, search, trial.number) for trial in trials]


def settle_trials(store: Store, search: RunRecord, board: Board | None = None) -> None:
    """Halt the trials of a search that is not running, and take back those begun since it was deleted."""
    folder = RunFolder(store, search.nonce)
    transition, record = lifecycle.current(folder), catalog.find(store, search.id)
    if transition is None and (record is None or record.nonce != search.nonce):
        for trial in open_trials(store, search, board):
            trial.remove()
        folder.clear()
    elif transition is not None and transition.state not in {"running", "completed"}:
        for trial in open_trials(store, search, board):
            trial.halt("cancelled" if transition.state == "cancelled" else "paused")


def wait_for_steps(store: Store, search: RunRecord) -> None:
    for trial in open_trials(store, search):
        heartbeat.wait_for_step(trial.folder)


def all_trials(store: Store, search: RunRecord) -> list[TrialRun]:
    return [TrialRun(store, search, trial.number) for trial in newest_board(RunFolder(store, search.nonce)).trials]


def remove_trials(trials: list[TrialRun]) -> None:
    with ThreadPoolExecutor(STORE_THREADS) as pool:
        list(pool.map(TrialRun.remove, trials))


def refuse_for_a_trial(record: RunRecord, verb: str) -> None:
    if record.search is not None:
        remedy = "Fork it to train on" if verb == "extended" else "Do that to the search, or fork the trial"
        raise ConflictError(f"run {record.id} cannot be {verb}: it is a trial of the search {record.search}. {remedy}")


def winner_of(store: Store, record: RunRecord) -> RunRecord | None:
    """The run whose checkpoints and metrics stand for this one's: itself, or a completed search's winner."""
    if record.spec.search is None:
        return record
    transition = lifecycle.current(RunFolder(store, record.nonce))
    return (
        catalog.get(store, transition.result.best_trial)
        if transition and transition.result and transition.result.best_trial
        else None
    )


def no_winner(store: Store, search: RunRecord) -> ConflictError:
    best = ranked(search.spec, newest_board(RunFolder(store, search.nonce)).trials)[:1]
    hint = f" The best so far is {trial_id(search.id, best[0].number)}" if best and best[0].metric is not None else ""
    return ConflictError(f"the search {search.id} has no winner until it is completed. Name one of its trials.{hint}")
