"""Fetching what a run has trained. Torch is loaded only once the bytes are here."""

import os
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from rich.filesize import decimal

from steptrain.client import metric_files
from steptrain.client.connection import Call, Connection, Json
from steptrain.client.display.progress import TaskLine
from steptrain.client.transfer import Transfer
from steptrain.errors import DamagedError, InputError, NotFoundError, UnavailableError
from steptrain.runs.checkpoints import Digest

if TYPE_CHECKING:
    from steptrain.training.inference.trained import Trained

_SUFFIXES = {".safetensors": "safetensors", ".pt": "pt", ".pth": "pt", ".onnx": "onnx", ".csv": "csv"}
_ATTEMPTS = 5


def export(
    connection: Connection, run_id: str, path: str | os.PathLike[str], checkpoint: str, format: str | None
) -> Json:
    """Returns where the weights come from, and the `files` that were written, the model's first."""
    file = Path(path).expanduser().absolute()
    if file.is_dir() and format != "tensorboard":
        example = file / ("metrics.csv" if format == "csv" else "model.safetensors")
        raise InputError(f"{file} is a folder. Name a file, such as {example}", field="output")
    format = _choose_format(file, format)
    if format in metric_files.FORMATS:
        if checkpoint != "latest":
            raise InputError(f"checkpoint: does not apply to {format}, which holds all metrics", field="checkpoint")
        files = metric_files.FORMATS[format](connection, run_id, file)
        return {"run": run_id, "format": format, "files": [str(written) for written in files]}
    found, trained = fetch_trained(connection, run_id, checkpoint)
    from steptrain.training.inference.export import export

    origin = {"run": run_id, "checkpoint": found["id"]} | {key: found[key] for key in ("epoch", "weights_sha256")}
    return origin | {"format": format, "files": [str(written) for written in export(trained, file, format, origin)]}


def fetch_trained(connection: Connection, run_id: str, checkpoint: str) -> tuple[Json, "Trained"]:
    found, state = download_model(connection, run_id, checkpoint)
    from steptrain.training.inference.trained import Trained

    return found, Trained(state, Transfer(connection).fetch)


def download_model(connection: Connection, run_id: str, checkpoint: str) -> tuple[Json, bytes]:
    """A checkpoint's description and its verified model file. If it is pruned meanwhile, the name is looked up anew."""
    if not checkpoint.strip("."):  # which would address another route
        raise InputError("checkpoint: give latest, best or a checkpoint's id", field="checkpoint")
    folder, transfer = f"runs/{run_id}/checkpoints", Transfer(connection)
    for _ in range(_ATTEMPTS):
        found = transfer.patiently(connection.send, Call("GET", f"{folder}/{quote(checkpoint, '')}", ("id", "model")))
        digest = Digest.model_validate(found["model"])
        try:
            state = _read_pieces(connection, transfer, f"{folder}/{found['id']}/model", digest.size)
        except NotFoundError:
            continue
        try:
            return found, digest.verify(state, "its model file")
        except DamagedError as error:
            raise DamagedError(f"checkpoint {found['id']} is damaged ({error}). Name an earlier one") from None
    raise UnavailableError(
        f"run {run_id} replaces its checkpoints faster than one can be downloaded. Pause it, or wait for its end"
    )


def _read_pieces(connection: Connection, transfer: Transfer, path: str, size_bytes: int) -> bytes:
    pieces, done = [], 0
    with TaskLine() as line:
        while done < size_bytes:
            piece = transfer.patiently(connection.download, Call("GET", path, (), {"offset": done}))
            if not piece:
                break
            pieces.append(piece)
            done += len(piece)
            line.show(f"Downloading the model: {decimal(done)} of {decimal(size_bytes)}", done, size_bytes)
    return b"".join(pieces)


def _choose_format(file: Path, asked: str | None) -> str:
    implied = _SUFFIXES.get(file.suffix.lower())
    if asked is None and implied is None:
        message = f"format: end {file.name} in .safetensors, .pt, .onnx or .csv, or name the format"
        raise InputError(message, field="format")
    if asked is not None and asked not in {*_SUFFIXES.values(), *metric_files.FORMATS}:
        raise InputError(f"format: choose safetensors, pt, onnx, csv or tensorboard, not {asked!r}", field="format")
    if asked and implied and asked != implied:
        raise InputError(f"format: {asked} was asked for, and the name {file.name} says {implied}", field="format")
    return asked or str(implied)
