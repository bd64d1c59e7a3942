"""The input with which a run's orchestration starts."""

from typing import Any

from steptrain.runs import checkpoints
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import RunFolder
from steptrain.steps import tickets
from steptrain.steps.payloads import RunRef, StepProgress


def first_plan(run: RunFolder, now: Transition, ref: RunRef) -> dict[str, Any]:
    spec = now.spec
    plan: dict[str, Any] = {"run": ref.to_json(), "max_failures": spec.limits.failures}
    if spec.search is not None:
        return plan
    # A length in batches bounds the epochs too, and the step knows where to end.
    plan |= {"epochs": spec.length, "step_epochs": spec.step.epochs, "step_batches": spec.step.batches}
    if spec.resources.is_remote:
        plan["job"] = tickets.next_number(run, now.generation)
    if newest := checkpoints.newest_manifest(run, now):
        plan["progress"] = StepProgress.of(newest.standing).model_dump()
    return plan
