"""Checks each request's access, and routes it to the app's HTTP triggers, the management API or /admin.

On loopback any program may call, but no foreign web page. On any other address, the caller needs the key.
"""

import hmac
import logging
import os
import re
import threading
from dataclasses import dataclass, field, replace
from urllib.parse import unquote

import azure.functions as func
from aiohttp import web

from steptrain.errors import ForbiddenError, NotFoundError, SteptrainError
from steptrain.host.app import App, Function, Invoker
from steptrain.host.http import harsh
from steptrain.host.http.listener import read_body
from steptrain.host.http.management import MANAGEMENT_PATH, Management, management_error
from steptrain.host.idleness import Idleness
from steptrain.host.limits import MAX_HTTP_SECONDS, MAX_REQUEST_BYTES
from steptrain.system.network import is_loopback

logger = logging.getLogger(__name__)

# The server works these out from the body that it sends.
_FRAMING_HEADERS = ("content-length", "transfer-encoding", "connection")
_HOST_HEADER = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9.-]+))(?::[0-9]{1,5})?")


class UnauthorizedError(ForbiddenError):
    code = "unauthorized"
    http_status = 401


@dataclass(frozen=True)
class Gateway:
    url: str
    key: str = field(repr=False)
    loopback: bool
    keyed_routes: frozenset[str]  # these need the key on loopback too
    rpc_token: str = field(repr=False)
    app: App
    invoker: Invoker = field(repr=False)
    management: Management
    idleness: Idleness
    stop_requested: threading.Event
    is_harsh: bool = False

    async def public(self, request: web.BaseRequest) -> web.Response:
        path = _segments(request)
        lowered = tuple(segment.lower() for segment in path)
        is_management = lowered[: len(MANAGEMENT_PATH)] == MANAGEMENT_PATH
        origin = f"http://{request.headers['Host']}" if "Host" in request.headers else self.url
        try:
            endpoint, route_params = None, None
            if lowered[0] == "api":
                endpoint, route_params = self.app.find_endpoint(request.method, path[1:])
            if self.loopback:
                _refuse_foreign_pages(request, linkable=endpoint is not None and endpoint.anonymous)
            if is_management:
                if not self.loopback:
                    self._require_key(request)
                with self.idleness.during("request"):
                    return await self.management.handle(request, path[len(MANAGEMENT_PATH) :], origin)
            if lowered[0] == "api":
                with self.idleness.during("request"):
                    if endpoint is None:  # Azure answers a wrong method with 404 too
                        raise NotFoundError(f"no function answers {request.method} /api/{'/'.join(path[1:])}")
                    if not endpoint.anonymous and (not self.loopback or "".join(lowered[1:2]) in self.keyed_routes):
                        self._require_key(request)
                    return await self._call(endpoint.function, request, route_params, origin)
            return self._admin(request, lowered)
        except Exception as error:
            return (management_error if is_management else _api_error)(_explained(error))

    async def rpc(self, request: web.BaseRequest) -> web.Response:
        """Answer the SDK's client. It sends no key, so it gets a loopback port of its own and a secret in the path."""
        token, *path = _segments(request)
        try:
            if not _same_secret(token, self.rpc_token):
                raise NotFoundError("no such route")
            return await self.management.handle(request, path, self.url)
        except Exception as error:
            return management_error(_explained(error))

    async def _call(
        self, function: Function, request: web.BaseRequest, route_params: dict[str, str] | None, origin: str
    ) -> web.Response:
        argument = func.HttpRequest(
            request.method,
            origin + request.rel_url.raw_path_qs,
            headers={name: ",".join(request.headers.getall(name)) for name in request.headers},
            params=harsh.function_params(request) if self.is_harsh else dict(request.query.items()),
            route_params=route_params,
            body=await read_body(request, MAX_REQUEST_BYTES),
        )
        timeout_seconds = min(self.invoker.timeout_seconds or MAX_HTTP_SECONDS, MAX_HTTP_SECONDS)
        try:
            return _response(await replace(self.invoker, timeout_seconds=timeout_seconds).call(function, argument))
        except Exception as error:
            logger.error("Function %s failed:\n%s", function.name, self.invoker.traceback(error))
            raise SteptrainError(f"function {function.name} failed; see the host's log") from None

    def _admin(self, request: web.BaseRequest, path: tuple[str, ...]) -> web.Response:
        match request.method, path:
            case "GET", ("admin", "host", "status"):
                self._require_key(request)
                return web.json_response({"state": "Running", "busy": self.idleness.busy(), "pid": os.getpid()})
            case "POST", ("admin", "host", "stop"):
                self._require_key(request)
                self.stop_requested.set()
                return web.Response(status=202)
        raise NotFoundError("no such route; the app's functions are under /api")

    def _require_key(self, request: web.BaseRequest) -> None:
        if not _same_secret(request.headers.get("x-functions-key") or request.query.get("code", ""), self.key):
            raise UnauthorizedError("send the host's key in the x-functions-key header")


def _same_secret(offered: str, secret: str) -> bool:
    return hmac.compare_digest(offered.encode(errors="surrogatepass"), secret.encode(errors="surrogatepass"))


def _refuse_foreign_pages(request: web.BaseRequest, *, linkable: bool) -> None:
    """Refuse other web pages. They may link to a `linkable` route, since a link does not let them read the answer."""
    # DNS rebinding shows in the Host header. Any port is accepted, because a tunnel changes it.
    host = request.headers.get("Host", "").lower()
    if not ((named := _HOST_HEADER.fullmatch(host)) and is_loopback(named["name"] or named["v6"])):
        raise ForbiddenError("the Host header must be localhost or a loopback address")
    origins = request.headers.getall("Origin", ())
    # Browsers send no Origin with a plain GET, and count another local port as the same site.
    site = request.headers.get("Sec-Fetch-Site", "none").lower()
    followed_link = linkable and request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
    foreign_site = site not in ("none", "same-origin") and not followed_link
    if foreign_site or any(origin.lower() != f"http://{host}" for origin in origins):
        raise ForbiddenError("requests from other web pages are refused")


def _segments(request: web.BaseRequest) -> list[str]:
    # Split before decoding, so that an escaped slash stays inside its segment.
    return [unquote(segment) for segment in request.rel_url.raw_path.strip("/").split("/")]


def _explained(error: Exception) -> SteptrainError:
    if isinstance(error, SteptrainError):
        return error
    logger.error("A request failed inside the host", exc_info=error)
    return SteptrainError("the host failed; see its log")


def _api_error(error: SteptrainError) -> web.Response:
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
