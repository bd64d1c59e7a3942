"""Writes a data set's splits as map files, which read back to the same samples, labels and splits."""

import csv
import io
import os
from pathlib import Path

from steptrain.data.images.maps import find_maps
from steptrain.data.packing.gathering import Gathered
from steptrain.errors import DataError

_NAMES = {"train": "trainmap.txt", "validation": "valmap.txt", "test": "testmap.txt"}


def check_free(folder: Path) -> None:
    """Any map that is there would be read along with the new ones, so it is as much in the way as a namesake."""
    if folder.exists() and not folder.is_dir():
        raise DataError(f"--write-maps: {folder} is not a folder", field="write-maps")
    if folder.is_dir() and (maps := find_maps(folder)):
        raise DataError(f"--write-maps: {maps[0]} exists, and is not replaced. Give another folder", field="write-maps")


def write_maps(data: Gathered, folder: Path) -> list[Path]:
    check_free(folder)
    texts = {folder / _NAMES[split]: _text(data, split, folder.resolve()) for split in data.splits}
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in texts.items():
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    return list(texts)


def _text(data: Gathered, split: str, folder: Path) -> str:
    lines = []
    for row in data.splits[split]:
        origin, file = data.spool.names(row)
        if file is None:
            raise DataError(f"--write-maps needs a file for each image, and {origin} is not one", field="write-maps")
        line = _path_from(folder, file), str(data.form.classes[row["label"]])
        if any(char in "\\\r\n" or "\ud800" <= char <= "\udfff" for char in line[0]) or not line[1].isprintable():
            raise DataError(f"--write-maps: no line of text can name {origin!r}. Rename it", field="write-maps")
        lines.append(line)
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(sorted(lines))
    return text.getvalue()


def _path_from(folder: Path, file: str) -> str:
    try:
        path = Path(os.path.relpath(file, folder)).as_posix()
    except ValueError:  # on another drive
        return Path(file).as_posix()
    # Other first characters could start a comment for us, or a formula in a spreadsheet.
    return path if path[0].isalnum() or path[0] == "." else f"./{path}"
