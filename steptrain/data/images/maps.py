"""Reads map files such as trainmap.txt: an image's path and its label on each line.

A map states neither its encoding nor where its paths start. Both are chosen by which files exist.
"""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from steptrain.data.images.decoding import has_image_suffix
from steptrain.data.images.map_lines import LineParser, Locator, fields_of, named_image, trimmed
from steptrain.data.images.photos import Photo, Photos, children, walk
from steptrain.data.names import Shortlist, plural, split_of
from steptrain.data.options import PackOptions
from steptrain.data.source import DataProblem
from steptrain.data.text import candidate_encodings, read_lines
from steptrain.errors import DataError
from steptrain.system.files import file_start

_NAME = re.compile(r"(?:map[-_ ]?)?(.+?)[-_ .]?(?:map|list|labels)?(?:\.(?:txt|csv|tsv|lst|map))+", re.I)
_WHOLE_NUMBER = re.compile(r"(-?\d+)(\.0+)?")
_SNIFF_BYTES = 8192
_TRIAL_LINES = 200
_MAX_BASES = 32
# A few images may be missing, which is then reported.
_MIN_ID_SHARE = 0.8


def find_maps(folder: Path) -> list[Path]:
    return [folder / name for name in children(folder).files if _split_of_map(name) and is_map(folder / name)]


def find_unnamed_maps(folder: Path) -> list[Path]:
    """Find the maps whose name gives no split, such as labels.csv."""
    texts = (folder / name for name in children(folder).files if _NAME.fullmatch(name) and not _split_of_map(name))
    return [file for file in texts if is_map(file)]


def is_map(file: Path) -> bool:
    """True if it is named as a map, or its first lines name images or their ids beside only a few other values."""
    if _split_of_map(file.name) and "map" in file.name.lower():
        return True
    start = file_start(file, _SNIFF_BYTES)
    # Suffixes are ASCII in every encoding, once UTF-16 has lost its zeros.
    lines = start.replace(b"\0", b"").decode("latin-1").splitlines()[:20]
    return any(len(re.findall(r"[,;\t]", line)) < 8 and named_image(line) for line in lines) or _lists_ids(file, lines)


def open_maps(files: list[Path], options: PackOptions, *, whole_folder: bool) -> Photos:
    """`whole_folder`: whether the user gave the maps' folder, and so may expect all its images to be used."""
    warnings: list[str] = []
    found: list[Photo | DataProblem] = []
    seen: dict[str, str] = {}
    for file in files:
        split = _split_of_map(file.name) or "train"
        if seen.setdefault(split, file.name) != file.name:
            found.append(DataProblem(f"{seen[split]} and {file.name} both list {split} data. Move one away", False))
            continue
        try:
            found += _read_map(file, split, options, warnings)
        except DataError as error:
            found.append(DataProblem(error.message, skippable=False))
    found = _without_contradictions(_with_plain_integers(found))
    if whole_folder:
        listed = {photo.file for photo in found if isinstance(photo, Photo)}
        present = (photo for photo in walk(files[0].parent, "") if isinstance(photo, Photo))
        if rest := Shortlist(p.origin for p in present if p.file not in listed and has_image_suffix(p.file)):
            warnings.append(f"Left out {plural(rest.count, 'image')} that no map gives a label: {rest}.")
    elif "train" in seen and (others := Shortlist(f.name for f in find_maps(files[0].parent) if f != files[0])):
        warnings.append(f"The data is {files[0].name} alone. Give its folder to have {others} found too.")
    return Photos(lambda: found, warnings)


def _split_of_map(name: str) -> str | None:
    match = _NAME.fullmatch(name)
    return split_of(match[1]) if match else None


def _read_map(file: Path, split: str, options: PackOptions, warnings: list[str]) -> list[Photo | DataProblem]:
    lines = _decoded_lines(file, options.encoding, warnings)
    locator = _find_base(file, split, _sample_lines(lines), warnings)
    parser = LineParser(locator, options.label_column)
    found: list[Photo | DataProblem] = []
    unlabelled, last_title = 0, ""
    for number, line in enumerate(lines, 1):
        if not (content := trimmed(line)):
            continue
        place = f"{file.name} line {number}"
        entry = None if content.startswith(("# ", "//")) else parser.parse(line)
        if entry is None:
            if content.startswith(("#", "//")) or not any(map(str.isalnum, content)):  # a comment, or a rule
                continue
            if written := named_image(line):
                found.append(DataProblem(f'{place}: "{written[:200]}" is not in the folder'))
            elif parser.take_header(line):
                continue
            elif locator.by_id and (found or parser.id_in(line).isdecimal()):
                found.append(
                    DataProblem(f'{place}: no image in {locator.base.name}/ has the id "{parser.id_in(line)[:80]}"')
                )
            elif found:
                found.append(DataProblem(f'{place}: "{content[:80]}" is not the path of a file and a label'))
            else:
                last_title = f'line {number}, "{content[:80]}"'
                if len(warnings) < 20:
                    warnings.append(f'{place} names no image, and was taken for a title: "{content[:80]}".')
        elif locator.by_id and len(images := locator.images_called(entry.written)) > 1:
            names = " or ".join(Path(image).name for image in images)
            found.append(DataProblem(f'{place}: "{entry.written}" could be {names}. Keep one, or write the suffixes'))
        elif entry.surplus:
            advice = "Keep only the label, or add a header that calls its column `label`"
            found.append(DataProblem(f'{place}: "{entry.label[:80]}" is more than one label. {advice}'))
        elif not entry.label:
            unlabelled += 1
            found.append(DataProblem(f'{place}: "{entry.written}" has no label'))
        else:
            found.append(Photo(entry.file, f'{place}: "{entry.written}"', entry.label, split, listed=True))

    if locator.moved_from is not None:
        warnings.append(f"The absolute paths in {file.name} lead nowhere, so their ends were looked up beside it.")
    if (label_column := options.label_column) and parser.label_index is None:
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


def _with_plain_integers(found: list[Photo | DataProblem]) -> list[Photo | DataProblem]:
    """Read 3.0 as 3 if all labels are whole. pandas writes floats once a column has had a missing value."""
    labels = {photo.label for photo in found if isinstance(photo, Photo)}
    plain = {label: match[1] for label in labels if (match := _WHOLE_NUMBER.fullmatch(label))}
    if len(plain) < len(labels) or labels == set(plain.values()):
        return found
    return [replace(photo, label=plain[photo.label]) if isinstance(photo, Photo) else photo for photo in found]


def _without_contradictions(found: list[Photo | DataProblem]) -> list[Photo | DataProblem]:
    """Turn every line of a file that has two labels into a problem, since either label may be the wrong one."""
    first: dict[str, Photo] = {}
    other: dict[str, Photo] = {}
    for photo in found:
        if isinstance(photo, Photo) and first.setdefault(photo.file, photo).label != photo.label:
            other.setdefault(photo.file, photo)

    def checked(photo: Photo | DataProblem) -> Photo | DataProblem:
        if isinstance(photo, DataProblem) or photo.file not in other:
            return photo
        rival = other[photo.file] if photo.label == first[photo.file].label else first[photo.file]
        return DataProblem(f'{photo.origin} has the label "{photo.label}", but {rival.origin} has "{rival.label}"')

    return [*map(checked, found)]


def _decoded_lines(file: Path, stated: str | None, warnings: list[str]) -> list[str]:
    """Decode a map in the candidate encoding in which most of its files exist."""
    locators = _locators(file)

    def decoded(encoding: str) -> list[str]:
        return [line.removesuffix("\n") for line in read_lines(file, encoding, file.name)]

    def hits(lines: list[str]) -> int:
        lines = _sample_lines([line for line in lines if not line.isascii()])
        return next((count for locator in locators if (count := _hits(locator, lines))), 0)

    (encoding, warning), *others = candidate_encodings(file, file.name, stated)
    lines = decoded(encoding)
    # Even valid UTF-8 is no proof: the two bytes of 猫 in GBK are also è.
    if not all(map(str.isascii, lines)):
        most = hits(lines)
        # cp950 is Windows' form of Big5. The warning names it, and is hashed into the upload's reference.
        for encoding in (encoding for encoding, _ in others if encoding != "big5"):
            with suppress(DataError):  # a candidate may fit only the part of the file that was sampled
                if (count := hits(other := decoded(encoding))) > most:
                    lines, most = other, count
                    warning = f"{file.name} is not UTF-8. It was read as {encoding}, in which its files exist."
    if warning:
        warnings.append(warning)
    return lines


def _lists_ids(file: Path, lines: list[str]) -> bool:
    """True if these first lines are a header, then ids of one folder's images with a label each."""
    lines = [line for line in lines if line.strip()]
    if len(lines) < 3 or any(len(fields_of(line)) != 2 for line in lines) or len(set(lines)) < len(lines):
        return False
    return any(_hits(locator, lines) >= _MIN_ID_SHARE * (len(lines) - 1) for locator in _locators(file, by_id=True))


def _locators(file: Path, *, by_id: bool = False) -> list[Locator]:
    bases = [file.parent, *(file.parent / name for name in children(file.parent).folders[:_MAX_BASES])]
    return [Locator(base, by_id=by_id) for base in dict.fromkeys([*bases, file.parent.parent])]


def _find_base(file: Path, split: str, lines: list[str], warnings: list[str]) -> Locator:
    """Find where the paths start: beside the map, else in a folder there or in the one above."""
    locators = _locators(file)
    if not any(map(named_image, lines)) and not any(_hits(locator, lines) for locator in locators):
        locators = _locators(file, by_id=True)
    if _hits(locators[0], lines):
        return locators[0]
    hits = {locator: _hits(locator, lines) for locator in locators[1:]}
    best = [locator for locator, count in hits.items() if count == max(hits.values()) > 0]
    best = [locator for locator in best if split_of(locator.base.name) == split] or best
    if not best:
        return Locator(file.parent)
    if len(best) > 1:
        one, other = (locator.base.name for locator in best[:2])
        raise DataError(f"the paths in {file.name} fit both {one}/ and {other}/. Start them with the folder's name")
    where = "the folder above it" if best[0].base == file.parent.parent else f"{best[0].base.name}/"
    warnings.append(f"The paths in {file.name} were taken to start in {where}.")
    return best[0]


def _sample_lines(lines: list[str]) -> list[str]:
    lines = [line for line in lines if line.strip()]
    return lines[:: len(lines) // _TRIAL_LINES + 1]


def _hits(locator: Locator, lines: list[str]) -> int:
    """Count the lines whose file exists."""
    parser, count = LineParser(locator), 0
    for line in lines:
        if parser.parse(line) is not None:
            count += 1
        elif not count:
            parser.take_header(line)
    locator.moved_from = None  # counting must not fix the prefix for the real read
    return count
