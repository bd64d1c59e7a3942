"""What a map file does not say, its encoding and where its paths start, is settled by which files exist."""

import re
from collections.abc import Iterator
from pathlib import Path

from steptrain.data.images.locating import Locator
from steptrain.data.images.map_lines import LineParser, fields_of, named_image
from steptrain.data.images.walking import children
from steptrain.data.names import split_of
from steptrain.data.text import read_text
from steptrain.errors import DataError

_LEGACY_ENCODINGS = ("gb18030", "cp1252", "cp932", "cp949", "cp950", "cp1251", "cp1250", "mac_roman", "cp850")
_TRIAL_LINES = 200
_MAX_BASES = 32
# A few images may be missing, which is then reported.
_MIN_ID_SHARE = 0.8


def settle(file: Path, split: str, warnings: list[str]) -> tuple[str, Locator]:
    """The map's text, and what finds its files."""
    text, warning = read_text(file)
    locators = _locators(file)

    def foreign_hits(text: str) -> int:
        lines = _spread([line for line in text.split("\n") if not line.isascii()])
        return next((count for locator in locators if (count := _hits(locator, lines))), 0)

    # Even valid UTF-8 is no proof: the two bytes of 猫 in GBK are also è.
    if not text.isascii():
        most = foreign_hits(text)
        for encoding, reading in _other_readings(file):
            if (count := foreign_hits(reading)) > most:
                text, most = reading, count
                warning = f"{file.name} is not UTF-8. It was read as {encoding}, in which its files exist."
    if warning:
        warnings.append(warning)

    lines = _spread(text.split("\n"))
    if not any(map(named_image, lines)) and not any(_hits(locator, lines) for locator in locators):
        by_id = _locators(file, by_id=True)
        locators = by_id if any(_hits(locator, lines) for locator in by_id) else locators
    locator = _choose_base(file, split, lines, locators)
    if locator.base != file.parent:
        where = "the folder above it" if locator.base == file.parent.parent else f"{locator.base.name}/"
        warnings.append(f"The paths in {file.name} were taken to start in {where}.")
    return text, locator


def lists_ids(file: Path, lines: list[str]) -> bool:
    """Whether these first lines are a header, then ids of one folder's images with a label, and so no table."""
    lines = [line for line in lines if line.strip()]
    if len(lines) < 3 or any(len(fields_of(line)) != 2 for line in lines) or len(set(lines)) < len(lines):
        return False
    return any(_hits(locator, lines) >= _MIN_ID_SHARE * (len(lines) - 1) for locator in _locators(file, by_id=True))


def _locators(file: Path, *, by_id: bool = False) -> list[Locator]:
    bases = [file.parent, *(file.parent / name for name in children(file.parent).folders[:_MAX_BASES])]
    return [Locator(base, by_id=by_id) for base in dict.fromkeys([*bases, file.parent.parent])]


def _other_readings(file: Path) -> Iterator[tuple[str, str]]:
    content = file.read_bytes()
    for encoding in _LEGACY_ENCODINGS:
        try:
            yield encoding, re.sub(r"\r\n?", "\n", content.decode(encoding))
        except UnicodeDecodeError:
            continue


def _choose_base(file: Path, split: str, lines: list[str], locators: list[Locator]) -> Locator:
    """Paths start beside the map. If none does, they may start in a folder there, or in the one above."""
    beside, *others = locators
    if _hits(beside, lines):
        return beside
    hits = {locator: _hits(locator, lines) for locator in others}
    best = [locator for locator, count in hits.items() if count == max(hits.values()) > 0]
    best = [locator for locator in best if split_of(locator.base.name) == split] or best
    if len(best) > 1:
        one, other = (locator.base.name for locator in best[:2])
        raise DataError(f"the paths in {file.name} fit both {one}/ and {other}/. Start them with the folder's name")
    return best[0] if best else beside


def _spread(lines: list[str]) -> list[str]:
    lines = [line for line in lines if line.strip()]
    return lines[:: len(lines) // _TRIAL_LINES + 1]


def _hits(locator: Locator, lines: list[str]) -> int:
    parser, count = LineParser(locator.find, by_id=locator.by_id), 0
    for line in lines:
        if parser.parse(line) is not None:
            count += 1
        elif not count:
            parser.take_header(line)
    locator.moved_from = None  # a trial decides nothing
    return count
