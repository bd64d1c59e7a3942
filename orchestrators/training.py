"""The training orchestrator: call TrainActivity step after step, then EvaluateActivity, and retry what fails."""

import contextlib
from collections.abc import Generator
from datetime import timedelta
from typing import Any

import azure.durable_functions as df

from steptrain.steps.plan import Json, Plan

NAME = "TrainingOrchestrator"

# Every turn replays the history so far, so it is dropped after this many calls.
CALLS_PER_EXECUTION = 20
MAX_BACKOFF_SECONDS = 60

blueprint = df.Blueprint()


class GaveUpError(RuntimeError):
    """Too many attempts have failed. `code` is that of their errors, if all had the same."""

    def __init__(self, message: str, code: str | None) -> None:
        super().__init__(message)
        self.code = code


def train_run(context: df.DurableOrchestrationContext) -> Generator[Any, Any, Json | None]:
    plan = Plan.from_json(context.get_input())
    try:
        return (yield from take_steps(context, plan))
    except RuntimeError as error:
        if not plan.trial:
            raise
        # Raising would cut the trial's wave short.
        return {"status": "failed", "message": str(error)[:500], "code": getattr(error, "code", None)}


def take_steps(context: df.DurableOrchestrationContext, plan: Plan) -> Generator[Any, Any, Json | None]:
    for _ in range(CALLS_PER_EXECUTION):
        context.set_custom_status(plan.custom_status())
        try:
            if plan.trained:
                reply = yield context.call_activity("EvaluateActivity", plan.evaluate_payload())
            else:
                reply = yield context.call_activity("TrainActivity", plan.train_payload())
        except Exception as error:  # the worker died, or ran out of time
            reply = retry_reply(error)

        if reply.get("result") is not None:  # completed, or stopped by a pause or a cancel
            output: Json = reply["result"]
            return output
        if reply["status"] == "failed":
            raise RuntimeError(reply["error"]["message"])
        plan.job = reply.get("job", plan.job)
        if reply["status"] == "waiting":  # for a job on Ray or Azure ML. No function runs until the next poll
            yield sleep(context, reply["poll_seconds"])
        elif reply["status"] == "retry":
            yield from back_off(context, plan, reply)
        else:
            plan.advance(reply)
    context.continue_as_new(plan.to_json())
    return None


def back_off(context: df.DurableOrchestrationContext, plan: Plan, reply: Json) -> Generator[Any, Any, None]:
    """Wait before the next attempt, or give up. Only failures with no progress between them add up."""
    message = reply["error"]["message"][:1500]
    plan.raised_at = reply.get("raised_at") or plan.raised_at
    plan.failures += 1
    with contextlib.suppress(Exception):  # with the store down, there has been no progress either
        noted = yield context.call_activity("RetryActivity", {"run": plan.run, "message": message})
        position = [*(noted["position"] or []), plan.evaluated_batches]
        if position != plan.failed_at:
            plan.failures, plan.failed_at = 1, position
    code = reply["error"].get("code")
    plan.failure_code = code if plan.failures == 1 or code == plan.failure_code else None
    if plan.failures >= plan.max_failures:
        message = f"{plan.failures} attempts in a row failed without progress. The last: {message}"
        raise GaveUpError(message, plan.failure_code)
    context.set_custom_status(plan.custom_status(retrying=message))
    yield sleep(context, backoff_seconds(plan.failures))
    # Even after a failed evaluation: a step with nothing left to train checks the final checkpoint.
    plan.trained = False


def retry_reply(error: Exception) -> Json:
    return {"status": "retry", "error": {"message": str(error).partition("\n")[0]}}


def backoff_seconds(failures: int) -> float:
    return min(0.5 * 2.0 ** (failures - 1), MAX_BACKOFF_SECONDS)


def sleep(context: df.DurableOrchestrationContext, seconds: float) -> Any:
    return context.create_timer(context.current_utc_datetime + timedelta(seconds=seconds))


blueprint.function_name(NAME)(blueprint.orchestration_trigger(context_name="context")(train_run))
