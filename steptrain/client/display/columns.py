"""Tables for a terminal. Users' text goes in as `Text`, and so is never markup."""

from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

from steptrain.client.display.text import one_line

Row = Sequence[str | Text]

_STATUS_STYLES = {"completed": "green", "failed": "bold red", "paused": "yellow", "running": "cyan"}


def status(word: str) -> Text:
    return Text(one_line(word), _STATUS_STYLES.get(word, ""))


def facts(rows: Sequence[Row]) -> list[Text]:
    return [Text("  ") + line for line in _columns([(Text(str(label), "dim"), fact) for label, fact in rows])]


def table(header: Sequence[str], rows: Sequence[Row]) -> list[Text]:
    return _columns([[Text(one_line(word), "bold") for word in header], *rows]) if rows else []


def _columns(rows: Sequence[Row]) -> list[Text]:
    """Padded rather than boxed or wrapped, so that an id can always be copied whole and grep works."""
    cells = [[Text(one_line(cell)) if isinstance(cell, str) else cell for cell in row] for row in rows]
    widths = [max(cell_len(cell.plain) for cell in column) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        line = Text()
        for cell, width in zip(row, widths, strict=True):
            line += cell
            line += " " * (width - cell.cell_len + 2)
        line.rstrip()
        lines.append(line)
    return lines
