"""Decides how a sample's values are laid out, and turns them into channels, rows and columns."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from steptrain.errors import DataError

# Below 8 by 8, a square number of columns is more likely chance than a picture.
MIN_GUESSED_PIXELS = 64
NOT_FINITE = "a value that is NaN, infinite or too large for float32"


@dataclass(frozen=True)
class ValueLayout:
    shape: tuple[int, ...]
    """[C, H, W] or [F]."""
    dtype: Literal["uint8", "float32"]
    channels_last: bool = False
    """Whether the stored values run red, green, blue for each pixel in turn."""

    @property
    def kind(self) -> Literal["image", "features"]:
        return "image" if len(self.shape) == 3 else "features"

    def arrange(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return a copy. A value beyond float32 becomes infinite, for the caller to report."""
        if self.channels_last:
            values = values.reshape(*self.shape[1:], self.shape[0]).transpose(2, 0, 1)
        with np.errstate(over="ignore"):
            return values.reshape(self.shape).astype(self.dtype, order="C")

    def describe(self) -> str:
        channels, height, width = self.shape
        if channels == 1:
            return f"grey images of {width}x{height} pixels"
        order = "pixel by pixel" if self.channels_last else "one colour after the other"
        return f"colour images of {width}x{height} pixels, stored {order}"


def are_bytes(values: NDArray[Any]) -> NDArray[np.bool_]:
    fits: NDArray[np.bool_] = (values >= 0) & (values <= 255) & (values == np.floor(values))
    return fits


def square_shape(count: int) -> tuple[int, int, int] | None:
    for channels in (1, 3):
        side = math.isqrt(count // channels)
        if side > 1 and channels * side * side == count:
            return channels, side, side
    return None


def flat_layout(rows: NDArray[Any], shape: tuple[int, ...], dtype: Literal["uint8", "float32"]) -> ValueLayout:
    """Choose interleaved or planar colour for flat rows: the order in which neighbouring pixels differ least."""
    channels, height, width = shape
    if channels == 1 or not rows.size:
        return ValueLayout(shape, dtype)
    values = np.nan_to_num(rows[:100].astype(np.float64), posinf=0, neginf=0)
    planes = values.reshape(-1, channels, height, width)
    interleaved = values.reshape(-1, height, width, channels).transpose(0, 3, 1, 2)
    return ValueLayout(shape, dtype, channels_last=_roughness(interleaved) < _roughness(planes))


def image_layout(stored: tuple[int, ...], dtype: Literal["uint8", "float32"], name: str) -> ValueLayout:
    """Return the layout of samples that are stored as HW, HWC or CHW."""
    if len(stored) == 2:
        return ValueLayout((1, *stored), dtype)
    if len(stored) == 3 and (stored[0] in (1, 3)) != (stored[2] in (1, 3)):
        last = stored[2] in (1, 3)
        return ValueLayout((stored[2], *stored[:2]) if last else stored, dtype, channels_last=last)
    raise DataError(
        f"{name} has samples of shape {list(stored)}, which is not clearly [features], [height, width], or an image "
        "with 1 or 3 channels first or last. For other shapes, write a Recipe that reads the file through `files`."
    )


def _roughness(images: NDArray[np.float64]) -> float:
    return float(np.abs(np.diff(images, axis=2)).sum() + np.abs(np.diff(images, axis=3)).sum())
