"""Writes the previews of `data inspect`: a sheet of training images, and each split as a map file."""

import csv
import io
import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from steptrain.data.images.label_files import find_maps
from steptrain.data.packing.pack import CheckedData
from steptrain.data.packing.spool import Rows
from steptrain.errors import DataError

MAX_ROWS = 100
_COLUMNS = 10
_CELL = 96
_CAPTION = 22
_GAP = 4
_MAP_NAMES = {"train": "trainmap.txt", "validation": "valmap.txt", "test": "testmap.txt"}


def write_sheet(data: CheckedData, file: Path) -> None:
    """Draw training images as a model gets them, one row for each class."""
    if data.form.kind != "image":
        raise DataError("--sheet needs images, and these samples are features", field="sheet")
    classes, counts, train = data.form.classes[:MAX_ROWS], data.per_class("train"), data.splits["train"]
    scale = _CELL / max(data.form.shape[1:])
    height, width = (max(1, round(side * scale)) for side in data.form.shape[1:])
    # Enlarge small images without smoothing, so that their pixels stay visible.
    resample = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS
    row_height = _CAPTION + height + _GAP
    sheet = Image.new("RGB", (_COLUMNS * (_CELL + _GAP) + _GAP, len(classes) * row_height), "gainsboro")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for index, label in enumerate(classes):
        top = index * row_height
        name = ascii(str(label)[:100])[1:-1]  # Pillow's own font draws all other characters as the same empty box
        pen.text((_GAP, top + _GAP), f"{name} ({counts[index]:,})", "black", font)
        for column, image in enumerate(_pictures(data, train[train["label"] == index][:_COLUMNS])):
            sheet.paste(image.resize((width, height), resample), (_GAP + column * (width + _GAP), top + _CAPTION))
    file.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(file, "PNG")


def _pictures(data: CheckedData, rows: Rows) -> list[Image.Image]:
    values = data.values(rows)
    if values.dtype != np.uint8:
        values = ((values - values.min()) * (255 / (float(np.ptp(values)) or 1))).astype(np.uint8)
    return [Image.fromarray(sample.transpose(1, 2, 0) if len(sample) == 3 else sample[0]) for sample in values]


def check_free(folder: Path) -> None:
    """Refuse a folder that has a map of any name, since it would be read along with the new ones."""
    if folder.exists() and not folder.is_dir():
        raise DataError(f"--write-maps: {folder} is not a folder", field="write-maps")
    if folder.is_dir() and (maps := find_maps(folder)):
        raise DataError(f"--write-maps: {maps[0]} exists, and is not replaced. Give another folder", field="write-maps")


def write_maps(data: CheckedData, folder: Path) -> list[Path]:
    """Write map files that read back to the same samples, labels and splits."""
    check_free(folder)
    texts = {folder / _MAP_NAMES[split]: _map_text(data, split, folder.resolve()) for split in data.splits}
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in texts.items():
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    return list(texts)


def _map_text(data: CheckedData, split: str, folder: Path) -> str:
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
