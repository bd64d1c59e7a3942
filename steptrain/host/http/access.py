"""Who may call the host. On loopback, any program but no foreign web page; elsewhere, whoever has the key."""

import hmac
import ipaddress
import re
from dataclasses import dataclass, field

from aiohttp import web

from steptrain.errors import ForbiddenError

_HOST_HEADER = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9.-]+))(?::[0-9]{1,5})?")


class UnauthorizedError(ForbiddenError):
    code = "unauthorized"
    http_status = 401


@dataclass(frozen=True)
class Access:
    key: str = field(repr=False)
    loopback: bool
    keyed_routes: frozenset[str] = frozenset()

    def refuse_foreign_pages(self, request: web.BaseRequest, *, linkable: bool = False) -> None:
        """Other web pages may link to a `linkable` route, since a link does not let them read the response."""
        if not self.loopback:
            return
        # DNS rebinding shows in the Host header. Any port is accepted, because a tunnel changes it.
        host = request.headers.get("Host", "").lower()
        if not _names_loopback(host):
            raise ForbiddenError("the Host header must be localhost or a loopback address")
        origins = request.headers.getall("Origin", ())
        # Browsers send no Origin with a plain GET, and count another local port as the same site.
        site = request.headers.get("Sec-Fetch-Site", "none").lower()
        followed_link = linkable and request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
        foreign_site = site not in ("none", "same-origin") and not followed_link
        if foreign_site or any(origin.lower() != f"http://{host}" for origin in origins):
            raise ForbiddenError("requests from other web pages are refused")

    def require_key_off_loopback(self, request: web.BaseRequest, api_route: str | None = None) -> None:
        """The routes in `keyed_routes` need the key on loopback too."""
        if not self.loopback or api_route in self.keyed_routes:
            self.require_key(request)

    def require_key(self, request: web.BaseRequest) -> None:
        offered = request.headers.get("x-functions-key") or request.query.get("code", "")
        if not same_secret(offered, self.key):
            raise UnauthorizedError("send the host's key in the x-functions-key header")


def same_secret(offered: str, secret: str) -> bool:
    return hmac.compare_digest(offered.encode(errors="surrogatepass"), secret.encode(errors="surrogatepass"))


def _names_loopback(host_header: str) -> bool:
    if (match := _HOST_HEADER.fullmatch(host_header)) is None:
        return False
    try:
        return match["name"] == "localhost" or ipaddress.ip_address(match["name"] or match["v6"]).is_loopback
    except ValueError:
        return False
