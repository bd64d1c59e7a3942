"""Decodes an image file as a viewer shows it, and fits it to one size, the same way in training and prediction.

The content decides the format, never the suffix.
"""

import contextlib
import functools
import io
import itertools
import math
import os
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from steptrain.errors import DataError

Size = tuple[int, int]
"""Height, then width."""

LARGE_PIXELS = 256 * 256
"""Images with more are scaled down unless a size is asked for."""
DEFAULT_SIDE = 224
NEARLY_BLACK = 4096
"""Of 65,535. Sensors with 10 or 12 bits stay below it."""

# ITU-R 601, as in Pillow's conversion to grey.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
MAX_PIXELS = 120_000_000
"""In one image file. Above the 108 megapixels of a phone's sensor, and below where Pillow gives up."""
# Photos that Pillow opens only with a plug-in. They are reported as errors, not skipped like a text file.
_FOREIGN_SUFFIXES = {".heic", ".heif", ".avif", ".jxl", ".svg", ".dcm", ".exr", ".dng", ".cr2", ".cr3", ".nef", ".arw"}
# Formats that Pillow recognises but cannot decode.
_STUB_FORMATS = {"BUFR", "GRIB", "HDF5", "MPEG"}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = {5, 6, 7, 8}
# Larger images are decoded one at a time, so that peak memory does not grow with the number of threads.
_HUGE_PIXELS = 16_000_000
_huge_image = threading.Lock()
_GREY_MODES = {"1", "L", "LA", "La"}
_PREMULTIPLIED = {"La": "LA", "RGBa": "RGBA"}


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
        return image.resize(self.size[::-1], Image.Resampling[self.interpolation.upper()], box)

    def _expand_channels(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.channels is None or self.channels == len(values):
            return np.array(values, order="C")
        if len(values) != 1:
            problem = f"the images have {len(values)} channels, and the model takes {self.channels}"
            raise DataError(problem, field="data")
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


class BadImageError(Exception):
    """The message continues a sentence that starts with the file's name, as in "is empty"."""


class NotAnImageError(BadImageError):
    """Neither the file's content nor its name is an image's."""


@dataclass(frozen=True)
class Decoded:
    values: NDArray[Any]
    size: Size
    """Upright, before it was fitted to the frame."""
    guess: str | None
    brightest: float
    """The largest stored value if 65,535 was taken as white, and otherwise 0."""


def decode(file: str, frame: Frame) -> Decoded:
    with _opened(file) as image:
        size = _upright_size(image)
        # JPEG can decode at 1/2, 1/4 or 1/8. Decode at twice the target size, so that resizing still antialiases.
        if (scale := 2 * frame.scale(size)) <= 0.5:
            image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
        with _huge_image if image.width * image.height > _HUGE_PIXELS else contextlib.nullcontext():
            image.load()
            is_deep = image.mode == "F" or image.mode.startswith("I")
            shown, guess, brightest = _to_eight_bits(image) if is_deep else (_as_shown(image), None, 0.0)
            if (turn := _UPRIGHT.get(_orientation(image))) is not None:
                shown = shown.transpose(turn)
            return Decoded(frame.fit_image(shown), size, guess, brightest)


def measure(file: str) -> Size | None:
    """Return the upright size from the header, or None if the file is damaged or not an image."""
    try:
        with _opened(file) as image:
            return _upright_size(image)
    except BadImageError:
        return None


def is_image(file: str) -> bool:
    """True if the file's suffix or content is an image's."""
    return has_image_suffix(file) or measure(file) is not None


def has_image_suffix(name: str) -> bool:
    return "." in name and name[name.rindex(".") :].lower() in _image_suffixes()


@contextlib.contextmanager
def quiet_pillow() -> Iterator[None]:
    """Silence Pillow's warnings about metadata and size, which name no file. Call it from the main thread."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


@functools.cache
def _image_suffixes() -> frozenset[str]:
    known = Image.registered_extensions().items()
    readable = Image.OPEN.keys() - _STUB_FORMATS
    return frozenset({suffix for suffix, name in known if name in readable} | _FOREIGN_SUFFIXES)


@contextlib.contextmanager
def _opened(file: str) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            if image.format in _STUB_FORMATS:
                raise UnidentifiedImageError
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except UnidentifiedImageError:
        error = BadImageError if has_image_suffix(file) else NotAnImageError
        is_empty = os.stat(file).st_size == 0  # noqa: PTH116
        raise error("is empty" if is_empty else "is not an image that Pillow can open") from None
    except Image.DecompressionBombError:
        raise BadImageError(f"has more pixels than the limit of {MAX_PIXELS:,}") from None
    except Exception as error:  # on damaged bytes, Pillow's decoders raise nearly every type there is
        if isinstance(error, OSError) and error.strerror:
            raise BadImageError(f"cannot be read ({error.strerror})") from None
        raise BadImageError(f"is truncated or damaged ({error or type(error).__name__})") from None


def _upright_size(image: Image.Image) -> Size:
    # Pillow turns a TIFF by itself, and reports the size that it will have then.
    is_sideways = image.format != "TIFF" and _orientation(image) in _SIDEWAYS
    return image.size if is_sideways else (image.height, image.width)


def _orientation(image: Image.Image) -> int:
    if image.format == "PNG" and not image.info.keys() & {"exif", "xmp", "Raw profile type exif"}:
        return 1  # getexif would decode the whole file to look for a late chunk
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata does not stop a viewer from showing the picture
        return 1


def _as_shown(image: Image.Image) -> Image.Image:
    """Convert to the 8-bit grey or sRGB that a viewer shows."""
    profile = image.info.get("icc_profile")
    has_palette = image.mode in {"P", "PA"}
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    alpha = None
    if image.has_transparency_data:
        image = image.convert(_PREMULTIPLIED.get(image.mode, "RGBA"))
        alpha = image.getchannel("A")
    if image.mode not in {mode, "CMYK"}:
        image = image.convert(mode)
    if isinstance(profile, bytes) and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    if image.mode != mode:
        image = image.convert(mode)
    if alpha:
        image = Image.composite(image, Image.new(mode, image.size, "white"), alpha)
    # GIF has no grey mode, so a grey GIF has a palette.
    if has_palette and len({band.tobytes() for band in image.split()}) == 1:
        image = image.convert("L")
    return image


@functools.lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or None if the profile is sRGB already, damaged or of another mode."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        # Without its one-pixel cache, a transform can be shared between threads.
        transform = ImageCms.ImageCmsTransform(
            source, ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
    # Most profiles are sRGB under some name. Applying those would cost time, and add only rounding.
    colours = np.array([[*itertools.product(range(0, 256, 51), repeat=3)]], np.uint8)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if abs(change).max() > 1 else None


def _to_eight_bits(image: Image.Image) -> tuple[Image.Image, str | None, float]:
    """Scale to 8 bits. Pillow's own conversion clips at 255, which turns most 16-bit images white.

    Also return any guess, worded to follow "Some images", and `Decoded.brightest`.
    """
    values = np.asarray(image).astype(np.float32)
    if not np.isfinite(values).all():
        raise ValueError("some pixels are NaN or infinite")
    low, high = float(values.min()), float(values.max())
    black, white, guess = 0.0, 65535.0, None
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in {"PNG", "PPM"}):
        if 0 < high < NEARLY_BLACK:
            guess = "have 16 bits but use at most 12, so they are nearly black"
    elif image.mode == "F" and low > -0.5 and high < 1.5:  # filters overshoot a little
        white = 1.0
    elif low >= 0 and high <= 65535:
        white = 255.0 if high <= 255 else white
        guess = f"do not say which value is white, so {white:.0f} was taken"
    else:
        black, white = low, max(high, low + 1)
        guess = "do not say which value is white, so each was stretched from its darkest to its brightest pixel"
    pixels = np.rint(np.clip((values - black) * (255 / (white - black)), 0, 255)).astype(np.uint8)
    if isinstance(transparent := image.info.get("transparency"), int):
        pixels[values == transparent] = 255
    return Image.fromarray(pixels), guess, high if (black, white) == (0, 65535) else 0.0
