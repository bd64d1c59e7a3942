"""Reads map files such as trainmap.txt: an image's path and its label on each line.

A map states neither its encoding nor where its paths start. Both are chosen by which files exist.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from steptrain.data.cells import whole_number
from steptrain.data.images.decoding import has_image_suffix
from steptrain.data.images.extras import names_extras
from steptrain.data.images.label_files import LabelFile, find_maps
from steptrain.data.images.map_header import SPLIT_HEADING, Header, find_header, flag, sample_lines
from steptrain.data.images.map_lines import (
    LineParser,
    Locator,
    count_found,
    locators_around,
    locators_of_parts,
    named_image,
    trimmed,
)
from steptrain.data.images.photos import Photo, Photos, walk
from steptrain.data.names import Shortlist, abridged, is_missing, plural, quoted, split_of, words_of
from steptrain.data.options import PackOptions
from steptrain.data.packed import SPLITS
from steptrain.data.source import MULTI_LABEL_ADVICE, DataProblem
from steptrain.data.text import candidate_encodings, read_lines
from steptrain.errors import DataError

_WHOLE_NUMBER = re.compile(r"(-?\d+)(\.0+)?")
# As numpy.savetxt writes it. Without the sign, 1e5 may be a code.
_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE]\+\d\d")
# So few images may well be one for each class.
_FEW_ROWS = 10


class NoLabelsError(DataError):
    """A training map only lists, numbers or splits its images."""

    def __init__(self, message: str, file: LabelFile, images: list[str]) -> None:
        super().__init__(message, field="data")
        self.file = file
        self.images = images


def open_maps(files: list[LabelFile], options: PackOptions, folder: Path | None) -> Photos:
    """`folder`: the data's folder, if the user gave that, and so may expect all its images to be used."""
    warnings: list[str] = []
    by_split: dict[str, LabelFile] = {}
    found: list[Photo | DataProblem] = []
    training = next((file for file in files if file.is_for_training), None)
    for file in files:
        split = file.split or "train"
        if (first := by_split.setdefault(split, file)) is not file:
            problem = f"{first.name} and {file.name} both list {split} data. Move one away, or give one as the data"
            found.append(DataProblem(problem, skippable=False))
            continue
        try:
            found += _read_map(file, training.header if training else None, options, warnings)
        except NoLabelsError:
            raise
        except DataError as error:
            found.append(DataProblem(error.message, skippable=False))
    found = _without_contradictions(_with_plain_integers(found))
    if folder:
        listed = {os.path.normpath(photo.file) for photo in found if isinstance(photo, Photo)}
        present = (photo for photo in walk(folder, "") if isinstance(photo, Photo))
        if rest := Shortlist(p.origin for p in present if p.file not in listed and has_image_suffix(p.file)):
            warnings.append(f"Left out {plural(rest.count, 'image')} that no map gives a label: {rest}.")
    elif training:
        warnings += _held_out_maps_beside(training, options)
    return Photos(lambda: found, warnings)


def _held_out_maps_beside(training: LabelFile, options: PackOptions) -> Iterator[str]:
    given = {split for split, value in options.extra_splits().items() if isinstance(value, Path)}
    maps = (LabelFile(path, path.name) for path in find_maps(training.path.parent))
    if others := Shortlist(file.name for file in maps if not file.is_for_training and file.split not in given):
        advice = "To use one, give it as data.validation or data.test"
        yield f"The data is {training.name} alone. Not used: {others}. {advice}."


def _read_map(
    file: LabelFile, training_header: Header | None, options: PackOptions, warnings: list[str]
) -> list[Photo | DataProblem]:
    split = file.split or "train"
    lines = _decoded_lines(file, options.encoding, warnings)
    header = find_header(lines)
    if split != "train" and _lacks_labels(header, training_header, options.label_column):
        warnings.append(f"{file.name} has no labels, so it is not used.")
        return []
    locator = _find_base(file, sample_lines(lines), header, warnings)
    parser = LineParser(locator, header, options.label_column)
    found: list[Photo | DataProblem] = []
    unlabelled: list[str] = []
    surplus, last_title, is_label_first = 0, "", False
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
                    is_below_header = header is not None and header.line in lines[: number - 1]
                    outcome = "is left out" if is_below_header else "was taken for a title"
                    warnings.append(f'{place} names no image, and {outcome}: "{content[:80]}".')
        elif len(images := locator.images_called(entry.written)) > 1:
            start = os.path.commonpath(images)
            names = " or ".join(Path(image).relative_to(start).as_posix() for image in images)
            found.append(DataProblem(f'{place}: "{entry.written}" could be {names}. Keep one, or write paths in full'))
        elif entry.surplus:
            surplus += 1
            fix = "set data.label_column" if header else "add a header that calls its column `label`"
            advice = MULTI_LABEL_ADVICE if parser.one_hot else f"Keep only the label, or {fix}"
            found.append(DataProblem(f'{place}: "{entry.label[:80]}" is more than one label. {advice}'))
        elif not entry.label:
            unlabelled.append(entry.file)
            found.append(DataProblem(f'{place}: "{entry.written}" has no label'))
        else:
            found.append(Photo(entry.file, f'{place}: "{entry.written}"', entry.label, split, listed=True))
            is_label_first = content.startswith(entry.label) and not content.startswith(entry.written)

    if locator.moved_from is not None:
        warnings.append(f"The absolute paths in {file.name} lead nowhere, so their ends were looked up beside it.")
    if (label_column := options.label_column) and parser.label_index is None:
        problem = f'{file.name} has no header with the column "{label_column}" that data.label_column names'
        raise DataError(f"{problem}. {_column_advice(header)}" if header else problem)
    if 2 * surplus > len(found):
        may_be_tags = header is None or len(header.names) == 2 or header.flag_columns(parser.image_index)
        advice = _column_advice(header) + (f". {MULTI_LABEL_ADVICE}" if may_be_tags else "")
        if split == "train" or training_header is None:
            raise DataError(f"{file.name}: no column is clearly the label. {advice}")
        warnings.append(f"{file.name} is not used, since no column is clearly the label. {advice}.")
        return []
    photos = [photo for photo in found if isinstance(photo, Photo)]
    if split == "train" and not (options.label_column or parser.one_hot or file.has_column(None)):
        labels = [photo.label for photo in photos]
        column = "its other column"
        if header and parser.label_index is not None:
            column = f"its column {quoted(header.names[parser.label_index])}"
        numbers_rows = _numbers_rows(file, labels, is_first=is_label_first)
        if numbers_rows or _names_splits(file, labels, header, parser.label_index):
            purpose = "numbers the rows" if numbers_rows else "names the split"
            raise NoLabelsError(
                f"{file.name} has no labels: {column} only {purpose}. "
                "Add the labels in a column with the heading `label`, or give that heading to this one",
                file,
                [photo.file for photo in photos],
            )
    if header and len(header.names) > 2:
        warnings += _unused_columns(file, header, parser, by_id=locator.by_id)
    if len(unlabelled) == len(found):
        lack = "has no labels" if found else "lists no images"
        advice = "Each line needs a path and a label, as in: cats/7.jpg cat"
        if last_title and not found:
            lack = f"names no file that exists (see {last_title})"
            advice += ". An id such as 7 needs an image such as 7.png, beside the map or in one folder there"
        if split == "train" and found:
            raise NoLabelsError(f"{file.name} {lack}. {advice}", file, unlabelled)
        if split == "train":
            raise DataError(f"{file.name} {lack}. {advice}")
        warnings.append(f"{file.name} {lack}, so it is not used.")
        return []
    return found


def _numbers_rows(file: LabelFile, labels: list[str], *, is_first: bool) -> bool:
    """True if each row has a number of its own, unless the file looks like a map with one image for each class."""
    if not all(map(str.isdecimal, labels)) or len(set(labels)) < len(labels) or "map" in file.path.name.lower():
        return False
    return len(labels) > 2 if is_first else len(labels) > _FEW_ROWS and not file.says_labels


def _names_splits(file: LabelFile, labels: list[str], header: Header | None, column: int | None) -> bool:
    """True for train and test, and for numbers under a heading such as `partition`, or in a file that is named so."""
    values = set(labels)
    if len(values) > 1 and all(split_of(value) and len(words_of(value)) == 1 for value in values):
        return True
    if not values or not all(flag(value) is not None or value.isdecimal() for value in values):
        return False
    if header is None:
        return file.split is None and len(values) <= len(SPLITS) and bool(SPLIT_HEADING.fullmatch(file.path.stem))
    return any(map(SPLIT_HEADING.fullmatch, header.names if column is None else [header.names[column]]))


def _unused_columns(file: LabelFile, header: Header, parser: LineParser, *, by_id: bool) -> Iterator[str]:
    if (column := header.split_column()) is not None and column != parser.label_index:
        yield (
            f"{file.name}: the column {quoted(header.names[column])} is not used, so all rows are "
            f"{file.split or 'train'} data. To keep those splits, save their rows as train.csv, val.csv and test.csv."
        )
    if by_id and not parser.one_hot and header.holds_features(parser.image_index):
        yield (
            f"{file.name} gives the images their labels, and its other columns are not used. To train on those "
            "columns instead, move it away from the images."
        )


def _lacks_labels(header: Header | None, training: Header | None, label_column: str | None) -> bool:
    """True if it has the training file's columns but for the label's, as a competition's test.csv does."""
    if header is None or training is None or not set(header.names) < set(training.names):
        return False
    label = training.column_named(label_column)
    candidates = training.label_candidates(None) if label is None else [label]
    kept = [column for column in candidates if training.names[column] in header.names]
    # Without a label's name, the candidates include the images' column.
    return len(kept) <= (1 if label is None else 0)


def _column_advice(header: Header | None) -> str:
    if header is None:
        return "Each line has more than one label. Keep only one, or add a header that calls its column `label`"
    return f"Set data.label_column to one of {abridged([quoted(name) for name in header.names if name])}"


def _with_plain_integers(found: list[Photo | DataProblem]) -> list[Photo | DataProblem]:
    """Read 3.0 as 3 if all labels are whole or missing. pandas writes floats once a column has had a missing value."""
    labels = {photo.label for photo in found if isinstance(photo, Photo)}
    plain = {label: number for label in labels if (number := _plain_integer(label))}
    missing = {label for label in labels if is_missing(label)} if len(plain) > 1 else set()
    if len(plain) + len(missing) < len(labels) or labels == set(plain.values()):
        return found

    def converted(photo: Photo) -> Photo | DataProblem:
        if photo.label in missing:
            return DataProblem(f'{photo.origin} has "{photo.label}" for a label. If that is a class, rename it')
        return replace(photo, label=plain[photo.label])

    return [converted(photo) if isinstance(photo, Photo) else photo for photo in found]


def _plain_integer(label: str) -> str | None:
    if _EXPONENT.fullmatch(label) and (number := whole_number(label, ".")) is not None:
        return str(number)
    return match[1] if (match := _WHOLE_NUMBER.fullmatch(label)) else None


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
        problem = f'{photo.origin} has the label "{photo.label}", but {rival.origin} has "{rival.label}"'
        is_first_of_several = len(other) > 1 and photo is first[next(iter(other))]
        return DataProblem(f"{problem}. {MULTI_LABEL_ADVICE}" if is_first_of_several else problem)

    return [*map(checked, found)]


def _decoded_lines(file: LabelFile, stated: str | None, warnings: list[str]) -> list[str]:
    """Decode a map in the candidate encoding in which most of its files exist."""
    locators = next(locators_around(file.path))

    def decoded(encoding: str) -> list[str]:
        return [line.removesuffix("\n") for line in read_lines(file.path, encoding, file.name)]

    def hits(lines: list[str]) -> int:
        lines = sample_lines([line for line in lines if not line.isascii()])
        return next((count for locator in locators if (count := count_found(locator, lines, None))), 0)

    (encoding, warning), *others = candidate_encodings(file.path, file.name, stated)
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


def _find_base(file: LabelFile, lines: list[str], header: Header | None, warnings: list[str]) -> Locator:
    """Find where the paths start: beside the map, else in the nearest folder in which they exist."""
    beside = file.path.parent
    tiers = list(locators_around(file.path))
    parts = locators_of_parts(file.path, by_id=False)
    if not any(map(named_image, lines)):
        parts += locators_of_parts(file.path, by_id=True)
        near_ids, far_ids = locators_around(file.path, by_id=True)
        tiers = [tiers[0], near_ids, tiers[1], far_ids]
    for locators in [*tiers, parts]:
        if locators and locators[0].base == beside and count_found(locators[0], lines, header):
            return locators[0]
        hits = {locator: count_found(locator, lines, header) for locator in locators}
        if most := max(hits.values(), default=0):
            hits |= {whole: count for whole in parts if (count := count_found(whole, lines, header)) > most}
        best = [locator for locator, count in hits.items() if count == max(hits.values()) > 0]
        shown = {locator: Path(os.path.relpath(locator.base, beside)).as_posix() for locator in best}
        best = [locator for locator in best if split_of(locator.base.name) == (file.split or "train")] or best
        best = [locator for locator in best if not names_extras(locator.base.name)] or best
        if len(best) > 1:
            one, other = (shown[locator] for locator in best[:2])
            raise DataError(f"the paths in {file.name} fit both {one}/ and {other}/. Start them with the folder's name")
        if best:
            where = "the folder above it" if best[0].base == beside.parent else f"{shown[best[0]]}/"
            warnings.append(f"The paths in {file.name} were taken to start in {where}.")
            return best[0]
    return Locator(beside)
