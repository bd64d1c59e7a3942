"""A run's records as the HTTP API shows them."""

from typing import Literal

from steptrain.errors import DamagedError
from steptrain.runs import budget, checkpoints, heartbeat, logs
from steptrain.runs.catalog import Parent, RunRecord
from steptrain.runs.checkpoints import Books, Kind, Manifest, Standing
from steptrain.runs.heartbeat import Heartbeat
from steptrain.runs.journal import Row
from steptrain.runs.lifecycle import Failure, Result, Transition
from steptrain.runs.records import Record, RunFolder
from steptrain.settings import Settings
from steptrain.spec import Spec

Status = Literal["pending", "running", "paused", "completed", "failed", "cancelled"]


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


def run_view(settings: Settings, record: RunRecord, now: Transition) -> RunView:
    run = RunFolder(settings.store, record.nonce)
    beat = heartbeat.read(run)
    newest = checkpoints.newest_manifest(run, now)
    spec = now.next_spec or now.spec
    warnings = [*(spec.determined.notes if spec.determined else []), *logs.warnings(run)]
    if record.search is not None and now.result is not None and not (now.leg and now.leg.final):
        warnings.append("This is measured on the validation data. Only a search's winner sees the test data.")
    if now.cause == "compute_limit" and record.search is None:
        warnings.append(budget.exhausted_message(spec, settings))
    try:
        steps = newest.books.steps.rows(run) if newest else []
    except DamagedError as error:
        steps, warnings = [], [*warnings, f"The list of steps cannot be shown: {error}."]
    return RunView(
        id=record.id,
        name=spec.run_name,
        status=_status(now, beat),
        spec=spec,
        error=now.error,
        warnings=warnings,
        progress=_progress(now, newest, beat),
        steps=steps,
        created_at=record.created_at,
        owner=record.owner,
        parent=record.parent,
        search=record.search,
        result=now.result,
    )


def unreadable_view(record: RunRecord, error: Failure) -> RunView:
    """For the list, where one run's damage must not hide the others."""
    known = record.model_dump(exclude={"nonce"})
    return RunView(**known, name=record.spec.run_name, status="failed", error=error)


def _status(now: Transition, beat: Heartbeat | None) -> Status:
    if now.state == "restarting":
        return "pending"
    if now.state == "running" and (beat is None or beat.generation != now.generation):
        return "pending"
    return now.state


def _progress(now: Transition, newest: Manifest | None, beat: Heartbeat | None) -> Progress:
    standing, books = (newest.standing, newest.books) if newest else (Standing(), Books())
    step, seconds_left = len(books.steps), None
    live = beat is not None and beat.alive and beat.generation == now.generation and now.state == "running"
    if live and beat is not None and beat.standing.batches_total and beat.standing.position >= standing.position:
        standing, step, seconds_left = beat.standing, beat.step, beat.seconds_left
    return Progress(
        epoch=standing.epoch,
        batches_done=standing.position.batch,
        batches_total=standing.batches_total,
        step=step,
        loss=standing.loss,
        seconds_left=seconds_left,
        compute_seconds=round(budget.spent_seconds(newest, beat), 3),
    )


def metric_rows(run: RunFolder, now: Transition) -> list[Row]:
    newest = checkpoints.newest_manifest(run, now)
    return newest.books.metrics.rows(run) if newest else []


def checkpoint_views(run: RunFolder, now: Transition) -> list[CheckpointView]:
    """One for each position: where attempts committed the same weights twice, the later one."""
    kept = (manifest for manifest in checkpoints.manifests(run, now) if not manifest.emptied)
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
