"""Cuts a text file into records, and records into cells."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from steptrain.data.tables.notation import is_number

# On a tie the comma comes late, because it is also a decimal mark.
_DELIMITERS = ("\t", ";", "|", ",")
_MAX_RECORD_LINES = 20
_PADDING = " \t\n\u00a0\u3000\u200b\ufeff\x1a"
SEPARATOR_LINE = re.compile(r'\s*"?sep=(.)"?[\s,;]*', re.I)


def records(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, str]]:
    """Yield (first line's number, text) of each record that is not blank. A quoted cell may span lines."""
    numbered = enumerate(lines, 1)
    ahead: deque[tuple[int, str]] = deque()
    while item := ahead.popleft() if ahead else next(numbered, None):
        number, text = item
        if has_open_quote(text, delimiter):
            # Only so far, so that one stray quote spoils one line and not the rest of the file.
            ahead.extend(islice(numbered, _MAX_RECORD_LINES - len(ahead)))
            closing = next((count for count, (_, line) in enumerate(ahead, 1) if '"' in line), 0)
            if closing and ahead[closing - 1][1].count('"') % 2:
                text += "".join(ahead.popleft()[1] for _ in range(closing))
        if text.strip(f'{_PADDING}"{delimiter}') and not SEPARATOR_LINE.fullmatch(text):
            yield number, text


def has_open_quote(text: str, delimiter: str) -> bool:
    return text.count('"') % 2 == 1 and _split_quoted(text.rstrip("\n") + "\n", delimiter)[-1].endswith("\n")


def split(text: str, delimiter: str) -> list[str]:
    """Return the cells without padding, up to the last one that is filled."""
    text = text.strip(" \n")
    cells = _split_quoted(text, delimiter) if '"' in text else text.split(None if delimiter == " " else delimiter)
    if not text.isascii() or any(pad in text for pad in " \t\n\x1a" if pad != delimiter):
        cells = [cell.strip(_PADDING) for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def find_delimiter(lines: list[str]) -> str:
    """The right delimiter is the one that leaves numbers in the cells."""
    for line in lines:
        if stated := SEPARATOR_LINE.fullmatch(line):
            return stated[1]
    # The start of a line tells as much as the whole of it.
    starts = [line[:400] for line in lines]
    scores = {delimiter: _score(starts, delimiter) for delimiter in (*_DELIMITERS, " ")}
    best = max(_DELIMITERS, key=scores.__getitem__)
    # Spaces also pad cells and group digits, so they must win clearly.
    if scores[" "][0] > 2 * scores[best][0] and 2 * scores[best][1] < scores[" "][1]:
        return " "
    return best if scores[best][1] else ","


def _score(lines: list[str], delimiter: str) -> tuple[float, int]:
    rows = [cells for line in lines if len(cells := list(filter(None, split(line, delimiter)))) > 1]
    return sum(sum(map(is_number, cells)) / len(cells) for cells in rows), len(rows)


def _split_quoted(text: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        # As one cell it fits no table, so it is reported with its line.
        return [text]
