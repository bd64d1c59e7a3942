"""What every worker but the leader does: its share of each batch, for as long as the leader says."""

import contextlib
from typing import Any

from steptrain.runs.records import RunFolder
from steptrain.spec import parse_spec
from steptrain.steps.payloads import EvaluateRequest, WorkRequest
from steptrain.training import failures, state
from steptrain.training.cursor import Scoring
from steptrain.training.loop import Driver, Loop
from steptrain.training.runtime import Runtime
from steptrain.training.work import restoring
from steptrain.training.work.evaluation import Evaluation
from steptrain.training.work.warm import Warm
from steptrain.training.workers import WorkFinished


def follow(warm: Warm, request: WorkRequest) -> None:
    """Returns once the leader has finished the work. A failure here is sent to the leader."""
    runtime = warm.runtime
    try:
        order = runtime.team.next_order()
        if isinstance(request, EvaluateRequest):
            _evaluate(warm, order, request)
        else:
            _train(warm, order)
    except WorkFinished:
        pass
    except (Exception, SystemExit) as error:
        raised_at = getattr(request, "raised_at", None)
        runtime.team.finish(failures.judge(error, raised_at, runtime.step.settings.mask))


class _Follower(Driver):
    """It never stops by itself: the leader's last message raises WorkFinished."""

    def __init__(self, runtime: Runtime, loop: Loop) -> None:
        self._runtime, self._loop = runtime, loop

    def commit_if_due(self) -> None:
        team = self._runtime.team
        while team.awaiting_order:
            if (kind := team.next_order()["kind"]) != "gather":
                self._loop.is_looking_ahead = kind == "look ahead"
                return
            self._loop.learner.replica.gather()

    def after_batch(self) -> None:
        self._loop.metrics.rows.clear()
        self._loop.learner.context.logbook.files.clear()
        self._runtime.step.tick()


def _train(warm: Warm, order: dict[str, Any]) -> None:
    loop = warm.take() if order["kind"] == "go on" else _restore(warm, order)
    warm.keep(loop)  # the leader's next order says whether it is of use
    with contextlib.closing(loop):
        loop.go_on()
        loop.run(_Follower(warm.runtime, loop))


def _restore(warm: Warm, order: dict[str, Any]) -> Loop:
    warm.start_clean()
    runtime, name = warm.runtime, order["checkpoint"]
    states = restoring.read_as_follower(RunFolder(runtime.step.settings.store, order["nonce"]), name) if name else ()
    runtime.step.tick()
    loop = Loop(runtime, parse_spec(order["spec"]), *states)
    loop.extra_validation_batch = order["extra_validation_batch"]
    if features := loop.learner.features:
        features.share_through(RunFolder(runtime.step.settings.store, order["nonce"]))
    return loop


def _evaluate(warm: Warm, order: dict[str, Any], request: EvaluateRequest) -> None:
    runtime = warm.runtime
    if order["kind"] == "go on":
        evaluation = Evaluation(warm.trained(), weights_sha256="")  # only the leader reports it
    else:
        warm.start_clean()
        model = state.SavedModel.decode(request.model_state.fetch(runtime.step.settings.store, "the final model"))
        evaluation = Evaluation.restored(runtime, parse_spec(order["spec"]), model, order["carried"])
    place = runtime.team.next_order()
    evaluation.scoring = Scoring(place["batches"], place["samples"], finished=place["finished"])
    actions = {"advance": evaluation.advance, "gather": evaluation.gather, "cut": evaluation.gather_carried}
    while True:
        actions[runtime.team.next_order()["kind"]]()
        runtime.step.tick()
