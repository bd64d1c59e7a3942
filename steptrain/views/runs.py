"""Runs, searches and checkpoints as the HTTP API shows them."""

import re
from typing import Any, Literal

from steptrain.control import verbs
from steptrain.errors import DamagedError, InputError, NotFoundError
from steptrain.runs import checkpoints, heartbeat, logs
from steptrain.runs.catalog import Parent, RunRecord
from steptrain.runs.checkpoints import CHECKPOINT_ID, Books, Digest, Kind, Manifest, Row, Standing
from steptrain.runs.heartbeat import Heartbeat
from steptrain.runs.lifecycle import Failure, Result, Transition
from steptrain.runs.records import Record, RunFolder
from steptrain.search.board import Trial, newest_board
from steptrain.search.trial_runs import TrialRun, trial_id
from steptrain.settings import Settings
from steptrain.spec import Spec
from steptrain.steps import limits
from steptrain.store import Store

Status = Literal["pending", "running", "paused", "completed", "failed", "cancelled"]


PIECE_BYTES = 4 * 2**20


class Progress(Record):
    epoch: int = 0
    batches_done: int = 0
    batches_total: int | None = None
    step: int = 0
    loss: float | None = None
    seconds_left: float | None = None
    compute_seconds: float = 0.0


class RunView(Record):
    id: str
    name: str
    status: Status
    spec: Spec
    error: Failure | None
    warnings: list[str] = []
    progress: Progress = Progress()
    steps: list[Row] = []
    created_at: str
    owner: str | None
    parent: Parent | None
    search: str | None = None
    result: Result | None = None


class CheckpointView(Record):
    id: str
    epoch: int
    batch: int
    kind: Kind
    cause: str | None
    note: str | None
    best: bool
    size_bytes: int
    weights_sha256: str
    created_at: str
    conditions: dict[str, str | int]


def run_view(settings: Settings, record: RunRecord, transition: Transition) -> RunView:
    run = RunFolder(settings.store, record.nonce)
    beat = heartbeat.read(run)
    newest = checkpoints.newest_manifest(run, transition)
    spec = transition.next_spec or transition.spec
    warnings = [*(spec.determined.notes if spec.determined else []), *logs.warnings(run)]
    if record.search is not None and transition.result is not None and not (transition.leg and transition.leg.final):
        warnings.append("This is measured on the validation data. Only a search's winner sees the test data.")
    if transition.cause == "compute_limit" and record.search is None:
        warnings.append(limits.exhausted_message(spec, settings))
    try:
        steps = newest.books.steps.rows(run) if newest else []
    except DamagedError as error:
        steps, warnings = [], [*warnings, f"The list of steps cannot be shown: {error}."]
    return RunView(
        id=record.id,
        name=spec.run_name,
        status=_status(transition, beat),
        spec=spec,
        error=transition.error,
        warnings=warnings,
        progress=_progress(transition, newest, beat),
        steps=steps,
        created_at=record.created_at,
        owner=record.owner,
        parent=record.parent,
        search=record.search,
        result=transition.result,
    )


def unreadable_view(record: RunRecord, error: Failure) -> RunView:
    """For the list, where one run's damage must not hide the others."""
    known = record.model_dump(exclude={"nonce"})
    return RunView(**known, name=record.spec.run_name, status="failed", error=error)


def _status(transition: Transition, beat: Heartbeat | None) -> Status:
    if transition.state == "restarting":
        return "pending"
    if transition.state == "running" and (beat is None or beat.generation != transition.generation):
        return "pending"
    return transition.state


def _progress(transition: Transition, newest: Manifest | None, beat: Heartbeat | None) -> Progress:
    standing, books = (newest.standing, newest.books) if newest else (Standing(), Books())
    step, seconds_left = len(books.steps), None
    live = (
        beat is not None and beat.alive and beat.generation == transition.generation and transition.state == "running"
    )
    if live and beat is not None and beat.standing.batches_total and beat.standing.position >= standing.position:
        standing, step, seconds_left = beat.standing, beat.step, beat.seconds_left
    return Progress(
        epoch=standing.epoch,
        batches_done=standing.position.batch,
        batches_total=standing.batches_total,
        step=step,
        loss=standing.loss,
        seconds_left=seconds_left,
        compute_seconds=round(limits.spent_seconds(newest, beat), 3),
    )


def metric_rows(run: RunFolder, transition: Transition) -> list[Row]:
    newest = checkpoints.newest_manifest(run, transition)
    return newest.books.metrics.rows(run) if newest else []


def checkpoint_views(run: RunFolder, transition: Transition) -> list[CheckpointView]:
    """One for each position: where attempts committed the same weights twice, the later one."""
    kept = (manifest for manifest in checkpoints.manifests(run, transition) if not manifest.emptied)
    found = sorted(kept, key=lambda m: (m.standing.position, m.created_at))
    best = [score.position for score in found[-1].standing.best[:1]] if found else []
    return [
        CheckpointView(
            **manifest.model_dump(include=set(CheckpointView.model_fields)),
            epoch=manifest.standing.epoch,
            batch=position.batch,
            best=position in best,
            size_bytes=manifest.model.size + manifest.optimizer.size,
        )
        for position, manifest in reversed({m.standing.position: m for m in found}.items())
    ]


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
    board = newest_board(RunFolder(store, record.nonce))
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


class CheckpointDetails(CheckpointView):
    model: Digest
    optimizer: Digest


def checkpoint_details(run: RunFolder, transition: Transition, which: str) -> CheckpointDetails:
    manifest = verbs.find_checkpoint(run, transition, which)
    best = (checkpoints.newest_manifest(run, transition) or manifest).standing.best[:1]
    return CheckpointDetails(
        **manifest.model_dump(include=set(CheckpointDetails.model_fields)),
        epoch=manifest.standing.epoch,
        batch=manifest.standing.position.batch,
        best=any(score.position == manifest.standing.position for score in best),
        size_bytes=manifest.model.size + manifest.optimizer.size,
    )


def model_piece(run: RunFolder, checkpoint_id: str, offset: int) -> bytes:
    """Only by id: "latest" could mean another checkpoint from one piece to the next."""
    if not re.fullmatch(CHECKPOINT_ID, checkpoint_id):
        raise InputError("checkpoint: pieces are read by the id in a checkpoint's description", field="checkpoint")
    piece = run.store.read_range(checkpoints.payload_key(run, checkpoint_id, "model"), offset, PIECE_BYTES)
    # Pruning removes the manifest first. So one that is there after the read vouches for the file.
    manifest = run.read(Manifest, f"checkpoints/{checkpoint_id}")
    if manifest is None:
        raise NotFoundError(f"checkpoint: {checkpoint_id} is not kept any more", field="checkpoint")
    if offset >= manifest.model.size:
        raise InputError(f"offset: the model file has only {manifest.model.size:,} bytes", field="offset")
    if piece is None or len(piece) != min(PIECE_BYTES, manifest.model.size - offset):
        raise DamagedError(f"checkpoint {checkpoint_id} is damaged (its model file is not whole). Name an earlier one")
    return piece
