"""Where every request comes in: decides whether it may, and which API it is for."""

import logging
import os
import threading
from dataclasses import dataclass, field
from urllib.parse import unquote

from aiohttp import web

from steptrain.errors import NotFoundError, SteptrainError
from steptrain.host.http.access import Access, same_secret
from steptrain.host.http.functions import HttpFunctions, api_error
from steptrain.host.http.links import MANAGEMENT_PATH
from steptrain.host.http.management import Management, management_error
from steptrain.host.idleness import Idleness

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gateway:
    url: str
    access: Access
    rpc_token: str = field(repr=False)
    functions: HttpFunctions
    management: Management
    idleness: Idleness
    stop_requested: threading.Event

    async def public(self, request: web.BaseRequest) -> web.Response:
        path = _segments(request)
        lowered = tuple(segment.lower() for segment in path)
        is_management = lowered[: len(MANAGEMENT_PATH)] == MANAGEMENT_PATH
        origin = f"http://{request.headers['Host']}" if "Host" in request.headers else self.url
        try:
            linkable = lowered[0] == "api" and self.functions.is_anonymous(request.method, path[1:])
            self.access.refuse_foreign_pages(request, linkable=linkable)
            if is_management:
                self.access.require_key_off_loopback(request)
                with self.idleness.during(requests=1):
                    return await self.management.handle(request, path[len(MANAGEMENT_PATH) :], origin)
            if lowered[0] == "api":
                with self.idleness.during(requests=1):
                    return await self.functions.handle(request, path[1:], origin)
            return self._admin(request, lowered)
        except Exception as error:
            return (management_error if is_management else api_error)(_explained(error))

    async def rpc(self, request: web.BaseRequest) -> web.Response:
        """The SDK's client sends no key, so it gets a loopback port of its own and a secret in the path."""
        token, *path = _segments(request)
        try:
            if not same_secret(token, self.rpc_token):
                raise NotFoundError("no such route")
            return await self.management.handle(request, path, self.url)
        except Exception as error:
            return management_error(_explained(error))

    def _admin(self, request: web.BaseRequest, path: tuple[str, ...]) -> web.Response:
        match request.method, path:
            case "GET", ("admin", "host", "status"):
                self.access.require_key(request)
                return web.json_response({"state": "Running", "busy": self.idleness.busy(), "pid": os.getpid()})
            case "POST", ("admin", "host", "stop"):
                self.access.require_key(request)
                self.stop_requested.set()
                return web.Response(status=202)
        raise NotFoundError("no such route; the app's functions are under /api")


def _segments(request: web.BaseRequest) -> list[str]:
    # Split before decoding, so that an escaped slash stays inside its segment.
    return [unquote(segment) for segment in request.rel_url.raw_path.strip("/").split("/")]


def _explained(error: Exception) -> SteptrainError:
    if isinstance(error, SteptrainError):
        return error
    logger.error("A request failed inside the host", exc_info=error)
    return SteptrainError("the host failed; see its log")
