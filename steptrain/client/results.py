"""Downloads, exports, scores and predicts with a run's model. Torch is imported only after the download."""

import contextlib
import os
import re
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from rich.filesize import decimal
from tenacity import RetryError, Retrying, retry_if_exception_type, stop_after_attempt

from steptrain.client.connection import ApiCall, Connection, Json, Transfer
from steptrain.client.display import TaskLine
from steptrain.client.upload.paths import absolute, existing
from steptrain.errors import DamagedError, InputError, NotFoundError, UnavailableError
from steptrain.runs.checkpoints import Digest
from steptrain.spec.validation import field_error
from steptrain.system.files import make_folders, replace_file
from steptrain.system.installation import require_extra
from steptrain.tracking.curves import event_file, points, with_result

if TYPE_CHECKING:
    from steptrain.training.inference.trained import Trained

_SUFFIXES = {".safetensors": "safetensors", ".pt": "pt", ".pth": "pt", ".onnx": "onnx", ".csv": "csv"}
_ATTEMPTS = 5
_EVENTS_PREFIX = "events.out.tfevents.steptrain."
# A search's table is gathered from all its trials, and a model file's hash from all its frozen chunks.
_LONG_SECONDS = 200


def export(
    connection: Connection, run_id: str, path: str | os.PathLike[str], checkpoint: str, format: str | None
) -> Json:
    """Write the model or the metrics, replacing each file whole. Returns their origin and `files`, model first."""
    file = Path(path).expanduser().absolute()
    if names_folder(path, format):
        origin, trained = _fetch_with_origin(connection, run_id, checkpoint)
        from steptrain.training.inference.export import export_folder

        return origin | {"format": "folder", "files": [str(written) for written in export_folder(trained, file)]}
    if file.is_dir() and format != "tensorboard":
        example = file / ("metrics.csv" if format == "csv" else "model.safetensors")
        raise InputError(f"{file} is a folder. Name a file, such as {example}", field="output")
    format = _choose_format(file, format)
    if format in ("csv", "tensorboard"):
        if checkpoint != "latest":
            raise field_error("checkpoint", f"does not apply to {format}, which holds all metrics")
        if format == "csv":
            call = ApiCall("GET", f"runs/{run_id}/metrics.csv", (), timeout_seconds=_LONG_SECONDS)
            table = connection.download(call, "text/csv")
            if re.search(rb"^(?:\d+,)?lost,", table, re.MULTILINE):
                warnings.warn(f"Some metrics of run {run_id} are lost, as a row of the kind `lost` says.", stacklevel=1)
            files = [_write(file, table)]
        else:
            files = _write_events(connection, run_id, file)
        return {"run": run_id, "format": format, "files": [str(written) for written in files]}
    origin, trained = _fetch_with_origin(connection, run_id, checkpoint)
    from steptrain.training.inference.export import export

    return origin | {"format": format, "files": [str(written) for written in export(trained, file, format, origin)]}


def names_folder(path: str | os.PathLike[str], format: str | None) -> bool:
    """Whether an export to this path is of the recipe's files alone. A Path has lost its last slash."""
    suffix = Path(path).suffix.lower()
    if format is not None or suffix in _SUFFIXES:
        return False
    return not suffix or os.fspath(path).endswith(("/", os.sep)) or Path(path).expanduser().is_dir()


def predict(connection: Connection, run_id: str, paths: Sequence[Path], checkpoint: str) -> Generator[Json, None, None]:
    """Read it to its end or close it: until then, the working folder may be that of the run's code."""
    if missing := [str(path) for path in paths if not path.exists()]:
        raise InputError(f"there is no such file or folder: {', '.join(missing)}", field="input")
    _, trained = fetch_trained(connection, run_id, checkpoint)
    from steptrain.training.inference.predict import predict

    yield from predict(trained, paths)


def evaluate(
    connection: Connection,
    run_id: str,
    checkpoint: str,
    data: str | os.PathLike[str] | None,
    files: Mapping[str, str | os.PathLike[str]],
) -> Json:
    """Score a checkpoint on this machine. New data is read where it is, and nothing is sent to the host."""

    def found(field: str, path: str | os.PathLike[str]) -> Path:
        if not os.fspath(path):
            raise field_error(field, "give a path")
        return existing(field, absolute(os.fspath(path), Path.cwd()))

    new_data = None if data is None else found("data", data)
    new_files = {name: found(f"files.{name}", path) for name, path in files.items()}
    origin, trained = _fetch_with_origin(connection, run_id, checkpoint)
    from steptrain.training.inference.evaluate import evaluate

    with TaskLine() as line:
        return origin | evaluate(
            trained,
            new_data,
            new_files,
            lambda split, done, total: line.show(f"Scoring {split}: {done:,}", done, total),
        )


def _fetch_with_origin(connection: Connection, run_id: str, checkpoint: str) -> tuple[Json, "Trained"]:
    found, trained = fetch_trained(connection, run_id, checkpoint)
    origin = {"run": run_id, "checkpoint": found["id"]} | {key: found[key] for key in ("epoch", "weights_sha256")}
    return origin, trained


def metric_rows(connection: Connection, run_id: str) -> list[Json]:
    answer = connection.send(ApiCall("GET", f"runs/{run_id}/metrics", ("metrics",)))
    for warning in answer.get("warnings", []):
        warnings.warn(f"The metrics of run {run_id} are not whole. {warning}", stacklevel=1)
    return list(answer["metrics"])


def fetch_trained(connection: Connection, run_id: str, checkpoint: str) -> tuple[Json, "Trained"]:
    found, state = download_model(connection, run_id, checkpoint)
    from steptrain.training.inference.trained import Trained

    return found, Trained(state, Transfer(connection).fetch)


def download_model(connection: Connection, run_id: str, checkpoint: str) -> tuple[Json, bytes]:
    """Return a checkpoint's description and verified model file. If it is pruned meanwhile, look it up again."""
    if not checkpoint.strip("."):  # which would address another route
        raise field_error("checkpoint", "give latest, best or a checkpoint's id")
    folder, transfer = f"runs/{run_id}/checkpoints", Transfer(connection)
    lookup = ApiCall("GET", f"{folder}/{quote(checkpoint, '')}", ("id", "model"), timeout_seconds=_LONG_SECONDS)
    try:
        for attempt in Retrying(retry=retry_if_exception_type(NotFoundError), stop=stop_after_attempt(_ATTEMPTS)):
            found = transfer.with_retries(connection.send, lookup)
            digest = Digest.model_validate(found["model"])
            with attempt:
                state = _read_pieces(connection, transfer, f"{folder}/{found['id']}/model", digest.size)
    except RetryError:
        raise UnavailableError(
            f"run {run_id} replaces its checkpoints faster than one can be downloaded. Pause it, or wait for its end"
        ) from None
    try:
        return found, digest.verify(state, "its model file")
    except DamagedError as error:
        raise DamagedError(f"checkpoint {found['id']} is damaged ({error}). Name an earlier one") from None


def _read_pieces(connection: Connection, transfer: Transfer, path: str, size_bytes: int) -> bytes:
    pieces, done = [], 0
    with TaskLine() as line:
        while done < size_bytes:
            piece = transfer.with_retries(connection.download, ApiCall("GET", path, (), {"offset": done}))
            if not piece:
                break
            pieces.append(piece)
            done += len(piece)
            line.show(f"Downloading the model: {decimal(done)} of {decimal(size_bytes)}", done, size_bytes)
    return b"".join(pieces)


def _choose_format(file: Path, asked: str | None) -> str:
    implied = _SUFFIXES.get(file.suffix.lower())
    if asked is None and implied is None:
        raise field_error("format", f"end {file.name} in .safetensors, .pt, .onnx or .csv, or name the format")
    if asked is not None and asked not in {*_SUFFIXES.values(), "tensorboard"}:
        raise field_error("format", f"choose safetensors, pt, onnx, csv or tensorboard, not {asked!r}")
    if asked and implied and asked != implied:
        raise field_error("format", f"{asked} was asked for, and the name {file.name} says {implied}")
    return asked or str(implied)


def _write_events(connection: Connection, run_id: str, folder: Path) -> list[Path]:
    """Write TensorBoard's event files. It treats a folder as a run, so each trial of a search gets its own."""
    require_extra("TensorBoard export", "tensorboard", {"tensorboard": "tensorboard"}, field="format")

    def fetch(id: str) -> Json:
        return connection.send(ApiCall("GET", f"runs/{id}", ("id", "spec", "progress")))

    run = fetch(run_id)
    if not run["spec"].get("search"):
        return [_write_run(connection, run, folder)]
    with _writing(folder):
        make_folders(folder)
    files = []
    for trial in run["trials"]:
        with contextlib.suppress(NotFoundError):  # the trial has not started
            files.append(_write_run(connection, fetch(trial["id"]), folder / trial["id"]))
    return files


def _write_run(connection: Connection, run: Json, folder: Path) -> Path:
    file = folder / f"{_EVENTS_PREFIX}{run['id']}"
    if other := next((found for found in folder.glob(f"{_EVENTS_PREFIX}*") if found != file), None):
        raise InputError(
            f"{folder} holds run {other.name.removeprefix(_EVENTS_PREFIX)}, and TensorBoard would draw the two as "
            f"one. Give each a folder, such as {folder / run['id']}",
            field="output",
        )
    rows = with_result(metric_rows(connection, run["id"]), run["result"], run["progress"]["batches_done"])
    return _write(file, event_file(points(rows), datetime.fromisoformat(run["created_at"]).timestamp()))


def _write(file: Path, data: bytes) -> Path:
    with _writing(file):
        make_folders(file.parent)
        replace_file(file, data)
    return file


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except FileExistsError as error:
        raise InputError(f"{error.filename} is a file, where a folder is needed", field="output") from None
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}", field="output") from None
