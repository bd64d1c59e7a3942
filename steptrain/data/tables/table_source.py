"""Turns the rows of CSV and TSV files into samples, or into problems that name the cell."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steptrain.data import cells, source
from steptrain.data.names import is_missing, normal, quoted
from steptrain.data.options import PackOptions
from steptrain.data.source import DataProblem, RawSample, Source, ValueLayout
from steptrain.data.tables.columns import Columns, choose_columns, data_columns, match_names
from steptrain.data.tables.table import Row, Table
from steptrain.errors import DataError

_PIXEL_NAME = re.compile(r"(pixels?|pix|px)[\W_]*\d+([\W_]+\d+)*|\d+x\d+", re.I)
# A few bad cells are reported as such. They do not turn pictures into features.
_MIN_PIXEL_ROW_SHARE = 0.5
_BYTES = {text: value for value in range(256) for text in (str(value), f"{value}.0")}


class TableSource(Source):
    def __init__(self, files: dict[str, tuple[Path, str]], options: PackOptions, warnings: list[str]) -> None:
        """`files` gives the path and the name of each split's table."""
        label_column, encoding = options.label_column, options.encoding
        train = Table(*files["train"], [label_column] if label_column else [], encoding)
        others = {split: Table(*file, train.names or [], encoding) for split, file in files.items() if split != "train"}
        columns = _in_pixel_order(train, choose_columns(train, label_column, list(others.values())))
        assert columns.label is not None
        self._layout = _find_layout(train, columns.features)
        self._parts = [("train", train, columns.features, _LabelReader(train, columns.label))]
        for split, table in others.items():
            matched = _match(table, train, columns)
            if matched.label is None or matched.label in table.empty:
                table.warnings = [f"{table.name} has no labels, so it is not used for scoring. `predict` can label it."]
            else:
                self._parts.append((split, table, matched.features, _LabelReader(table, matched.label)))
        super().__init__(
            self._layout.kind,
            columns=train.names_of(columns.features) or None,
            label_column=(train.names[columns.label] if train.names else "") or str(columns.label + 1),
            expected_samples=sum(table.count for _, table, _, _ in self._parts),
            warnings=[*warnings, *(warning for table in (train, *others.values()) for warning in table.warnings)],
        )

    def read(self) -> Iterator[RawSample | DataProblem]:
        for split, table, features, labels in self._parts:
            if unusable := list(_unusable_columns(table, features)):
                yield from unusable
                continue
            reader = ValueReader(table, features, self._layout)
            for row in table.rows():
                if isinstance(row, DataProblem):
                    yield row
                elif isinstance(values := reader.read(row), DataProblem):
                    yield values
                elif isinstance(label := labels.read(row), DataProblem):
                    yield label
                else:
                    yield RawSample(values, label, f"{table.name} line {row.line}", split)


def surveyed_values(table: Table, features: list[int]) -> NDArray[np.float32]:
    reader = ValueReader(table, features, ValueLayout((len(features),), "float32"))
    rows = [values for row in table.survey.values() if not isinstance(values := reader.read(row), DataProblem)]
    return np.array(rows, np.float32).reshape(-1, len(features))


def _in_pixel_order(table: Table, columns: Columns) -> Columns:
    """Order pixel columns by their numbers. A file sorted by name has pixel10 before pixel2."""
    names = table.names
    if not names or not all(_PIXEL_NAME.fullmatch(names[column]) for column in columns.features):
        return columns
    if source.square_shape(count := len(columns.features)) is None:
        table.warnings.append(f"{table.name}: {count:,} pixels make no square image, so they were read as features.")
    numbers = {column: [float(digits) for digits in re.findall(r"\d+", names[column])] for column in columns.features}
    return Columns(sorted(numbers, key=numbers.__getitem__), columns.label)


def _find_layout(table: Table, features: list[int]) -> ValueLayout:
    as_features = ValueLayout((len(features),), "float32")
    if (shape := source.square_shape(len(features))) is None:
        return as_features
    names = table.names_of(features)
    called_pixels = bool(names) and all(map(_PIXEL_NAME.fullmatch, names))
    only_numbered = len({re.sub(r"\d+", "", name) for name in names}) <= 1
    if not called_pixels and not (only_numbered and len(features) >= source.MIN_GUESSED_PIXELS):
        return as_features
    rows = surveyed_values(table, features)
    in_bytes = not rows.size or source.are_bytes(rows).all(axis=1).mean() >= _MIN_PIXEL_ROW_SHARE
    if not called_pixels and not (in_bytes and rows.max(initial=0) > 1):
        return as_features
    layout = source.flat_layout(rows, shape, "uint8" if in_bytes else "float32")
    if not called_pixels or shape[0] > 1:
        table.warnings.append(f"{table.name}: rows of {len(features):,} values were read as {layout.describe()}.")
    return layout


def _match(table: Table, train: Table, columns: Columns) -> Columns:
    assert columns.label is not None
    if table.names and train.names:
        return match_names(table, train.names_of(columns.features), train.names[columns.label])
    if table.names or train.names:
        table.warnings.append(f"Only one of {train.name} and {table.name} has a header, so columns match by position.")
    own, count = data_columns(table), len(columns.features)
    named = [column for column in own if table.names and cells.is_label_name(table.names[column], cells.PLAIN_NAMES)]
    if table.width == train.width and len(own) > count and named in ([], [columns.label]):
        return columns
    if len(own) == count and not named:
        return Columns(own, None)
    if len(own) == count + 1:
        label = named[0] if named else own[sum(column < columns.label for column in columns.features)]
        return Columns([column for column in own if column != label], label)
    raise DataError(f"{table.name} has {table.width:,} columns, but {train.name} has {train.width:,}")


def _unusable_columns(table: Table, features: list[int]) -> Iterator[DataProblem]:
    """Report an empty or text column once, instead of once for each row."""
    for column in features:
        if column in table.empty:
            message = f"{table.name}: {table.title(column)} has no values. Fill it or remove it."
            yield DataProblem(message, skippable=False)
        elif table.is_text(column):
            filled = (row for row in table.survey.values() if row.cells[column])
            row = next(row for row in filled if not cells.is_number(row.cells[column]))
            advice = "Encode it as numbers or remove it; if it is the label, set data.label_column."
            problem = _problem(table, row, column, f"is not a number, nor is most of that column. {advice}")
            yield DataProblem(problem.message, skippable=False)


class ValueReader:
    def __init__(self, table: Table, features: list[int], layout: ValueLayout) -> None:
        self._table, self._features, self._layout = table, features, layout
        marks = {table.marks[column] for column in features}
        self._mark = marks.pop() if len(marks) == 1 else None

    def read(self, row: Row) -> NDArray[Any] | DataProblem:
        for column in self._table.gaps:
            if row.cells[column]:
                return _problem(self._table, row, column, "is in a column that is otherwise empty")
        texts = [row.cells[column] for column in self._features]
        if self._layout.dtype == "uint8":
            with suppress(KeyError):
                return self._layout.arrange(np.frombuffer(bytes(map(_BYTES.__getitem__, texts)), np.uint8))
        numbers = self._plain_numbers(texts)
        if numbers is None or not self._in_range(numbers).all():
            plain = [cells.plain_number(row.cells[column], self._table.marks[column]) for column in self._features]
            numbers = np.array([float(text or "nan") for text in plain])
            if len(bad := np.flatnonzero(~self._in_range(numbers))):
                return self._explain(row, self._features[bad[0]], len(bad) - 1)
        return self._layout.arrange(numbers)

    def _plain_numbers(self, texts: list[str]) -> NDArray[np.float64] | None:
        """Parse with `float`, which is fast. Return None where it would misread: 1_000, or a point for thousands."""
        joined = "".join(texts)
        if "_" in joined or (self._mark != "." and "." in joined):
            return None
        if self._mark == ",":
            texts = [text.replace(",", ".") for text in texts]
        try:
            return np.fromiter(map(float, texts), np.float64, len(texts))
        except ValueError:
            return None

    def _in_range(self, numbers: NDArray[np.float64]) -> NDArray[np.bool_]:
        return (
            source.are_bytes(numbers) if self._layout.dtype == "uint8" else np.abs(numbers) <= np.finfo(np.float32).max
        )

    def _explain(self, row: Row, column: int, more: int) -> DataProblem:
        cell = row.cells[column]
        if cells.is_ambiguous(cell) and self._table.marks[column] is None:
            return _ambiguity(self._table, row, column)
        if is_missing(cell):
            reason = "stands for a missing value" if cell else "has no value"
        elif not cells.is_number(cell):
            reason = "is not a number"
        else:
            reason = "is not a pixel value from 0 to 255" if self._layout.dtype == "uint8" else "is too large"
        return _problem(self._table, row, column, reason + (f" ({more:,} more in that row)" if more else ""))


class _LabelReader:
    def __init__(self, table: Table, column: int) -> None:
        self._table, self._column, self._mark = table, column, table.marks[column]
        self._counts = Counter(table.values(column))
        self._numeric = not table.is_text(column)
        # False for a small table whose labels are digits and letters, each of which may occur only once.
        self._mostly_numbers = self._numeric and sum(not cells.is_number(cell) for cell in self._counts) <= 2
        fractions = [cell for cell in self._counts if self._is_fraction(cell)]
        if self._numeric and len(fractions) > 1:
            raise source.not_classes(f"{table.name}: {table.title(column)}", fractions[0])

    def read(self, row: Row) -> str | DataProblem:
        cell = row.cells[self._column]
        if self._numeric and (number := cells.whole_number(cell, self._mark)) is not None:
            return cells.number_label(cell, number)
        if self._numeric and cells.is_ambiguous(cell) and self._mark is None:
            return _ambiguity(self._table, row, self._column)
        if is_missing(cell):
            reason = "stands for a missing label (if it is a class, rename it)" if cell else "has no label"
        elif self._numeric and self._is_fraction(cell):
            reason = "is not a whole number, as the other labels are"
        elif self._mostly_numbers and self._counts[cell] <= 1 and not cells.is_number(cell):
            reason = "is text, while the other labels are numbers"
        elif "\n" in cell:
            reason = "runs over several lines"
        else:
            return normal(cell)
        return _problem(self._table, row, self._column, reason)

    def _is_fraction(self, cell: str) -> bool:
        return (
            not cell.isalpha()
            and bool(cells.plain_number(cell, self._mark))
            and cells.whole_number(cell, self._mark) is None
        )


def _ambiguity(table: Table, row: Row, column: int) -> DataProblem:
    choices = " or ".join(cells.readings(row.cells[column]).values())
    return _problem(table, row, column, f"may mean {choices}. Save it with decimal points and no thousands separators")


def _problem(table: Table, row: Row, column: int, reason: str) -> DataProblem:
    subject = quoted(row.cells[column]) if row.cells[column] else "the cell"
    return DataProblem(f"{table.name} line {row.line}, {table.title(column)}: {subject} {reason}")
