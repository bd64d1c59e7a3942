"""Decodes one image file as a viewer would show it. The content decides the format, never the suffix."""

import contextlib
import functools
import math
import os
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from steptrain.data.images.colours import as_shown
from steptrain.data.images.framing import Frame, Size
from steptrain.data.limits import MAX_PIXELS

# Photos that Pillow opens only with a plug-in. They are reported, not passed over like a text file.
_FOREIGN_SUFFIXES = {".heic", ".heif", ".avif", ".jxl", ".svg", ".dcm", ".exr", ".dng", ".cr2", ".cr3", ".nef", ".arw"}
# Formats that Pillow knows by name but that hold no picture which it can decode.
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


class BadImageError(Exception):
    """The message says what is wrong, in words that follow the file's name."""


class NotAnImageError(BadImageError):
    """Neither the file's content nor its name is an image's."""


@dataclass(frozen=True)
class Decoded:
    values: NDArray[Any]
    size: Size
    """Upright, before it was fitted to the frame."""
    guess: str | None


def decode(file: str, frame: Frame) -> Decoded:
    with _opened(file) as image:
        size = _upright_size(image)
        # JPEG can decode at a half, a quarter or an eighth. Twice what is needed leaves the filter its say.
        if (scale := 2 * frame.scale(size)) <= 0.5:
            image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
        with _huge_image if image.width * image.height > _HUGE_PIXELS else contextlib.nullcontext():
            image.load()
            shown, guess = as_shown(image)
            if (turn := _UPRIGHT.get(_orientation(image))) is not None:
                shown = shown.transpose(turn)
            return Decoded(frame.fit_image(shown), size, guess)


def measure(file: str) -> Size | None:
    """The upright size, from the header alone. None for what is no image, or a broken one."""
    try:
        with _opened(file) as image:
            return _upright_size(image)
    except BadImageError:
        return None


def is_image(file: str) -> bool:
    """Whether it is an image or, by its name, should be one."""
    return has_image_suffix(file) or measure(file) is not None


def has_image_suffix(name: str) -> bool:
    return "." in name and name[name.rindex(".") :].lower() in _image_suffixes()


@contextlib.contextmanager
def quiet_pillow() -> Iterator[None]:
    """Pillow warns of odd metadata and of sizes below our own limit, and names no file. For the main thread."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


@functools.cache
def _image_suffixes() -> frozenset[str]:
    known = Image.registered_extensions().items()
    return frozenset(
        {suffix for suffix, name in known if name in Image.OPEN.keys() - _STUB_FORMATS} | _FOREIGN_SUFFIXES
    )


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
        return 1  # asking would decode the whole file, in search of a late chunk
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata does not stop a viewer from showing the picture
        return 1
