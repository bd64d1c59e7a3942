"""The activities outside any run, for orchestrators of users' own: all of the work, or an error."""

import contextlib

from steptrain.errors import InputError, UnavailableError
from steptrain.runs.checkpoints import Digest
from steptrain.spec import Spec
from steptrain.spec.changes import check_continuable
from steptrain.steps.context import StepContext
from steptrain.steps.payloads import (
    EvaluateRequest,
    EvaluateResult,
    StepProgress,
    TrainRequest,
    TrainResult,
    describe_states,
)
from steptrain.training import state
from steptrain.training.conditions import outside_a_run
from steptrain.training.failures import blaming
from steptrain.training.work import evaluation
from steptrain.uploads.holds import hold


def train(job: StepContext, open_recipe: state.OpenRecipe, request: TrainRequest) -> TrainResult:
    store = job.settings.store
    model, optimizer = None, None
    if request.model_state is not None:
        model = state.SavedModel.decode(request.model_state.fetch(store, "model_state"))
    if request.optimizer_state is not None:
        optimizer = request.optimizer_state.fetch(store, "optimizer_state")
    spec = request.spec or (outside_a_run(model.spec) if model else Spec())
    if model is not None:
        check_continuable(model.spec, spec)
    if spec.batches is not None:
        raise InputError("spec.batches: outside a run, the length is num_epochs. Leave it out", field="spec.batches")
    if request.spec is not None and spec.resources.processes > 1:
        field = "spec.resources.workers"
        raise InputError(f"{field}: outside a run, one worker does it all. Use POST /api/runs", field=field)
    spec = spec.model_copy(update={"batch_size": request.batch_size or spec.batch_size})
    _hold_uploads(job, spec)
    loop, conditions = state.restore_loop(open_recipe, spec, model, optimizer)

    last_epoch = loop.cursor.epoch + (request.num_epochs or 0)
    if spec.schedule and spec.schedule.has_fixed_length and last_epoch > spec.epochs:
        raise InputError(
            f"num_epochs: this call would reach epoch {last_epoch}, and the {spec.schedule.name} schedule ends "
            f"after {spec.epochs}. Set the spec's epochs to the total",
            field="num_epochs",
        )
    with contextlib.closing(loop):
        while loop.cursor.epoch < last_epoch:
            _carry_on(job, "Ask for fewer epochs in each call")
            with blaming(loop.cursor.next_place):
                loop.advance()

    snapshot, standing = state.snapshot(loop, conditions), loop.standing()
    digests = [(data, Digest.of(data)) for data in (snapshot.model, snapshot.optimizer)]
    described = describe_states(
        [(data, digest, f"states/{digest.sha256}") for data, digest in digests],
        spec,
    )
    for each, (data, _) in zip(described, digests, strict=True):
        if each.key is not None:
            job.tick()
            store.write(each.key, data)
    return TrainResult(
        status="done",
        model_state=described[0],
        optimizer_state=described[1],
        final_loss=standing.final_loss,
        weights_sha256=snapshot.weights_sha256,
        progress=StepProgress.of(standing),
    )


def evaluate(job: StepContext, open_recipe: state.OpenRecipe, request: EvaluateRequest) -> EvaluateResult:
    model = state.SavedModel.decode(request.model_state.fetch(job.settings.store, "model_state"))
    _hold_uploads(job, model.spec)
    scoring = evaluation.Evaluation(open_recipe, outside_a_run(model.spec), model)
    while not scoring.finished:
        _carry_on(job, "Start a run instead, whose evaluation is cut into steps")
        scoring.advance()
    return scoring.result()


def _hold_uploads(job: StepContext, spec: Spec) -> None:
    """No run refers to them, so only this keeps them from garbage collection."""
    if references := spec.uploads().values():
        hold(job.settings.store, references)


def _carry_on(job: StepContext, remedy: str) -> None:
    job.tick()
    if job.interruption:
        raise UnavailableError(f"the step process was told to stop ({job.interruption})")
    if job.seconds_left <= 0:
        raise InputError(f"the work does not fit within functionTimeout. {remedy}")
