"""The HTTP transport: listening sockets, the aiohttp servers on them, and reading request bodies."""

import errno
import ipaddress
import json
import logging
import socket
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from steptrain.errors import InputError, TooLargeError, UnavailableError
from steptrain.host.limits import MAX_PAYLOAD_BYTES, check_payload

logger = logging.getLogger(__name__)

_STOP_GRACE_SECONDS = 0.5


def listen(bind: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise InputError(f"port {port} is not between 0 and 65535", field="port")
    try:
        # IPv4 first: a client given "localhost" falls back to it, but one given 127.0.0.1 never tries ::1.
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
    """Return a URL that reaches `listener` from this machine."""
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
    # These quote the offending line, key and all, and the caller already got a 400.
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


async def read_body(request: web.BaseRequest, limit_bytes: int) -> bytes:
    """Read the body, and refuse one over the limit before it fills memory."""
    too_large = TooLargeError(f"the request body is over the limit of {limit_bytes:,} bytes")
    if (request.content_length or 0) > limit_bytes:
        raise too_large
    try:
        if request.version == HttpVersion11 and request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0  # aiohttp treats any output as the start of the response
        if request.content_length is not None:
            return await request.content.read()
        # A chunked body shows its size only at its end, so until then a large one waits on disk.
        with tempfile.SpooledTemporaryFile(MAX_PAYLOAD_BYTES) as spool:
            async for chunk in request.content.iter_any():
                if spool.tell() + len(chunk) > limit_bytes:
                    raise too_large
                spool.write(chunk)
            spool.seek(0)
            return spool.read()
    except (ConnectionError, HttpProcessingError, web.RequestPayloadError) as error:
        raise InputError("the request body is cut short or malformed") from error


async def read_payload(request: web.BaseRequest) -> str | None:
    """Return the body as checked JSON text, or None if it is empty."""
    try:
        text = (await read_body(request, MAX_PAYLOAD_BYTES)).decode("utf-8-sig")
        if not text.strip():
            return None
        return json.dumps(json.loads(check_payload(text, "the request body")), allow_nan=False)
    except ValueError as error:
        raise InputError(f"the request body is not valid JSON: {error}") from error
