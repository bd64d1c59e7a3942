"""Reads users' text files: finds the encoding, yields the lines, and splits a line into cells."""

import codecs
import csv
import io
import math
import re
from collections.abc import Iterator
from itertools import filterfalse, islice
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from steptrain.data.unpacking import first_bytes, open_unpacked
from steptrain.errors import DataError

MAX_LINE_CHARACTERS = 2**26
_SAMPLE_BYTES = 2**16
_SAMPLE_WORDS = 4096
_WIDE = ("utf_16", "utf_32", "utf_16_le", "utf_16_be")
# What Windows and spreadsheets save, likeliest first. docs/own-data.md has the same list.
_LEGACY = ("cp1252", "cp932", "gb18030", "big5", "cp1251", "cp1250", "cp949", "cp1253", "cp1254", "cp1255", "cp1256")
# These would win only by chance, so they come last, for a map file to confirm by the files that exist.
_RARE = ("cp950", "mac_roman", "cp850")
# The byte after a non-ASCII byte may be part of the same character.
_WORD = re.compile(r"(?:[\x80-\xff][0-~]?|[A-Za-z])+")
_ADVICE = "Set data.encoding to its encoding, such as cp1252 or gbk, or save it as UTF-8."


def read_lines(path: Path, encoding: str, name: str) -> Iterator[str]:
    """Yield the lines of a file of any size, each with `\\n` for its line end."""
    with open_unpacked(path) as file:
        text = io.TextIOWrapper(file, encoding)
        try:
            while line := text.readline(MAX_LINE_CHARACTERS):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise DataError(f"{name} has a line of more than {MAX_LINE_CHARACTERS:,} characters")
                # Files that were joined with `cat` have a byte order mark at each seam.
                yield line.lstrip("\ufeff")
        except UnicodeError as error:
            raise DataError(f"{name} is not valid {encoding} text. {_ADVICE}", field="data.encoding") from error


def candidate_encodings(path: Path, name: str, stated: str | None = None) -> list[tuple[str, str | None]]:
    """Return the encodings that fit the file, likeliest first, each with a warning if it is a guess.

    `stated` is data.encoding, which only UTF-8's byte order mark overrides. Raises DataError if nothing fits.
    """
    head = first_bytes(path, _SAMPLE_BYTES)
    if stated := "utf-8" if head.startswith(codecs.BOM_UTF8) else stated:
        return [(stated, None)]
    if b"\0" in head:
        # Only UTF-16 and UTF-32 have zero bytes. Surrogates are masked, because the sample may end inside a pair.
        sample, allowed = re.sub(rb"[\xd8-\xdf]", b"N", head), list(_WIDE)
    else:
        sample, allowed = _sample_words(path, name), ["utf_8", *_LEGACY, *_RARE]
    # Given several encodings at once, the library stops at the first good one, and a map file needs them all.
    ranked = sorted(
        (rank, encoding)
        for position, encoding in enumerate(allowed)
        for match in from_bytes(sample, cp_isolation=[encoding], threshold=math.inf, preemptive_behaviour=False)
        if (rank := _rank(match, position))
    )
    if not ranked:
        raise DataError(f"{name} is not a text file in a known encoding. {_ADVICE}", field="data.encoding")
    guess = "{} is not UTF-8 and was read as {}. If names look wrong, save it as UTF-8."
    return [(encoding, None if encoding.startswith("utf") else guess.format(name, encoding)) for _, encoding in ranked]


def split_cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        # A single cell fits no table and names no file, so the caller reports the line.
        return [line]


def _sample_words(path: Path, name: str) -> bytes:
    """Collect the file's distinct non-ASCII words, which a table's numbers would outweigh. Latin-1 keeps the bytes."""
    # The first few words are taken even if they are ASCII, or the library finds the share of accents suspicious.
    words = dict.fromkeys(_WORD.findall("".join(islice(read_lines(path, "latin-1", name), 10)))[:5])
    for line in filterfalse(str.isascii, read_lines(path, "latin-1", name)):
        words |= dict.fromkeys(filterfalse(str.isascii, _WORD.findall(line)))
        if len(words) > _SAMPLE_WORDS:
            break
    return " ".join(words).encode("latin-1") or b"0"


def _rank(match: CharsetMatch, position: int) -> tuple[bool, bool, float] | None:
    """Return a sort key, or None to reject the match. The library breaks ties by name, and short words mostly tie."""
    text = str(match)
    # A wrong code page makes two characters of one, and a wrong byte order makes CJK characters of digits.
    non_ascii = sum(not character.isascii() for character in text)
    if match.encoding in _WIDE:
        return (False, False, non_ascii) if "\0" not in text and (match.bom or non_ascii < len(text) * 7 / 8) else None
    cost = match.chaos + non_ascii / len(match.raw) / 5 + position / 100
    return match.encoding != "utf_8", match.encoding in _RARE, cost
