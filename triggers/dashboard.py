"""The dashboard's page and assets. They hold no data, so they need no key: the page is what asks for one."""

import asyncio

import azure.durable_functions as df
import azure.functions as func

from steptrain.dashboard import assets
from steptrain.errors import SteptrainError
from triggers.web import OPERATIONS, Operation, error_response

blueprint = df.Blueprint()


def _open_route(name: str, path: str, summary: str, media_type: str) -> None:
    """Register a route that needs no key, store or Durable client, so that the page can show their errors."""

    async def function(req: func.HttpRequest) -> func.HttpResponse:
        return await asyncio.to_thread(serve, req)

    function.__name__ = name
    OPERATIONS[name] = Operation(name, "GET", path, summary, answer=media_type, keyed=False)
    blueprint.route(route=path, methods=["GET"], auth_level=func.AuthLevel.ANONYMOUS)(function)


def serve(request: func.HttpRequest) -> func.HttpResponse:
    try:
        asset = assets.find(request.route_params.get("asset", ""))
    except SteptrainError as error:
        return error_response(error)
    headers = asset.headers
    if headers["ETag"] in request.headers.get("if-none-match", ""):
        return func.HttpResponse(status_code=304, headers=headers)
    if _accepts_gzip(request.headers.get("accept-encoding", "")):
        return func.HttpResponse(asset.gzipped, headers=headers | {"Content-Encoding": "gzip"})
    return func.HttpResponse(asset.plain, headers=headers)


def _accepts_gzip(accepted: str) -> bool:
    offers = (offer.partition(";q=") for offer in accepted.lower().replace(" ", "").split(","))
    return any(name == "gzip" and (not weighted or weight.strip("0.")) for name, weighted, weight in offers)


_open_route("get_dashboard", "dashboard", "Get the dashboard's page", "text/html")
_open_route("get_dashboard_asset", "dashboard/{asset}", "Get a script or style sheet that the page names", "*/*")
