"""Gives images one size and one number of channels: the same way in training and in prediction."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from steptrain.errors import DataError

Size = tuple[int, int]
"""Height, then width."""

LARGE_PIXELS = 256 * 256
"""Images with more are scaled down unless a size is asked for."""
DEFAULT_SIDE = 224

_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
# ITU-R 601, as in Pillow's conversion to grey.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class Frame:
    size: Size
    channels: int | None = None
    """None leaves each image the channels that it has."""
    crop_share: float = 1.0
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"

    def scale(self, size: Size) -> float:
        """Return the factor by which an image of this size is scaled."""
        return max(self.size[0] / size[0], self.size[1] / size[1]) / self.crop_share

    def fit_image(self, image: Image.Image) -> NDArray[Any]:
        """Return [C, H, W] from an image in mode L or RGB."""
        if self.channels == 1 and image.mode == "RGB":
            image = image.convert("L")
        pixels = np.atleast_3d(np.asarray(self._scale_and_crop(image))).transpose(2, 0, 1)
        return self._expand_channels(pixels)

    def fit_array(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return [C, H, W] from [C, h, w], in the same dtype."""
        if self.channels == 1 and len(values) == 3:
            if values.dtype == np.uint8:
                return self.fit_image(Image.fromarray(values.transpose(1, 2, 0)))
            values = np.tensordot(_LUMA, values, 1)[np.newaxis]
        if values.shape[1:] != self.size or self.crop_share != 1:
            values = np.stack([np.asarray(self._scale_and_crop(Image.fromarray(plane))) for plane in values])
        return self._expand_channels(values)

    def _scale_and_crop(self, image: Image.Image) -> Image.Image:
        """Scale to cover the frame, and keep the centre."""
        if (image.height, image.width) == self.size and self.crop_share == 1:
            return image
        scale = self.scale((image.height, image.width))
        top = max(0.0, (image.height - self.size[0] / scale) / 2)
        left = max(0.0, (image.width - self.size[1] / scale) / 2)
        box = (left, top, image.width - left, image.height - top)
        return image.resize(self.size[::-1], _FILTERS[self.interpolation], box)

    def _expand_channels(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.channels is None or self.channels == len(values):
            return np.array(values, order="C")
        if len(values) != 1:
            raise DataError(
                f"the images have {len(values)} channels, and the model takes {self.channels}", field="data"
            )
        return np.repeat(values, self.channels, axis=0)


def choose_size(sizes: Counter[Size], natural: Size | None) -> Size:
    """Choose one size for images of these `sizes`, when none is asked for. `natural` is the model's own."""
    if not sizes:
        return natural or (DEFAULT_SIDE, DEFAULT_SIDE)
    commonest = max(sizes, key=lambda size: (sizes[size], size))
    is_small = commonest[0] * commonest[1] <= LARGE_PIXELS
    if is_small and len(sizes) == 1:
        return commonest
    if natural:
        return natural
    if is_small and 2 * sizes[commonest] > sizes.total():
        return commonest
    short_sides = sorted(min(size) for size in sizes.elements())
    side = min(DEFAULT_SIDE, short_sides[len(short_sides) // 2])
    return side, side


def describe_resizing(sizes: Counter[Size], size: Size) -> str | None:
    """Return a warning if images of these `sizes` were resized to `size`."""
    resized = sizes.total() - sizes[size]
    if not resized:
        return None
    by_area = sorted(sizes, key=lambda size: (size[0] * size[1], size))
    found = f"mixed sizes, from {_size_text(by_area[0])} to" if len(sizes) > 1 else "the large size"
    return (
        f"The images have {found} {_size_text(by_area[-1])} (height x width). {resized:,} of {sizes.total():,} were "
        f"resized to {_size_text(size)} and cropped at the centre. Set data.image_size to choose the size."
    )


def _size_text(size: Size) -> str:
    return f"{size[0]}x{size[1]}"
