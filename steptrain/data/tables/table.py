"""Reads one CSV or TSV file: its delimiter, its header below any title, its records, and a survey of its rows."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

from steptrain.data.cells import PLAIN_NAMES, decimal_marks, is_label_name, is_number, name_key
from steptrain.data.names import is_missing, quoted
from steptrain.data.source import DataProblem
from steptrain.data.text import candidate_encodings, read_lines, split_cells
from steptrain.data.unpacking import check_download, first_bytes
from steptrain.errors import DataError

MAX_COLUMNS = 200_000
_HEAD_ROWS = 100
_HEAD_CHARACTERS = 2**20
_SURVEY_CELLS = 2**19
_TOTALS = re.compile(r"((grand )?totals?|sum|summe|gesamt|mean|average):?", re.I)
_SPREADSHEET_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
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


def spreadsheet_error(name: str) -> DataError:
    return DataError(f"{name} is a spreadsheet workbook, which is not read. Save it as CSV.")


class Table:
    """One table. Opening it scans the whole file, so that rows sorted by class do not bias the survey."""

    def __init__(self, path: Path, name: str, known_names: Iterable[str], encoding: str | None) -> None:
        start = first_bytes(path, 512)
        if start.startswith(_SPREADSHEET_STARTS):
            raise spreadsheet_error(name)
        check_download(start, name)
        self.name = name
        encoding, guess = candidate_encodings(path, name, encoding)[0]
        self.warnings = [guess] if guess else []
        self._lines = partial(read_lines, path, encoding, name)
        self._delimiter = _find_delimiter([text for _, text in _head(enumerate(filter(str.strip, self._lines())))])
        self._last_line_above = 0
        self._header: list[str] | None = None
        self.names: list[str] | None = None
        self._find_start({name_key(known) for known in known_names})
        self._survey()

    def rows(self) -> Iterator[Row | DataProblem]:
        """Yield each sample's row, which has a cell for every column."""
        for line, text in self._records():
            if row := self._row(line, text):
                yield row

    def title(self, column: int) -> str:
        name = self.names[column] if self.names else ""
        return f"column {quoted(name)}" if name else f"column {column + 1}"

    def names_of(self, columns: list[int]) -> list[str]:
        """Return the columns' names, or an empty list if the table has no header."""
        return [self.names[column] for column in columns] if self.names else []

    def values(self, column: int) -> list[str]:
        """Return the surveyed cells of a column that are not missing."""
        return [cell for row in self.survey.values() if not is_missing(cell := row.cells[column])]

    def is_text(self, column: int) -> bool:
        values = self.values(column)
        return 2 * sum(map(is_number, values)) < len(values)

    def _find_start(self, known_names: set[str]) -> None:
        split_rows = (Row(line, _split(text, self._delimiter)) for line, text in _head(self._records()))
        if not (head := [row for row in split_rows if row.cells]):
            raise DataError(f"{self.name} is empty")
        if max(len(row.cells) for row in head) > MAX_COLUMNS:
            raise DataError(f"{self.name} has more than {MAX_COLUMNS:,} columns")
        rows = [row for row in head if not _is_comment(row.cells)] or head
        body = _Body(rows, known_names)
        header, titles, warning = _find_header(head, rows, body)
        self.width = body.width
        self._last_line_above = max((row.line for row in [*titles, header] if row), default=0)
        if titles := [row for row in titles if not _is_comment(row.cells)]:
            lines = ", ".join(f"line {row.line} ({quoted(' '.join(row.cells))})" for row in titles)
            self.warnings.append(f"{self.name}: skipped as a title above the table: {lines}.")
        if warning:
            self.warnings.append(f"{self.name}: {warning}.")
        if header:
            self._header = header.cells
            self.names = self._align(header, [row for row in head if row.line > header.line])
            self.width = len(self.names)

    def _align(self, header: Row, below: list[Row]) -> list[str]:
        names = [" ".join(cell.split()) for cell in header.cells]
        if len(names) >= self.width:
            return names
        # R writes row names without a heading for them.
        firsts = [row.cells[0] for row in below]
        counted = firsts == [str(count + 1) for count in range(len(firsts))]
        distinct_words = len(set(firsts)) == len(firsts) and not any(map(is_number, firsts))
        if len(names) == self.width - 1 and (counted or distinct_words):
            return ["", *names]
        hint = " If commas are decimal marks too, separate the cells with semicolons." if self._delimiter == "," else ""
        raise DataError(
            f"{self.name} line {header.line}: the header has {len(names)} names, but most rows have "
            f"{self.width} cells.{hint}"
        )

    def _survey(self) -> None:
        """Keep rows at even steps, doubling the step whenever there are too many."""
        limit, step = max(16, min(4096, _SURVEY_CELLS // self.width)), 1
        kept: list[tuple[int, tuple[int, str]]] = []
        self.count, last = 0, (0, "")
        for index, record in enumerate(self._records()):
            self.count, last = index + 1, record
            if index % step == 0:
                kept.append((index, record))
            if len(kept) > limit:
                kept, step = kept[::2], 2 * step
        self._totals_line = last[0] if self._is_totals(last, [record for _, record in kept]) else None
        rows = {index: row for index, record in kept if (row := self._row(*record))}
        self.survey = {index: row for index, row in rows.items() if isinstance(row, Row)}
        """Rows from all over the file, by their position among the samples."""
        if not self.survey:
            problems = (row.message for row in rows.values() if isinstance(row, DataProblem))
            raise DataError(next(problems, f"{self.name} has no rows of numbers"))
        columns = [set(cells) for cells in zip(*(row.cells for row in self.survey.values()), strict=True)]
        self.marks = decimal_marks(columns, self._delimiter)
        self.empty = {column for column, cells in enumerate(columns) if all(map(is_missing, cells))}
        self.blank = {column for column in self.empty if not any(columns[column])}
        self.gaps = {column for column in self.blank if not (self.names and self.names[column])}
        """Empty columns hold only missing values, blank ones no text at all, and gaps have no name either."""

    def _is_totals(self, last: tuple[int, str], others: list[tuple[int, str]]) -> bool:
        """True if the last row has a word such as `total` or `average` that no other row has as its class."""
        word = next(filter(_TOTALS.fullmatch, _split(last[1], self._delimiter)), None)
        return word is not None and not any(word in text for line, text in others if line != last[0])

    def _records(self) -> Iterator[tuple[int, str]]:
        return (record for record in _records(self._lines(), self._delimiter) if record[0] > self._last_line_above)

    def _row(self, line: int, text: str) -> Row | DataProblem | None:
        cells = _split(text, self._delimiter)
        # Files that were joined repeat their header.
        if not cells or _is_comment(cells) or (cells == self._header and not all(map(is_number, cells))):
            return None
        if line == self._totals_line:
            return DataProblem(f"{self.name} line {line}: this looks like a row of totals, not a sample")
        if _has_open_quote(text, self._delimiter):
            return DataProblem(f"{self.name} line {line}: a quotation mark is never closed")
        if len(cells) > self.width or (len(cells) < self.width and text.count(self._delimiter) < self.width - 1):
            return DataProblem(
                f"{self.name} line {line}: the table has {self.width:,} columns, but this row {len(cells):,}"
            )
        return Row(line, cells + [""] * (self.width - len(cells)))


def _head(numbered: Iterable[tuple[int, str]]) -> list[tuple[int, str]]:
    head, size = [], 0
    for record in numbered:
        head.append(record)
        size += len(record[1])
        if len(head) >= _HEAD_ROWS or size > _HEAD_CHARACTERS * (1 if len(head) > 3 else 16):
            break
    return head


def _is_comment(cells: list[str]) -> bool:
    """True for a comment line. A row such as `#N/A,1,2` or `#,1,2` is data."""
    first = cells[0] if cells else ""
    if not first.startswith(("#", "//", "%")) or is_missing(first):
        return False
    return len(cells) == 1 or (bool(_COMMENT.match(first)) and not any(map(is_number, cells[1:])))


def _find_header(head: list[Row], rows: list[Row], body: "_Body") -> tuple[Row | None, list[Row], str | None]:
    """Return the header, the titles above it, and any warning. `rows` is `head` without its comments."""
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
    best = max(candidates, key=lambda row: (row in rows, body.has_known_name(row), row.filled, row.line), default=None)
    header, warning = (best, None) if best else body.numeric_header(first)
    broken = [row.line for row in above if row in rows and (row.filled >= needed or all(map(is_number, row.cells)))]
    start = header.line if header else min(broken, default=first.line)
    return header, [row for row in above if row.line < start], warning


class _Body:
    """The rows that have the table's usual width. `known_names` are name keys that a header may hold."""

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
    if _is_comment(row.cells) and (rest := _COMMENT.sub("", row.cells[0], count=1).strip()):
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


def _records(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, str]]:
    """Yield (first line's number, text) of each record that is not blank. A quoted cell may span lines."""
    numbered = enumerate(lines, 1)
    ahead: deque[tuple[int, str]] = deque()
    while item := ahead.popleft() if ahead else next(numbered, None):
        number, text = item
        if _has_open_quote(text, delimiter):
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


def _has_open_quote(text: str, delimiter: str) -> bool:
    return text.count('"') % 2 == 1 and split_cells(text.rstrip("\n") + "\n", delimiter)[-1].endswith("\n")


def _split(text: str, delimiter: str) -> list[str]:
    """Return the cells without padding, up to the last one that is filled."""
    text = text.strip(" \n")
    cells = text.split() if delimiter == " " and '"' not in text else split_cells(text, delimiter)
    if not text.isascii() or any(pad in text for pad in " \t\n\x1a" if pad != delimiter):
        cells = [cell.strip(_PADDING) for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _find_delimiter(lines: list[str]) -> str:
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
    rows = [cells for line in lines if len(cells := list(filter(None, _split(line, delimiter)))) > 1]
    return sum(sum(map(is_number, cells)) / len(cells) for cells in rows), len(rows)
