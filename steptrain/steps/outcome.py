"""What an activity answers when its run has ended, or has moved on to another generation."""

from typing import Any

from steptrain.runs.checkpoints import Manifest
from steptrain.runs.lifecycle import Best, Result, Transition
from steptrain.spec import Spec
from steptrain.spec.monitor import find_loosely
from steptrain.steps.payloads import RunRef, StepResult


def wanted(now: Transition, ref: RunRef) -> bool:
    return now.state == "running" and now.generation == ref.generation


def result_of(spec: Spec, final: Manifest, metrics: dict[str, dict[str, Any]]) -> Result:
    """`metrics` holds the one split that was scored, if any was."""
    standing, means = final.standing, next(iter(metrics.values()), {})
    return Result(
        total_epochs=standing.epoch + standing.mid_epoch,
        final_loss=standing.final_loss,
        accuracy=means.get((spec.determined and find_loosely("accuracy", means)) or "accuracy"),
        weights_sha256=final.weights_sha256,
        stopped_early=(standing.position.batch if spec.batches else standing.epoch) < spec.length,
        best=Best(**standing.best[0].model_dump()) if standing.best else None,
        metrics=metrics,
    )


def of(now: Transition | None, ref: RunRef) -> StepResult:
    """The orchestration's last word. A duplicate of the activity that ended the run gives the same one."""
    if now is None:
        return StepResult(status="stopped", result={"status": "deleted"})
    if now.generation != ref.generation or now.state == "restarting":
        return StepResult(status="stopped", result={"status": "superseded"})
    if now.state == "failed":
        return StepResult(status="failed", error=now.error)
    if now.result is not None:
        return StepResult(status="done", result=now.result.model_dump())
    return StepResult(status="stopped", result={"status": now.state})
