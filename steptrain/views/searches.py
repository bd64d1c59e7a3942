"""A search as the HTTP API shows it: a run object with its trials."""

from typing import Any, Literal

from steptrain.runs import heartbeat
from steptrain.runs.catalog import RunRecord
from steptrain.runs.records import Record, RunFolder
from steptrain.search import boards
from steptrain.search.board import Trial
from steptrain.search.trial_runs import TrialRun, trial_id
from steptrain.store import Store
from steptrain.views.runs import Progress, RunView, Status


class TrialView(Record):
    id: str
    number: int
    status: Status | Literal["stopped"]
    hyperparameters: dict[str, Any]
    batches: int
    metric: float | None
    error: str | None


class SearchProgress(Progress):
    trials_done: int
    trials_total: int


class SearchView(RunView):
    progress: SearchProgress
    trials: list[TrialView]


def search_view(store: Store, record: RunRecord, run: RunView) -> SearchView:
    assert run.spec.search is not None
    board = boards.newest(RunFolder(store, record.nonce))
    beats = {trial.number: heartbeat.read(TrialRun(store, record, trial.number).folder) for trial in board.running}

    def shown(trial: Trial) -> TrialView:
        beat = beats.get(trial.number)
        waiting: Status = "paused" if run.status == "failed" else "pending" if run.status == "running" else run.status
        return TrialView(
            id=trial_id(record.id, trial.number),
            number=trial.number,
            status=trial.state if trial.state != "running" or (beat and beat.alive) else waiting,
            hyperparameters=trial.hyperparameters,
            batches=max(trial.batches, beat.standing.position.batch if beat else 0),
            metric=trial.metric,
            error=trial.error,
        )

    trials = [shown(trial) for trial in board.trials]
    seconds = {trial.number: trial.compute_seconds for trial in board.trials}
    seconds |= {number: beat.compute_seconds for number, beat in beats.items() if beat}
    progress = SearchProgress(
        epoch=run.result.total_epochs if run.result else 0,
        batches_done=sum(trial.batches for trial in trials),
        step=board.wave,
        loss=run.result.final_loss if run.result else None,
        compute_seconds=round(max(run.progress.compute_seconds, sum(seconds.values())), 3),
        trials_done=len(trials) - len(beats),
        trials_total=run.spec.search.trial_count,
    )
    return SearchView(**dict(run) | {"progress": progress}, trials=trials)
