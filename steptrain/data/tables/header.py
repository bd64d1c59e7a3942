"""Finds where a table starts: past any title, with or without a row of names."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from steptrain.data.tables.labels import PLAIN_NAMES, is_label_name, is_missing, name_key
from steptrain.data.tables.notation import is_number

_COMMENT = re.compile(r"(#+|//|%)(\s|$)")
# pandas numbers the columns that have no names. So many values in sequence are no sample.
_SURELY_NUMBERED = 10


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


@dataclass(frozen=True)
class Start:
    titles: list[Row]
    header: Row | None
    width: int
    doubt: str | None = None


def is_comment(cells: list[str]) -> bool:
    """A row such as `#N/A,1,2` or `#,1,2` is data."""
    first = cells[0] if cells else ""
    if not first.startswith(("#", "//", "%")) or is_missing(first):
        return False
    return len(cells) == 1 or (bool(_COMMENT.match(first)) and not any(map(is_number, cells[1:])))


def find_start(head: list[Row], known_names: set[str]) -> Start:
    """`head` is the first rows of the file. `known_names` are the keys of names that a header may hold."""
    rows = [row for row in head if not is_comment(row.cells)] or head
    body = _Body(rows, known_names)
    first = body.first_sound_row()
    above = [row for row in head if row.line < first.line]
    # A title fills a cell or two. A header, or a broken sample, fills most.
    needed = min(first.filled, max(2, first.filled // 2 + 1))
    candidates = [
        row
        for row in map(_uncommented, above)
        if (row.filled >= needed or (row.filled == first.filled - 1 and not row.cells[0]))
        and (body.has_known_name(row) or _is_numbered(row) or _is_words(row, body.numeric))
        and (row in rows or len(row.cells) == body.width)
    ]
    header = max(
        candidates, key=lambda row: (row in rows, body.has_known_name(row), row.filled, row.line), default=None
    )
    doubt = None
    if header is None:
        header, doubt = body.judge_numbers(first)
    if header:
        return Start([row for row in above if row.line < header.line], header, body.width, doubt)
    broken = [row.line for row in above if row in rows and (row.filled >= needed or all(map(is_number, row.cells)))]
    return Start([row for row in above if row.line < min(broken, default=first.line)], None, body.width, doubt)


class _Body:
    """The rows that have the table's usual width."""

    def __init__(self, rows: list[Row], known_names: set[str]) -> None:
        rows = [row for row in rows if any(map(is_number, row.cells))] or rows
        widths = Counter(len(row.cells) for row in rows)
        self.width = max(widths, key=lambda width: (widths[width], width))
        self._rows = [row for row in rows if len(row.cells) == self.width]
        self._known_names = known_names
        columns = zip(*(row.cells for row in self._rows), strict=True)
        self.numeric = [column for column, cells in enumerate(columns) if 2 * sum(map(is_number, cells)) >= len(cells)]

    def first_sound_row(self) -> Row:
        sound = (row for row in self._rows if all(is_number(row.cells[column]) for column in self.numeric))
        return next(sound, self._rows[0])

    def has_known_name(self, row: Row) -> bool:
        """A sample's label may be `y` too, but then it comes again further down."""
        return any(
            is_label_name(cell, PLAIN_NAMES)
            or ((name_key(cell) in self._known_names or is_label_name(cell)) and self._is_alone(row, column))
            for column, cell in enumerate(row.cells)
            if not is_number(cell)
        )

    def judge_numbers(self, row: Row) -> tuple[Row | None, str | None]:
        """Return the row if it is a header although it has numbers wherever samples do, and any doubt."""
        if self.has_known_name(row) or not self.numeric:
            return row, None
        words = [column for column, cell in enumerate(row.cells) if cell and not is_number(cell)]
        if not all(self._is_alone(row, column) for column in words):
            return None, None
        below = [other for other in self._rows if other is not row]
        if _is_numbered(row):
            unlike_samples = any(
                below and not any(other.cells[column].isdecimal() for other in below)
                for column in range(self.width)
                if row.cells[column].isdecimal()
            )
            if len(self.numeric) >= _SURELY_NUMBERED or unlike_samples:
                return row, f"line {row.line} only numbers the columns, so it was read as the header"
        elif not any(2 * len({other.cells[column] for other in below}) <= len(below) > 0 for column in words):
            return None, None
        return None, f"line {row.line} was read as a sample. If it is the header, name the label's column `label`"

    def _is_alone(self, row: Row, column: int) -> bool:
        return all(other.cell(column) != row.cells[column] for other in self._rows if other.line != row.line)


def _uncommented(row: Row) -> Row:
    """numpy.savetxt writes its header as a comment."""
    if is_comment(row.cells) and (rest := _COMMENT.sub("", row.cells[0], count=1).strip()):
        return Row(row.line, [rest, *row.cells[1:]])
    return row


def _is_words(row: Row, numeric: list[int]) -> bool:
    cells = [row.cell(column) for column in numeric]
    return sum(not is_number(cell) and not is_missing(cell) for cell in cells) > sum(map(is_number, cells))


def _is_numbered(row: Row) -> bool:
    """As in `,0,1,2` and `kind,1,2,3`."""
    numbers = [cell for cell in row.cells if is_number(cell)]
    if len(numbers) < max(2, len(row.cells) - 2) or not all(cell.isdecimal() and len(cell) < 9 for cell in numbers):
        return False
    counts = all(int(after) == int(before) + 1 for before, after in pairwise(numbers))
    return counts and (numbers[0] == "0" or (numbers[0] == "1" and len(numbers) >= _SURELY_NUMBERED))
