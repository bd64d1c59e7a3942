"""The samples of CSV and TSV files."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from steptrain.data.arrays.pixels import MIN_GUESSED_PIXELS, Layout, are_bytes, flat_layout, square_shape
from steptrain.data.source import Problem, Sample, Source
from steptrain.data.tables.cells import LabelReader, ValueReader
from steptrain.data.tables.columns import Columns, choose_columns, data_columns, match_names
from steptrain.data.tables.labels import PLAIN_NAMES, is_label_name
from steptrain.data.tables.notation import is_number
from steptrain.data.tables.table import Table, quoted
from steptrain.errors import DataError

_PIXEL_NAME = re.compile(r"(pixels?|pix|px)[\W_]*\d+([\W_]+\d+)*|\d+x\d+", re.I)
# A few bad cells are reported as such. They do not turn pictures into features.
_MIN_PIXEL_ROW_SHARE = 0.5


class TableSource(Source):
    def __init__(self, files: dict[str, tuple[Path, str]], label_column: str | None, warnings: list[str]) -> None:
        """`files` gives the path and the name of each split's table."""
        train = Table(*files["train"], known_names=[label_column] if label_column else [])
        others = {
            split: Table(*file, known_names=train.names or []) for split, file in files.items() if split != "train"
        }
        columns = _in_pixel_order(train, choose_columns(train, label_column, list(others.values())))
        assert columns.label is not None
        self._layout = _find_layout(train, columns.features)
        self._parts = [("train", train, columns.features, LabelReader(train, columns.label))]
        for split, table in others.items():
            matched = _match(table, train, columns)
            if matched.label is None or matched.label in table.empty:
                table.warnings = [f"{table.name} has no labels, so it is not used for scoring. `predict` can label it."]
            else:
                self._parts.append((split, table, matched.features, LabelReader(table, matched.label)))
        super().__init__(
            self._layout.kind,
            columns=[train.names[column] for column in columns.features] if train.names else None,
            label_column=(train.names[columns.label] if train.names else "") or str(columns.label + 1),
            expected_samples=sum(table.count for _, table, _, _ in self._parts),
            warnings=[*warnings, *(warning for table in (train, *others.values()) for warning in table.warnings)],
        )

    def read(self) -> Iterator[Sample | Problem]:
        for split, table, features, labels in self._parts:
            if unusable := list(_unusable_columns(table, features)):
                yield from unusable
                continue
            reader = ValueReader(table, features, self._layout)
            for row in table.rows():
                if isinstance(row, Problem):
                    yield row
                elif isinstance(values := reader.read(row), Problem):
                    yield values
                elif isinstance(label := labels.read(row), Problem):
                    yield label
                else:
                    yield Sample(values, label, f"{table.name} line {row.line}", split)


def surveyed_values(table: Table, features: list[int]) -> NDArray[np.float32]:
    reader = ValueReader(table, features, Layout((len(features),), "float32"))
    rows = [values for row in table.survey.values() if not isinstance(values := reader.read(row), Problem)]
    return np.array(rows, np.float32).reshape(-1, len(features))


def _in_pixel_order(table: Table, columns: Columns) -> Columns:
    """Sorting by name puts pixel10 before pixel2, which would scramble the picture."""
    names = table.names
    if not names or not all(_PIXEL_NAME.fullmatch(names[column]) for column in columns.features):
        return columns
    if square_shape(count := len(columns.features)) is None:
        table.warnings.append(f"{table.name}: {count:,} pixels make no square image, so they were read as features.")
    numbers = {column: [float(digits) for digits in re.findall(r"\d+", names[column])] for column in columns.features}
    return Columns(sorted(numbers, key=numbers.__getitem__), columns.label)


def _find_layout(table: Table, features: list[int]) -> Layout:
    as_features = Layout((len(features),), "float32")
    if (shape := square_shape(len(features))) is None:
        return as_features
    names = [table.names[column] for column in features] if table.names else []
    called_pixels = bool(names) and all(map(_PIXEL_NAME.fullmatch, names))
    only_numbered = len({re.sub(r"\d+", "", name) for name in names}) <= 1
    if not called_pixels and not (only_numbered and len(features) >= MIN_GUESSED_PIXELS):
        return as_features
    rows = surveyed_values(table, features)
    in_bytes = not rows.size or are_bytes(rows).all(axis=1).mean() >= _MIN_PIXEL_ROW_SHARE
    if not called_pixels and not (in_bytes and rows.max(initial=0) > 1):
        return as_features
    layout = flat_layout(rows, shape, "uint8" if in_bytes else "float32")
    if not called_pixels or shape[0] > 1:
        table.warnings.append(f"{table.name}: rows of {len(features):,} values were read as {layout.describe()}.")
    return layout


def _match(table: Table, train: Table, columns: Columns) -> Columns:
    assert columns.label is not None
    if table.names and train.names:
        return match_names(table, [train.names[column] for column in columns.features], train.names[columns.label])
    if table.names or train.names:
        table.warnings.append(f"Only one of {train.name} and {table.name} has a header, so columns match by position.")
    own, count = data_columns(table), len(columns.features)
    named = [column for column in own if table.names and is_label_name(table.names[column], PLAIN_NAMES)]
    if table.width == train.width and len(own) > count and named in ([], [columns.label]):
        return columns
    if len(own) == count and not named:
        return Columns(own, None)
    if len(own) == count + 1:
        label = named[0] if named else own[sum(column < columns.label for column in columns.features)]
        return Columns([column for column in own if column != label], label)
    raise DataError(f"{table.name} has {table.width:,} columns, but {train.name} has {train.width:,}")


def _unusable_columns(table: Table, features: list[int]) -> Iterator[Problem]:
    """Said once, and not for each row."""
    for column in features:
        if column in table.empty:
            yield Problem(f"{table.name}: {table.title(column)} has no values. Fill it or remove it.", skippable=False)
        elif table.is_text(column):
            row = next(row for row in table.survey.values() if row.cells[column] and not is_number(row.cells[column]))
            yield Problem(
                f"{table.name} line {row.line}, {table.title(column)}: {quoted(row.cells[column])} is not a number, "
                "nor is most of that column. Encode it as numbers or remove it; if it is the label, set "
                "data.label_column.",
                skippable=False,
            )
