"""Listening sockets, and the aiohttp servers on them."""

import errno
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from steptrain.errors import InputError, UnavailableError

logger = logging.getLogger(__name__)

_STOP_GRACE_SECONDS = 0.5


def listen(bind: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise InputError(f"port {port} is not between 0 and 65535", field="port")
    try:
        # IPv4 first: a client told "localhost" falls back to it, but one told 127.0.0.1 never tries ::1.
        found = socket.getaddrinfo(bind, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise UnavailableError(f"port {port} on {bind} is in use: choose another", field="port") from error
        raise InputError(f"cannot listen on {bind!r}, port {port}: {error}", field="bind") from error


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    """A URL that reaches `listener` from this machine."""
    address, port = listener.getsockname()[:2]
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


@asynccontextmanager
async def serving(
    listener: socket.socket, handler: Callable[[web.BaseRequest], Awaitable[web.Response]]
) -> AsyncIterator[None]:
    logger.addFilter(_is_no_parse_error)
    # No access log, because URLs carry keys. No decompression, because a small body could become a huge one.
    server = web.Server(handler, logger=logger, access_log=None, auto_decompress=False)
    runner = web.ServerRunner(server, shutdown_timeout=_STOP_GRACE_SECONDS)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()


def _is_no_parse_error(record: logging.LogRecord) -> bool:
    # These quote the offending line, key and all, and the caller has had its 400.
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
