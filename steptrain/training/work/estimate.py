"""A dry run: a few batches of everything that a run does, timed and scaled up. Nothing is stored."""

import contextlib
import gc
import math
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from steptrain.spec import Spec
from steptrain.steps import limits, payloads
from steptrain.steps.attempt import StepContext
from steptrain.steps.payloads import EstimateRequest, EstimateResult
from steptrain.system.machine import peak_memory_bytes, usable_memory_bytes
from steptrain.training import state
from steptrain.training.conditions import outside_a_run
from steptrain.training.cursor import Scoring
from steptrain.training.failures import blaming
from steptrain.training.frozen import ChangeDetector
from steptrain.training.learner.learner import Learner
from steptrain.training.loop import Loop
from steptrain.training.runtime import Runtime
from steptrain.training.work import standalone

# The first batches also load data, allocate memory and compile.
_WARM_UP_BATCHES = 2
_TRAINING_SECONDS = 3.0
_TRAINING_BATCHES = 200
_SCORING_BATCHES = 4
_CROWDED_MEMORY = 0.8
# These keep the result well inside a message.
_MAX_WARNINGS = 8
_MAX_WARNING = 1000


def dry_run(runtime: Runtime, request: EstimateRequest) -> EstimateResult:
    return standalone.without_a_log(runtime.step, EstimateResult, lambda: _estimate(runtime, request))


def _estimate(runtime: Runtime, request: EstimateRequest) -> EstimateResult:
    context = runtime.step
    spec = outside_a_run(request.read_spec(context.settings.store))
    limits.check_ceiling(spec, context.settings)
    loop = Loop(runtime, spec)
    loop.detector = ChangeDetector(loop.learner, None)
    start_seconds, batches = context.waited_seconds + context.elapsed_seconds, loop.learner.total_batches
    epochs = math.ceil(batches / loop.learner.batches_per_epoch)
    if loop.learner.features is not None:
        with blaming("computing the features"):
            start_seconds += loop.learner.features.rehearse()
    elif note := loop.learner.features_note:
        loop.learner.context.warn(note)
    with contextlib.closing(loop):
        timings = _train(context, loop)
    batch_seconds = statistics.fmean(timings[_WARM_UP_BATCHES:] or timings[-1:])
    scoring = {name: _score(context, loop.learner, name) for name in loop.learner.splits if name != "train"}

    warnings, conditions = loop.learner.context.warnings, loop.learner.context.conditions
    on_gpu = loop.learner.device.type == "cuda"
    checkpoint = _checkpoint(context, loop)
    del loop
    gc.collect()  # a step never holds two models
    context.tick()
    began = context.clock()
    model = state.SavedModel.decode(_handing_over(checkpoint.model))
    training = state.SavedTraining.decode(_handing_over(checkpoint.optimizer))
    Loop(runtime, spec, model, training)
    restore_seconds, checkpoint_seconds = context.clock() - began, checkpoint.seconds

    start_seconds += max(0, sum(timings) - len(timings) * batch_seconds)
    validation_seconds, test_seconds = (
        sum(seconds for name, seconds in scoring.items() if name.startswith(kind)) for kind in ("validation", "test")
    )
    training_seconds = batches * batch_seconds + epochs * validation_seconds
    steps, periodic = _count_checkpoints(spec, batches, epochs, training_seconds)
    # A local step stays warm. Each remote job but the first restores a checkpoint, and the last also evaluates.
    restores = steps - 1 if spec.resources.is_remote else 0
    handover_seconds = (steps + periodic) * checkpoint_seconds + restores * restore_seconds
    evaluation_seconds = test_seconds or validation_seconds
    total_seconds = start_seconds + training_seconds + handover_seconds + evaluation_seconds
    peak_bytes = peak_memory_bytes()
    warnings = [*_concerns(context, spec, total_seconds, peak_bytes), *warnings]
    found = payloads.Estimate(
        total_seconds=round(total_seconds, 3),
        peak_memory_bytes=peak_bytes,
        peak_gpu_memory_bytes=torch.cuda.max_memory_reserved() if on_gpu else None,
        checkpoint_bytes=checkpoint.written_bytes,
        frozen_bytes=checkpoint.frozen_bytes,
        batches=batches,
        steps=steps,
        batch_seconds=round(batch_seconds, 6),
        batches_tried=len(timings),
        device=str(conditions["device"]),
        threads=int(conditions["threads"]),
        warnings=[context.settings.mask(warning)[:_MAX_WARNING] for warning in warnings[:_MAX_WARNINGS]],
    )
    return EstimateResult(status="done", estimate=found)


class _Checkpoint(NamedTuple):
    model: list[bytes]
    optimizer: list[bytes]
    written_bytes: int
    frozen_bytes: int
    seconds: float


def _checkpoint(context: StepContext, loop: Loop) -> _Checkpoint:
    """Stage one, and train a batch beside it as a step does, which is when a step needs most memory."""
    began, store = context.clock(), context.settings.store
    capture = loop.capture()
    capture.weights_sha256(store)  # a commit computes it too
    model, optimizer = capture.to_bytes()
    seconds, ending = context.clock() - began, list(capture.frozen.stream(store)) if capture.frozen else []
    if not loop.finished and not loop.cursor.validating and context.seconds_left > context.elapsed_seconds:
        with contextlib.closing(loop):
            loop.advance()
    return _Checkpoint([model, *ending], [optimizer], len(model) + len(optimizer), sum(map(len, ending)), seconds)


def _handing_over(pieces: list[bytes]) -> Iterator[bytes]:
    """Let go of each piece as it is read, as a stream from the store does."""
    while pieces:
        yield pieces.pop(0)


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
    samples, scoring, rates = learner.fed_splits[split], Scoring(), list[float]()
    samples.open()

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
    standalone.tick(context)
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
