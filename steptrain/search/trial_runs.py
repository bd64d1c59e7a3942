"""A search's trials as runs in the store. Every change here can be repeated, and made by two callers at once."""

from dataclasses import dataclass

from steptrain.errors import ConflictError, InputError
from steptrain.runs import budget, catalog, checkpoints, continuation, heartbeat, lifecycle, rungs
from steptrain.runs.catalog import RunRecord
from steptrain.runs.lifecycle import Failure, Leg, State, Transition
from steptrain.runs.records import RunFolder, sha256, timestamp
from steptrain.search.board import Trial
from steptrain.spec import Spec
from steptrain.spec.trials import trial_spec
from steptrain.steps import outcome
from steptrain.store import Store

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
        now = None if beat else lifecycle.current(self.folder)
        return budget.spent_seconds(checkpoints.newest_manifest(self.folder, now) if now else None, beat)

    def begin(self, spec: Spec, trial: Trial, leg: Leg) -> Transition | None:
        """Have the trial train for this leg, and return the generation that does. None if there is no need."""
        while True:
            # In this order. A step reports before it ends its generation, and a later one takes our number.
            now = lifecycle.current(self.folder)
            if not leg.final and rungs.read(self.folder, leg.rung) is not None:
                return None
            if now is None:
                self._create(spec, trial, leg)
            elif now.state == "running" and now.leg and (now.leg.rung, now.leg.final) == (leg.rung, leg.final):
                return now
            elif (now.leg and now.leg.final and (now.state == "completed" or not leg.final)) or (
                now.state == "failed" and is_final_failure(now)
            ):
                return None
            elif now.state == "running":  # so that its step, if it has one, stops pruning before we list
                lifecycle.append(self.folder, now.then("paused", cause="rung"))
            else:
                inherited = checkpoints.counted_ids(self.folder, now)
                moved = continuation.moved_like(now.spec, spec)  # the search may have been resumed elsewhere
                following = now.then("running", generation=now.generation + 1, inherited=inherited, leg=leg, spec=moved)
                lifecycle.append(self.folder, following)

    def halt(self, state: State) -> None:
        """Pause or cancel it with its search. One that waits at a rung is paused already."""
        open_states = {"running"} if state == "paused" else {"running", "paused"}
        while (now := lifecycle.current(self.folder)) and now.state in open_states:
            lifecycle.append(self.folder, now.then(state, cause="pause" if state == "paused" else "cancel"))

    def complete(self, rung: int) -> None:
        """End it where it stands, with the validation metrics of that rung as its result."""
        while (now := lifecycle.current(self.folder)) and now.state in {"running", "paused"}:
            report, newest = rungs.read(self.folder, rung), checkpoints.newest_manifest(self.folder, now)
            if report is None or newest is None or (now.leg and now.leg.final):
                return
            result = outcome.result_of(now.spec, newest, {"validation": report.validation})
            lifecycle.append(self.folder, now.then("completed", result=result))

    def drop_checkpoints(self) -> None:
        now = lifecycle.current(self.folder)
        if now is None or (newest := checkpoints.newest_manifest(self.folder, now)) is None:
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
