"""Exporting a run's metrics. Each file is replaced whole, so exporting again doubles nothing."""

import contextlib
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from steptrain.client.connection import Call, Connection, Json
from steptrain.errors import InputError, NotFoundError
from steptrain.system.files import make_folders, replace_file
from steptrain.tracking import events
from steptrain.tracking.points import points, with_result

_EVENTS_PREFIX = "events.out.tfevents.steptrain."
# A search's table is gathered from all its trials.
_TABLE_SECONDS = 200


def write_csv(connection: Connection, run_id: str, file: Path) -> list[Path]:
    call = Call("GET", f"runs/{run_id}/metrics.csv", (), answer_seconds=_TABLE_SECONDS)
    return [_write(file, connection.download(call, "text/csv"))]


def write_events(connection: Connection, run_id: str, folder: Path) -> list[Path]:
    """To TensorBoard a folder is a run, so each trial of a search gets its own."""
    events.check_installed()
    run = _fetch(connection, run_id)
    if not run["spec"].get("search"):
        return [_write_run(connection, run, folder)]
    with _writing(folder):
        make_folders(folder)
    files = []
    for trial in run["trials"]:
        with contextlib.suppress(NotFoundError):  # it has not begun
            files.append(_write_run(connection, _fetch(connection, trial["id"]), folder / trial["id"]))
    return files


FORMATS = {"csv": write_csv, "tensorboard": write_events}


def _fetch(connection: Connection, run_id: str) -> Json:
    return connection.send(Call("GET", f"runs/{run_id}", ("id", "spec", "progress")))


def _write_run(connection: Connection, run: Json, folder: Path) -> Path:
    file = folder / f"{_EVENTS_PREFIX}{run['id']}"
    if other := next((found for found in folder.glob(f"{_EVENTS_PREFIX}*") if found != file), None):
        raise InputError(
            f"{folder} holds run {other.name.removeprefix(_EVENTS_PREFIX)}, and TensorBoard would draw the two as "
            f"one. Give each a folder, such as {folder / run['id']}",
            field="output",
        )
    rows = connection.send(Call("GET", f"runs/{run['id']}/metrics", ("metrics",)))["metrics"]
    rows = with_result(rows, run["result"], run["progress"]["batches_done"])
    return _write(file, events.encode(points(rows), datetime.fromisoformat(run["created_at"]).timestamp()))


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
