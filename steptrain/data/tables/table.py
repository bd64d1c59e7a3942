"""One CSV or TSV file: how it is written, its header, and a survey of its rows."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from steptrain.data.names import is_missing
from steptrain.data.source import DataProblem
from steptrain.data.tables.cells import decimal_marks, is_number, name_key
from steptrain.data.tables.parsing import Row, find_delimiter, find_start, has_open_quote, is_comment, records, split
from steptrain.data.text import candidate_encodings, read_lines
from steptrain.data.unpacking import check_download, first_bytes, open_unpacked
from steptrain.errors import DataError

MAX_COLUMNS = 200_000
_HEAD_ROWS = 100
_HEAD_CHARACTERS = 2**20
_SURVEY_CELLS = 2**19
_TOTALS = re.compile(r"((grand )?totals?|sum|summe|gesamt|mean|average):?", re.I)
_SPREADSHEET_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def spreadsheet_error(name: str) -> DataError:
    return DataError(f"{name} is a spreadsheet workbook, which is not read. Save it as CSV.")


def quoted(cell: str) -> str:
    text = " ".join(cell.split())
    return f'"{text}"' if len(text) <= 40 else f'"{text[:40]}..."'


class Table:
    """The constructor scans the whole file, so that rows sorted by class do not bias the survey."""

    def __init__(self, path: Path, name: str, known_names: Iterable[str], encoding: str | None) -> None:
        start = first_bytes(path, 512)
        if start.startswith(_SPREADSHEET_STARTS):
            raise spreadsheet_error(name)
        check_download(start, name)
        self.name = name
        opener = partial(open_unpacked, path)
        encoding, guess = next(candidate_encodings(opener, name, encoding))
        self.warnings = [guess] if guess else []
        self._lines = partial(read_lines, opener, encoding, name)
        self._delimiter = find_delimiter([text for _, text in _head(enumerate(filter(str.strip, self._lines())))])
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
        head = [
            Row(line, split(text, self._delimiter)) for line, text in _head(records(self._lines(), self._delimiter))
        ]
        if not (head := [row for row in head if row.cells]):
            raise DataError(f"{self.name} is empty")
        if max(len(row.cells) for row in head) > MAX_COLUMNS:
            raise DataError(f"{self.name} has more than {MAX_COLUMNS:,} columns")
        start = find_start(head, known_names)
        self.width = start.width
        self._last_line_above = max((row.line for row in [*start.titles, start.header] if row), default=0)
        if titles := [row for row in start.titles if not is_comment(row.cells)]:
            lines = ", ".join(f"line {row.line} ({quoted(' '.join(row.cells))})" for row in titles)
            self.warnings.append(f"{self.name}: skipped as a title above the table: {lines}.")
        if start.warning:
            self.warnings.append(f"{self.name}: {start.warning}.")
        if start.header:
            self._header = start.header.cells
            self.names = self._align(start.header, [row for row in head if row.line > start.header.line])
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

    def _is_totals(self, last: tuple[int, str], others: list[tuple[int, str]]) -> bool:
        """True if the last row has a word such as `total` or `average` that no other row has as its class."""
        word = next(filter(_TOTALS.fullmatch, split(last[1], self._delimiter)), None)
        return word is not None and not any(word in text for line, text in others if line != last[0])

    def _records(self) -> Iterator[tuple[int, str]]:
        return (record for record in records(self._lines(), self._delimiter) if record[0] > self._last_line_above)

    def _row(self, line: int, text: str) -> Row | DataProblem | None:
        cells = split(text, self._delimiter)
        # Files that were joined repeat their header.
        if not cells or is_comment(cells) or (cells == self._header and not all(map(is_number, cells))):
            return None
        if line == self._totals_line:
            return DataProblem(f"{self.name} line {line}: this looks like a row of totals, not a sample")
        if has_open_quote(text, self._delimiter):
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
