"""Serves the app's HTTP triggers under /api."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import azure.functions as func
from aiohttp import web

from steptrain.errors import NotFoundError, SteptrainError
from steptrain.host.app import App, Endpoint
from steptrain.host.http.access import Access
from steptrain.host.http.bodies import read_body
from steptrain.host.invoker import Invoker
from steptrain.host.limits import MAX_HTTP_SECONDS, MAX_REQUEST_BYTES

logger = logging.getLogger(__name__)

# The server works these out from the body that it sends.
_FRAMING_HEADERS = ("content-length", "transfer-encoding", "connection")


class HttpFunctions:
    def __init__(self, app: App, invoker: Invoker, access: Access) -> None:
        self._app = app
        self._access = access
        timeout_seconds = min(invoker.timeout_seconds or MAX_HTTP_SECONDS, MAX_HTTP_SECONDS)
        self._invoker = replace(invoker, timeout_seconds=timeout_seconds)

    async def handle(self, request: web.BaseRequest, path: Sequence[str], origin: str) -> web.Response:
        endpoint, route_params = self._find(request.method, path)
        if not endpoint.anonymous:
            self._access.require_key_for_route(request, path[0] if path else "")
        argument = func.HttpRequest(
            request.method,
            origin + request.rel_url.raw_path_qs,
            headers={name: ",".join(request.headers.getall(name)) for name in request.headers},
            params=dict(request.query.items()),
            route_params=route_params,
            body=await read_body(request, MAX_REQUEST_BYTES),
        )
        try:
            return _response(await self._invoker.call(endpoint.function, argument))
        except Exception as error:
            logger.error("Function %s failed:\n%s", endpoint.function.name, self._invoker.traceback(error))
            raise SteptrainError(f"function {endpoint.function.name} failed; see the host's log") from None

    def is_anonymous(self, method: str, path: Sequence[str]) -> bool:
        try:
            return self._find(method, path)[0].anonymous
        except NotFoundError:
            return False

    def _find(self, method: str, path: Sequence[str]) -> tuple[Endpoint, dict[str, str]]:
        for endpoint in self._app.endpoints:
            allowed = not endpoint.methods or method in endpoint.methods
            if allowed and (route_params := endpoint.route.match(path)) is not None:
                return endpoint, route_params
        # Azure answers a wrong method with 404 too.
        raise NotFoundError(f"no function answers {method} /api/{'/'.join(path)}")


def api_error(error: SteptrainError) -> web.Response:
    body = {"error": {"code": error.code, "message": error.message, "field": error.field}}
    return web.json_response(body, status=error.http_status)


def _response(result: object) -> web.Response:
    if result is None:
        return web.Response(status=204)
    if isinstance(result, str):
        return web.Response(text=result)
    if not isinstance(result, func.HttpResponse):
        raise TypeError(f"an HTTP function must return func.HttpResponse or str, not {type(result).__name__}")
    headers = [(name, value) for name, value in result.headers.items() if name.lower() not in _FRAMING_HEADERS]
    if "content-type" not in result.headers:
        charset = f"; charset={result.charset}" if result.mimetype.startswith("text/") else ""
        headers.append(("Content-Type", result.mimetype + charset))
    return web.Response(status=result.status_code, body=result.get_body(), headers=headers)
