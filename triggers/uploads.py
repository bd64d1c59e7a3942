"""Uploads: code, files, weights and packed data come in as chunks, each under its own SHA-256."""

from typing import Annotated

import azure.durable_functions as df
import azure.functions as func
from pydantic import Field

from steptrain.errors import DamagedError, NotFoundError
from steptrain.runs.records import Record
from steptrain.spec.validation import Strict
from steptrain.uploads.chunks import MAX_ASKED, Hash, check_hash, missing_chunks, receive_chunk, store_fetch
from triggers.web import BYTES, ApiRequest, attachment, route

blueprint = df.Blueprint()


class MissingBody(Strict):
    chunks: Annotated[list[Hash], Field(max_length=MAX_ASKED)]


class MissingChunks(Record):
    missing: list[Hash]


class StoredChunk(Record):
    hash: Hash
    size: int


@route(blueprint, "POST", "uploads/missing")
def find_missing_chunks(request: ApiRequest, body: MissingBody) -> MissingChunks:
    """Ask which chunks are absent or damaged"""
    return MissingChunks(missing=missing_chunks(request.store, body.chunks))


@route(blueprint, "PUT", "uploads/{hash}", takes=BYTES)
def put_chunk(request: ApiRequest) -> StoredChunk:
    """Upload a chunk of up to 32 MiB"""
    digest, data = check_hash(request.path["hash"]), request.http.get_body()
    receive_chunk(request.store, digest, data)
    return StoredChunk(hash=digest, size=len(data))


@route(blueprint, "GET", "uploads/{hash}", gives=BYTES)
def get_chunk(request: ApiRequest) -> func.HttpResponse:
    """Download a chunk"""
    digest = check_hash(request.path["hash"])
    try:
        return attachment(store_fetch(request.store, cached=False)(digest))
    except DamagedError as error:
        raise NotFoundError(error.message, field="hash") from None
