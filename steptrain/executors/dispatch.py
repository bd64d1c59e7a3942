"""What the activities do: hand a validated request to an executor, and return the result as JSON."""

import contextlib
import time
from typing import Any

from steptrain.errors import SteptrainError, UnavailableError
from steptrain.executors.local.pool import ProcessExecutor, StepDiedError
from steptrain.executors.remote import supervision
from steptrain.runs import checkpoints, features, heartbeat, lifecycle, logs
from steptrain.runs.lifecycle import Failure, Transition
from steptrain.runs.records import RunFolder
from steptrain.settings import Settings, current_settings
from steptrain.spec.schema import LimitsSpec
from steptrain.steps import generations, output
from steptrain.steps.attempt import clear_if_deleted
from steptrain.steps.payloads import (
    MAX_PRINTED,
    EstimateRequest,
    EstimateResult,
    EvaluateRequest,
    RetryRequest,
    RetryResult,
    RunRef,
    StepResult,
    TrainRequest,
)
from steptrain.tracking.reporter import reporting

# A step that follows another within this time finds that one's process warm.
_SEQUEL_SECONDS = 10

_executor = ProcessExecutor()
_just_stepped: dict[tuple[str, int], tuple[Transition, float]] = {}
"""By nonce and generation: the transition under which a step has just ended on this machine, and when."""


def warm_up() -> None:
    """Start a step process early, so that torch is imported while the host itself starts."""
    with contextlib.suppress(SteptrainError):  # the step will report it
        _executor.warm_up()


def dispatch(request: TrainRequest | EvaluateRequest) -> dict[str, Any]:
    """Run a step. In a run, errors are returned, as their type would not reach the orchestrator. Else they raise."""
    if request.run is not None:
        return _in_run(request, request.run).to_json()
    spec = request.spec if isinstance(request, TrainRequest) else None
    state = request.model_state
    project = spec.project if spec else state.project if state else None
    arithmetic = spec.resources.arithmetic if spec else state.arithmetic if state else "native"
    stall_seconds = (spec.limits if spec else LimitsSpec()).stall_seconds
    result = _executor.run(
        request, project, slots=current_settings().activity_slots, stall_seconds=stall_seconds, arithmetic=arithmetic
    )
    if result.error is not None:
        raise SteptrainError(f"{result.error.message}\n{result.error.traceback or ''}".strip())
    return result.to_json()


def _in_run(request: TrainRequest | EvaluateRequest, ref: RunRef) -> StepResult:
    began = time.monotonic()
    try:
        settings = current_settings()
        # The step process looks at the run itself. This look only spares starting one in vain.
        known, ended = _just_stepped.pop((ref.nonce, ref.generation), (None, 0.0))
        is_sequel = known is not None and began - ended < _SEQUEL_SECONDS
        transition = known if is_sequel else lifecycle.current(RunFolder(settings.store, ref.nonce))
        # Report even for an unwanted step: the step that ended the run may have been killed before it reported.
        with reporting(settings, ref.id) if transition and transition.spec.tracking else contextlib.nullcontext():
            if transition is not None and transition.spec.resources.is_remote:
                return supervision.advance(settings, request, transition)
            if transition is None or not generations.is_wanted(transition, ref):  # no need to start torch
                return generations.last_result(transition, ref)
            if transition.generation > 1 and not is_sequel:
                supervision.abandon_jobs(settings, RunFolder(settings.store, ref.nonce))
            result = _on_this_machine(settings, request, ref, transition, time.monotonic() - began)
            if result.result is None and result.error is None:
                _note_step(ref, transition)
            return result
    except SteptrainError as error:
        return StepResult.of_error(error)


def _note_step(ref: RunRef, transition: Transition) -> None:
    now = time.monotonic()
    for key, (_, ended) in _just_stepped.copy().items():
        if now - ended >= _SEQUEL_SECONDS:  # its next step went to another instance
            _just_stepped.pop(key, None)
    _just_stepped[ref.nonce, ref.generation] = transition, now


def _on_this_machine(
    settings: Settings, request: TrainRequest | EvaluateRequest, ref: RunRef, transition: Transition, waited: float
) -> StepResult:
    run, spec = RunFolder(settings.store, ref.nonce), transition.spec

    def is_wanted() -> bool:
        with contextlib.suppress(SteptrainError):  # training goes on through an outage
            current = lifecycle.current(run)
            # A trial pauses itself at a rung, and then trains one batch more for its witness.
            at_rung = current is not None and current.cause == "rung" and current.generation == ref.generation
            return at_rung or generations.is_wanted(current, ref)
        return True

    try:
        return _executor.run(
            request,
            spec.project,
            slots=settings.activity_slots,
            stall_seconds=spec.limits.stall_seconds,
            waited_seconds=waited,
            workers=spec.resources.processes,
            arithmetic=spec.resources.arithmetic,
            is_wanted=is_wanted,
        )
    except StepDiedError as error:
        lines = [logs.line("output", line) for line in output.shown_lines(settings.mask(error.printed))]
        current = lifecycle.current(run)
        wanted = generations.is_wanted(current, ref)
        if not wanted:  # so no retry will note it
            lines.append(logs.line("warning", f"An attempt was lost: {error.message}. The checkpoints stand."))
        if current is not None and lines:
            with contextlib.suppress(UnavailableError):
                logs.write(run, lines)
        clear_if_deleted(run, ref.id)
        return StepResult.of_error(error) if wanted else generations.last_result(current, ref)


def dry_run(request: EstimateRequest) -> dict[str, Any]:
    """Estimate a spec in a new process, so that the peak memory is this spec's alone. Errors are returned."""
    try:
        settings = current_settings()
        spec = request.read_spec(settings.store)
        result = _executor.run(
            request,
            spec.project,
            slots=settings.activity_slots,
            stall_seconds=spec.limits.stall_seconds,
            fresh=True,
            arithmetic=spec.resources.arithmetic,
        )
    except StepDiedError as error:
        printed = settings.mask(error.printed)[-MAX_PRINTED:]
        result = EstimateResult(status="failed", error=Failure.of(error), printed=printed)
    except SteptrainError as error:
        result = StepResult(status="failed", error=Failure.of(error))
    return result.to_json()


def note_retry(request: RetryRequest) -> dict[str, Any]:
    """Log a failed attempt, and return the committed position, which an attempt that died could not report."""
    run = RunFolder(current_settings().store, request.run.nonce)
    transition = lifecycle.current(run)
    if transition is None:
        return RetryResult(position=None).model_dump()
    ids = checkpoints.counted_ids(run, transition)
    if generations.is_wanted(transition, request.run):
        with contextlib.suppress(UnavailableError):  # a full disk must not hide the progress
            logs.write(run, [logs.line("warning", f"An attempt failed: {request.message}")])
            logs.write_event(run, logs.new_event("retry", request.message))
    position = list(checkpoints.parse_id(ids[0])[0]) if ids else [0, 0]
    if (beat := heartbeat.read(run)) and (key := beat.environment.get("features_key")):
        position.append(features.stored_bytes(run.store, str(key)))  # they are computed before the first batch
    return RetryResult(position=position).model_dump()
