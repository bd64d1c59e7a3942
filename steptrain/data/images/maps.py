"""Reads map files such as trainmap.txt: an image's path and its label on each line."""

import re
from dataclasses import replace
from pathlib import Path

from steptrain.data.images.decoding import has_image_suffix
from steptrain.data.images.map_guesses import lists_ids, settle
from steptrain.data.images.map_lines import LineParser, named_image, trimmed
from steptrain.data.images.photos import Photo, Photos
from steptrain.data.images.walking import children, walk
from steptrain.data.names import split_of
from steptrain.data.problems import Tally, counted
from steptrain.data.source import Problem
from steptrain.errors import DataError

_NAME = re.compile(r"(?:map[-_ ]?)?(.+?)[-_ .]?(?:map|list|labels)?(?:\.(?:txt|csv|tsv|lst|map))+", re.I)
_WHOLE_NUMBER = re.compile(r"(-?\d+)(\.0+)?")
_SNIFF_BYTES = 8192


def find_maps(folder: Path) -> list[Path]:
    return [folder / name for name in children(folder).files if _split_of_map(name) and is_map(folder / name)]


def find_unnamed_maps(folder: Path) -> list[Path]:
    """Those whose name gives no split, such as labels.csv."""
    texts = (folder / name for name in children(folder).files if _NAME.fullmatch(name) and not _split_of_map(name))
    return [file for file in texts if is_map(file)]


def is_map(file: Path) -> bool:
    """By its name, or because its first lines name images or their ids. A table's lines have many more values."""
    if _split_of_map(file.name) and "map" in file.name.lower():
        return True
    try:
        with file.open("rb") as stream:
            start = stream.read(_SNIFF_BYTES)
    except OSError:
        return False
    # Suffixes are ASCII in every encoding, once UTF-16 has lost its zeros.
    lines = start.replace(b"\0", b"").decode("latin-1").splitlines()[:20]
    return any(len(re.findall(r"[,;\t]", line)) < 8 and named_image(line) for line in lines) or lists_ids(file, lines)


def open_maps(files: list[Path], label_column: str | None, *, whole_folder: bool) -> Photos:
    """`whole_folder`: whether the user gave the maps' folder, and so may expect all its images to be used."""
    warnings: list[str] = []
    found: list[Photo | Problem] = []
    seen: dict[str, str] = {}
    for file in files:
        split = _split_of_map(file.name) or "train"
        if seen.setdefault(split, file.name) != file.name:
            found.append(Problem(f"{seen[split]} and {file.name} both list {split} data. Move one away", False))
            continue
        try:
            found += _read_map(file, split, label_column, warnings)
        except DataError as error:
            found.append(Problem(error.message, skippable=False))
    found = _without_contradictions(_with_plain_integers(found))
    if whole_folder:
        listed = {photo.file for photo in found if isinstance(photo, Photo)}
        present = (photo for photo in walk(files[0].parent, "") if isinstance(photo, Photo))
        if rest := Tally.of(p.origin for p in present if p.file not in listed and has_image_suffix(p.file)):
            warnings.append(f"Left out {counted(rest.count, 'image')} that no map gives a label: {rest}.")
    elif "train" in seen and (others := Tally.of(f.name for f in find_maps(files[0].parent) if f != files[0])):
        warnings.append(f"The data is {files[0].name} alone. Give its folder to have {others} found too.")
    return Photos(lambda: found, warnings)


def _split_of_map(name: str) -> str | None:
    match = _NAME.fullmatch(name)
    return split_of(match[1]) if match else None


def _read_map(file: Path, split: str, label_column: str | None, warnings: list[str]) -> list[Photo | Problem]:
    text, locator = settle(file, split, warnings)
    parser = LineParser(locator.find, label_column, by_id=locator.by_id)
    found: list[Photo | Problem] = []
    unlabelled, last_title = 0, ""
    for number, line in enumerate(text.split("\n"), 1):
        if not (content := trimmed(line)):
            continue
        place = f"{file.name} line {number}"
        entry = None if content.startswith(("# ", "//")) else parser.parse(line)
        if entry is None:
            if content.startswith(("#", "//")) or not any(map(str.isalnum, content)):  # a comment, or a rule
                continue
            if written := named_image(line):
                found.append(Problem(f'{place}: "{written[:200]}" is not in the folder'))
            elif parser.take_header(line):
                continue
            elif locator.by_id and (found or parser.id_in(line).isdecimal()):
                found.append(
                    Problem(f'{place}: no image in {locator.base.name}/ has the id "{parser.id_in(line)[:80]}"')
                )
            elif found:
                found.append(Problem(f'{place}: "{content[:80]}" is not the path of a file and a label'))
            else:
                last_title = f'line {number}, "{content[:80]}"'
                if len(warnings) < 20:
                    warnings.append(f'{place} names no image, and was taken for a title: "{content[:80]}".')
        elif locator.by_id and len(images := locator.images_called(entry.written)) > 1:
            names = " or ".join(Path(image).name for image in images)
            found.append(Problem(f'{place}: "{entry.written}" could be {names}. Keep one, or write the suffixes'))
        elif entry.surplus:
            advice = "Keep only the label, or add a header that calls its column `label`"
            found.append(Problem(f'{place}: "{entry.label[:80]}" is more than one label. {advice}'))
        elif not entry.label:
            unlabelled += 1
            found.append(Problem(f'{place}: "{entry.written}" has no label'))
        else:
            found.append(Photo(entry.file, f'{place}: "{entry.written}"', entry.label, split, listed=True))

    if locator.moved_from is not None:
        warnings.append(f"The absolute paths in {file.name} lead nowhere, so their ends were looked up beside it.")
    if label_column and not parser.has_label_column:
        raise DataError(f'{file.name} has no header with the column "{label_column}" that data.label_column names')
    if unlabelled == len(found):
        lack = "has no labels" if found else "lists no images"
        advice = "Each line needs a path and a label, as in: cats/7.jpg cat"
        if last_title and not found:
            lack = f"names no file that exists (see {last_title})"
            advice += ". An id such as 7 needs an image such as 7.png, beside the map or in one folder there"
        if split == "train":
            raise DataError(f"{file.name} {lack}. {advice}")
        warnings.append(f"{file.name} {lack}, so it is not used.")
        return []
    return found


def _with_plain_integers(found: list[Photo | Problem]) -> list[Photo | Problem]:
    """pandas writes the label 3 as 3.0 once its column has had a gap."""
    labels = {photo.label for photo in found if isinstance(photo, Photo)}
    plain = {label: match[1] for label in labels if (match := _WHOLE_NUMBER.fullmatch(label))}
    if len(plain) < len(labels) or labels == set(plain.values()):
        return found
    return [replace(photo, label=plain[photo.label]) if isinstance(photo, Photo) else photo for photo in found]


def _without_contradictions(found: list[Photo | Problem]) -> list[Photo | Problem]:
    """A file with two labels loses both lines, since nothing says which is right."""
    first: dict[str, Photo] = {}
    other: dict[str, Photo] = {}
    for photo in found:
        if isinstance(photo, Photo) and first.setdefault(photo.file, photo).label != photo.label:
            other.setdefault(photo.file, photo)

    def checked(photo: Photo | Problem) -> Photo | Problem:
        if isinstance(photo, Problem) or photo.file not in other:
            return photo
        rival = other[photo.file] if photo.label == first[photo.file].label else first[photo.file]
        return Problem(f'{photo.origin} has the label "{photo.label}", but {rival.origin} has "{rival.label}"')

    return [*map(checked, found)]
