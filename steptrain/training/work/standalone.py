"""The activities outside any run: training and evaluation for users' own orchestrators, and the dry run.

None is cut into steps, so each does all of its work or gives an error.
"""

import contextlib
import gc
import math
import statistics
from collections.abc import Callable

import torch

from steptrain.errors import InputError, UnavailableError
from steptrain.runs.checkpoints import Digest
from steptrain.spec import Spec
from steptrain.spec.changes import check_continuable
from steptrain.steps import limits, payloads
from steptrain.steps.attempt import StepContext
from steptrain.steps.payloads import EstimateRequest, EstimateResult, TrainRequest, TrainResult
from steptrain.system.machine import peak_memory_bytes, usable_memory_bytes
from steptrain.training import state
from steptrain.training.conditions import outside_a_run
from steptrain.training.cursor import Scoring
from steptrain.training.failures import blaming, judge
from steptrain.training.learner.learner import Learner
from steptrain.training.loop import Loop
from steptrain.training.runtime import Runtime
from steptrain.training.work import evaluation
from steptrain.uploads.chunks import hold

# The first batches also load data, allocate memory and compile.
_WARM_UP_BATCHES = 2
_TRAINING_SECONDS = 3.0
_TRAINING_BATCHES = 200
_SCORING_BATCHES = 4
_CROWDED_MEMORY = 0.8
# These keep the result well inside a message.
_MAX_WARNINGS = 8
_MAX_WARNING = 1000
_MAX_PRINTED = 2000


def train(runtime: Runtime, request: TrainRequest) -> TrainResult:
    context, store = runtime.step, runtime.step.settings.store
    model, training = None, None
    if request.model_state is not None:
        model = state.SavedModel.decode(request.model_state.fetch(store, "model_state"))
    if request.optimizer_state is not None:
        training = state.SavedTraining.decode(request.optimizer_state.fetch(store, "optimizer_state"))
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
    weights_sha256 = capture.weights_sha256()
    digests = [(data, Digest.of(data)) for data in capture.to_bytes()]
    described = payloads.describe_states([(data, digest, f"states/{digest.sha256}") for data, digest in digests], spec)
    for each, (data, _) in zip(described, digests, strict=True):
        if each.key is not None:
            context.tick()
            store.write(each.key, data)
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
    scoring = evaluation.Evaluation(runtime, outside_a_run(model.spec), model)
    while not scoring.finished:
        _check_time(context, "Start a run instead, whose evaluation is cut into steps")
        scoring.advance()
    return scoring.result()


def _hold_uploads(context: StepContext, spec: Spec) -> None:
    """No run refers to them, so only this keeps them from garbage collection."""
    if references := spec.uploads().values():
        hold(context.settings.store, references)


def _tick(context: StepContext) -> None:
    context.tick()
    if context.interruption:
        raise UnavailableError(f"the step process was told to stop ({context.interruption})")


def _check_time(context: StepContext, remedy: str) -> None:
    _tick(context)
    if context.seconds_left <= 0:
        raise InputError(f"the work does not fit within functionTimeout. {remedy}")


def dry_run(runtime: Runtime, request: EstimateRequest) -> EstimateResult:
    """Time a few batches of everything that a run does, and scale that up. Nothing is stored.

    Failures are returned too, with what the code has printed, since a dry run has no log.
    """
    mask = runtime.step.settings.mask
    try:
        result = _estimate(runtime, request)
    except (Exception, SystemExit) as error:
        result = EstimateResult.model_validate(judge(error, None, mask)[0].to_json())
    return result.model_copy(update={"printed": mask(runtime.step.printed())[-_MAX_PRINTED:]})


def _estimate(runtime: Runtime, request: EstimateRequest) -> EstimateResult:
    context = runtime.step
    spec = outside_a_run(request.read_spec(context.settings.store))
    limits.check_ceiling(spec, context.settings)
    loop = Loop(runtime, spec)
    start_seconds, batches = context.waited_seconds + context.elapsed_seconds, loop.learner.total_batches
    epochs = math.ceil(batches / loop.learner.batches_per_epoch)
    with contextlib.closing(loop):
        timings = _train(context, loop)
    batch_seconds = statistics.fmean(timings[_WARM_UP_BATCHES:] or timings[-1:])
    scoring = {name: _score(context, loop.learner, name) for name in loop.learner.splits if name != "train"}

    began = context.clock()
    capture = loop.capture()
    capture.weights_sha256()  # a commit computes it too
    model, optimizer = capture.to_bytes()
    checkpoint_seconds = context.clock() - began
    warnings, conditions = loop.learner.context.warnings, loop.learner.context.conditions
    on_gpu = loop.learner.device.type == "cuda"
    del loop, capture
    gc.collect()  # a step never holds two models
    context.tick()
    began = context.clock()
    Loop(runtime, spec, state.SavedModel.decode(model), state.SavedTraining.decode(optimizer))
    restore_seconds = context.clock() - began

    start_seconds += max(0, sum(timings) - len(timings) * batch_seconds)
    training_seconds = batches * batch_seconds + epochs * scoring.get("validation", 0)
    steps, periodic = _count_checkpoints(spec, batches, epochs, training_seconds)
    # Each step but the first restores a checkpoint, and so does the evaluation.
    handover_seconds = steps * (checkpoint_seconds + restore_seconds) + periodic * checkpoint_seconds
    evaluation_seconds = scoring.get("test", scoring.get("validation", 0))
    total_seconds = start_seconds + training_seconds + handover_seconds + evaluation_seconds
    peak_bytes = peak_memory_bytes()
    warnings = [*_concerns(context, spec, total_seconds, peak_bytes), *warnings]
    found = payloads.Estimate(
        total_seconds=round(total_seconds, 3),
        peak_memory_bytes=peak_bytes,
        peak_gpu_memory_bytes=torch.cuda.max_memory_reserved() if on_gpu else None,
        checkpoint_bytes=len(model) + len(optimizer),
        batches=batches,
        steps=steps,
        batch_seconds=round(batch_seconds, 6),
        batches_tried=len(timings),
        device=str(conditions["device"]),
        threads=int(conditions["threads"]),
        warnings=[context.settings.mask(warning)[:_MAX_WARNING] for warning in warnings[:_MAX_WARNINGS]],
    )
    return EstimateResult(status="done", estimate=found)


def _train(context: StepContext, loop: Loop) -> list[float]:
    """The seconds that each training batch took."""
    timings: list[float] = []
    deadline = math.inf
    while not loop.finished and len(timings) < _TRAINING_BATCHES and context.clock() < deadline:
        training = not loop.cursor.validating
        seconds = _timed(context, loop.advance)
        if training:
            timings.append(seconds)
        if context.seconds_left <= 4 * seconds:
            break
        if len(timings) > _WARM_UP_BATCHES:
            deadline = min(deadline, context.clock() + _TRAINING_SECONDS - seconds)
    return timings


def _score(context: StepContext, learner: Learner, split: str) -> float:
    """The seconds that all of a split would take."""
    samples, scoring, rates = learner.splits[split], Scoring(), list[float]()

    def advance() -> None:
        nonlocal scoring
        with blaming(f"{split} batch {scoring.batches + 1}"):
            scoring = learner.score_batch(samples, scoring)

    deadline = context.clock() + min(_TRAINING_SECONDS, context.seconds_left / 4)
    while scoring.samples < len(samples) and len(rates) < _SCORING_BATCHES:
        before = scoring.samples
        rates.append(_timed(context, advance) / (scoring.samples - before))
        if context.clock() >= deadline:
            break
    return statistics.median_low(rates) * len(samples)


def _timed(context: StepContext, work: Callable[[], None]) -> float:
    _tick(context)
    began = context.clock()
    work()
    return context.clock() - began


def _count_checkpoints(spec: Spec, batches: int, epochs: int, seconds: float) -> tuple[int, float]:
    """The steps and the periodic checkpoints of a run that trains for this long."""
    steps = max(
        1,
        math.ceil(epochs / (spec.step.epochs or math.inf)),
        math.ceil(batches / (spec.step.batches or math.inf)),
        min(batches, math.ceil(seconds / (spec.step.seconds or math.inf))),
    )
    policy = spec.checkpoint
    periodic = max(seconds // (policy.every_seconds or math.inf), batches // (policy.every_batches or math.inf))
    return steps, min(batches, periodic)


def _concerns(context: StepContext, spec: Spec, total_seconds: float, peak_bytes: int) -> list[str]:
    concerns = []
    if spec.resources.is_remote:
        concerns.append(f"The figures are this host's, and the run will train on {spec.resources.executor}.")
    if (workers := spec.resources.processes) > 1:
        concerns.append(f"The figures are for one worker with the whole batch, and the run will have {workers}.")
    if total_seconds > (limit := limits.limit_seconds(spec, context.settings)):
        concerns.append(f"The run would reach its compute limit of {limit / 3600:g} hours before its end.")
    if peak_bytes > _CROWDED_MEMORY * (usable := usable_memory_bytes()):
        concerns.append(f"The run needs most of the host's {usable / 1e9:,.1f} GB of memory. Set micro_batch_size.")
    return concerns
