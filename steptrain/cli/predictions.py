"""Predictions as a table, JSON or CSV. They wait on disk, so memory stays flat and a failure prints none of them."""

import contextlib
import csv
import json
import secrets
import tempfile
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from rich.cells import cell_len

from steptrain.client.display.text import one_line
from steptrain.errors import InputError
from steptrain.system.files import DRAFT_PREFIX, when_not_busy

_KEYS = ("input", "label", "confidence")
_FORMULA_MARKS = ("=", "+", "-", "@")

Row = tuple[str, int | str, float]


class Predictions:
    def __init__(self) -> None:
        self.count = 0
        self._widths = [len(key) for key in _KEYS[:2]]

    def __enter__(self) -> Self:
        self._spool = tempfile.TemporaryFile("w+", encoding="ascii")
        return self

    def __exit__(self, *_exception: object) -> None:
        self._spool.close()

    def add(self, row: Row) -> None:
        self.count += 1
        self._widths = [max(width, cell_len(one_line(cell))) for width, cell in zip(self._widths, row, strict=False)]
        self._spool.write(json.dumps(row) + "\n")

    def as_json(self) -> Iterator[str]:
        yield "["
        for number, row in enumerate(self._rows()):
            yield f"{',' if number else ''}\n  {json.dumps(dict(zip(_KEYS, row, strict=True)))}"
        yield "\n]\n"

    def as_table(self) -> Iterator[str]:
        def line(*cells: str) -> str:
            padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, self._widths, strict=False))
            return "  ".join([*padded, cells[-1]]) + "\n"

        yield line(*map(str.upper, _KEYS))
        for name, label, confidence in self._rows():
            yield line(one_line(name), one_line(label), f"{confidence:.1%}")

    def write_csv(self, file: Path) -> None:
        draft = file.with_name(f"{DRAFT_PREFIX}{secrets.token_hex(8)}")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            # Without the byte order mark, Excel reads names in the machine's legacy encoding.
            with draft.open("x", encoding="utf-8-sig", errors="backslashreplace", newline="") as sink:
                csv.writer(sink).writerow(_KEYS)
                # Quoted, or a spreadsheet that splits at semicolons would start a new cell inside a name.
                csv.writer(sink, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_inert, row) for row in self._rows())
            when_not_busy(lambda: draft.replace(file))
        except OSError as error:
            raise InputError(f"--output: {file} cannot be written: {error.strerror}", field="output") from None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def _rows(self) -> Iterator[Row]:
        self._spool.seek(0)
        return map(json.loads, self._spool)


def _inert(cell: object) -> object:
    """An apostrophe goes before text that a spreadsheet would take for a formula or a number."""
    if not isinstance(cell, str):
        return cell
    plain = unicodedata.normalize("NFKC", cell).strip()  # full-width marks start a formula too
    is_numeral = any(map(str.isdigit, plain)) and not plain.strip("0123456789.,:/-+eE% ")
    return f"'{cell}" if is_numeral or plain.startswith(_FORMULA_MARKS) or cell.startswith(("\t", "\r")) else cell
