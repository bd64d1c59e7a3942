"""Turns a row's cells into a sample's values and label, or says which cell is in the way."""

from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steptrain.data.arrays.pixels import Layout, are_bytes
from steptrain.data.source import Problem
from steptrain.data.tables.columns import is_blank
from steptrain.data.tables.header import Row
from steptrain.data.tables.labels import composed, is_missing, not_classes, number_label, whole_number
from steptrain.data.tables.notation import is_ambiguous, is_number, plain_number, readings
from steptrain.data.tables.table import Table, quoted

_BYTES = {text: value for value in range(256) for text in (str(value), f"{value}.0")}


class ValueReader:
    def __init__(self, table: Table, features: list[int], layout: Layout) -> None:
        self._table, self._features, self._layout = table, features, layout
        marks = {table.marks[column] for column in features}
        self._mark = marks.pop() if len(marks) == 1 else None
        names = table.names or [""] * table.width
        self._gaps = [column for column in table.empty if not names[column] and is_blank(table, column)]

    def read(self, row: Row) -> NDArray[Any] | Problem:
        for column in self._gaps:
            if row.cells[column]:
                return _problem(self._table, row, column, "is in a column that is otherwise empty")
        cells = [row.cells[column] for column in self._features]
        if self._layout.dtype == "uint8":
            with suppress(KeyError):
                return self._layout.arrange(np.frombuffer(bytes(map(_BYTES.__getitem__, cells)), np.uint8))
        numbers = self._plain_numbers(cells)
        if numbers is None or not self._fit(numbers).all():
            texts = [plain_number(row.cells[column], self._table.marks[column]) for column in self._features]
            numbers = np.array([float(text or "nan") for text in texts])
            if len(bad := np.flatnonzero(~self._fit(numbers))):
                return self._explain(row, self._features[bad[0]], len(bad) - 1)
        return self._layout.arrange(numbers)

    def _plain_numbers(self, cells: list[str]) -> NDArray[np.float64] | None:
        """The fast path. Python's float also takes 1_000, and would take a point that groups thousands."""
        text = "".join(cells)
        if "_" in text or (self._mark != "." and "." in text):
            return None
        if self._mark == ",":
            cells = [cell.replace(",", ".") for cell in cells]
        try:
            return np.fromiter(map(float, cells), np.float64, len(cells))
        except ValueError:
            return None

    def _fit(self, numbers: NDArray[np.float64]) -> NDArray[np.bool_]:
        return are_bytes(numbers) if self._layout.dtype == "uint8" else np.abs(numbers) <= np.finfo(np.float32).max

    def _explain(self, row: Row, column: int, more: int) -> Problem:
        cell = row.cells[column]
        if is_ambiguous(cell) and self._table.marks[column] is None:
            return _ambiguity(self._table, row, column)
        if is_missing(cell):
            reason = "stands for a missing value" if cell else "has no value"
        elif not is_number(cell):
            reason = "is not a number"
        else:
            reason = "is not a pixel value from 0 to 255" if self._layout.dtype == "uint8" else "is too large"
        return _problem(self._table, row, column, reason + (f" ({more:,} more in that row)" if more else ""))


class LabelReader:
    def __init__(self, table: Table, column: int) -> None:
        self._table, self._column, self._mark = table, column, table.marks[column]
        self._counts = Counter(table.values(column))
        self._numeric = not table.is_text(column)
        # Not so for a small table of digits and letters, in which each may occur only once.
        self._mostly_numbers = self._numeric and sum(not is_number(cell) for cell in self._counts) <= 2
        fractions = [cell for cell in self._counts if self._is_fraction(cell)]
        if self._numeric and len(fractions) > 1:
            raise not_classes(f"{table.name}: {table.title(column)}", fractions[0])

    def read(self, row: Row) -> str | Problem:
        cell = row.cells[self._column]
        if self._numeric and (number := whole_number(cell, self._mark)) is not None:
            return number_label(cell, number)
        if self._numeric and is_ambiguous(cell) and self._mark is None:
            return _ambiguity(self._table, row, self._column)
        if is_missing(cell):
            reason = "stands for a missing label (if it is a class, rename it)" if cell else "has no label"
        elif self._numeric and self._is_fraction(cell):
            reason = "is not a whole number, as the other labels are"
        elif self._mostly_numbers and self._counts[cell] <= 1 and not is_number(cell):
            reason = "is text, while the other labels are numbers"
        elif "\n" in cell:
            reason = "runs over several lines"
        else:
            return composed(cell)
        return _problem(self._table, row, self._column, reason)

    def _is_fraction(self, cell: str) -> bool:
        return not cell.isalpha() and bool(plain_number(cell, self._mark)) and whole_number(cell, self._mark) is None


def _ambiguity(table: Table, row: Row, column: int) -> Problem:
    choices = " or ".join(readings(row.cells[column]).values())
    return _problem(table, row, column, f"may mean {choices}. Save it with decimal points and no thousands separators")


def _problem(table: Table, row: Row, column: int, reason: str) -> Problem:
    subject = quoted(row.cells[column]) if row.cells[column] else "the cell"
    return Problem(f"{table.name} line {row.line}, {table.title(column)}: {subject} {reason}")
