"""Lists a folder's visible files in a fixed order, following links but never in a circle."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from steptrain.data.images.decoding import is_image
from steptrain.data.images.photos import Photo
from steptrain.data.names import is_hidden
from steptrain.data.source import Problem
from steptrain.errors import DataError


@dataclass(frozen=True)
class Children:
    folders: list[str]
    files: list[str]
    """Links that lead nowhere are among them, so that they get reported."""


def children(folder: Path) -> Children:
    """Names, not paths: a folder may have a million."""
    try:
        return _children(folder)
    except OSError as error:
        raise DataError(f"{folder} cannot be read ({error.strerror})", field="data") from None


def walk(folder: Path, prefix: str, label: str = "", split: str = "train") -> Iterator[Photo | Problem]:
    """Every file below `folder`. Its origin is `prefix` and its path from there."""
    pending = [(folder, prefix, [] if folder.name in {"", ".."} else [folder.parent.resolve()])]
    while pending:
        folder, prefix, above = pending.pop()
        real = folder.resolve()
        if any(passed.is_relative_to(real) for passed in above):
            continue  # a link back up, to files that are being listed anyway
        try:
            found = _children(folder)
        except OSError as error:
            yield Problem(f"{prefix} cannot be read ({error.strerror})")
            continue
        for name in found.files:
            yield Photo(f"{folder}{os.sep}{name}", prefix + name, label, split)
        pending += ((folder / name, f"{prefix}{name}/", [*above, real]) for name in reversed(found.folders))


def holds_images(folder: Path) -> bool:
    """At any depth. A folder that cannot be read counts, so that reading it reports the reason."""
    return any(isinstance(found, Problem) or is_image(found.file) for found in walk(folder, ""))


def _children(folder: Path) -> Children:
    folders, files = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_hidden(entry.name):
                continue
            # A Path takes a link to itself for a missing file, where the faster entry would raise.
            target = Path(entry) if entry.is_symlink() else entry
            if target.is_dir():
                folders.append(entry.name)
            elif target.is_file() or not Path(entry).exists():
                files.append(entry.name)
    return Children(sorted(folders), sorted(files))
