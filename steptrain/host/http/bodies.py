"""Reads request bodies without letting the caller decide how much memory that takes."""

import json
import tempfile

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from steptrain.errors import InputError, TooLargeError
from steptrain.host.limits import MAX_PAYLOAD_BYTES, check_payload


async def read_body(request: web.BaseRequest, limit_bytes: int) -> bytes:
    too_large = TooLargeError(f"the request body is over the limit of {limit_bytes:,} bytes")
    if (request.content_length or 0) > limit_bytes:
        raise too_large
    try:
        if request.version == HttpVersion11 and request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0  # aiohttp takes any output for the start of the response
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
    """The body as checked JSON text, or None if it is empty."""
    try:
        text = (await read_body(request, MAX_PAYLOAD_BYTES)).decode("utf-8-sig")
        if not text.strip():
            return None
        return json.dumps(json.loads(check_payload(text, "the request body")), allow_nan=False)
    except ValueError as error:
        raise InputError(f"the request body is not valid JSON: {error}") from error
