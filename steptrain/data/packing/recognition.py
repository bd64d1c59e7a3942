"""Tells from what is at a path which reader it needs."""

from pathlib import Path

from steptrain.data.arrays.discovery import open_arrays
from steptrain.data.images.decoding import is_image, measure
from steptrain.data.images.folders import image_folders, open_folders
from steptrain.data.images.maps import find_maps, find_unnamed_maps, is_map, open_maps
from steptrain.data.images.photos import Photos
from steptrain.data.images.walking import children
from steptrain.data.names import split_of
from steptrain.data.problems import Tally
from steptrain.data.source import Source
from steptrain.errors import DataError

_EXPECTED = (
    "Give a folder with one subfolder of images for each class, a folder with a trainmap.txt, "
    "a folder of IDX files, or a CSV, TSV or .npz file"
)
_TABLES = (".csv", ".tsv", ".npz", "ubyte", ".gz")
_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".7z", ".rar")


def recognise(path: Path, label_column: str | None) -> Photos | Source:
    if path.is_dir():
        found = _open_folder(path.resolve(), label_column)
    elif path.is_file():
        found = _open_file(path.parent.resolve() / path.name, label_column)
    else:
        raise DataError(f"{path} is not a file or a folder", field="data")
    if found is not None:
        return found
    if path.name.lower().endswith(_ARCHIVES):
        raise DataError(f"{path} is an archive. Unpack it, and give the folder", field="data")
    files = [path / name for name in children(path).files] if path.is_dir() else [path]
    lack = "has images, but no labels for them" if any(is_image(str(file)) for file in files) else "has no data"
    raise DataError(f"{path} {lack} in a form that steptrain reads. {_EXPECTED}", field="data")


def _open_file(file: Path, label_column: str | None) -> Photos | Source | None:
    if measure(str(file)):
        return None
    if is_map(file):
        return open_maps([file], label_column, whole_folder=False)
    return open_arrays(file, label_column)


def _open_folder(folder: Path, label_column: str | None) -> Photos | Source | None:
    if maps := find_maps(folder):
        return open_maps(maps, label_column, whole_folder=True)
    pictured, lists = image_folders(folder), find_unnamed_maps(folder)
    # Before tables, since a folder of photos often has a CSV file of notes. One folder of plots makes no classes.
    if len(pictured) < 2:
        if len(lists) == 1 and not split_of(lists[0].name):
            return open_maps(lists, label_column, whole_folder=True)
        if (arrays := open_arrays(folder, label_column)) is not None:
            return arrays
        inner = pictured or children(folder).folders
        if len(inner) == 1 and _is_wrapping(folder, folder / inner[0]):
            return _open_folder(folder / inner[0], label_column)
    if not pictured:
        return None
    photos = open_folders(folder)
    tables = {name for name in children(folder).files if name.lower().endswith(_TABLES)}
    unused = sorted(tables | {file.name for file in lists}) + ["data.label_column"] * bool(label_column)
    if unused:
        photos.warnings.append(f"The labels are the names of folders. Not used: {Tally.of(unused)}.")
    return photos


def _is_wrapping(outer: Path, inner: Path) -> bool:
    """Whether `inner` is the data set itself, as unpacking an archive leaves it, and not its only class or split."""
    if outer.resolve().is_relative_to(inner.resolve()):
        return False
    if find_maps(inner):
        return True
    if split_of(inner.name) or any(is_image(str(outer / name)) for name in children(outer).files):
        return False
    return bool(image_folders(inner)) or not any(is_image(str(inner / name)) for name in children(inner).files)
