"""Reads the files that a model is asked about, exactly as packing would have."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from steptrain.data.arrays.unlabelled import read_unlabelled
from steptrain.data.images.decoding import is_image, quiet_pillow
from steptrain.data.images.framing import Frame
from steptrain.data.images.photos import Photo, Photos
from steptrain.data.images.walking import holds_images, walk
from steptrain.data.packed import Form
from steptrain.data.problems import Problems
from steptrain.data.source import Problem
from steptrain.data.spelling import encodable
from steptrain.errors import DataError

Named = tuple[str, NDArray[Any]]


def read_inputs(paths: Sequence[Path], form: Form) -> Iterator[Named]:
    """Each sample's name and values. Bad files are reported together, by a DataError after the good ones."""
    if missing := [str(path) for path in paths if not (path.is_file() or path.is_dir())]:
        raise DataError(f"there is no such file or folder: {', '.join(missing)}")
    problems = Problems()
    for path in paths:
        try:
            yield from _read_path(path, form, problems)
        except DataError as error:
            problems.refuse(error.message)
    problems.check("The input", offer_skipping=False)


def _read_path(path: Path, form: Form, problems: Problems) -> Iterator[Named]:
    with quiet_pillow():
        has_images = holds_images(path) if path.is_dir() else is_image(str(path))
    takes_files = form.kind == "image" and form.dtype == "uint8" and form.shape[0] in {1, 3}
    if has_images and takes_files:
        yield from _read_images(path, _frame(form), problems)
    elif (path.is_dir() or not has_images) and (arrays := read_unlabelled(path, form)) is not None:
        for name, values in arrays:
            yield name, _frame(form).fit_array(values) if form.kind == "image" else values
    elif has_images:
        raise DataError(f"{path}: the model takes {form.dtype} values shaped {form.shape}, which no image file gives")
    else:
        raise DataError(f"{path} holds no image, table, IDX or .npz data")


def _frame(form: Form) -> Frame:
    channels, height, width = form.shape
    return Frame((height, width), channels, form.crop_share, form.interpolation)


def _read_images(path: Path, frame: Frame, problems: Problems) -> Iterator[Named]:
    prefix = "" if path == Path() else f"{path.as_posix().rstrip('/')}/"
    photos = Photos(lambda: walk(path, prefix) if path.is_dir() else [Photo(str(path), str(path), listed=True)])
    for result in photos.read(frame):
        if isinstance(result, Problem):
            problems.add(result)
        else:
            yield encodable(str(Path(result.origin))), result.values
    for warning in photos.warnings:
        warnings.warn(encodable(warning), stacklevel=1)
