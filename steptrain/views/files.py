"""The images and files that a run's recipe has logged, as the HTTP API lists and gives them."""

import re

from steptrain.control import verbs
from steptrain.errors import DamagedError, InputError, NotFoundError
from steptrain.runs import checkpoints, heartbeat
from steptrain.runs.checkpoints import LoggedFile, RowList
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import Record, RunFolder, sha256


class FileList(Record):
    files: list[LoggedFile]
    cursor: int
    reset: bool
    """The run has fallen back to before the cursor, so these files replace the earlier answers'."""
    warnings: list[str] = []


def listed(run: RunFolder, transition: Transition, cursor: int) -> FileList:
    """The committed files from `cursor` on, oldest first, with warnings of those that are lost from the list."""
    beat, newest = heartbeat.read(run), checkpoints.newest_manifest(run, transition)
    committed = newest.books.files if newest else RowList()
    reset = cursor > len(committed)
    rows, warnings = committed.read(run, 0 if reset else cursor)
    if lost := verbs.lost_checkpoint(transition, newest, beat):
        warnings.append(f"The last files may be lost: {lost}.")
    files = [LoggedFile.model_validate(row) for row in rows]
    return FileList(files=files, cursor=len(committed), reset=reset, warnings=warnings)


def content(run: RunFolder, transition: Transition, digest: str) -> bytes:
    """Read a file by its hash. The list is needed only to tell a lost file from one that was never logged."""
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise InputError("hash: give the sha256 of an entry in the run's list of files", field="hash")
    data = run.store.read(checkpoints.file_key(run, digest))
    if data is not None and sha256(data) == digest:
        return data
    if data is None and all(file.sha256 != digest for file in listed(run, transition, 0).files):
        raise NotFoundError("hash: the run lists no file with this sha256", field="hash")
    fault = "is missing" if data is None else "does not match its SHA-256"
    raise DamagedError(f"the logged file {digest[:12]} {fault}. Restore the store from a copy")
