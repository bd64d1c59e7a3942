import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from steptrain.data.images.decoding import BadImageError, Frame, decode, measure
from steptrain.data.inputs import read_inputs
from steptrain.errors import DataError
from tests.support.photos import Packed, fill, noise, save

RED = Image.new("RGB", (8, 8), "red")


def pixels(path, size=(8, 8), **frame):
    return decode(str(path), Frame(size, **frame)).values.astype(int)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGB", "JPEG"), ("CMYK", "JPEG"), ("P", "PNG"), ("P", "GIF"), ("RGB", "BMP"), ("RGBA", "WEBP"), ("CMYK", "TIFF")],
)
def test_red_is_red_in_every_mode_whatever_the_suffix(tmp_path, mode, format):
    values = pixels(save(RED.convert(mode), tmp_path / "red.jpg", format))
    assert abs(values - np.array([255, 0, 0])[:, None, None]).max() <= 3


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, np.fliplr),
        (3, lambda a: np.rot90(a, 2)),
        (4, np.flipud),
        (5, lambda a: a.swapaxes(0, 1)),
        (6, np.rot90),
        (7, lambda a: np.rot90(a, 2).swapaxes(0, 1)),
        (8, lambda a: np.rot90(a, -1)),
    ],
)
def test_every_orientation_is_turned_upright(tmp_path, format, orientation, stored):
    upright = np.asarray(noise(0, (6, 10)))
    file = save(Image.fromarray(stored(upright)), tmp_path / "a", format, exif=turned(orientation), lossless=True)
    assert measure(str(file)) == (6, 10)
    assert (pixels(file, (6, 10)) == upright.transpose(2, 0, 1)).all()


def test_a_sideways_photo_matches_its_upright_twin_in_training_and_prediction(tmp_path):
    upright = noise(0, (3, 4)).resize((640, 480), Image.Resampling.BICUBIC)
    save(upright, tmp_path / "upright" / "a.jpg", quality=95)
    sideways = save(upright.rotate(90, expand=True), tmp_path / "sideways" / "a.jpg", quality=95, exif=turned(6))
    packed = Packed(tmp_path, image_size=(24, 32))
    trained = {label: values.astype(int) for values, label in packed.samples()}
    [(_, predicted)] = read_inputs([sideways], packed.form)
    assert abs(trained["upright"] - trained["sideways"]).max() <= 6
    assert (predicted == trained["sideways"]).all()


@pytest.mark.parametrize(("mode", "colour"), [("RGBA", (9, 9, 9, 0)), ("LA", (9, 0))])
def test_transparency_shows_white(tmp_path, mode, colour):
    assert (pixels(save(Image.new(mode, (8, 8), colour), tmp_path / "a.png")) == 255).all()


@pytest.mark.parametrize(("mode", "key"), [("P", 0), ("L", 0), ("RGB", (0, 0, 0)), ("I;16", 0)])
def test_a_transparent_colour_shows_white(tmp_path, mode, key):
    assert (pixels(save(Image.new(mode, (8, 8)), tmp_path / "a.png", transparency=key)) == 255).all()


@pytest.mark.parametrize(
    ("name", "deepen"),
    [
        ("a.png", lambda a: a.astype(np.uint16) * 257),
        ("a.pgm", lambda a: a.astype(np.uint16) * 257),
        ("a.tif", lambda a: (a.astype(np.uint16) * 257).astype(">u2")),
        ("a.tif", lambda a: a.astype(np.float32) / 255),
        ("a.tif", lambda a: a.astype(np.int32)),
        ("a.gif", lambda a: a),
    ],
)
def test_grey_of_any_depth_gives_its_eight_bit_twin(tmp_path, name, deepen):
    grey = np.asarray(noise(0, mode="L"))
    assert np.array_equal(pixels(save(Image.fromarray(deepen(grey)), tmp_path / name)), grey[None])


def test_a_guessed_range_is_told_and_nan_is_refused(tmp_path):
    save(Image.fromarray(np.arange(64, dtype=np.float32).reshape(8, 8) - 30), fill(tmp_path, {"a": 1}) / "b" / "x.tif")
    assert "stretched from its darkest to its brightest pixel: b/x.tif" in Packed(tmp_path).warnings
    with pytest.raises(BadImageError, match="NaN"):
        pixels(save(Image.new("F", (8, 8), float("nan")), tmp_path / "nan.tif"))


def test_a_colour_profile_is_applied_and_a_damaged_one_is_not(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    assert list(pixels(save(RED, tmp_path / "a.png", icc_profile=swapped))[:, 0, 0]) == [0, 0, 255]
    assert list(pixels(save(RED, tmp_path / "b.png", icc_profile=b"nonsense"))[:, 0, 0]) == [255, 0, 0]


def test_an_animation_gives_its_first_frame(tmp_path):
    file = save(RED, tmp_path / "a.gif", save_all=True, append_images=[Image.new("RGB", (8, 8), "blue")])
    assert list(pixels(file)[:, 0, 0]) == [255, 0, 0]


def test_resizing_covers_the_frame_and_keeps_the_centre(tmp_path):
    wide = Image.new("RGB", (96, 16), "blue")
    wide.paste("red", (36, 0, 60, 16))
    assert (pixels(save(wide, tmp_path / "a.png")) == np.array([255, 0, 0])[:, None, None]).all()


def test_a_crop_share_cuts_the_border_even_at_the_right_size(tmp_path):
    bordered = Image.new("L", (16, 16), 0)
    bordered.paste(255, (2, 2, 14, 14))
    file = save(bordered, tmp_path / "a.png")
    assert np.array_equal(pixels(file, (16, 16))[0], np.asarray(bordered))
    assert (pixels(file, (16, 16), crop_share=0.5) == 255).all()


@pytest.mark.parametrize("channels", [1, 3])
def test_an_array_is_fitted_like_the_same_pixels_in_a_file(tmp_path, channels):
    image, frame = noise(0, (20, 30)), Frame((8, 8), channels, 0.875, "bicubic")
    from_file = decode(str(save(image, tmp_path / "a.png")), frame).values
    assert np.array_equal(frame.fit_array(np.asarray(image).transpose(2, 0, 1)), from_file)


def test_a_truncated_and_an_empty_file_are_both_named(tmp_path):
    clean = Packed(fill(tmp_path, {"a": 2, "b": 2}))
    half = save(noise(9, (64, 64)), tmp_path / "a" / "half.jpg")
    half.write_bytes(half.read_bytes()[: half.stat().st_size // 2])
    (tmp_path / "b" / "empty.jpg").touch()
    with pytest.raises(DataError, match=r"(?s)2 problems.*a/half.jpg is truncated.*b/empty.jpg is empty.*skip_bad"):
        Packed(tmp_path)
    skipped = Packed(tmp_path, skip_bad=True)
    assert skipped.fingerprint == clean.fingerprint
    assert "a/half.jpg" in skipped.warnings
    assert "b/empty.jpg" in skipped.warnings


@pytest.mark.parametrize("side", [11_000, 60_000])
@pytest.mark.filterwarnings("error")
def test_too_many_pixels_are_refused_by_the_header(tmp_path, side):
    file = fill(tmp_path, {"a": 2, "b": 2}) / "a" / "0.png"
    content = bytearray(file.read_bytes())
    content[16:24] = struct.pack(">2I", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    file.write_bytes(content)
    with pytest.raises(DataError, match=r"a/0.png has more pixels than the limit of 120,000,000"):
        Packed(tmp_path)
