"""Finds the header of a map file, and tells from it and the rows below what each column holds."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from steptrain.data.cells import is_number, plain_number
from steptrain.data.images.decoding import has_image_suffix
from steptrain.data.names import is_missing, split_of
from steptrain.data.text import split_cells

DELIMITERS = "\t,;|"
LABEL_HEADINGS = (
    *("label", "labels", "class", "class_name", "category", "target", "class_id", "y"),
    *(
        gap.join(words)
        for words in product(("class", "label", "category"), ("name", "label", "id", "index"))
        for gap in ("", *"_ -")
    ),
)
SPLIT_HEADING = re.compile(r"(.*[ _])?(split|partition|subset|k?fold)|is[ _]?(train|val|test).*", re.I)
ID_HEADING = re.compile(r"(.*[ _])?id|(image|img|photo|file)[ _]?(id|name)?", re.I)
IMAGE_HEADING = re.compile(r"(image|img|photo|picture|file)s?[ _-]?(id|name|path)?|path", re.I)
_ROW_NUMBER_HEADING = re.compile(r"|#|unnamed: \d+|index", re.I)
_BOOKKEEPING_HEADING = re.compile(r"k?fold|split|partition|subset|usage|is_(train|valid|test)|width|height", re.I)
_MAX_LINES_ABOVE = 10
_SAMPLED_LINES = 200
# A few rows may have no class, two, or a bad cell, which is then reported.
_MIN_ONE_HOT_SHARE = 0.9


@dataclass(frozen=True)
class Header:
    line: str
    delimiter: str
    names: list[str]
    rows: list[list[str]]
    """A sample of the rows below, each with a cell for every name."""

    def column_named(self, wanted: str | None) -> int | None:
        """Return the column that data.label_column names or, without that, one with a usual name for labels."""
        names = [name.casefold() for name in self.names]
        headings = (wanted.casefold(),) if wanted else LABEL_HEADINGS
        return next((names.index(heading) for heading in headings if heading in names), None)

    def image_column(self, find: Callable[[str], str | None]) -> int | None:
        """Return the column in which most rows name an image of their own."""
        named = [column for column, name in enumerate(self.names) if not _ROW_NUMBER_HEADING.fullmatch(name)]
        by_heading = [
            column
            for heading in (IMAGE_HEADING, ID_HEADING)
            for column in named
            if heading.fullmatch(self.names[column])
        ]
        # Any column of small numbers would match 1.png, 2.png and so on.
        texts = [column for column in named if not all(map(is_number, self._cells(column)))]
        for column in dict.fromkeys([*by_heading, *named[:1], *texts]):
            images = {find(cell) for cell in self._cells(column)} - {None}
            if 2 * len(images) > len(self.rows) and column != self.column_named(None):
                return column
        return None

    def label_candidates(self, image: int | None) -> list[int]:
        """Return the filled columns that hold neither the image, nor row numbers, folds or sizes."""
        return [
            column
            for column, name in enumerate(self.names)
            if column != image
            and self._cells(column)
            and not (_ROW_NUMBER_HEADING.fullmatch(name) or _BOOKKEEPING_HEADING.fullmatch(name))
        ]

    def flag_columns(self, image: int | None) -> list[int]:
        """Return the columns that hold only 0 and 1, if there are several."""
        read = {column: [*map(flag, self._cells(column))] for column in self.label_candidates(image)}
        flags = [column for column, cells in read.items() if cells.count(None) <= (1 - _MIN_ONE_HOT_SHARE) * len(cells)]
        return flags if len(flags) > 1 else []

    def one_hot_columns(self, image: int | None) -> list[int]:
        """Return the columns of 0 and 1, if each row has its 1 in just one of them."""
        flags, label = self.flag_columns(image), self.column_named(None)
        # Among the letters of the alphabet, y is a class like any other.
        if label is not None and not (label in flags and len(flags) > 2):
            return []
        single = sum(sum(bool(flag(row[column])) for column in flags) == 1 for row in self.rows)
        return flags if single >= _MIN_ONE_HOT_SHARE * len(self.rows) else []

    def holds_features(self, image: int | None) -> bool:
        """True if a label and two or more columns of numbers could be trained on without any image."""
        columns = self.label_candidates(image)
        texts = [
            column for column in columns if 2 * sum(map(is_number, self._cells(column))) < len(self._cells(column))
        ]
        are_all_classes = self.flag_columns(image) == columns and self.column_named(None) is None
        return len(columns) > 2 and len(texts) <= 1 and not are_all_classes

    def holds_measurements(self, image: int | None) -> bool:
        """True if several columns have fractions."""
        numbers = ([plain_number(cell, ".") for cell in self._cells(column)] for column in self.label_candidates(image))
        return sum(any(number and not float(number).is_integer() for number in column) for column in numbers) > 1

    def split_column(self) -> int | None:
        """Return a column that puts the rows into several splits."""
        for column in range(len(self.names)):
            splits = {None if has_image_suffix(cell) or "/" in cell else split_of(cell) for cell in self._cells(column)}
            if len(splits) > 1 and None not in splits:
                return column
        return None

    def _cells(self, column: int) -> list[str]:
        return [row[column] for row in self.rows if not is_missing(row[column])]


def find_header(lines: list[str]) -> Header | None:
    """Find the line that has a name for each column of the rows below it, whatever those names are."""
    lines = [line for line in lines if line.strip(f" {DELIMITERS}") and not line.startswith(("# ", "//"))]
    likely = None
    for index, line in enumerate(lines[:_MAX_LINES_ABOVE]):
        delimiter = next((delimiter for delimiter in DELIMITERS if delimiter in line), " ")
        names = cells_of(line, delimiter)
        if any(map(has_image_suffix, names)):
            break
        rows = [cells_of(row, delimiter) for row in sample_lines(lines[index + 1 :])]
        widths = Counter(map(len, rows))
        filled = [name for name in names if name]
        if len(filled) < 2 or 2 * widths[len(names)] <= len(rows):
            continue
        header = Header(line, delimiter, names, [row for row in rows if len(row) == len(names)])
        # A name that recurs in its column is a label, on a line whose image is missing.
        unique = [name for column, name in enumerate(names) if name and all(r[column] != name for r in header.rows)]
        if any(IMAGE_HEADING.fullmatch(name) or ID_HEADING.fullmatch(name) for name in unique):
            return header
        is_words = not any(map(is_number, filled)) and not any(map(str.isdigit, filled[0]))
        if likely is None and is_words and unique == filled and delimiter != " ":
            likely = header
    return likely


def cells_of(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in split_cells(line.strip(" "), delimiter)]


def flag(cell: str) -> bool | None:
    """Read 0 and 1 in any spelling, such as 1.0 or TRUE. Return None for anything else."""
    number = plain_number(cell, ".")
    return None if number is None else {0.0: False, 1.0: True}.get(float(number))


def sample_lines(lines: list[str]) -> list[str]:
    lines = [line for line in lines if line.strip()]
    return lines[:: len(lines) // _SAMPLED_LINES + 1]
