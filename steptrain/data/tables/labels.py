"""What counts as a label, and what columns of labels are called."""

import re
import unicodedata
from decimal import Decimal

from steptrain.data.names import words_of
from steptrain.data.tables.notation import plain_number
from steptrain.errors import DataError

PLAIN_NAMES = frozenset({"label", "labels", "target", "class", "classlabel", "classname", "labelname", "targets"})
# These name a feature often enough that taking one is a guess.
LIKELY_NAMES = frozenset(
    {"y", "category", "classes", "classid", "labelid", "digit", "species", "variety", "outcome", "diagnosis"}
)
_MISSING = frozenset({"", "?", "na", "n/a", "nan", "<na>", "null", "#n/a", "#value!", "#ref!", "#div/0!", "#name?"})
_CODE = re.compile(r"(\+[0-9]+|-?0[0-9]+)(?:[.,]0+)?")


def composed(text: str) -> str:
    """macOS writes an accent apart from its letter. Both ways look the same, so they are one name."""
    return unicodedata.normalize("NFC", text)


def name_key(name: str) -> str:
    """What stays of a column's name when case and padding change."""
    return " ".join(composed(name).casefold().split())


def is_label_name(name: str, usual: frozenset[str] = PLAIN_NAMES | LIKELY_NAMES) -> bool:
    return "".join(words_of(name)) in usual


def is_missing(cell: str) -> bool:
    # Sodium and a Korean family name are not R's NA.
    return cell.lower() in _MISSING and cell != "Na"


def whole_number(cell: str, mark: str | None) -> int | None:
    """Read 3, 03, 3.0 and 3.000e+00 alike. Exact, because labels may be longer than a float's digits."""
    if cell.isalpha() or (text := plain_number(cell, mark)) is None:
        return None
    number = Decimal(text)
    return int(number) if number.adjusted() < 30 and number == number.to_integral_value() else None


def number_label(cell: str, number: int) -> str:
    """3.0 is only how a program wrote 3, but 007 and +7 are spellings, which stay as in every other format."""
    code = _CODE.fullmatch(cell)
    return code[1] if code and int(code[1]) == number else str(number)


def not_classes(where: str, example: str) -> DataError:
    return DataError(
        f"{where} holds {example}, which is a quantity and not a class. To predict a quantity, "
        "write a Recipe that reads the file through `files`. If the classes are elsewhere, set data.label_column.",
        field="data.label_column",
    )
