"""TrainActivity and EvaluateActivity, and three more for our orchestrators' own use.

They are plain functions, not coroutines: a step blocks for minutes, and must not block the worker's event loop.
"""

from collections.abc import Callable
from typing import Any

import azure.durable_functions as df

from steptrain.executors.dispatch import dispatch, dry_run, note_retry
from steptrain.search.director import direct
from steptrain.settings import current_settings
from steptrain.spec.validation import parse
from steptrain.steps import slots
from steptrain.steps.payloads import EstimateRequest, EvaluateRequest, RetryRequest, SearchRequest, TrainRequest
from steptrain.tracking.reporter import reporting

blueprint = df.Blueprint()

Activity = Callable[[object], dict[str, Any]]


def activity(name: str) -> Callable[[Activity], object]:
    return lambda function: blueprint.function_name(name)(blueprint.activity_trigger("payload")(function))


def take_step(request: TrainRequest | EvaluateRequest) -> dict[str, Any]:
    with slots.holding(request.run.nonce if request.run else slots.NO_RUN):
        return dispatch(request)


@activity("TrainActivity")
def train(payload: object) -> dict[str, Any]:
    return take_step(parse(TrainRequest, payload, "the payload"))


@activity("EvaluateActivity")
def evaluate(payload: object) -> dict[str, Any]:
    return take_step(parse(EvaluateRequest, payload, "the payload"))


@activity("EstimateActivity")
def estimate(payload: object) -> dict[str, Any]:
    with slots.holding():
        return dry_run(parse(EstimateRequest, payload, "the payload"))


@activity("SearchActivity")
def search(payload: object) -> dict[str, Any]:
    settings, request = current_settings(), parse(SearchRequest, payload, "the payload")
    with slots.holding(request.run.nonce), reporting(settings, request.run.id):
        return direct(settings, request).to_json()


@activity("RetryActivity")
def retry(payload: object) -> dict[str, Any]:
    return note_retry(parse(RetryRequest, payload, "the payload"))
