"""The search orchestrator: ask SearchActivity for a wave of trials, train them side by side, and start over."""

from collections.abc import Generator
from typing import Any

import azure.durable_functions as df

from orchestrators import training
from steptrain.steps.plan import Json, WavePlan

NAME = "SearchOrchestrator"

# Trials have their own limit. This one is for the search's store, which gets some minutes to come back.
MIN_FAILURES = 10

blueprint = df.Blueprint()


def search(context: df.DurableOrchestrationContext) -> Generator[Any, Any, Json | None]:
    plan = WavePlan.from_json(context.get_input())
    context.set_custom_status(plan.standing)
    try:
        reply = yield context.call_activity("SearchActivity", {"run": plan.run, "gave_up": plan.gave_up})
        if reply["status"] == "continue":
            context.set_custom_status(reply["standing"])
            plan.gave_up = yield from train_wave(context, reply["wave"])
            plan.standing, plan.failures = reply["standing"], 0
            context.continue_as_new(plan.to_json(defaults=False))
            return None
    except Exception as error:  # the worker died, or someone terminated a trial
        reply = training.retry_reply(error)

    if reply.get("result") is not None:  # completed, or stopped by a pause or a cancel
        output: Json = reply["result"]
        return output
    message = reply["error"]["message"][:1500]
    plan.failures += 1
    if reply["status"] == "failed" or plan.failures >= max(plan.max_failures, MIN_FAILURES):
        raise RuntimeError(message)
    context.set_custom_status({"retrying": message[:500], "failures": plan.failures})
    yield training.sleep(context, training.backoff_seconds(plan.failures))
    context.continue_as_new(plan.to_json(defaults=False))
    return None


def train_wave(context: df.DurableOrchestrationContext, wave: list[Json]) -> Generator[Any, Any, list[Json]]:
    """Train the trials, and return their failures: a trial whose steps kept dying could not record that itself."""
    if not wave:
        return []
    calls = [context.call_sub_orchestrator(training.NAME, trial, trial["run"]["id"]) for trial in wave]
    outputs = yield context.task_all(calls)
    return [
        {"run": trial["run"], "message": output["message"], "code": output.get("code")}
        for trial, output in zip(wave, outputs, strict=True)
        if output.get("status") == "failed"
    ]


blueprint.function_name(NAME)(blueprint.orchestration_trigger(context_name="context")(search))
