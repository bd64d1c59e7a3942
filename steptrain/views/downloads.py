"""The server's side of a download. A piece is small, so that no request holds a whole model in memory."""

import re

from steptrain.control import forks
from steptrain.errors import DamagedError, InputError, NotFoundError
from steptrain.runs import checkpoints
from steptrain.runs.checkpoints import CHECKPOINT_ID, Digest, Manifest
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import RunFolder
from steptrain.views.runs import CheckpointView

PIECE_BYTES = 4 * 2**20


class CheckpointDetails(CheckpointView):
    model: Digest
    optimizer: Digest


def describe(run: RunFolder, now: Transition, which: str) -> CheckpointDetails:
    manifest = forks.find_checkpoint(run, now, which)
    best = (checkpoints.newest_manifest(run, now) or manifest).standing.best[:1]
    return CheckpointDetails(
        **manifest.model_dump(include=set(CheckpointDetails.model_fields)),
        epoch=manifest.standing.epoch,
        batch=manifest.standing.position.batch,
        best=any(score.position == manifest.standing.position for score in best),
        size_bytes=manifest.model.size + manifest.optimizer.size,
    )


def model_piece(run: RunFolder, checkpoint_id: str, offset: int) -> bytes:
    """Only by id: "latest" could mean another checkpoint from one piece to the next."""
    if not re.fullmatch(CHECKPOINT_ID, checkpoint_id):
        raise InputError("checkpoint: pieces are read by the id in a checkpoint's description", field="checkpoint")
    piece = run.store.read_range(checkpoints.payload_key(run, checkpoint_id, "model"), offset, PIECE_BYTES)
    # Pruning removes the manifest first. So one that is there after the read vouches for the file.
    manifest = run.read(Manifest, f"checkpoints/{checkpoint_id}")
    if manifest is None:
        raise NotFoundError(f"checkpoint: {checkpoint_id} is not kept any more", field="checkpoint")
    if offset >= manifest.model.size:
        raise InputError(f"offset: the model file has only {manifest.model.size:,} bytes", field="offset")
    if piece is None or len(piece) != min(PIECE_BYTES, manifest.model.size - offset):
        raise DamagedError(f"checkpoint {checkpoint_id} is damaged (its model file is not whole). Name an earlier one")
    return piece
