"""How a generation's orchestration starts and ends: its first plan, and its last result."""

from typing import Any

from steptrain.runs import checkpoints
from steptrain.runs.checkpoints import Manifest
from steptrain.runs.lifecycle import Best, Result, Transition
from steptrain.runs.records import RunFolder
from steptrain.spec import Spec
from steptrain.steps import tickets
from steptrain.steps.payloads import RunRef, StepProgress, StepResult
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


def is_wanted(transition: Transition, ref: RunRef) -> bool:
    return transition.state == "running" and transition.generation == ref.generation


def result_of(spec: Spec, final: Manifest, metrics: dict[str, dict[str, Any]]) -> Result:
    """Build a run's result. `metrics` holds the one split that was scored, if any was."""
    standing, means = final.standing, next(iter(metrics.values()), {})
    return Result(
        total_epochs=standing.epoch + standing.mid_epoch,
        final_loss=standing.final_loss,
        accuracy=spec.accuracy(means),
        weights_sha256=final.weights_sha256,
        stopped_early=(standing.position.batch if spec.batches else standing.epoch) < spec.length,
        best=Best(**standing.best[0].model_dump()) if standing.best else None,
        metrics=metrics,
    )


def last_result(transition: Transition | None, ref: RunRef) -> StepResult:
    """Answer for a generation that has ended. A duplicate of the activity that ended it gets the same result."""
    if transition is None:
        return StepResult(status="stopped", result={"status": "deleted"})
    if transition.generation != ref.generation or transition.state == "restarting":
        return StepResult(status="stopped", result={"status": "superseded"})
    if transition.state == "failed":
        return StepResult(status="failed", error=transition.error)
    if transition.result is not None:
        return StepResult(status="done", result=transition.result.model_dump())
    return StepResult(status="stopped", result={"status": transition.state})
