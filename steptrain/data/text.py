"""Reads users' text files: finds the encoding, yields the lines, and splits a line into cells."""

import codecs
import csv
import io
import math
import re
from collections.abc import Iterator
from itertools import filterfalse
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from steptrain.data.unpacking import first_bytes, open_unpacked
from steptrain.errors import DataError

MAX_LINE_CHARACTERS = 2**26
_SAMPLE_BYTES = 2**16
_WIDE = ("utf_16", "utf_32", "utf_16_le", "utf_16_be")
# What Windows and spreadsheets save, likeliest first. docs/own-data.md has the same list.
_LEGACY = ("cp1252", "gb18030", "cp932", "big5", "cp949", "cp1251", "cp1250", "cp1253", "cp1254", "cp1255", "cp1256")
# These would win only by chance, so they come last, for a map file to confirm by the files that exist.
_RARE = ("cp950", "mac_roman", "cp850")
# Western accents and signs stand alone, or in twos after a plain letter.
_WESTERN = re.compile(rb"(?:(?<![\x80-\xff])[\x80\x92\x96\xa0-\xff]|(?<=[A-Za-z])[\xc0-\xff]{2})(?![\x80-\xff])")
_NON_ASCII = re.compile(rb"[\x80-\xff]+")
_MAX_CHAOS = 0.2  # the library's own limit for a good match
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
        sample, allowed = _non_ascii_lines(path, name), ["utf_8", *_LEGACY, *_RARE]
    # Given several encodings at once, the library stops at the first good one, and a map file needs them all.
    matches = sorted(
        match
        for encoding in sorted(allowed)
        for match in from_bytes(sample, cp_isolation=[encoding], threshold=math.inf, preemptive_behaviour=False)
    )
    ranked = [match.encoding for match in sorted(filter(_is_text, matches), key=_preference)]
    if not ranked:
        raise DataError(f"{name} is not a text file in a known encoding. {_ADVICE}", field="data.encoding")
    guess = "{} is not UTF-8 and was read as {}. If names look wrong, save it as UTF-8."
    return [(encoding, None if encoding.startswith("utf") else guess.format(name, encoding)) for encoding in ranked]


def split_cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        # A single cell fits no table and names no file, so the caller reports the line.
        return [line]


def _non_ascii_lines(path: Path, name: str) -> bytes:
    """Sample the lines that show the encoding, which a table's numbers would outweigh. Latin-1 keeps the bytes."""
    sample = bytearray()
    for line in filterfalse(str.isascii, read_lines(path, "latin-1", name)):
        sample += line.encode("latin-1")
        if len(sample) >= _SAMPLE_BYTES:
            break
    return bytes(sample) or b"0"


def _is_text(match: CharsetMatch) -> bool:
    """False for a stray zero byte or the wrong byte order, which make CJK characters of digits."""
    text = str(match)
    is_mostly_wide = sum(not character.isascii() for character in text) >= len(text) * 7 / 8
    return match.encoding not in _WIDE or ("\0" not in text and (match.bom or not is_mostly_wide))


def _preference(match: CharsetMatch) -> int:
    """Order the library's matches where a few short words are too little for its statistics. Lower is better."""
    if match.encoding in _WIDE:
        return sum(not character.isascii() for character in str(match))
    if match.encoding == "utf_8":
        return -3
    if match.encoding == "cp1252" and len(_WESTERN.findall(match.raw)) >= 0.75 * len(_NON_ASCII.findall(match.raw)):
        return -2
    if match.encoding == "gb18030" and _is_common_chinese(str(match)):
        return -1
    return 0 if match.chaos < _MAX_CHAOS and match.encoding in _LEGACY else 1 + (_LEGACY + _RARE).index(match.encoding)


def _is_common_chinese(text: str) -> bool:
    in_gb2312 = text.encode("gb2312", "ignore").decode("gb2312") == text
    return in_gb2312 and not re.search("[\u3040-\u30ff\u0370-\u04ff]", text)  # kana, Greek and Cyrillic
