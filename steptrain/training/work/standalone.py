"""The activities outside any run, for orchestrators of users' own: all of the work, or an error."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from steptrain.errors import InputError, UnavailableError
from steptrain.runs.checkpoints import Digest
from steptrain.spec import Spec
from steptrain.spec.changes import check_continuable
from steptrain.steps import payloads
from steptrain.steps.attempt import StepContext
from steptrain.steps.payloads import MAX_PRINTED, State, StepResult, TrainRequest, TrainResult
from steptrain.training import state
from steptrain.training.conditions import outside_a_run
from steptrain.training.failures import judge
from steptrain.training.loop import Loop
from steptrain.training.runtime import Runtime
from steptrain.training.work import evaluation
from steptrain.uploads.chunks import hold

Result = TypeVar("Result", bound=StepResult)


def train(runtime: Runtime, request: TrainRequest) -> TrainResult:
    context = runtime.step
    model, training = load_states(context, request.model_state, request.optimizer_state)
    spec = request.spec or (outside_a_run(model.spec) if model else Spec())
    if model is not None:
        check_continuable(model.spec, spec)
    if spec.batches is not None:
        raise InputError("spec.batches: outside a run, the length is num_epochs. Leave it out", field="spec.batches")
    if request.spec is not None and spec.resources.processes > 1:
        field = "spec.resources.workers"
        raise InputError(f"{field}: outside a run, one worker does it all. Use POST /api/runs", field=field)
    spec = spec.model_copy(update={"batch_size": request.batch_size or spec.batch_size})
    _hold_uploads(context, spec)
    loop = Loop(runtime, spec, model, training)
    del model, training

    last_epoch = loop.cursor.epoch + (request.num_epochs or 0)
    if spec.schedule and spec.schedule.has_fixed_length and last_epoch > spec.epochs:
        raise InputError(
            f"num_epochs: this call would reach epoch {last_epoch}, and the {spec.schedule.name} schedule ends "
            f"after {spec.epochs}. Set the spec's epochs to the total",
            field="num_epochs",
        )
    with contextlib.closing(loop):
        while loop.cursor.epoch < last_epoch:
            _check_time(context, "Ask for fewer epochs in each call")
            loop.advance()

    capture, standing = loop.capture(), loop.metrics.standing()
    weights_sha256 = capture.weights_sha256(context.settings.store)
    described = store_states(context, capture, spec)
    return TrainResult(
        status="done",
        model_state=described[0],
        optimizer_state=described[1],
        final_loss=standing.final_loss,
        weights_sha256=weights_sha256,
        progress=payloads.StepProgress.of(standing),
    )


def evaluate(runtime: Runtime, request: payloads.EvaluateRequest) -> payloads.EvaluateResult:
    context = runtime.step
    model = state.SavedModel.decode(request.model_state.fetch(context.settings.store, "model_state"))
    _hold_uploads(context, model.spec)
    scoring = evaluation.Evaluation.restored(runtime, outside_a_run(model.spec), model)
    while not scoring.finished:
        _check_time(context, "Start a run instead, whose evaluation is cut into steps")
        scoring.advance()
    return scoring.result()


def load_states(
    context: StepContext, model: State | None, optimizer: State | None
) -> tuple[state.SavedModel | None, state.SavedTraining | None]:
    store = context.settings.store
    return (
        state.SavedModel.decode(model.fetch(store, "model_state")) if model else None,
        state.SavedTraining.decode(optimizer.fetch(store, "optimizer_state")) if optimizer else None,
    )


def store_states(context: StepContext, capture: state.Capture, spec: Spec) -> list[State]:
    digests = [(data, Digest.of(data)) for data in capture.to_bytes()]
    described = payloads.describe_states([(data, digest, f"states/{digest.sha256}") for data, digest in digests], spec)
    for each, (data, _) in zip(described, digests, strict=True):
        if each.key is not None:
            context.tick()
            context.settings.store.write(each.key, data)
    return described


def _hold_uploads(context: StepContext, spec: Spec) -> None:
    """No run refers to them, so only this keeps them from garbage collection."""
    if references := spec.uploads().values():
        hold(context.settings.store, references)


def tick(context: StepContext) -> None:
    """Report progress, and stop if the process has been told to."""
    context.tick()
    if context.interruption:
        raise UnavailableError(f"the step process was told to stop ({context.interruption})")


def _check_time(context: StepContext, remedy: str) -> None:
    tick(context)
    if context.seconds_left <= 0:
        raise InputError(f"the work does not fit within functionTimeout. {remedy}")


def without_a_log(context: StepContext, kind: type[Result], work: Callable[[], Result]) -> Result:
    """The work's result or its failure, with the end of what the code has printed."""
    mask = context.settings.mask
    try:
        result = work()
    except (Exception, SystemExit) as error:
        result = kind.model_validate(judge(error, None, mask)[0].to_json())
    return result.model_copy(update={"printed": mask(context.output.drain())[-MAX_PRINTED:]})
