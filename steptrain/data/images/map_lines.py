"""Parses one line of a map file. Paths and labels may both hold spaces, so the files that exist decide the split."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from steptrain.data.images.decoding import has_image_suffix
from steptrain.data.images.extras import whole_of
from steptrain.data.images.map_header import DELIMITERS, ID_HEADING, LABEL_HEADINGS, Header, cells_of, flag
from steptrain.data.images.photos import children
from steptrain.data.names import normal, normal_label
from steptrain.data.text import split_cells
from steptrain.errors import DataError

_GAP = re.compile(r"[\s,;|]+")
_PADDING = re.compile(r"^[\s,;|\ufeff\u200b]+|[\s,;|\x1a\u200b]+$")
_NUMBERS = re.compile(r"-?[\d.]+(\s+-?[\d.]+)+")
_PATH_HEADING = re.compile(r"path|file|image|img|photo", re.I)
_LABEL_FOLDER = re.compile(r"label|annot|meta|csv|list|split", re.I)
_MAX_BASES = 32
_MAX_LINE = 4096
_ABSOLUTE = re.compile(r"[A-Za-z]:/|/")


@dataclass(frozen=True)
class MapEntry:
    written: str
    file: str
    label: str
    """Empty if the line has none."""
    surplus: bool = False
    """Whether more than one value could be the label."""


class Locator:
    """Finds the file that a map names, though the map may have been written on another system.

    Either slash is accepted. Letter case and the form of accents count only where they tell files apart.
    """

    def __init__(self, base: Path, *, by_id: bool = False) -> None:
        self.base = base
        self.by_id = by_id
        """Whether the map leaves out the suffixes, as in 7 for 7.png."""
        self.moved_from: list[str] | None = None
        """Where the base was when the map got its absolute paths, if those no longer exist."""
        self._listings: dict[str, dict[str, list[str]]] = {}
        self._stems: dict[str, dict[str, list[str]]] = {}

    def find(self, written: str) -> str | None:
        """Return the file's path, or None. For an id, return the first of `images_called`."""
        if self.by_id:
            return next(iter(self.images_called(written)), None)
        text = written.replace("\\", "/")
        parts = [part for part in text.split("/") if part not in {"", "."}]
        if not _ABSOLUTE.match(text):
            return self._below_base(parts)
        if os.path.isfile(text):  # noqa: PTH113
            return os.path.normpath(text)
        for dropped in range(len(parts)):
            # The whole map must share one old prefix, or a missing file could match one of the same name further up.
            if self.moved_from in (None, parts[:dropped]) and (file := self._below_base(parts[dropped:])):
                self.moved_from = parts[:dropped]
                return file
        return None

    def images_called(self, written: str) -> list[str]:
        """Return every image that `written` could mean. An id is a path without its suffix."""
        if not self.by_id:
            return [file] if (file := self.find(written)) else []
        *parts, stem = written.replace("\\", "/").split("/")
        if (folder := self._follow([part for part in parts if part not in {"", "."}])) is None:
            return []
        if folder not in self._stems:
            stems = self._stems[folder] = {}
            for name in sorted(name for names in self._listing(folder).values() for name in names):
                if has_image_suffix(name):
                    stems.setdefault(_folded(name.rpartition(".")[0]), []).append(name)
        stems = self._stems[folder]
        # pandas writes the id 7 as 7.0 once its column has had a missing value.
        names = stems.get(_folded(stem)) or stems.get(stem.removesuffix(".0"), [])
        exact = [name for name in names if name.rpartition(".")[0] == stem]
        return [folder + os.sep + name for name in exact or names]

    def _below_base(self, parts: list[str]) -> str | None:
        path = self._follow(parts)
        return path if path and os.path.isfile(path) else None  # noqa: PTH113

    def _follow(self, parts: list[str]) -> str | None:
        path = str(self.base)
        for part in parts:
            names = [part] if part == ".." else self._listing(path).get(_folded(part), [])
            if len(names) > 1:
                names = [name for name in names if name == part] or [n for n in names if normal(n) == normal(part)]
            if len(names) != 1:
                return None
            path += os.sep + names[0]
        return path

    def _listing(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._listings:
            listing = self._listings[folder] = {}
            with suppress(OSError):  # each line that needs this folder is reported
                for name in os.listdir(folder):  # noqa: PTH208
                    listing.setdefault(_folded(name), []).append(name)
        return self._listings[folder]


class PartsLocator(Locator):
    """Finds a file in whichever of several folders has it, such as images_part_1/ and images_part_2/."""

    def __init__(self, parts: list[Path], *, by_id: bool) -> None:
        super().__init__(parts[0].parent / f"{whole_of(parts[0].name)}*", by_id=by_id)
        # Each part may have been unpacked into a folder of its own: images_001/images/.
        bases = [*parts, *(inner[0] for part in parts if len(inner := _inside(part)) == 1)]
        self._parts = [Locator(base, by_id=by_id) for base in bases]

    def find(self, written: str) -> str | None:
        return next(iter(self.images_called(written)), None)

    def images_called(self, written: str) -> list[str]:
        if self.by_id:
            return [image for part in self._parts for image in part.images_called(written)]
        if _ABSOLUTE.match(written.replace("\\", "/")) or ".." in written:
            return []
        return [file for part in self._parts if (file := part.find(written))]


def locators_of_parts(file: Path, *, by_id: bool) -> list[Locator]:
    """Return a locator for each set of folders near a map that are parts of one whole."""
    beside = file.parent
    parts: defaultdict[Path, list[Path]] = defaultdict(list)
    above = [beside.parent] if _LABEL_FOLDER.match(beside.name) and beside.name.isalpha() else []
    for place in [beside, *_inside(beside), *above]:
        for folder in _inside(place, limit=None):
            if whole := whole_of(folder.name):
                parts[place / whole].append(folder)
    return [PartsLocator(folders, by_id=by_id) for folders in parts.values() if len(folders) > 1]


def _inside(folder: Path, limit: int | None = _MAX_BASES) -> list[Path]:
    try:
        return [folder / name for name in children(folder).folders[:limit]]
    except DataError:
        return []


def locators_around(file: Path, *, by_id: bool = False) -> Iterator[list[Locator]]:
    """Yield the places where a map's paths may start: first the near ones, then those one folder further."""
    beside, above = file.parent, file.parent.parent
    near = dict.fromkeys([beside, *_inside(beside), above])
    yield [Locator(base, by_id=by_id) for base in near]
    far = [base for folder in _inside(beside) for base in _inside(folder)][:_MAX_BASES]
    # Only a folder of labels refers to its neighbours. Those of a data set's own folder are other data sets.
    if _LABEL_FOLDER.search(beside.name):
        far += _inside(above)
    yield [Locator(base, by_id=by_id) for base in far if base not in near]


class LineParser:
    def __init__(self, locator: Locator, header: Header | None, label_column: str | None = None) -> None:
        self._find, self._by_id = locator.find, locator.by_id
        self._header, self._label_column = header, label_column
        self.image_index = header.image_column(locator.find) if header else None
        self._id_index = self.image_index or 0
        self._headings = (label_column.casefold(),) if label_column else LABEL_HEADINGS
        self.label_index: int | None = None
        self.one_hot: dict[int, str] = {}
        """The class of each column, if the labels are one-hot."""
        self._columns = 0

    def take_header(self, line: str) -> bool:
        """True if the line is a header. If it shows the label's column, later lines may have more than two."""
        is_named = self._take_named_label(line)
        if (header := self._header) is None or line != header.line:
            return is_named
        if self.image_index is not None:
            self._id_index = self.image_index
        if self._label_column is None and len(header.names) > 2:
            image = self._id_index if self._by_id else self.image_index
            self._columns = len(header.names)
            self.one_hot = {column: header.names[column] for column in header.one_hot_columns(image)}
            if self.label_index is None and len(candidates := header.label_candidates(image)) == 1:
                self.label_index = candidates[0]
        return True

    def _take_named_label(self, line: str) -> bool:
        for fields in self._splittings(line):
            names = [field.casefold() for field in fields]
            if heading := next((heading for heading in self._headings if heading in names), None):
                self.label_index, self._columns = names.index(heading), len(names)
                others = [index for index, name in enumerate(names) if name and name != heading] or [0]
                self._id_index = next((index for index in others if ID_HEADING.fullmatch(names[index])), others[0])
                return True
        words = _GAP.split(trimmed(line).casefold())
        return len(words) == 2 and bool(_PATH_HEADING.search(line)) and any(word in self._headings for word in words)

    def parse(self, line: str) -> MapEntry | None:
        """Return None if the line names no existing file."""
        if len(line) > _MAX_LINE:
            return None
        for fields in self._splittings(line):
            for index, written in enumerate(fields):
                # The label 1 would pass for 1.png, so an id is looked for in its own column only.
                if written and (not self._by_id or index == self._id_index) and (file := self._find(written)):
                    if self.one_hot:
                        return self._one_hot_entry(written, file, fields)
                    if self.label_index not in (None, index) and len(fields) == self._columns:
                        return MapEntry(written, file, normal_label(fields[self.label_index or 0]))
                    rest = [field for field in fields[:index] + fields[index + 1 :] if field]
                    surplus = len(rest) > 1 or (self._by_id and any(map(_NUMBERS.fullmatch, rest)))
                    return MapEntry(written, file, normal_label(", ".join(rest)), surplus)
        if self._by_id:
            return None
        for written, label in _cuts(trimmed(line)):
            if file := self._find(_unquoted(written)):
                surplus = bool(_NUMBERS.fullmatch(label)) or " # " in label or bool(named_image(label))
                return MapEntry(_unquoted(written), file, normal_label(_unquoted(label)), surplus)
        return None

    def id_in(self, line: str) -> str:
        return "".join(self._id_fields(line)[self._id_index : self._id_index + 1])

    def _one_hot_entry(self, written: str, file: str, fields: list[str]) -> MapEntry:
        cells = {name: "".join(fields[column : column + 1]) for column, name in self.one_hot.items()}
        classes = [name for name, cell in cells.items() if cell and flag(cell) is not False]
        is_readable = len(fields) <= self._columns and all(flag(cells[name]) for name in classes)
        return MapEntry(written, file, normal_label(", ".join(classes)) if is_readable else "", len(classes) > 1)

    def _splittings(self, line: str) -> Iterable[list[str]]:
        return [self._id_fields(line)] if self._by_id else _delimited(line)

    def _id_fields(self, line: str) -> list[str]:
        delimiter = self._header.delimiter if self._header else " "
        is_spaced_table = self._header is not None and len(self._header.names) > 2
        return (
            cells_of(line, delimiter)
            if delimiter in line and (delimiter != " " or is_spaced_table)
            else fields_of(line)
        )


def count_found(locator: Locator, lines: list[str], header: Header | None) -> int:
    """Count the lines whose file exists."""
    parser, count = LineParser(locator, header), 0
    for line in lines:
        if parser.parse(line) is not None:
            count += 1
        elif not count:
            parser.take_header(line)
    locator.moved_from = None  # counting must not fix the prefix for the real read
    return count


def fields_of(line: str) -> list[str]:
    """Split a line that has an id. Unlike a path, an id holds spaces only if the line has a delimiter."""
    return next(_delimited(line), None) or [*map(_unquoted, trimmed(line).split(maxsplit=1))]


def trimmed(line: str) -> str:
    """Strip the separators that a spreadsheet pads its rows with."""
    return _PADDING.sub("", line[:_MAX_LINE])


def named_image(line: str) -> str | None:
    """Return the part of a line that looks like an image's path, whether or not there is such a file."""
    paths = (_unquoted(written) for written, _ in _cuts(trimmed(line)))
    return next(filter(has_image_suffix, chain(*_delimited(line), paths)), None)


def _delimited(line: str) -> Iterator[list[str]]:
    for delimiter in DELIMITERS:
        if delimiter in line:
            fields = [field.strip() for field in split_cells(line, delimiter)]
            yield fields
            if "'" in line:
                yield [_unquoted(field) for field in fields]


def _cuts(line: str) -> Iterator[tuple[str, str]]:
    """Yield each possible (path, label) of the line, the likeliest first."""
    gaps = list(_GAP.finditer(line))
    yield line, ""
    yield from ((line[: gap.start()], line[gap.end() :]) for gap in reversed(gaps))
    yield from ((line[gap.end() :], line[: gap.start()]) for gap in gaps)


def _unquoted(text: str) -> str:
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def _folded(name: str) -> str:
    return normal(name).casefold()
