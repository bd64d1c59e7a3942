"""Uploads: code, files, weights and packed data come in as chunks, each under its own SHA-256."""

import asyncio
from typing import Annotated

import azure.durable_functions as df
import azure.functions as func
from pydantic import Field

from steptrain.errors import DamagedError, NotFoundError
from steptrain.runs.records import Record
from steptrain.spec.validation import Strict
from steptrain.uploads.chunks import MAX_ASKED, Hash, check_hash, missing_chunks, receive_chunk, store_fetch
from triggers.web import BYTES, Call, attachment, route

blueprint = df.Blueprint()


class MissingBody(Strict):
    chunks: Annotated[list[Hash], Field(max_length=MAX_ASKED)]


class MissingChunks(Record):
    missing: list[Hash]


class StoredChunk(Record):
    hash: Hash
    size: int


@route(blueprint, "POST", "uploads/missing")
async def find_missing_chunks(call: Call, body: MissingBody) -> MissingChunks:
    """Ask which chunks are absent or damaged"""
    return MissingChunks(missing=await asyncio.to_thread(missing_chunks, call.settings.store, body.chunks))


@route(blueprint, "PUT", "uploads/{hash}", takes=BYTES)
async def put_chunk(call: Call) -> StoredChunk:
    """Upload a chunk of up to 32 MiB"""
    digest, data = check_hash(call.request.route_params["hash"]), call.request.get_body()
    await asyncio.to_thread(receive_chunk, call.settings.store, digest, data)
    return StoredChunk(hash=digest, size=len(data))


@route(blueprint, "GET", "uploads/{hash}", gives=BYTES)
async def get_chunk(call: Call) -> func.HttpResponse:
    """Download a chunk"""
    digest = check_hash(call.request.route_params["hash"])
    try:
        data = await asyncio.to_thread(store_fetch(call.settings.store), digest)
    except DamagedError as error:
        raise NotFoundError(error.message, field="hash") from None
    return attachment(data)
