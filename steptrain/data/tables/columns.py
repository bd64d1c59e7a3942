"""Decides which of a table's columns are the label, the features, and row numbers."""

import re
from collections import Counter
from dataclasses import dataclass

from steptrain.data.cells import LIKELY_NAMES, PLAIN_NAMES, is_label_name, is_number, name_key, whole_number
from steptrain.data.names import abridged, quoted, words_of
from steptrain.data.source import MIN_GUESSED_PIXELS, square_shape
from steptrain.data.tables.table import Table
from steptrain.errors import DataError

_ROW_NAME = re.compile(r"id|unnamed: \d+(\.\d+)?|row[ _.]?(id|names?|number)")
_MAYBE_ROW_WORDS = frozenset({"id", "index", "idx", "row", "no", "nr", "uuid", "filename"})
# Ten rows that count from 0 to 9 may be one sample of each digit.
_MIN_COUNTED_ROWS = 11


@dataclass(frozen=True)
class Columns:
    features: list[int]
    label: int | None


def choose_columns(table: Table, wanted: str | None, others: list[Table]) -> Columns:
    """Choose the training table's label and features. Guesses are added to the table's warnings."""
    label = _stated_label(table, wanted) if wanted is not None else _named_label(table)
    columns = data_columns(table, keep=label)
    reason = None
    if label is None:
        label, reason = _guess_label(table, columns, others)
    elif wanted is None and (doubt := _label_doubt(table, columns, label)):
        reason = f"of its name, though {doubt}"
    if reason:
        table.warnings.append(
            f"{table.name}: {table.title(label)} was taken as the label, because {reason}. "
            "If that is wrong, set data.label_column."
        )
    features = [column for column in columns if column != label]
    if not features:
        raise DataError(f"{table.name} has no columns of numbers beside its label")
    for column in features:
        if table.names and not table.names[column]:
            raise DataError(f"{table.name}: column {column + 1} has values but no name in the header")
    _positions(table, table.names_of(features))  # refuses duplicate names
    return Columns(features, label)


def data_columns(table: Table, keep: int | None = None) -> list[int]:
    """Return all columns but blank ones, row numbers and remarks."""
    columns = [column for column in range(table.width) if column == keep or column not in table.gaps]
    used = []
    for column in columns:
        if column != keep and _identifies_rows(table, column, column == columns[0]):
            table.warnings.append(f"{table.name}: {table.title(column)} only identifies rows, and is not used.")
        elif column != keep and _holds_remarks(table, column):
            table.warnings.append(f"{table.name}: {table.title(column)} only holds remarks, and is not used.")
        else:
            used.append(column)
    return used


def match_names(table: Table, features: list[str], label: str | None) -> Columns:
    """Find the training table's columns in another table that has a header."""
    positions = _positions(table, features)
    if missing := [quoted(name) for name in features if name_key(name) not in positions]:
        raise DataError(f"{table.name} lacks columns that training has: {abridged(missing)}")
    used = [positions[name_key(name)] for name in features]
    names = table.names or []
    spare = sorted(set(range(table.width)) - set(used))
    labels = [column for column in spare if label and name_key(names[column]) == name_key(label)]
    labels = labels or [column for column in spare if is_label_name(names[column], PLAIN_NAMES)]
    found = labels[0] if len(labels) == 1 else None
    if unused := [table.title(column) for column in spare if column != found and column not in table.blank]:
        table.warnings.append(f"{table.name}: not used: {abridged(unused)}.")
    return Columns(used, found)


def label_by_values(table: Table, columns: list[int]) -> tuple[int, str] | None:
    """Return the one column that looks like labels, and why it does."""
    first, last = columns[0], columns[-1]
    may_be_pixels = _may_be_pixels_and_label(columns)
    if texts := [column for column in columns if table.is_text(column)]:
        # Text before a last column of classes may be a feature.
        last_is_class = _holds_classes(table, last) and _commonest_share(table, last) * len(table.survey) > 2
        is_clear = len(texts) == 1 and (may_be_pixels or texts[0] == last or not last_is_class)
        return (texts[0], "it alone holds text") if is_clear else None
    ends = [column for column in (first, last) if _holds_classes(table, column)]
    if may_be_pixels:
        # A corner pixel has few values too, but nearly always the same one.
        ends = [column for column in ends if _commonest_share(table, column) < 0.8]
    elif ends == [first] and any(_holds_classes(table, column) for column in columns[1:]):
        return None
    if len(columns) >= MIN_GUESSED_PIXELS and square_shape(len(columns)):
        # These may all be pixels, with no label among them.
        return None
    return (ends[0], "it holds a few whole numbers that recur") if len(ends) == 1 else None


def _stated_label(table: Table, wanted: str) -> int:
    if (column := _positions(table, [wanted]).get(name_key(wanted))) is not None:
        return column
    filled = [column for column in range(table.width) if column not in table.blank]
    numbered = {"first": filled[0], "last": filled[-1]} | {str(column + 1): column for column in filled}
    if name_key(wanted) in numbered:
        return numbered[name_key(wanted)]
    raise _label_error(table, f"{table.name} has no column {quoted(wanted)}")


def _named_label(table: Table) -> int | None:
    named = [column for column, name in enumerate(table.names or []) if is_label_name(name, PLAIN_NAMES)]
    if len(named) > 1:
        raise _label_error(table, f"{table.name}: {' or '.join(map(table.title, named))} could be the label")
    return named[0] if named else None


def _label_doubt(table: Table, columns: list[int], label: int) -> str | None:
    """Return why a column with a usual label name may be a feature, such as a passenger's class."""
    names = table.names or []
    # A pixel near the border has few values too.
    may_be_pixels = _may_be_pixels_and_label(columns)
    for column in columns:
        if column != label and (not may_be_pixels or is_label_name(names[column])):
            values = table.values(column)
            if len(set(values)) < len(values) and (table.is_text(column) or _holds_classes(table, column)):
                return f"{table.title(column)} also looks like labels"
    return None if label in (columns[0], columns[-1]) else "it is neither first nor last"


def _guess_label(table: Table, columns: list[int], others: list[Table]) -> tuple[int, str]:
    names = table.names or []
    for other in others:
        keys = {name_key(name) for name in other.names or []}
        if names and keys and len(absent := [column for column in columns if name_key(names[column]) not in keys]) == 1:
            return absent[0], f"{other.name} lacks only that one"
    # Beside a column of text, y is more likely a coordinate.
    texts = [column for column in columns if table.is_text(column)]
    likely = [column for column in texts or columns if names and is_label_name(names[column], LIKELY_NAMES)]
    if len(likely) == 1:
        return likely[0], "of its name"
    if columns and (guess := label_by_values(table, columns)):
        return guess
    advice = " To predict a quantity instead of a class, write a Recipe that reads the file through `files`."
    raise _label_error(table, f"{table.name}: no column is clearly the label", advice)


def _may_be_pixels_and_label(columns: list[int]) -> bool:
    return len(columns) > MIN_GUESSED_PIXELS and square_shape(len(columns) - 1) is not None


def _holds_classes(table: Table, column: int) -> bool:
    values = table.values(column)
    numbers = {whole_number(cell, table.marks[column]) for cell in values if is_number(cell)}
    classes = {number for number in numbers if number is not None}
    if None in numbers or len(classes) < 2:
        return False
    dense = max(classes) - min(classes) < 2 * len(classes) and min(classes) <= 1
    return len(classes) <= max(2, min(20, len(values) // 4)) or (dense and len(classes) <= 100)


def _commonest_share(table: Table, column: int) -> float:
    counts = Counter(table.values(column))
    return max(counts.values()) / counts.total()


def _identifies_rows(table: Table, column: int, is_first: bool) -> bool:
    if table.names is None:
        return is_first and table.count >= _MIN_COUNTED_ROWS and _counts_rows(table, column)
    name = table.names[column]
    if _ROW_NAME.fullmatch(name_key(name)) or (is_first and name in ("", "#")):
        return True
    if set(words_of(name)[-1:]) & _MAYBE_ROW_WORDS and not is_label_name(name):
        # A store_id that recurs is a feature, and so is a price_index.
        values = table.values(column)
        whole = table.is_text(column) or all(map(str.isdecimal, values))
        exact = words_of(name)[-1] == "id" or len(words_of(name)) == 1
        return whole and exact and len(set(values)) == len(values)
    return False


def _holds_remarks(table: Table, column: int) -> bool:
    """True for text that most rows leave empty, or that never varies. It can be neither label nor feature."""
    if not table.names or is_label_name(table.names[column]) or not table.is_text(column):
        return False
    values = table.values(column)
    return 2 * len(values) < len(table.survey) or len(set(values)) == 1 < len(values)


def _counts_rows(table: Table, column: int) -> bool:
    return any(all(row.cells[column] == str(start + index) for index, row in table.survey.items()) for start in (0, 1))


def _positions(table: Table, needed: list[str]) -> dict[str, int]:
    keys = [name_key(name) for name in table.names or []]
    counts = Counter(keys)
    if twice := [name for name in needed if counts[name_key(name)] > 1]:
        raise DataError(f"{table.name} has more than one column named {quoted(twice[0])}. Give each its own name.")
    return {key: column for column, key in enumerate(keys)}


def _label_error(table: Table, problem: str, advice: str = "") -> DataError:
    fix = f"It has no header, so set data.label_column to first, last, or a number from 1 to {table.width}."
    if table.names:
        fix = f"Set data.label_column to one of {abridged([quoted(name) for name in table.names if name])}."
    return DataError(f"{problem}. {fix}{advice}", field="data.label_column")
