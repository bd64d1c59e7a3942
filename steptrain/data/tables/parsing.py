"""Finds a table's structure: its delimiter, its records, and its header below any title."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise

from steptrain.data.names import is_missing
from steptrain.data.tables.cells import PLAIN_NAMES, is_label_name, is_number, name_key
from steptrain.data.text import split_cells

_COMMENT = re.compile(r"(#+|//|%)(\s|$)")
# pandas numbers the columns that have no names. This many consecutive numbers are not a sample.
_SURELY_NUMBERED = 10
# On a tie the comma comes late, because it is also a decimal mark.
_DELIMITERS = ("\t", ";", "|", ",")
_MAX_RECORD_LINES = 20
_PADDING = " \t\n\u00a0\u3000\u200b\ufeff\x1a"
_SEPARATOR_LINE = re.compile(r'\s*"?sep=(.)"?[\s,;]*', re.I)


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
class TableStart:
    titles: list[Row]
    header: Row | None
    width: int
    warning: str | None = None


def is_comment(cells: list[str]) -> bool:
    """True for a comment line. A row such as `#N/A,1,2` or `#,1,2` is data."""
    first = cells[0] if cells else ""
    if not first.startswith(("#", "//", "%")) or is_missing(first):
        return False
    return len(cells) == 1 or (bool(_COMMENT.match(first)) and not any(map(is_number, cells[1:])))


def find_start(head: list[Row], known_names: set[str]) -> TableStart:
    """Find the titles and header in the file's first rows. `known_names` are name keys that a header may hold."""
    rows = [row for row in head if not is_comment(row.cells)] or head
    body = _Body(rows, known_names)
    first = body.first_valid_row()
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
    warning = None
    if header is None:
        header, warning = body.numeric_header(first)
    if header:
        return TableStart([row for row in above if row.line < header.line], header, body.width, warning)
    broken = [row.line for row in above if row in rows and (row.filled >= needed or all(map(is_number, row.cells)))]
    return TableStart([row for row in above if row.line < min(broken, default=first.line)], None, body.width, warning)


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

    def first_valid_row(self) -> Row:
        valid = (row for row in self._rows if all(is_number(row.cells[column]) for column in self.numeric))
        return next(valid, self._rows[0])

    def has_known_name(self, row: Row) -> bool:
        """True if the row holds a known column name. A name such as `y` counts only if no other row repeats it."""
        return any(
            is_label_name(cell, PLAIN_NAMES)
            or ((name_key(cell) in self._known_names or is_label_name(cell)) and self._is_alone(row, column))
            for column, cell in enumerate(row.cells)
            if not is_number(cell)
        )

    def numeric_header(self, row: Row) -> tuple[Row | None, str | None]:
        """For a first row that has numbers where samples do: return it if it is the header, and any warning."""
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
    """Strip the comment mark, because numpy.savetxt writes its header as a comment."""
    if is_comment(row.cells) and (rest := _COMMENT.sub("", row.cells[0], count=1).strip()):
        return Row(row.line, [rest, *row.cells[1:]])
    return row


def _is_words(row: Row, numeric: list[int]) -> bool:
    cells = [row.cell(column) for column in numeric]
    return sum(not is_number(cell) and not is_missing(cell) for cell in cells) > sum(map(is_number, cells))


def _is_numbered(row: Row) -> bool:
    """True if the row only numbers the columns, as in `,0,1,2` and `kind,1,2,3`."""
    numbers = [cell for cell in row.cells if is_number(cell)]
    if len(numbers) < max(2, len(row.cells) - 2) or not all(cell.isdecimal() and len(cell) < 9 for cell in numbers):
        return False
    counts = all(int(after) == int(before) + 1 for before, after in pairwise(numbers))
    return counts and (numbers[0] == "0" or (numbers[0] == "1" and len(numbers) >= _SURELY_NUMBERED))


def records(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, str]]:
    """Yield (first line's number, text) of each record that is not blank. A quoted cell may span lines."""
    numbered = enumerate(lines, 1)
    ahead: deque[tuple[int, str]] = deque()
    while item := ahead.popleft() if ahead else next(numbered, None):
        number, text = item
        if has_open_quote(text, delimiter):
            # The look-ahead is bounded, so that a stray quote spoils one line and not the rest of the file.
            ahead.extend(islice(numbered, _MAX_RECORD_LINES - len(ahead)))
            following = [line for _, line in ahead]
            reader = csv.reader([text, *following], delimiter=delimiter, skipinitialspace=True)
            with suppress(csv.Error):
                next(reader)
            if (text + "".join(following[: reader.line_num - 1])).count('"') % 2 == 0:
                text += "".join(ahead.popleft()[1] for _ in range(reader.line_num - 1))
        if text.strip(f'{_PADDING}"{delimiter}') and not _SEPARATOR_LINE.fullmatch(text):
            yield number, text


def has_open_quote(text: str, delimiter: str) -> bool:
    return text.count('"') % 2 == 1 and split_cells(text.rstrip("\n") + "\n", delimiter)[-1].endswith("\n")


def split(text: str, delimiter: str) -> list[str]:
    """Return the cells without padding, up to the last one that is filled."""
    text = text.strip(" \n")
    cells = text.split() if delimiter == " " and '"' not in text else split_cells(text, delimiter)
    if not text.isascii() or any(pad in text for pad in " \t\n\x1a" if pad != delimiter):
        cells = [cell.strip(_PADDING) for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def find_delimiter(lines: list[str]) -> str:
    """Return the delimiter of a `sep=` line, or else the one that leaves the most numbers in the cells."""
    for line in lines:
        if stated := _SEPARATOR_LINE.fullmatch(line):
            return stated[1]
    # The start of each line is enough evidence.
    starts = [line[:400] for line in lines]
    scores = {delimiter: _score(starts, delimiter) for delimiter in (*_DELIMITERS, " ")}
    best = max(_DELIMITERS, key=scores.__getitem__)
    # Spaces also pad cells and group digits, so they must win clearly.
    if scores[" "][0] > 2 * scores[best][0] and 2 * scores[best][1] < scores[" "][1]:
        return " "
    return best if scores[best][1] else ","


def _score(lines: list[str], delimiter: str) -> tuple[float, int]:
    rows = [cells for line in lines if len(cells := list(filter(None, split(line, delimiter)))) > 1]
    return sum(sum(map(is_number, cells)) / len(cells) for cells in rows), len(rows)
