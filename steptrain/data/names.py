"""Interprets and normalises the names of users' files, folders and labels."""

import contextlib
import re
import unicodedata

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
_SYSTEM_NAMES = frozenset(
    {
        "__macosx",
        "__pycache__",
        "thumbs.db",
        "ehthumbs.db",
        "desktop.ini",
        "icon\r",
        "@eadir",
        "$recycle.bin",
        "system volume information",
        "lost+found",
    }
)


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
