"""What a run has produced: metrics, curves, logged files, its evaluation and its checkpoints."""

from typing import Annotated, Literal

import azure.durable_functions as df
import azure.functions as func
from pydantic import Field

from steptrain.control import verbs
from steptrain.errors import NotFoundError
from steptrain.runs import scores
from steptrain.runs.catalog import RunRecord
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import Record, RunFolder
from steptrain.search.trial_runs import winner_of
from steptrain.spec.validation import Strict
from steptrain.tracking import reporter
from steptrain.tracking.curves import metrics_csv
from steptrain.tracking.mirror import Link
from steptrain.views import curves, files, runs
from triggers.reconcile import reconcile
from triggers.web import BYTES, NO_CACHE, ApiRequest, attachment, in_own_thread, route

blueprint = df.Blueprint()


_Points = Annotated[int, Field(ge=4, le=10_000)]
_Cursor = Annotated[int, Field(ge=0, le=10**12, description="`cursor` from an earlier answer.")]


class CurvesQuery(Strict):
    cursor: _Cursor = 0
    points: _Points = 600


class FilesQuery(Strict):
    cursor: _Cursor = 0


class TrialCurvesQuery(Strict):
    trials: Annotated[
        str, Field(pattern=r"^[0-9]{1,5}(,[0-9]{1,5}){0,199}$", description="Up to 200, with commas between.")
    ]
    points: _Points = 50


class PieceQuery(Strict):
    offset: int = Field(default=0, ge=0, le=2**53, description="Where the piece begins, in bytes.")


class MetricRow(Record):
    kind: Literal["batch", "epoch", "validation"]
    epoch: int
    batch: int
    loss: float | None
    lr: float | None
    validation: dict[str, float | None] | None


class LoggedRow(MetricRow):
    logged: dict[str, float | None] = Field(description="The means of the numbers that the recipe has logged.")


class Metrics(Record):
    metrics: list[LoggedRow | MetricRow]
    warnings: list[str] = Field(default=[], description="Says so if rows are lost.")


class CheckpointList(Record):
    checkpoints: list[runs.CheckpointView]


@route(blueprint, "GET", "runs/{id}/metrics")
def get_metrics(request: ApiRequest, record: RunRecord) -> Metrics:
    """Get every committed row of a run's metrics"""
    rows, warnings = runs.metric_rows(*_open(request, record))
    return Metrics.model_validate({"metrics": rows, "warnings": warnings})


@route(blueprint, "GET", "runs/{id}/metrics.csv", gives="text/csv")
def get_metrics_csv(request: ApiRequest, record: RunRecord) -> func.HttpResponse:
    """Download a run's metrics, or those of all a search's trials, as CSV"""
    data = metrics_csv(request.store, record)
    headers = {"Content-Disposition": f'attachment; filename="{record.id}-metrics.csv"'} | NO_CACHE
    return func.HttpResponse(data, mimetype="text/csv", charset="utf-8", headers=headers)


@route(blueprint, "POST", "runs/{id}/track")
async def track_run(request: ApiRequest, record: RunRecord) -> Link:
    """Send the host's MLflow server whatever it has not received of a run

    The answer is 409 if the host names no server, and 503 if the server fails.
    """
    await reconcile(request, record)
    return await in_own_thread(reporter.catch_up, request.settings, record)


@route(blueprint, "GET", "runs/{id}/curves")
def get_curves(request: ApiRequest, record: RunRecord, query: CurvesQuery) -> curves.Curves:
    """Get a run's curves, thinned, or their new points"""
    return curves.read(*_open(request, record), query.cursor, query.points)


@route(blueprint, "GET", "runs/{id}/trial-curves")
def get_trial_curves(request: ApiRequest, record: RunRecord, query: TrialCurvesQuery) -> curves.TrialCurves:
    """Get the validation curves of a search's trials"""
    numbers = sorted({int(number) for number in query.trials.split(",")})
    return curves.trial_curves(request.store, record, numbers, query.points)


@route(blueprint, "GET", "runs/{id}/files")
def list_files(request: ApiRequest, record: RunRecord, query: FilesQuery) -> files.FileList:
    """List the images and files that a run has logged, or the new ones"""
    return files.listed(*_open(request, record), query.cursor)


@route(blueprint, "GET", "runs/{id}/files/{hash}", gives=BYTES)
def get_file(request: ApiRequest, record: RunRecord) -> func.HttpResponse:
    """Download a logged image or file by its SHA-256"""
    return attachment(files.content(*_open(request, record), request.path["hash"]))


@route(blueprint, "GET", "runs/{id}/evaluation")
def get_evaluation(request: ApiRequest, record: RunRecord) -> scores.Report:
    """Get a completed classifier's scores and confusions, class by class"""
    run, transition = _open(request, record)
    if transition.result and (report := scores.read_report(run, transition.result.weights_sha256)):
        return report
    raise NotFoundError("only a completed run of a classifier, with test or validation data, has an evaluation")


@route(blueprint, "GET", "runs/{id}/samples")
def get_samples(request: ApiRequest, record: RunRecord) -> scores.GalleryView:
    """Get samples of a completed classifier's evaluation, and its worst mistakes"""
    run, transition = _open(request, record)
    if transition.result and (report := scores.read_report(run, transition.result.weights_sha256)):
        return scores.gallery_view(run, transition.result.weights_sha256, report)
    return scores.GalleryView(split=None, samples=[], mistakes=[])


@route(blueprint, "GET", "runs/{id}/checkpoints")
def get_checkpoints(request: ApiRequest, record: RunRecord) -> CheckpointList:
    """List a run's checkpoints, newest first"""
    return CheckpointList(checkpoints=runs.checkpoint_views(*_open(request, record)))


@route(blueprint, "GET", "runs/{id}/checkpoints/{checkpoint}")
def get_checkpoint(request: ApiRequest, record: RunRecord) -> runs.CheckpointDetails:
    """Describe a checkpoint"""
    run, transition = verbs.open_run(request.settings, winner_of(request.store, record))
    return runs.checkpoint_details(run, transition, request.path["checkpoint"])


@route(blueprint, "GET", "runs/{id}/checkpoints/{checkpoint}/model", gives=BYTES)
def get_model_piece(request: ApiRequest, record: RunRecord, query: PieceQuery) -> func.HttpResponse:
    """Download up to 4 MiB of a checkpoint's model file"""
    run = RunFolder(request.store, winner_of(request.store, record).nonce)
    return attachment(runs.model_piece(run, request.path["checkpoint"], query.offset))


def _open(request: ApiRequest, record: RunRecord) -> tuple[RunFolder, Transition]:
    """Open the run, or a completed search's winner."""
    return verbs.open_run(request.settings, winner_of(request.store, record, required=False))
