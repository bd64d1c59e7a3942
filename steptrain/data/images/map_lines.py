"""Parses one line of a map file. Paths and labels may both hold spaces, so the files that exist decide the split."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from steptrain.data.images.decoding import has_image_suffix
from steptrain.data.names import normal, normal_label
from steptrain.data.text import split_cells

_DELIMITERS = "\t,;|"
_GAP = re.compile(r"[\s,;|]+")
_PADDING = re.compile(r"^[\s,;|\ufeff\u200b]+|[\s,;|\x1a\u200b]+$")
_NUMBERS = re.compile(r"-?[\d.]+(\s+-?[\d.]+)+")
_LABEL_HEADINGS = ("label", "labels", "class", "class_name", "category", "target", "class_id", "y")
_PATH_HEADING = re.compile(r"path|file|image|img|photo", re.I)
_ID_HEADING = re.compile(r"(.*[ _])?id|(image|img|photo|file)[ _]?(id|name)?", re.I)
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
        """Return the images whose path, without its suffix, is `written`."""
        *parts, stem = written.replace("\\", "/").split("/")
        if (folder := self._follow([part for part in parts if part not in {"", "."}])) is None:
            return []
        if folder not in self._stems:
            stems = self._stems[folder] = {}
            for name in sorted(name for names in self._listing(folder).values() for name in names):
                if has_image_suffix(name):
                    stems.setdefault(_folded(name.rpartition(".")[0]), []).append(name)
        names = self._stems[folder].get(_folded(stem), [])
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


class LineParser:
    def __init__(self, locator: Locator, label_column: str | None = None) -> None:
        self._find, self._by_id = locator.find, locator.by_id
        self._id_index = 0
        self._headings = (label_column.casefold(),) if label_column else _LABEL_HEADINGS
        self.label_index: int | None = None
        self._columns = 0

    def take_header(self, line: str) -> bool:
        """True if the line is a header. If it names the label column, later lines may have more than two columns."""
        for fields in self._splittings(line):
            names = [field.casefold() for field in fields]
            if heading := next((heading for heading in self._headings if heading in names), None):
                self.label_index, self._columns = names.index(heading), len(names)
                others = [index for index, name in enumerate(names) if name and name != heading] or [0]
                self._id_index = next((index for index in others if _ID_HEADING.fullmatch(names[index])), others[0])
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
        return "".join(fields_of(line)[self._id_index : self._id_index + 1])

    def _splittings(self, line: str) -> Iterable[list[str]]:
        return [fields_of(line)] if self._by_id else _delimited(line)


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
    for delimiter in _DELIMITERS:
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
