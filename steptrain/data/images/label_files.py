"""Finds the files that give images their labels, and chooses one for each split.

A label file is a text file in the data's folder, or in a folder there, whose rows name images by path or by id.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from steptrain.data.images.decoding import has_image_suffix
from steptrain.data.images.map_header import IMAGE_HEADING, Header, find_header
from steptrain.data.images.map_lines import (
    Locator,
    count_found,
    fields_of,
    locators_around,
    locators_of_parts,
    named_image,
)
from steptrain.data.images.photos import children, holds_images
from steptrain.data.names import split_of
from steptrain.errors import DataError
from steptrain.system.files import file_start

_NAME = re.compile(r"(?:map[-_ ]?)?(.+?)[-_ .]?(?:map|list|labels)?(?:\.(?:txt|csv|tsv|lst|map))+", re.I)
_DATA_SUFFIXES = (
    *(".csv", ".tsv", ".npz", "ubyte", ".gz", ".npy", ".mat", ".parquet", ".pkl"),
    *(".json", ".jsonl", ".xml", ".xlsx", ".xls", ".ods"),
)
_LABELS_FOLDER = re.compile(r"(.*[-_ ])?(label|annotation)s?([-_ ].*)?", re.I)
_SNIFF_BYTES = 2**16
_SNIFF_LINES = 20
# A folder with more text files than this has one for each image.
_MAX_TEXT_FILES = 20
_MAX_FOLDERS = 32
_MAX_PLAIN_COLUMNS = 8
# A few images may be missing, which is then reported.
_MIN_ID_SHARE = 0.8


@dataclass(frozen=True)
class LabelFile:
    path: Path
    name: str
    """Relative to the data's folder."""
    header: Header | None = None
    is_plain: bool = True
    """Whether it lies at the top, and has little in it but images and labels. Any other may be mere notes."""
    is_table: bool = False
    """Whether its other columns are features, so that it is data in itself."""
    spans_parts: bool = False
    """Whether it leaves out the folders of its images, which are named like part_1/ and part_2/."""

    @property
    def split(self) -> str | None:
        """The split that its name gives, or else the name of its folder."""
        return _split_in_name(self.path.name) or split_of(self.name.rpartition("/")[0])

    @property
    def is_for_training(self) -> bool:
        return self.split in (None, "train")

    @property
    def says_labels(self) -> bool:
        """Whether its name or its header says that it holds labels."""
        return self.split is not None or self.has_column(None) or "label" in self.path.name.lower()

    def has_column(self, label_column: str | None) -> bool:
        return self.header is not None and self.header.column_named(label_column) is not None


def find_label_files(folder: Path) -> list[LabelFile]:
    found = []
    for prefix, names in _listings(folder):
        texts = [name for name in names if _NAME.fullmatch(name)]
        if prefix and len(texts) > _MAX_TEXT_FILES:
            texts = [name for name in texts if not name.lower().endswith(".txt")][:_MAX_TEXT_FILES]
        found += [file for name in texts if (file := as_label_file(folder / prefix / name, prefix + name))]
    return found


def find_maps(folder: Path) -> list[Path]:
    """Find the label files that decide how a folder is read, whatever else is in it."""
    names = filter(_split_in_name, children(folder).files)
    return [file.path for name in names if (file := as_label_file(folder / name, name)) and file.is_plain]


def as_label_file(path: Path, name: str) -> LabelFile | None:
    """Return None unless it is named as a map, or its first lines name images."""
    lines = _first_lines(path)
    header, at_top = find_header(lines), "/" not in name
    if _split_in_name(path.name) and "map" in path.name.lower():
        return LabelFile(path, name, header, at_top)
    if naming := [line for line in lines if named_image(line)]:
        is_narrow = any(len(re.findall(r"[,;\t]", line)) < _MAX_PLAIN_COLUMNS for line in naming)
        spans_parts = any(count_found(parts, lines, header) for parts in locators_of_parts(path, by_id=False))
        if is_narrow and at_top:
            return LabelFile(path, name, header, spans_parts=spans_parts)
        if spans_parts:
            return LabelFile(path, name, header, is_plain=False, spans_parts=True)
        for locator in chain(*locators_around(path)):
            if count_found(locator, lines, header):
                is_table = not is_narrow and (
                    header is None or header.holds_features(header.image_column(locator.find))
                )
                return LabelFile(path, name, header, is_plain=False, is_table=is_table)
        return None
    return _listing_ids(path, name, lines, header)


def choose(files: list[LabelFile], label_column: str | None, *, has_rival_folders: bool) -> list[LabelFile]:
    """Return the likeliest label file of each split, and several where they are equally likely."""

    def doubts(file: LabelFile) -> tuple[bool, ...]:
        lacks_column = label_column is not None and not file.has_column(label_column)
        return lacks_column, not file.is_plain, "/" in file.name, file.split is None, not file.says_labels

    # A competition's sample submission has placeholders for labels.
    others = [file for file in files if "submission" not in file.path.name.lower()]
    has_rival = any(file.is_for_training and (file.says_labels or "/" not in file.name) for file in others)
    if has_rival or (has_rival_folders and all(file.split != "train" for file in files)):
        files = others
    if training := min((file for file in files if file.is_for_training), key=doubts, default=None):
        files = [file for file in files if file.is_for_training or _belongs_with(file, training)]
    least: dict[str, tuple[bool, ...]] = {}
    for file in sorted(files, key=doubts):
        least.setdefault(file.split or "train", doubts(file))
    return [file for file in files if doubts(file) == least[file.split or "train"]]


def _belongs_with(held_out: LabelFile, training: LabelFile) -> bool:
    """False for a file that is merely named like a split, such as the predictions in runs/test.csv."""
    if training.is_plain:
        return held_out.is_plain
    return held_out.path.parent == training.path.parent or split_of(held_out.name.rpartition("/")[0]) is not None


def possible_label_files(folder: Path, files: list[LabelFile]) -> list[str]:
    """Name the label files, and the other files and folders that may hold labels, at the top or in a split."""
    others = (
        prefix + name
        for prefix, names in _listings(folder)
        if not prefix or split_of(prefix)
        for name in names
        if name.lower().endswith(_DATA_SUFFIXES) or (_NAME.fullmatch(name) and "label" in name.lower())
    )
    folders = (
        f"{prefix}{name}/"
        for prefix, _ in _listings(folder)
        if not prefix or split_of(prefix)
        for name in children(folder / prefix).folders
        if _LABELS_FOLDER.fullmatch(name)
        and not holds_images(folder / prefix / name)
        and not any(file.name.startswith(f"{prefix}{name}/") for file in files)
    )
    return sorted({*others, *folders, *(file.name for file in files)})


def _listings(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield the prefix and the files, images aside, of the folder and of the folders in it."""
    inner = sorted(children(folder).folders, key=lambda name: split_of(name) is None)
    for prefix in ["", *(f"{name}/" for name in islice(inner, _MAX_FOLDERS))]:
        try:
            yield prefix, [name for name in children(folder / prefix).files if not has_image_suffix(name)]
        except DataError:
            continue  # reported if its images are needed


def _split_in_name(name: str) -> str | None:
    match = _NAME.fullmatch(name)
    return split_of(match[1]) if match else None


def _first_lines(path: Path) -> list[str]:
    # Suffixes and most ids are ASCII in every encoding, once UTF-16 has lost its zeros.
    text = file_start(path, _SNIFF_BYTES).replace(b"\0", b"").decode(errors="replace")
    return text.lstrip("\ufeff\ufffd").splitlines()[:_SNIFF_LINES]


def _listing_ids(path: Path, name: str, lines: list[str], header: Header | None) -> LabelFile | None:
    """Return None unless nearly every row has the id of an image, all in one folder or in its parts."""
    lines = [line for line in lines if line.strip()]
    are_pairs = all(len(fields_of(line)) == 2 for line in lines) and len(set(lines)) == len(lines)
    rows = len(header.rows) if header else len(lines) - 1
    if rows < 2 or not (header or are_pairs):
        return None

    def fits(locator: Locator) -> bool:
        has_ids = are_pairs or (header is not None and header.image_column(locator.find) is not None)
        return has_ids and count_found(locator, lines, header) >= _MIN_ID_SHARE * rows

    parts = locators_of_parts(path, by_id=True)
    for distance, locators in enumerate(chain(locators_around(path, by_id=True), [parts])):
        if locator := next(filter(fits, locators), None):
            is_plain = are_pairs and not distance and "/" not in name
            is_table = header is not None and _is_table(header, locator)
            return LabelFile(path, name, header, is_plain, is_table, spans_parts=any(map(fits, parts)))
    return None


def _is_table(header: Header, locator: Locator) -> bool:
    image = header.image_column(locator.find)
    says_image = image is not None and IMAGE_HEADING.fullmatch(header.names[image])
    is_wide = len(header.names) > _MAX_PLAIN_COLUMNS
    return header.holds_features(image) and (is_wide or not says_image or header.holds_measurements(image))
