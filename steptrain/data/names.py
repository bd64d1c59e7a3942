"""Interprets and normalises the names of users' files, folders and labels, and lists them in messages."""

import contextlib
import re
import unicodedata
from collections.abc import Iterable

_LISTED = 50
_NAMED = 5
_STEMS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validate", "validation", "dev"),
    "test": ("test", "testing", "t10k"),
}
_SPLIT_OF_WORD = {
    word: split
    for split, stems in _STEMS.items()
    for stem in stems
    for word in (stem, f"{stem}set", f"{stem}data", f"{stem}map", f"{stem}list", f"x{stem}", f"y{stem}")
}
_MISSING = frozenset({"", "?", "na", "n/a", "nan", "<na>", "null", "#n/a", "#value!", "#ref!", "#div/0!", "#name?"})
_SYSTEM_FILES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}
_SYSTEM_FOLDERS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_SYSTEM_NAMES = _SYSTEM_FILES | _SYSTEM_FOLDERS


def words_of(name: str) -> list[str]:
    """Split a name into lower-case words: `mnistTrain_2.csv` gives mnist, train, 2, csv."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"t10k|[^\W\d_]+|\d+", spaced)


def split_of(name: str) -> str | None:
    """Return "train", "validation" or "test" if the whole words of the name give exactly one split.

    So `mnist_train.csv` and `x_test` have a split, while `contest`, `trains` and `train_test.csv` have none.
    """
    splits = {_SPLIT_OF_WORD[word] for word in words_of(name) if word in _SPLIT_OF_WORD}
    return splits.pop() if len(splits) == 1 else None


def is_hidden(name: str) -> bool:
    """True for files that an operating system, an archiver or an editor leaves behind."""
    lowered = name.lower()
    return lowered.startswith((".", "~$")) or lowered.endswith(("~", ":zone.identifier")) or lowered in _SYSTEM_NAMES


def is_missing(cell: str) -> bool:
    # `Na` is sodium or a family name, not R's NA.
    return cell.lower() in _MISSING and cell != "Na"


def normal(text: str) -> str:
    """Return the NFC form. macOS decomposes accents, and under the C locale a file's name arrives undecoded."""
    if text.isascii():
        return text
    with contextlib.suppress(UnicodeError):
        text = text.encode(errors="surrogateescape").decode()
    return unicodedata.normalize("NFC", text)


def normal_label(text: str) -> str:
    """Normalise accents and whitespace, so that a no-break or doubled space does not make another class."""
    return encodable(" ".join(normal(text).split()))


def encodable(text: str) -> str:
    """Escape the bytes of a file name that is not valid Unicode, which JSON cannot carry."""
    return text.encode(errors="backslashreplace").decode()


def plural(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def quoted(cell: str) -> str:
    text = " ".join(cell.split())
    return f'"{text}"' if len(text) <= 40 else f'"{text[:40]}..."'


def abridged(items: list[str]) -> str:
    return ", ".join(items if len(items) <= 12 else [*items[:6], f"{len(items) - 8:,} more", *items[-2:]])


class Shortlist:
    """Counts items but keeps only the first few, so that memory stays bounded."""

    def __init__(self, items: Iterable[str] = ()) -> None:
        self.count = 0
        self.first: list[str] = []
        for item in items:
            self.add(item)

    def add(self, item: str) -> None:
        self.count += 1
        if len(self.first) < _LISTED:
            self.first.append(item)

    def __bool__(self) -> bool:
        return self.count > 0

    def __str__(self) -> str:
        more = f" and {self.count - _NAMED:,} more" if self.count > _NAMED else ""
        return ", ".join(self.first[:_NAMED]) + more

    def lines(self) -> list[str]:
        more = self.count - len(self.first)
        return [*self.first, f"... and {more:,} more"] if more else self.first
