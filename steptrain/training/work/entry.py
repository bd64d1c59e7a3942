"""The entry point of every executor: one activity's request in, its result out. It never raises."""

import contextlib

import torch

from steptrain.errors import UnavailableError
from steptrain.runs.lifecycle import Failure
from steptrain.steps import generations
from steptrain.steps.attempt import Attempt, StepContext
from steptrain.steps.payloads import (
    NEEDS_NEW_PROCESS,
    EstimateRequest,
    EvaluateRequest,
    RunRef,
    StepResult,
    TrainRequest,
    VerifyRequest,
    WorkRequest,
)
from steptrain.training import failures
from steptrain.training.recipes import imports
from steptrain.training.work import estimate, evaluation, follower, standalone, verification
from steptrain.training.work.step import Step
from steptrain.training.work.warm import Warm
from steptrain.training.workers import WorkerLostError

_REPEATED_AT_ONCE = (failures.NO_DETERMINISTIC_KERNEL, NEEDS_NEW_PROCESS)


def is_reusable(warm: Warm, result: StepResult) -> bool:
    """Call it after `execute`. True if this process is fit for more work."""
    context, code = warm.runtime.step, result.error and result.error.code
    # After an error on a GPU, the process's CUDA context may be unusable.
    gpu_failed = code is not None and torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    if context.spoilt or context.interruption or gpu_failed or code == NEEDS_NEW_PROCESS:
        return False
    return warm.is_live or imports.forget()


def execute(context: StepContext, request: WorkRequest, warm: Warm) -> StepResult:
    """In a process group, every worker calls this with the same request of a run, and gets the same result.

    Whoever has no further work for the process calls `warm.drop` afterwards.
    """
    result = _execute(context, request, warm)
    if result.error is not None and result.error.code == failures.NO_DETERMINISTIC_KERNEL:
        context.missing_kernel = result.error.message.splitlines()[0]
        result = _execute(context, request, warm)  # from the newest checkpoint, with such kernels allowed
    return result


def _execute(context: StepContext, request: WorkRequest, warm: Warm) -> StepResult:
    warm.runtime.begin(context, in_run=getattr(request, "run", None) is not None)
    team, result = warm.runtime.team, None
    try:
        if team.rank == 0:
            result = _lead(warm, request)
        else:
            follower.follow(warm, request)
        if result is None or team.size > 1:
            result = team.share_result(result, request.result_type)
    except WorkerLostError as error:
        context.spoilt = True
        result = result or failures.judge(error, None, context.settings.mask)[0]
    finally:
        if not (warm.is_live and result is not None and _has_sequel(request, result)):
            warm.drop()
    return result


def _has_sequel(request: WorkRequest, result: StepResult) -> bool:
    return result.status == "continue" or (result.status == "done" and isinstance(request, TrainRequest))


def _lead(warm: Warm, request: WorkRequest) -> StepResult:
    runtime = warm.runtime
    if isinstance(request, EstimateRequest):  # this and the next have a process of their own
        return estimate.dry_run(runtime, request)
    if isinstance(request, VerifyRequest):
        return verification.rehearse(runtime, request)
    try:
        if request.run is not None:
            return _in_run(warm, request.run, request)
        warm.start_clean()
        if isinstance(request, TrainRequest):
            return standalone.train(runtime, request)
        return standalone.evaluate(runtime, request)
    except (Exception, SystemExit) as error:
        return failures.judge(error, None, runtime.step.settings.mask)[0]


def _in_run(warm: Warm, ref: RunRef, request: TrainRequest | EvaluateRequest) -> StepResult:
    context, team = warm.runtime.step, warm.runtime.team
    run, transition = context.open_run(ref)
    if transition is None or not generations.is_wanted(transition, ref):
        return generations.last_result(transition, ref)
    result: StepResult
    evaluating = isinstance(request, EvaluateRequest)
    with Attempt(context, ref.id, run, transition, "evaluation" if evaluating else "step") as attempt:
        if not attempt.in_force:
            return generations.last_result(attempt.current, ref)
        try:
            if isinstance(request, EvaluateRequest):
                result = evaluation.evaluate_run(warm, attempt, request)
            else:
                assert request.target is not None
                result = Step(warm, attempt, request.target).run()
            team.finish()
        except (Exception, SystemExit) as error:
            with contextlib.suppress(failures.FailedElsewhere, WorkerLostError):
                team.finish()  # now, so that the log gets what the others have printed
            result, text = failures.judge(error, request.raised_at, context.settings.mask)
            if result.error is None or result.error.code not in _REPEATED_AT_ONCE:
                attempt.fail(text, result.error.message if result.error else text)
            if result.status == "failed":
                with contextlib.suppress(UnavailableError):  # then it is read from the orchestration later
                    attempt.end("failed", error=result.error, shared_fault=bool(result.shared_fault))
                return result
    if not attempt.in_force:
        return generations.last_result(attempt.current, ref)
    if context.interruption and result.status == "continue":
        message = f"the step process was told to stop ({context.interruption})"
        return StepResult(status="retry", error=Failure(code="interrupted", message=message))
    return result
