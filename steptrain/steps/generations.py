"""A run's generations: the spec that one continues with, its first plan, and its last result."""

from typing import Any, TypeGuard

from steptrain.errors import ConflictError
from steptrain.runs import checkpoints, logs
from steptrain.runs.checkpoints import Manifest, Standing
from steptrain.runs.lifecycle import Best, Result, Transition
from steptrain.runs.records import RunFolder
from steptrain.spec import Spec, merge, parse_spec
from steptrain.spec.changes import check_continuable, same_length, stretches_schedule
from steptrain.spec.monitor import TRAIN_LOSS
from steptrain.spec.schema import PLACEMENT
from steptrain.spec.validation import field_error
from steptrain.steps import tickets
from steptrain.steps.payloads import RunRef, StepProgress, StepResult
from steptrain.steps.plan import Json, Plan, WavePlan

# A failed run can be resumed, but a trial that fails from a chance kill would change the search's winner.
_MIN_TRIAL_ATTEMPTS = 6


def changed_spec(old: Spec, changes: dict[str, Any]) -> Spec:
    # A step's limits that were its executor's defaults become those of the next.
    defaults = parse_spec({"resources": {"executor": old.resources.executor}}).step.to_json()
    chosen = {key: value for key, value in old.step.to_json().items() if value != defaults[key]}
    document = merge(old.to_json() | {"step": chosen}, changes)
    new = parse_spec(document)
    if new.search is not None and old.search is None:
        raise field_error("search", "a run cannot become a search. Start a new one")
    if old.search is not None:
        _check_same_search(old, new)
    if old.validation_fraction and not new.validation_fraction and old.data.validation is None:
        # Keep the validation split that the monitor implied, although the monitor is gone.
        return parse_spec(merge(document, {"data": {"validation": old.validation_fraction}}))
    return new


def moved_like(spec: Spec, other: Spec) -> Spec:
    """Return `spec` with the executor and step limits of `other`."""
    resources = spec.resources.model_copy(update=other.resources.model_dump(include=PLACEMENT))
    limits = spec.limits.model_copy(update={"queue_seconds": other.limits.queue_seconds})
    return spec.model_copy(update={"resources": resources, "step": other.step, "limits": limits})


def _check_same_search(old: Spec, new: Spec) -> None:
    moved = moved_like(old, new)
    # `nodes` may be what gives the number of workers.
    same_workers = old.resources.processes == new.resources.processes
    old = moved if same_workers else moved.model_copy(update={"resources": old.resources})
    for key in Spec.model_fields:
        if key not in {"name", "tags", "limits", "tracking"} and getattr(old, key) != getattr(new, key):
            raise field_error(key, "cannot change in a search, whose trials would no longer compare. Start a new one")


def check_continuation(old: Spec, new: Spec, standing: Standing) -> None:
    """Reject a spec that cannot continue from the run's progress."""
    check_continuable(old, new)
    if new.validation_fraction and not old.validation_fraction and standing.lacks_validation:
        problem = "the run has no validation split, and one that was held out now would be rows that it has trained on"
        raise field_error("data.validation", f"{problem}. Start a new run, or set monitor to {TRAIN_LOSS}")
    begun = standing.epoch + standing.mid_epoch
    if new.batches is not None and new.batches < standing.position.batch:
        raise field_error("batches", f"the run has reached batch {standing.position.batch} already")
    if new.batches is None and new.epochs < begun:
        raise field_error("epochs", f"the run has reached epoch {begun} already")


def check_patience(transition: Transition, new: Spec, standing: Standing) -> None:
    old, result = transition.spec, transition.result
    if result is None or not result.stopped_early or transition.leg is not None:  # a trial is stopped by its search
        return
    stopped_here = standing.epoch + standing.mid_epoch == result.total_epochs
    if stopped_here and old.early_stopping is None:
        if same_length(old, new):
            raise ConflictError("the run's own code stopped it early. To go on, give it another length than it had")
    elif stopped_here and (new.early_stopping, new.monitor) == (old.early_stopping, old.monitor):
        message = "the run stopped early, and would stop again at once. Also change early_stopping, or set it to null"
        raise ConflictError(message, field="early_stopping")


def warn_of_changes(run: RunFolder, old: Spec, new: Spec, batch: int) -> None:
    if new.schedule is not None and stretches_schedule(old, new):
        logs.warn(
            run,
            f"The {new.schedule.name} schedule was laid out for {old.length} {old.length_unit} and now spans "
            f"{new.length}. The learning rate jumps to its place on the new curve, so the weights differ from those "
            f"of a run that had {new.length} {new.length_unit} from the start.",
        )
    if old.code and new.code and old.code != new.code:
        logs.warn(run, f"The code changed after batch {batch}, from {old.code[:19]} to {new.code[:19]}.")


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


def is_wanted(transition: Transition | None, ref: RunRef) -> TypeGuard[Transition]:
    return transition is not None and transition.state == "running" and transition.generation == ref.generation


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
