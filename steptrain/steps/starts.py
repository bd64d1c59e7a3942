"""Builds the plan with which a run's orchestration starts, from what the store holds."""

from steptrain.runs import checkpoints
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import RunFolder
from steptrain.steps import tickets
from steptrain.steps.payloads import RunRef, StepProgress
from steptrain.steps.plan import Json, Plan, WavePlan

# A failed run can be resumed, but a trial that fails from a chance kill would change the search's winner.
_MIN_TRIAL_ATTEMPTS = 6


def first_plan(run: RunFolder, transition: Transition, ref: RunRef, *, trial: bool = False) -> Json:
    spec = transition.spec
    if spec.search is not None:
        return WavePlan(run=ref.to_json(), max_failures=spec.limits.failures).to_json(defaults=False)
    plan = Plan(
        run=ref.to_json(),
        max_failures=spec.limits.failures,
        epochs=spec.length,  # a length in batches bounds the epochs too, and the step knows where to end
        step_epochs=spec.step.epochs,
        step_batches=spec.step.batches,
    )
    if trial:
        plan.trial, plan.max_failures = True, max(plan.max_failures, _MIN_TRIAL_ATTEMPTS)
    if spec.resources.is_remote:
        plan.job = tickets.next_number(run, transition.generation)
    if newest := checkpoints.newest_manifest(run, transition):
        plan.progress = StepProgress.of(newest.standing).model_dump()
    return plan.to_json(defaults=False)
