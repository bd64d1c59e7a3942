"""The entry point of every executor: one activity's request in, its result out. It never raises."""

import contextlib
import os

import torch

from steptrain.errors import InputError, UnavailableError
from steptrain.runs import lifecycle
from steptrain.runs.lifecycle import Failure
from steptrain.runs.records import RunFolder
from steptrain.spec import Spec
from steptrain.steps import outcome, permissions
from steptrain.steps.attempt import Attempt
from steptrain.steps.context import StepContext
from steptrain.steps.payloads import (
    EstimateRequest,
    EstimateResult,
    EvaluateRequest,
    RunRef,
    StepResult,
    TrainRequest,
    WorkRequest,
)
from steptrain.training import failures
from steptrain.training.adapters.determined import modules
from steptrain.training.recipes import assembly, project
from steptrain.training.recipes.materials import Materials
from steptrain.training.recipes.recipe import Recipe
from steptrain.training.samples.preprocessing import Preprocessing
from steptrain.training.state import OpenRecipe
from steptrain.training.team import Team, WorkerLostError
from steptrain.training.work import estimate, evaluation, follower, standalone
from steptrain.training.work.step import Step
from steptrain.uploads.chunks import store_fetch

_MAX_PRINTED = 2000


def uses_gpu() -> bool:
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


def execute(job: StepContext, request: WorkRequest, default: type[Recipe] = Recipe) -> StepResult:
    """In a process group, every worker calls this with the same request of a run, and gets the same result."""
    team, result = Team(job if getattr(request, "run", None) else None), None
    try:
        with contextlib.ExitStack() as until_done:
            open_recipe = recipe_opener(job, default, until_done, team)
            if team.rank == 0:
                result = _execute(job, team, request, open_recipe)
            else:
                follower.follow(job, team, request, open_recipe)
        return result if result is not None and team.size == 1 else team.conclude(result, request.result_type)
    except WorkerLostError as error:
        job.spoilt = True
        return result or failures.judge(error, None, job.settings.mask)[0]


def _execute(job: StepContext, team: Team, request: WorkRequest, open_recipe: OpenRecipe) -> StepResult:
    if isinstance(request, EstimateRequest):
        return _dry_run(job, request, open_recipe)
    try:
        if request.run is not None:
            return _in_run(job, team, request.run, request, open_recipe)
        if isinstance(request, TrainRequest):
            return standalone.train(job, open_recipe, request)
        return standalone.evaluate(job, open_recipe, request)
    except (Exception, SystemExit) as error:
        return failures.judge(error, None, job.settings.mask)[0]


def recipe_opener(
    job: StepContext,
    default: type[Recipe] = Recipe,
    until_done: contextlib.ExitStack | None = None,
    team: Team | None = None,
) -> OpenRecipe:
    """Opening a recipe gives this process over to the spec's project."""
    settings = job.settings

    def open_recipe(spec: Spec, device: torch.device, preprocessing: Preprocessing | None) -> Recipe:
        permissions.check_allowed(spec, settings)
        for field in spec.local_paths():
            raise InputError(f"{field}: the host opens no paths. Prepare the spec with Client.upload", field=field)
        if spec.project != job.project:
            raise InputError("model_state: it was trained with other code than its `project` says")
        if spec.project is not None:
            for name in settings.secrets.keys() - spec.secrets:
                os.environ.pop(name, None)
        fetch = store_fetch(settings.store)
        materials = Materials(spec, fetch, settings.data_dir, settings.data_mirror, job.tick, preprocessing)
        materials.team = team or materials.team
        project.enter(materials)
        if spec.determined is not None and until_done is not None:
            until_done.enter_context(modules.provided(materials))
        return assembly.open_recipe(materials, device, default)

    return open_recipe


def _dry_run(job: StepContext, request: EstimateRequest, open_recipe: OpenRecipe) -> StepResult:
    try:
        result = estimate.estimate(job, open_recipe, request)
    except (Exception, SystemExit) as error:
        result = EstimateResult.model_validate(failures.judge(error, None, job.settings.mask)[0].to_json())
    return result.model_copy(update={"printed": job.settings.mask(job.printed())[-_MAX_PRINTED:]})


def _in_run(
    job: StepContext, team: Team, ref: RunRef, request: TrainRequest | EvaluateRequest, open_recipe: OpenRecipe
) -> StepResult:
    run = RunFolder(job.settings.store, ref.nonce)
    now = lifecycle.current(run)
    if now is None or not outcome.wanted(now, ref):
        return outcome.of(now, ref)
    result: StepResult
    with Attempt(job, ref.id, run, now, "evaluation" if isinstance(request, EvaluateRequest) else "step") as attempt:
        try:
            if isinstance(request, EvaluateRequest):
                result = evaluation.evaluate_run(attempt, team, open_recipe, request)
            else:
                assert request.target is not None
                result = Step(attempt, team, open_recipe).run(request.target)
            team.adjourn()
        except (Exception, SystemExit) as error:
            with contextlib.suppress(failures.FailedElsewhere, WorkerLostError):
                team.adjourn()  # now, so that the log gets what the others have printed
            result, text = failures.judge(error, request.raised_at, job.settings.mask)
            attempt.fail(text, result.error.message if result.error else text)
            if result.status == "failed":
                with contextlib.suppress(UnavailableError):  # then it is read from the orchestration later
                    attempt.end("failed", error=result.error)
                return result
    if not attempt.in_force:
        return outcome.of(attempt.latest, ref)
    if job.interruption and result.status == "continue":
        message = f"the step process was told to stop ({job.interruption})"
        return StepResult(status="retry", error=Failure(code="interrupted", message=message))
    return result
