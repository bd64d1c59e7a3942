"""Reads the inputs of `predict` in the form that the model was trained on, exactly as packing would have."""

import math
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from steptrain.data import source
from steptrain.data.arrays import StoredArray, finite_sample, input_blocks, role_of, stored_arrays, stored_dtype
from steptrain.data.cells import PLAIN_NAMES, is_label_name, name_key, whole_number
from steptrain.data.discovery import File, find_files, has_photos
from steptrain.data.images.decoding import Frame, is_image, quiet_pillow
from steptrain.data.images.photos import Photo, Photos, holds_images, walk
from steptrain.data.names import encodable
from steptrain.data.packed import Form
from steptrain.data.source import DataProblem, Problems, ValueLayout
from steptrain.data.tables.columns import data_columns, label_by_values, match_names
from steptrain.data.tables.table import Table, spreadsheet_error
from steptrain.data.tables.table_source import ValueReader, surveyed_values
from steptrain.errors import DataError

Named = tuple[str, NDArray[Any]]


def read_inputs(paths: Sequence[Path], form: Form, encoding: str | None = None) -> Iterator[Named]:
    """Yield each sample's name and values. A DataError after the last sample lists all bad files."""
    if missing := [str(path) for path in paths if not (path.is_file() or path.is_dir())]:
        raise DataError(f"there is no such file or folder: {', '.join(missing)}")
    problems = Problems()
    for path in paths:
        try:
            yield from _read_path(path, form, encoding, problems)
        except DataError as error:
            problems.fatal.add(error.message)
    problems.check("The input", offer_skipping=False)


def _read_path(path: Path, form: Form, encoding: str | None, problems: Problems) -> Iterator[Named]:
    with quiet_pillow():
        has_images = holds_images(path) if path.is_dir() else is_image(str(path))
    takes_files = form.kind == "image" and form.dtype == "uint8" and form.shape[0] in {1, 3}
    if has_images and takes_files:
        yield from _read_images(path, _frame(form), problems)
    elif (path.is_dir() or not has_images) and (arrays := read_unlabelled(path, form, encoding)) is not None:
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
        if isinstance(result, DataProblem):
            problems.add(result)
        else:
            yield encodable(str(Path(result.origin))), result.values
    for warning in photos.warnings:
        warnings.warn(encodable(warning), stacklevel=1)


def read_unlabelled(path: Path, form: Form, encoding: str | None = None) -> Iterator[Named] | None:
    """Yield (name, sample), or return None if the path is not a table, an array file or a folder of them.

    Images keep their own size. Labels and row numbers are ignored, and a sample that does not fit raises DataError.
    """
    files = find_files(path)
    if not files or (path.is_dir() and form.kind == "image" and has_photos(path)):
        return None
    names = {file.name for file in files}
    files = [file for file in files if not (file.name.endswith(".gz") and file.name[:-3] in names)]
    if len(files) > 1:
        files = [file for file in files if "submission" not in file.name.lower()]
    return _read_files(files, form, encoding, path.name)


def _read_files(files: list[File], form: Form, encoding: str | None, name: str) -> Iterator[Named]:
    has_inputs = False
    for file in files:
        if file.format == "workbook":
            raise spreadsheet_error(file.name)
        if file.format in ("table", "text"):
            has_inputs = True
            yield from _read_table(file, form, encoding)
            continue
        arrays = stored_arrays(file.path, file.name)
        for array in arrays:
            if (role := role_of(array)) == "inputs" or (role is None and len(arrays) == 1):
                has_inputs = True
                yield from _read_array(array, form)
    if not has_inputs:
        raise DataError(f"{name} holds no array of inputs, such as x or images")


def _read_table(file: File, form: Form, encoding: str | None) -> Iterator[Named]:
    table = Table(file.path, file.name, form.columns or [], encoding)
    for warning in table.warnings:
        warnings.warn(warning, stacklevel=1)
    features = _feature_columns(table, form)
    layout = ValueLayout(tuple(form.shape), form.dtype)
    if form.kind == "image":
        shape = _flat_shape(len(features), form, table.name)
        layout = source.flat_layout(surveyed_values(table, features), shape, form.dtype)
    reader = ValueReader(table, features, layout)
    for row in table.rows():
        if isinstance(row, DataProblem):
            raise DataError(row.message)
        if isinstance(values := reader.read(row), DataProblem):
            raise DataError(values.message)
        yield f"{table.name} line {row.line}", values


def _feature_columns(table: Table, form: Form) -> list[int]:
    if table.names and form.columns:
        return match_names(table, form.columns, form.label_column).features
    count = len(form.columns) if form.columns else math.prod(form.shape)

    def fits(columns: int) -> bool:
        # Training may have resized the images.
        return columns == count or (form.kind == "image" and not form.columns and bool(source.square_shape(columns)))

    filled = [column for column in range(table.width) if column not in table.blank]
    if not table.names and len(filled) == count:
        return filled
    columns = data_columns(table)
    if not columns or not (fits(len(columns)) or fits(len(columns) - 1)):
        line = next(iter(table.survey.values())).line
        raise DataError(f"{table.name} line {line}: {len(columns):,} values, but the model takes {count:,}")
    if (label := _label_column(table, columns, form, needed=not fits(len(columns)))) is not None:
        columns.remove(label)
    if not fits(len(columns)):
        raise DataError(
            f"{table.name} does not have the {count:,} values that the model takes, beside a recognisable label "
            "column. Remove any label column, or name it `label` in a header."
        )
    return columns


def _label_column(table: Table, columns: list[int], form: Form, needed: bool) -> int | None:
    trained = form.label_column or ""
    for column, name in enumerate(table.names or []):
        if column in columns and (is_label_name(name, PLAIN_NAMES) or (needed and name_key(name) == name_key(trained))):
            return column
    if not needed:
        return None
    if not (trained.isdecimal() and int(trained) - 1 in columns):
        guess = label_by_values(table, columns)
        return guess[0] if guess else None
    # The extra column may be something else, so it must hold labels that training knew.
    column, classes = int(trained) - 1, set(map(str, form.classes))
    spellings = ({cell, str(whole_number(cell, table.marks[column]))} for cell in table.values(column))
    return None if any(map(classes.isdisjoint, spellings)) else column


def _read_array(array: StoredArray, form: Form) -> Iterator[Named]:
    first, stored = next(input_blocks(array)), array.shape[1:]
    if form.kind == "features":
        if math.prod(stored) != form.shape[0]:
            raise DataError(f"{array.name} has samples of shape {list(stored)}, but the model takes {form.shape}")
        layout = ValueLayout(tuple(form.shape), form.dtype)
    elif stored_dtype(array) != form.dtype and any(block.any() for block in input_blocks(array)):
        wanted = "whole numbers from 0 to 255" if form.dtype == "uint8" else "scaled values, not on 0 to 255"
        raise DataError(f"{array.name} is not scaled as the training data was: the model was trained on {wanted}")
    elif len(stored) > 1:
        layout = source.image_layout(stored, form.dtype, array.name)
    else:
        layout = source.flat_layout(first, _flat_shape(math.prod(stored), form, array.name), form.dtype)
    for index, sample in enumerate(chain.from_iterable(input_blocks(array))):
        if (values := finite_sample(sample, layout)) is None:
            raise DataError(f"{array.name}[{index}] has {source.NOT_FINITE}")
        yield f"{array.name}[{index}]", values


def _flat_shape(count: int, form: Form, name: str) -> tuple[int, ...]:
    if count == math.prod(form.shape):
        return tuple(form.shape)
    if shape := source.square_shape(count):
        return shape
    raise DataError(f"{name} has {count:,} values for each sample, but the model takes images of {form.shape}")
