"""Interprets a single cell as a number, a label or a column's name. It never guesses what 1,234 means."""

import re
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache

from steptrain.data.names import normal, words_of

# Spaces of three widths, and the Swiss apostrophe in two.
_GROUPERS = " \u00a0\u202f'\u2019"
_TRUTHS = {"true": "1", "false": "0"}


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    # The second form of grouping is India's: 12,34,567.
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{thousands}{_GROUPERS}]\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}}"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{decimal}]\d+|\.)?|[{decimal}]\d+)(?:[eE][+-]?\d{{1,4}})?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


@lru_cache(maxsize=2**14)
def readings(cell: str) -> dict[str, str]:
    """Map each decimal mark under which the cell is a number to that number, as Python writes it."""
    text = _TRUTHS.get(cell.lower()) or cell.replace("\u2212", "-")
    found = {}
    for mark, pattern in _PATTERNS.items():
        if pattern.fullmatch(text) and text.count(mark) <= 1:
            found[mark] = re.sub(rf"[^\deE+{mark}-]", "", text).replace(mark, ".")
    return found


def is_number(cell: str) -> bool:
    return bool(readings(cell))


def is_ambiguous(cell: str) -> bool:
    return len(set(readings(cell).values())) > 1


def plain_number(cell: str, mark: str | None) -> str | None:
    """Return None for text, and for a number that needs the decimal mark when that is not known."""
    found = readings(cell)
    if is_ambiguous(cell):
        return found[mark] if mark else None
    return next(iter(found.values()), None)


def decimal_marks(columns: list[set[str]], delimiter: str) -> list[str | None]:
    """Find each column's decimal mark from its cells, else from the rest of the table."""
    shown = [_marks_shown(cells) for cells in columns]
    in_table = set[str]().union(*shown)
    marks: list[str | None] = []
    for cells, in_column in zip(columns, shown, strict=True):
        if evidence := in_column or in_table:
            marks.append(next(iter(evidence)) if len(evidence) == 1 else None)
        else:
            marks.append("." if _points_are_decimal(cells, delimiter) else None)
    return marks


def _marks_shown(cells: Iterable[str]) -> set[str]:
    return {mark for found in map(readings, cells) if len(found) == 1 for mark in found}


def _points_are_decimal(cells: set[str], delimiter: str) -> bool:
    """Decide when no cell shows the mark: 1.234 beside 987 may be thousands, unless commas separate the cells."""
    doubtful = [cell for cell in cells if is_ambiguous(cell)]
    if any("," in cell for cell in doubtful):
        return False
    return not doubtful or delimiter == "," or not any(cell.isdecimal() for cell in cells)


PLAIN_NAMES = frozenset({"label", "labels", "target", "class", "classlabel", "classname", "labelname", "targets"})
# These often name a feature, so choosing one as the label is a guess.
LIKELY_NAMES = frozenset(
    {"y", "category", "classes", "classid", "labelid", "digit", "species", "variety", "outcome", "diagnosis"}
)
_CODE = re.compile(r"(\+[0-9]+|-?0[0-9]+)(?:[.,]0+)?")


def name_key(name: str) -> str:
    """Normalise a column's name for comparison, ignoring case and padding."""
    return " ".join(normal(name).casefold().split())


def is_label_name(name: str, usual: frozenset[str] = PLAIN_NAMES | LIKELY_NAMES) -> bool:
    return "".join(words_of(name)) in usual


def whole_number(cell: str, mark: str | None) -> int | None:
    """Read 3, 03, 3.0 and 3.000e+00 alike. Exact, because labels may be longer than a float's digits."""
    if cell.isalpha() or (text := plain_number(cell, mark)) is None:
        return None
    number = Decimal(text)
    return int(number) if number.adjusted() < 30 and number == number.to_integral_value() else None


def number_label(cell: str, number: int) -> str:
    """Return the label of a whole number: 3.0 becomes 3, but 007 and +7 stay as written, as in every format."""
    code = _CODE.fullmatch(cell)
    return code[1] if code and int(code[1]) == number else str(number)
