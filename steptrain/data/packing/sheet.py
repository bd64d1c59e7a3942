"""Draws a sheet of training images, as a model gets them: one row for each class."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from steptrain.data.packing.gathering import Gathered
from steptrain.data.packing.spool import Rows
from steptrain.errors import DataError

MAX_ROWS = 100
_COLUMNS = 10
_CELL = 96
_CAPTION = 22
_GAP = 4


def write_sheet(data: Gathered, file: Path) -> None:
    if data.form.kind != "image":
        raise DataError("--sheet needs images, and these samples are features", field="sheet")
    classes, counts, train = data.form.classes[:MAX_ROWS], data.per_class("train"), data.splits["train"]
    scale = _CELL / max(data.form.shape[1:])
    height, width = (max(1, round(side * scale)) for side in data.form.shape[1:])
    # Small images keep their hard pixels, which is what there is to see.
    resample = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS
    row_height = _CAPTION + height + _GAP
    sheet = Image.new("RGB", (_COLUMNS * (_CELL + _GAP) + _GAP, len(classes) * row_height), "gainsboro")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for index, label in enumerate(classes):
        top = index * row_height
        pen.text((_GAP, top + _GAP), f"{_drawable(str(label))} ({counts[index]:,})", "black", font)
        for column, image in enumerate(_pictures(data, train[train["label"] == index][:_COLUMNS])):
            sheet.paste(image.resize((width, height), resample), (_GAP + column * (width + _GAP), top + _CAPTION))
    file.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(file, "PNG")


def _pictures(data: Gathered, rows: Rows) -> list[Image.Image]:
    values = data.values(rows)
    if values.dtype != np.uint8:
        values = ((values - values.min()) * (255 / (float(np.ptp(values)) or 1))).astype(np.uint8)
    return [Image.fromarray(sample.transpose(1, 2, 0) if len(sample) == 3 else sample[0]) for sample in values]


def _drawable(label: str) -> str:
    """Pillow's own font has little but ASCII, and code points tell classes apart where empty boxes would not."""
    return ascii(label[:100])[1:-1]
