"""Runs, searches and checkpoints as the HTTP API shows them."""

import contextlib
import functools
import re
from typing import Any, Literal, Self

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from steptrain.control import history, verbs
from steptrain.errors import DamagedError, InputError, NewerFormatError, NotFoundError, SteptrainError
from steptrain.runs import catalog, checkpoints, exactness, heartbeat, logs
from steptrain.runs.catalog import IndexEntry, Parent, RunRecord, trial_id
from steptrain.runs.checkpoints import CHECKPOINT_ID, Digest, Kind, Manifest, Row, Standing
from steptrain.runs.exactness import Exactness
from steptrain.runs.heartbeat import Committed, Heartbeat
from steptrain.runs.lifecycle import Failure, Result, Transition
from steptrain.runs.records import Record, RunFolder
from steptrain.runs.scores import never_predicted
from steptrain.search import repeats
from steptrain.search.board import Trial, newest_board, ranked
from steptrain.search.repeats import Repeats
from steptrain.search.trial_runs import TrialRun
from steptrain.settings import Settings
from steptrain.spec import Spec
from steptrain.spec.changes import leaves, trial_changes
from steptrain.spec.monitor import TRAIN_LOSS, Ranking
from steptrain.steps import limits
from steptrain.steps.payloads import StepProgress
from steptrain.store import Store
from steptrain.uploads import frozen

Status = Literal["pending", "running", "paused", "completed", "failed", "cancelled"]


# Small, so that no request holds a whole model in memory.
PIECE_BYTES = 4 * 2**20

_TRIALS_SAMPLED = 100
_DAMAGE = "A record of the run is damaged."
_REPAIR = "`steptrain doctor --repair` rebuilds it."


class Progress(StepProgress):
    step: int = 0
    seconds_left: float | None = None
    compute_seconds: float = 0.0
    features_done: float | None = None
    """While a frozen backbone's features are computed, before training: the share that is done."""


class Headline(Record):
    metric: str
    value: float
    mode: Literal["min", "max"]

    @classmethod
    def ranked_by(cls, ranking: Ranking, metric: str, value: float) -> Self:
        if metric == TRAIN_LOSS:
            return cls(metric="training loss", value=value, mode=ranking.direction)
        name = metric if metric.startswith("val") else f"validation {metric}"
        return cls(metric=name, value=value, mode=ranking.direction)


class TrialPlace(Record):
    """What a trial's search says of it."""

    number: int
    hyperparameters: dict[str, Any]
    stopped: bool
    """The search ended it before its full length. Its own status is `completed` all the same."""
    won: bool | None
    """None until the search is decided."""


class Waiting(Record):
    """Why a run that should be training has no step at work."""

    reason: Literal["slot", "retry", "job", "unknown"]
    since: str
    message: str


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
    exactness: Exactness = Exactness()
    waiting: Waiting | None = None
    monitored: Headline | None = None
    """The best value so far of the metric that ranks its checkpoints, or a search's trials."""
    has_checkpoint: bool = False
    trial: TrialPlace | None = None
    lacks_records: SkipJsonSchema[bool] = Field(default=False, exclude=True)
    """It is shown without some damaged record. Not in the API, where a warning says which."""

    @property
    def is_damaged(self) -> bool:
        """True if it would look different once a lost record is put back."""
        unreadable = self.error is not None and self.error.code in {DamagedError.code, NewerFormatError.code}
        return unreadable or self.lacks_records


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

    @classmethod
    def of(cls, manifest: Manifest, newest: Manifest) -> Self:
        position = manifest.standing.position
        return cls(
            **manifest.model_dump(include=set(cls.model_fields)),
            epoch=manifest.standing.epoch,
            batch=position.batch,
            best=any(score.position == position for score in newest.standing.best[:1]),
            size_bytes=manifest.model_file_bytes + manifest.optimizer.size,
        )


def run_view(settings: Settings, record: RunRecord, transition: Transition) -> RunView:
    """Show a run, or a search with its trials."""
    return view_with_beat(settings, record, transition, heartbeat.read(RunFolder(settings.store, record.nonce)))


def view_with_beat(settings: Settings, record: RunRecord, transition: Transition, beat: Heartbeat | None) -> RunView:
    """`run_view`, for a caller that has read the heartbeat already."""
    run = RunFolder(settings.store, record.nonce)
    if beat and beat.committed and transition.state == "running" and transition.generation == beat.generation_at_work:
        newest, committed = None, beat.committed
    else:
        newest = checkpoints.newest_manifest(run, transition)
        committed = Committed.of(newest, exactness.read(run))
    spec = transition.next_spec or transition.spec
    steps, lost_steps = committed.steps.read(run)
    damage = [f"Of its steps, {each}" for each in lost_steps]
    if record.damage is not None:
        damage.append(f"{record.damage}. {_REPAIR}")
    if record.spec.search is None and (lost := verbs.lost_checkpoint(transition, newest, beat)):
        damage.append(f"{lost}, so its progress and metrics are shown up to an earlier one.")
    warnings = [*spec.notes, *logs.warnings(run)]
    if transition.result and (warning := never_predicted(transition.result.per_class or [])):
        warnings.append(warning)
    warnings += (f"{_DAMAGE} {each}" for each in damage)
    if record.search is not None and transition.result is not None and not (transition.leg and transition.leg.final):
        warnings.append("This is measured on the validation data. Only a search's winner sees the test data.")
    if transition.cause == "compute_limit" and record.search is None:
        warnings.append(limits.exhausted_message(spec, settings))
    progress = _progress(transition, committed, beat, limits.spent_seconds(newest, beat))
    if warning := _nothing_to_train(record, transition, progress):
        warnings.append(warning)
    view = RunView(
        **record.model_dump(exclude={"nonce", "spec"}),
        name=spec.run_name,
        status=_status(transition, beat),
        spec=spec,
        error=transition.error,
        warnings=warnings,
        progress=progress,
        steps=steps,
        result=transition.result,
        exactness=committed.exactness,
        monitored=_monitored(spec, committed.standing),
        has_checkpoint=committed.standing.position.batch > 0 and not (newest and newest.emptied),
        trial=_trial_place(settings.store, record),
        lacks_records=bool(damage),
    )
    return view if record.spec.search is None else _with_trials(settings.store, record, view)


def listed(store: Store, entry: IndexEntry) -> RunRecord | None:
    """The run that a list shows for an index entry. One from a later release is left out."""
    with contextlib.suppress(NewerFormatError):
        return catalog.listed(store, entry)
    return None


def unreadable_view(record: RunRecord, error: SteptrainError) -> RunView:
    """Show a damaged run as failed, so that it does not hide the others in a list."""
    known = record.model_dump(exclude={"nonce"})
    return RunView(**known, name=record.spec.run_name, status="failed", error=Failure.of(error))


def _status(transition: Transition, beat: Heartbeat | None) -> Status:
    has_begun = beat is not None and beat.generation == transition.generation
    if transition.state == "restarting" or (transition.state == "running" and not has_begun):
        return "pending"
    return transition.state


def _progress(transition: Transition, committed: Committed, beat: Heartbeat | None, spent_seconds: float) -> Progress:
    standing, step, seconds_left, features_done = committed.standing, len(committed.steps), None, None
    trained_under = history.spec_of_newest(transition, standing.position)
    total = history.batches_total(trained_under, transition.next_spec or transition.spec, standing)
    live = beat and beat.alive and beat.generation == transition.generation and transition.state == "running"
    if live and beat and beat.standing.batches_total and beat.standing.position >= standing.position:
        if beat.standing != standing:  # until a step has built its data, it repeats its checkpoint's figures
            standing, total = beat.standing, beat.standing.batches_total
        step, seconds_left, features_done = beat.step, beat.seconds_left, standing.features_done
    return Progress(
        **dict(StepProgress.of(standing)) | {"batches_total": total},
        step=step,
        seconds_left=seconds_left,
        compute_seconds=round(spent_seconds, 3),
        features_done=features_done,
    )


def _monitored(spec: Spec, standing: Standing) -> Headline | None:
    if not standing.best:
        return None
    return Headline.ranked_by(spec.monitored or Ranking(), standing.best[0].metric, standing.best[0].value)


def _nothing_to_train(record: RunRecord, transition: Transition, progress: Progress) -> str | None:
    """Warn of a fork that ends where it began. It is derived, so that it goes once the fork is extended."""
    if record.parent is None or progress.batches_done != checkpoints.parse_id(record.parent.checkpoint)[0].batch:
        return None
    if transition.result is None and progress.batches_done != progress.batches_total:
        return None
    return (
        f"Nothing is left to train: this fork starts at its own end, batch {progress.batches_done:,}. It keeps the "
        f"weights of {record.parent.id}, whatever settings were changed. To train on, extend it to more epochs."
    )


def _trial_place(store: Store, record: RunRecord) -> TrialPlace | None:
    with contextlib.suppress(DamagedError, NewerFormatError):
        if record.search is None or (search := catalog.find(store, record.search)) is None:
            return None
        board = newest_board(RunFolder(store, search.nonce))
        for trial in (each for each in board.trials if trial_id(search.id, each.number) == record.id):
            won = trial.metric is not None and ranked(search.spec, board.trials)[0] == trial
            return TrialPlace(
                number=trial.number,
                hyperparameters=trial.hyperparameters,
                stopped=trial.state == "stopped",
                won=won if board.is_decided else None,
            )
    return None


def metric_rows(run: RunFolder, transition: Transition) -> tuple[list[Row], list[str]]:
    """The rows that survive, and warnings of those that do not."""
    beat, newest = heartbeat.read(run), checkpoints.newest_manifest(run, transition)
    rows, warnings = newest.books.metrics.read(run) if newest else ([], [])
    if lost := verbs.lost_checkpoint(transition, newest, beat):
        warnings.append(f"The last rows are lost: {lost}.")
    return rows, warnings


def checkpoint_views(run: RunFolder, transition: Transition) -> list[CheckpointView]:
    """List one checkpoint for each position, newest first. If attempts committed it twice, the later one."""
    kept = (manifest for manifest in checkpoints.manifests(run, transition) if not manifest.emptied)
    found = sorted(kept, key=lambda manifest: (manifest.standing.position, manifest.created_at))
    by_position = {manifest.standing.position: manifest for manifest in found}
    return [CheckpointView.of(manifest, found[-1]) for manifest in reversed(by_position.values())]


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
    repeats: Repeats | None = None
    varied: dict[str, Any] = {}
    """The spec's dotted keys that the trials set, each with the winner's value, or "searched" until there is one."""


def _with_trials(store: Store, record: RunRecord, run: RunView) -> SearchView:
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
        trials_total=run.spec.searching.trial_count,
    )
    warnings = run.warnings
    if lacks_board := run.status == "completed" and not board.is_decided:
        warnings = [*warnings, f"{_DAMAGE} Its trials are shown as they stood after an earlier wave. {_REPAIR}"]
    search = run.spec.searching
    if (repeated := repeats.of(search, board.trials)) and run.status == "completed":
        warnings = [*warnings, repeats.warning(repeated)]
    leader = next(iter(ranked(run.spec, board.trials)), None)
    best = Headline.ranked_by(search, search.metric, leader.metric) if leader and leader.metric is not None else None
    own = {
        "progress": progress,
        "warnings": warnings,
        "monitored": best,
        "has_checkpoint": run.status == "completed",
        "lacks_records": run.lacks_records or lacks_board,
    }
    return SearchView(**dict(run) | own, trials=trials, repeats=repeated, varied=_varied(run, trials))


def _varied(search: RunView, trials: list[TrialView]) -> dict[str, Any]:
    def values(trial: TrialView) -> dict[str, Any]:
        return dict(leaves(trial_changes(search.spec, trial.hyperparameters))) if trial.hyperparameters else {}

    if winner := next((trial for trial in trials if search.result and trial.id == search.result.best_trial), None):
        return values(winner)
    return {key: "searched" for trial in trials[:_TRIALS_SAMPLED] for key in values(trial)}


class CheckpointDetails(CheckpointView):
    model: Digest
    optimizer: Digest


def checkpoint_details(run: RunFolder, transition: Transition, which: str) -> CheckpointDetails:
    manifest = verbs.find_checkpoint(run, transition, which)
    details = CheckpointDetails.of(manifest, checkpoints.newest_manifest(run, transition) or manifest)
    if manifest.frozen is None:
        return details
    try:
        return details.model_copy(update={"model": _model_file_digest(run, manifest.id)})
    except NotFoundError:  # pruned since it was found
        return checkpoint_details(run, transition, which)


@functools.lru_cache(maxsize=64)
def _model_file_digest(run: RunFolder, checkpoint_id: str) -> Digest:
    def digest(checkpoint: checkpoints.Checkpoint) -> Digest:
        return frozen.whole_digest(run.store, checkpoint.stream(run, "model"), checkpoint.manifest.frozen)

    try:
        found = checkpoints.load_light(run, checkpoint_id, digest)
    except DamagedError as error:
        raise DamagedError(f"checkpoint {checkpoint_id} is damaged ({error})") from None
    if found is None:
        raise NotFoundError(f"checkpoint: {checkpoint_id} is not kept any more", field="checkpoint")
    return found[1]


def model_piece(run: RunFolder, checkpoint_id: str, offset: int) -> bytes:
    """Read a piece of the model file. It takes an id, since "latest" could change from one piece to the next."""
    if not re.fullmatch(CHECKPOINT_ID, checkpoint_id):
        raise InputError("checkpoint: pieces are read by the id in a checkpoint's description", field="checkpoint")
    piece = run.store.read_range(checkpoints.payload_key(run, checkpoint_id, "model"), offset, PIECE_BYTES)
    # Pruning removes the manifest first. So one that is there after the read proves that the file was not pruned.
    manifest = run.read(Manifest, f"checkpoints/{checkpoint_id}")
    if manifest is None:
        raise NotFoundError(f"checkpoint: {checkpoint_id} is not kept any more", field="checkpoint")
    if offset >= (size := manifest.model_file_bytes):
        raise InputError(f"offset: the model file has only {size:,} bytes", field="offset")
    end, payload_end = min(offset + PIECE_BYTES, size), manifest.model.size
    if piece is None or len(piece) != max(0, min(end, payload_end) - offset):
        raise DamagedError(f"checkpoint {checkpoint_id} is damaged (its model file is not whole). Name an earlier one")
    if manifest.frozen is None or end <= payload_end:
        return piece
    start = max(offset, payload_end)
    return piece + frozen.read_range(run.store, manifest.frozen, start - payload_end, end - start)
