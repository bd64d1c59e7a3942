"""Downloads: a checkpoint's description, then its model file in pieces."""

import asyncio

import azure.durable_functions as df
import azure.functions as func
from pydantic import Field

from steptrain.control import verbs
from steptrain.runs.records import RunFolder
from steptrain.spec.validation import Strict
from steptrain.views import downloads
from triggers.operations import BYTES
from triggers.web import Call, attachment, route

blueprint = df.Blueprint()


class PieceQuery(Strict):
    offset: int = Field(default=0, ge=0, le=2**53, description="Where the piece begins, in bytes.")


@route(blueprint, "GET", "runs/{id}/checkpoints/{checkpoint}")
async def get_checkpoint(call: Call) -> downloads.CheckpointDetails:
    """Describe a checkpoint"""
    run, now = await asyncio.to_thread(verbs.open_run, call.settings, await call.subject())
    return await asyncio.to_thread(downloads.describe, run, now, call.request.route_params["checkpoint"])


@route(blueprint, "GET", "runs/{id}/checkpoints/{checkpoint}/model", gives=BYTES)
async def get_model_piece(call: Call, query: PieceQuery) -> func.HttpResponse:
    """Download up to 4 MiB of a checkpoint's model file"""
    run = RunFolder(call.settings.store, (await call.subject()).nonce)
    piece = await asyncio.to_thread(downloads.model_piece, run, call.request.route_params["checkpoint"], query.offset)
    return attachment(piece)
