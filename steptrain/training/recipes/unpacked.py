"""Uploads as folders on this machine. They outlast a step, so that the next one need not fetch them again."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from steptrain.spec import Spec
from steptrain.system.scratch import new_scratch_folder
from steptrain.uploads.bundles import extract
from steptrain.uploads.chunks import Fetch


@dataclass
class _Unpacked:
    folder: Path
    path: Path
    stamp: set[tuple[Path, int, int]]
    spec: Spec


_unpacked: dict[str, _Unpacked] = {}


def path(reference: str, fetch: Fetch, spec: Spec) -> Path:
    """What users' code wrote there under another spec, such as a cache, is gone."""
    known = _unpacked.get(reference)
    if known is not None and (known.spec == spec or known.stamp == _stamp(known.folder)):
        known.spec = spec
        return known.path
    # In the same folder, since the import path and the working folder may name it.
    folder = known.folder if known else new_scratch_folder()
    for child in folder.iterdir():
        shutil.rmtree(child) if child.is_dir() and not child.is_symlink() else child.unlink()
    _unpacked[reference] = _Unpacked(folder, extract(reference, fetch, folder), _stamp(folder), spec)
    return _unpacked[reference].path


def _stamp(folder: Path) -> set[tuple[Path, int, int]]:
    files = (file for file in folder.rglob("*") if file.suffix != ".pyc" and not file.is_dir())
    return {(file, (status := file.lstat()).st_size, status.st_mtime_ns) for file in files}
