"""What every worker but the first does: its share of each batch, for as long as the first one says."""

import contextlib
from typing import Any

from steptrain.errors import UnavailableError
from steptrain.runs import checkpoints
from steptrain.runs.records import RunFolder
from steptrain.spec import parse_spec
from steptrain.steps.context import StepContext
from steptrain.steps.payloads import EvaluateRequest, WorkRequest
from steptrain.training import failures, state
from steptrain.training.cursor import Scoring
from steptrain.training.loop import Loop
from steptrain.training.team import Adjourned, Team
from steptrain.training.work.evaluation import Evaluation


def follow(job: StepContext, team: Team, request: WorkRequest, open_recipe: state.OpenRecipe) -> None:
    """Returns once the team has adjourned. A failure here goes to the leader."""
    try:
        order = team.next_order()
        if isinstance(request, EvaluateRequest):
            model = state.SavedModel.decode(request.model_state.fetch(job.settings.store, "the final model"))
            evaluation = Evaluation(open_recipe, parse_spec(order["spec"]), model)
            evaluation.scoring = Scoring(order["batches"], order["samples"])
            _evaluate(job, team, evaluation)
        else:
            with contextlib.closing(_restore(job, order, open_recipe)) as loop:
                _train(job, team, loop)
    except Adjourned:
        pass
    except (Exception, SystemExit) as error:
        raised_at = getattr(request, "raised_at", None)
        team.adjourn(failures.judge(error, raised_at, job.settings.mask))


def _restore(job: StepContext, order: dict[str, Any], open_recipe: state.OpenRecipe) -> Loop:
    model, optimizer = None, None
    if name := order["checkpoint"]:
        if (last := checkpoints.load(RunFolder(job.settings.store, order["nonce"]), name)) is None:
            raise UnavailableError(f"checkpoint {name} is gone from the store")
        model, optimizer = state.SavedModel.decode(last.model), last.optimizer
    job.tick()
    loop = state.restore_loop(open_recipe, parse_spec(order["spec"]), model, optimizer)[0]
    loop.rung = order["rung"]
    return loop


def _train(job: StepContext, team: Team, loop: Loop) -> None:
    while True:
        while team.convened and team.next_order()["kind"] == "gather":
            loop.gather()
        with failures.blaming(loop.cursor.next_place):
            loop.advance()
        loop.rows.clear()
        job.tick()


def _evaluate(job: StepContext, team: Team, evaluation: Evaluation) -> None:
    while True:
        if team.next_order()["kind"] == "gather":
            evaluation.gather()
        else:
            evaluation.advance()
        job.tick()
