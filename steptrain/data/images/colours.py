"""Turns any of Pillow's modes into the 8-bit grey or sRGB that a viewer would put on the screen."""

import functools
import io
import itertools

import numpy as np
from PIL import Image, ImageCms

_GREY_MODES = {"1", "L", "LA", "La"}
_PREMULTIPLIED = {"La": "LA", "RGBa": "RGBA"}


def as_shown(image: Image.Image) -> tuple[Image.Image, str | None]:
    """The image in mode L or RGB, and what had to be guessed, in words that follow "images"."""
    if image.mode == "F" or image.mode.startswith("I"):
        return _to_eight_bits(image)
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
    # A palette is the only way that a GIF has to be grey.
    if has_palette and _is_grey(image):
        image = image.convert("L")
    return image, None


def _is_grey(image: Image.Image) -> bool:
    red, green, blue = (band.tobytes() for band in image.split())
    return red == green == blue


@functools.lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where there is nothing to do. Viewers, too, pass over a profile that is damaged or of another mode."""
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


def _to_eight_bits(image: Image.Image) -> tuple[Image.Image, str | None]:
    """Pillow's own conversion clips at 255, which turns most 16-bit images white."""
    values = np.asarray(image).astype(np.float32)
    if not np.isfinite(values).all():
        raise ValueError("some pixels are NaN or infinite")
    low, high = float(values.min()), float(values.max())
    black, white, guess = 0.0, 65535.0, None
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in {"PNG", "PPM"}):
        if 0 < high < 4096:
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
    return Image.fromarray(pixels), guess
