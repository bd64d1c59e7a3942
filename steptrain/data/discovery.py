"""Recognises the format of the data at a path, finds each split's files, and opens the reader for them."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

from steptrain.data.arrays import ArraySource, role_of, stored_arrays
from steptrain.data.idx import starts_as_idx
from steptrain.data.images.decoding import has_image_suffix, is_image, measure
from steptrain.data.images.label_files import (
    LabelFile,
    as_label_file,
    choose,
    find_label_files,
    find_maps,
    possible_label_files,
)
from steptrain.data.images.maps import NoLabelsError, open_maps
from steptrain.data.images.photos import ClassFolders, Photo, Photos, children, image_folders, walk
from steptrain.data.names import Shortlist, is_hidden, plural, split_of, words_of
from steptrain.data.options import PackOptions
from steptrain.data.packed import SPLITS
from steptrain.data.source import Source
from steptrain.data.tables.table import spreadsheet_error
from steptrain.data.tables.table_source import TableSource
from steptrain.data.unpacking import first_bytes, reporting_damage
from steptrain.errors import DataError

Format = Literal["idx", "numpy", "table", "text", "workbook"]

_FORMAT_OF_SUFFIX: dict[str, Format] = {
    **dict.fromkeys((".npz", ".npy"), "numpy"),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), "table"),
    **dict.fromkeys((".txt", ".data", ".dat"), "text"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"), "workbook"),
}
_PHOTO = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|p[bgp]m|avif|heic)\b", re.I)
_IDX_NAME = re.compile(r"idx\d?([-._]ubyte)?$|ubyte$|^(train|test|t10k|val\w*)[-._](images|labels)$")
_PREFERENCE: tuple[Format, ...] = ("idx", "numpy", "table", "text", "workbook")
_MAX_FOLDERS_SEARCHED = 50
_ROLE_WORDS = frozenset({"images", "imgs", "x", "labels", "y", "gz"})
_EXPECTED = (
    "Give a folder with one subfolder of images for each class, a folder with a trainmap.txt, "
    "a folder of IDX files, or a CSV, TSV or .npz file"
)
# Fewer images than this beside a long table are plots.
_MANY_IMAGES = 20
_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".7z", ".rar")


@dataclass(frozen=True)
class File:
    path: Path
    name: str
    """Relative to the data's folder."""
    format: Format


def recognise(path: Path, options: PackOptions) -> Photos | Source:
    """Open the reader for whatever is at the path, or raise a DataError that lists the accepted formats."""
    if path.is_dir():
        found = _open_folder(path.resolve(), options)
    elif path.is_file():
        found = _open_file(path.parent.resolve() / path.name, options)
    else:
        raise DataError(f"{path} is not a file or a folder", field="data")
    if found is not None:
        return found
    if path.name.lower().endswith(_ARCHIVES):
        raise DataError(f"{path} is an archive. Unpack it, and give the folder", field="data")
    files = [path / name for name in children(path).files] if path.is_dir() else [path]
    lack = "has images, but no labels for them" if any(is_image(str(file)) for file in files) else "has no data"
    unread = possible_label_files(path, []) if path.is_dir() and has_photos(path) else []
    advice = _unread_advice(unread) if unread else _EXPECTED
    raise DataError(f"{path} {lack} in a form that steptrain reads. {advice}", field="data")


def _open_file(file: Path, options: PackOptions) -> Photos | Source | None:
    if measure(str(file)):
        return None
    if (labels := as_label_file(file, file.name)) and not labels.is_table:
        return open_maps([labels], options, None)
    return open_arrays(file, options)


def _open_folder(folder: Path, options: PackOptions, above: Sequence[str] = ()) -> Photos | Source | None:
    """`above`: what may hold labels in the folders that wrap this one."""
    label_files = usable = find_label_files(folder)
    while True:
        try:
            return _open_with(folder, usable, label_files, options, above)
        except NoLabelsError as error:
            if error.file not in usable:
                raise
            usable = [file for file in usable if file != error.file]
            rivals = (file for file in usable if "/" not in file.name and "submission" not in file.name.lower())
            if error.file.split is None and any(file.is_for_training for file in rivals):
                continue
            classes = _class_folders(folder)
            if not (classes.has_classes(by_name=True) and classes.directly_hold(error.images)):
                raise
            usable = []


def _open_with(
    folder: Path, usable: list[LabelFile], label_files: list[LabelFile], options: PackOptions, above: Sequence[str]
) -> Photos | Source | None:
    """Label files come first if they are plain, and otherwise where neither tables nor folders give the labels."""
    with_images = image_folders(folder)
    chosen = choose(usable, options.label_column, has_rival_folders=len(with_images) > 1)
    training = [file for file in chosen if file.is_for_training]
    beside = possible_label_files(folder, label_files)

    def by_label_files() -> Photos:
        photos = open_maps(chosen, options, folder)
        source = f"The labels are from {Shortlist(file.name for file in chosen)}"
        if unused := Shortlist(name for name in beside if all(name != file.name for file in chosen)):
            photos.warnings.append(f"{source}. Not used: {unused}.")
        with suppress(DataError):  # an unreadable folder is reported if its images are needed
            if overridden := Shortlist(_class_folders(folder).overridden_by(photos)):
                photos.warnings.append(f"{source}, and not from the names of the folders {overridden}.")
        return photos

    # Labels for the test images alone say nothing about the class folders in train/.
    is_complete = bool(training) or "train" not in map(split_of, with_images)
    if is_complete and any(file.is_plain and (file.split or len(with_images) < 2) for file in chosen):
        return by_label_files()
    # Before tables, since a folder of photos often has a CSV file of notes. One folder of plots makes no classes.
    may_be_table = len(with_images) < 2 and usable == label_files
    if may_be_table and not _are_tables_labels(folder, chosen) and (arrays := open_arrays(folder, options)):
        arrays.warnings += _images_left_out(folder, arrays)
        return arrays
    inner = _wrapped_folder(folder, with_images)
    is_asked_for = options.label_column and any(file.has_column(options.label_column) for file in training)
    has_own_labels = inner is not None and any(file.path.parent == inner for file in chosen)
    by_name = any(file.says_labels or file.spans_parts for file in training)
    if chosen and not has_own_labels and (is_asked_for or not _class_folders(folder).has_classes(by_name=by_name)):
        return by_label_files()
    outside = [name for name in beside if not (inner and name.startswith(f"{inner.name}/"))]
    if inner and (found := _open_folder(inner, options, [*above, *outside])):
        outside += (f"{name}/" for name in children(folder).folders if name != inner.name)
        if outside and isinstance(found, Photos):
            found.warnings.append(f"The data is {inner.name}/. Not used: {Shortlist(sorted(set(outside)))}.")
        return found
    if inner or not with_images:
        return None
    return _by_class_folders(folder, beside, chosen, above)


def _by_class_folders(folder: Path, beside: list[str], chosen: list[LabelFile], above: Sequence[str]) -> Photos:
    photos = ClassFolders(folder, _unread_advice([*beside, *above]) if beside or above else None)
    if unused := Shortlist(beside):
        photos.warnings.append(f"The labels are the names of folders. Not used: {unused}.")
    if labelled := [file for file in chosen if file.is_for_training and file.has_column(None)]:
        photos.warnings.append(f"To take the labels from {labelled[0].name}, set data.label_column to their column.")
    return photos


def _unread_advice(names: list[str]) -> str:
    recipe = ". For boxes or other annotations, write a Recipe that reads the data through `files`"
    return (
        f"No labels were read from {Shortlist(names)}. A label file is CSV or text, with a row for each image that "
        "has its path and its label, as in: images/7.jpg,cat" + (recipe if any(n.endswith("/") for n in names) else "")
    )


def _are_tables_labels(folder: Path, chosen: list[LabelFile]) -> bool:
    """True if what `open_arrays` would read as a table only labels the images."""
    if not (labels := {file.path for file in chosen if not file.is_table and file.is_for_training}):
        return False
    files = find_files(folder)
    return not any(file.format in ("idx", "numpy") for file in files) and any(file.path in labels for file in files)


def _images_left_out(folder: Path, source: Source) -> list[str]:
    if not isinstance(source, TableSource):
        return []
    images = Shortlist(p.origin for p in walk(folder, "") if isinstance(p, Photo) and has_image_suffix(p.file))
    if images.count < min(_MANY_IMAGES, max(2, (source.expected_samples or 0) // 2)):
        return []
    return [
        f"Left out {plural(images.count, 'image')}, since the data was read as a table of features: {images}. "
        "To train on the images, list their paths and labels in a trainmap.txt."
    ]


def _class_folders(folder: Path) -> ClassFolders:
    while inner := _wrapped_folder(folder, image_folders(folder)):
        folder = inner
    return ClassFolders(folder)


def _wrapped_folder(folder: Path, with_images: list[str]) -> Path | None:
    names = with_images or children(folder).folders
    return folder / names[0] if len(names) == 1 and _is_wrapping(folder, folder / names[0]) else None


def _is_wrapping(outer: Path, inner: Path) -> bool:
    """True if `inner` is the data set itself, as an unpacked archive leaves it, and not its only class or split."""
    if outer.resolve().is_relative_to(inner.resolve()):
        return False
    if find_maps(inner):
        return True
    if split_of(inner.name) or any(is_image(str(outer / name)) for name in children(outer).files):
        return False
    return bool(image_folders(inner)) or not any(is_image(str(inner / name)) for name in children(inner).files)


def open_arrays(path: Path, options: PackOptions) -> Source | None:
    """Open a table or array file, or a folder of them. Return None for anything else, such as photos."""
    files = find_files(path)
    if not files:
        return None
    chosen = min((file.format for file in files), key=_PREFERENCE.index)
    if chosen == "workbook":
        raise spreadsheet_error(files[0].name)
    warnings = [f"{file.name} is not used." for file in files if file.format not in (chosen, "text")]
    files = [file for file in files if file.format == chosen]
    if chosen in ("table", "text"):
        return TableSource(_tables_by_split(files, warnings), options, warnings)
    arrays = [array for file in files for array in stored_arrays(file.path, file.name)]
    if path.is_file() and len(arrays) == 1 and role_of(arrays[0]) == "inputs":
        arrays += [array for file in _labels_beside(files[0]) for array in stored_arrays(file.path, file.name)]
    return ArraySource(arrays, options.label_column, warnings)


def find_files(path: Path) -> list[File]:
    if not path.is_dir():
        found = _format_of(path) if path.is_file() else None
        return [File(path, path.name, found)] if found and not (found == "text" and _lists_photos(path)) else []
    with reporting_damage(str(path)):
        files = _files_in(path, path, depth=2)
    if any(file.format == "idx" for file in files):
        return files
    if any(file.format in ("table", "text") and _lists_photos(file.path) for file in files):
        return []
    # Text files beside data are mostly notes, and so are tables beside folders of photos.
    files = [file for file in files if file.format != "text" or _is_named_as_table(file.name)]
    has_training_file = any(split_of(file.name) == "train" and file.format != "text" for file in files)
    return files if has_training_file or not has_photos(path, at_top=False) else []


def _files_in(folder: Path, root: Path, depth: int) -> list[File]:
    children = sorted(child for child in folder.iterdir() if not is_hidden(child.name))
    files = [
        File(child, child.relative_to(root).as_posix(), found)
        for child in children
        if not _PHOTO.fullmatch(child.suffix) and child.is_file() and (found := _format_of(child))
    ]
    if depth and not any(_PHOTO.fullmatch(child.suffix) and folder != root for child in children):
        folders = [child for child in children if child.is_dir()]
        for child in folders:
            # torchvision's MNIST/raw, a folder for each split, or an archive unpacked into a folder of its name.
            if split_of(child.name) or (not files and (child.name.lower() == "raw" or len(folders) == 1)):
                files += _files_in(child, root, depth - 1)
    return files


def _format_of(path: Path) -> Format | None:
    name = path.name.lower().removesuffix(".gz")
    suffix = Path(name).suffix
    if _PHOTO.fullmatch(suffix):
        return None
    if suffix in _FORMAT_OF_SUFFIX and suffix != ".dat":
        return _FORMAT_OF_SUFFIX[suffix]
    if _IDX_NAME.search(name):
        return "idx"
    try:
        return "idx" if starts_as_idx(first_bytes(path, 4)) else _FORMAT_OF_SUFFIX.get(suffix)
    except DataError:
        # The name does not mark it as data, so an unreadable file is ignored.
        return None


def _is_named_as_table(name: str) -> bool:
    return name.lower().endswith(".data") or (split_of(name) is not None and "map" not in name.lower())


def _lists_photos(path: Path) -> bool:
    """True if most lines name a photo, as in a map file. Dropping zero bytes covers UTF-16."""
    lines = [line for line in first_bytes(path, 2**14).replace(b"\0", b"").splitlines() if line.strip()]
    return 2 * sum(bool(_PHOTO.search(line.decode("latin-1"))) for line in lines) >= max(1, len(lines))


def has_photos(folder: Path, *, at_top: bool = True) -> bool:
    for current, folders, names in islice(os.walk(folder, followlinks=True), _MAX_FOLDERS_SEARCHED):
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        if (at_top or Path(current) != folder) and any(_PHOTO.search(name) and not is_hidden(name) for name in names):
            return True
    return False


def _labels_beside(inputs: File) -> list[File]:
    def other_words(name: str) -> set[str]:
        return {word for word in words_of(name) if not word.isdecimal()} - _ROLE_WORDS

    with reporting_damage(str(inputs.path.parent)):
        siblings = _files_in(inputs.path.parent, inputs.path.parent, depth=0)
    alike = (file for file in siblings if file.format == inputs.format and file != inputs)
    return [file for file in alike if other_words(file.name) == other_words(inputs.name)]


def _tables_by_split(files: list[File], warnings: list[str]) -> dict[str, tuple[Path, str]]:
    names = {file.name for file in files}
    by_split: dict[str | None, list[File]] = {}
    for file in files:
        is_gzipped_copy = file.name.lower().endswith(".gz") and file.name[:-3] in names
        if len(files) > 1 and (is_gzipped_copy or "submission" in file.name.lower()):
            warnings.append(f"{file.name} is not used.")
        else:
            by_split.setdefault(split_of(file.path.name) or split_of(file.name), []).append(file)
    if "train" in by_split:
        warnings += [f"{file.name} is not used." for file in by_split.pop(None, [])]
    elif None in by_split or len(by_split) == 1:
        by_split["train"] = by_split.pop(None if None in by_split else next(iter(by_split)))
    else:
        raise DataError(f"None of {', '.join(sorted(names))} is named as training data, as train.csv would be")
    for split, tables in by_split.items():
        if len(tables) > 1:
            raise DataError(
                f"{' and '.join(file.name for file in tables)} could each be the {split} split. Name one file as "
                "the data, or keep one table for each split, with the labels as one of its columns."
            )
    return {split: (file.path, file.name) for split in SPLITS for file in by_split.get(split, [])}
