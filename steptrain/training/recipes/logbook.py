"""What a recipe logs: numbers for the curves, and images and files, until a checkpoint commits them."""

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from steptrain.errors import InputError
from steptrain.runs.checkpoints import LoggedFile
from steptrain.runs.records import sha256
from steptrain.training.cursor import Cursor

BATCHES_PER_ROW = 50
MAX_NAMES = 100
_MAX_NAME_CHARACTERS = 100
_MAX_FILE_BYTES = 20 * 2**20
_MAX_FILES = 10_000
_MAX_TOTAL_BYTES = 2**30

Number = tuple[int, str, float, float]
"""(batch, name, value, weight). The weight is 0 for a value from an epoch hook, which belongs to no batch."""


class Logbook:
    """It records only inside `open`, so that what is fetched or scored ahead of time leaves no trace."""

    def __init__(self, cursor: Cursor, warn: Callable[[str], None]) -> None:
        self._cursor, self._warn = cursor, warn
        self.numbers: list[Number] = []
        self.files: list[tuple[LoggedFile, bytes]] = []
        self._batch: int | None = None
        self.weight: float | None = None
        """What a number counts for just now. None while scoring, where numbers go through `metrics`."""

    @contextlib.contextmanager
    def open(self, batch: int, weight: float | None) -> Iterator[None]:
        self._batch, self.weight = batch, weight
        try:
            yield
        finally:
            self._batch = self.weight = None

    @contextlib.contextmanager
    def training(self, batch: int, samples: int) -> Iterator[None]:
        """A batch that fails leaves no numbers. Its files stay, since a second try would log the same."""
        before = len(self.numbers)
        try:
            with self.open(batch, samples):
                yield
        except BaseException:
            del self.numbers[before:]
            raise

    def take_loss(self, result: Any) -> Any:
        """Log the other numbers of a dict that holds the loss."""
        if not isinstance(result, Mapping):
            return result
        if "loss" not in result:
            raise InputError(f"the recipe's loss returned a dict without the key loss: it has {list(result)[:10]}")
        for name, value in numbers_in(result).items():
            if name != "loss":
                self.add_number(name, value)
        return result["loss"]

    def add_number(self, name: str, value: Any) -> None:
        _check_name("log", name)
        if not _is_number(value):
            shown = f"shape {list(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
            raise InputError(f"the recipe's log({name!r}) takes one number, not {shown}")
        if self._batch is not None and self.weight is not None:
            self.numbers.append((self._batch, name, float(_plain(value)), self.weight))

    def add_image(self, name: str, image: Any) -> None:
        _check_name("log_image", name)
        if self._wants(name):
            self._add(name, "image", "image.png", _png(name, image))

    def add_file(self, name: str, path: Path) -> None:
        _check_name("log_file", name)
        if self._wants(name):
            with path.open("rb") as file:
                self._add(name, "file", path.name, file.read(_MAX_FILE_BYTES + 1))

    def _wants(self, name: str) -> bool:
        """Of one name at one batch, the first counts."""
        tally = self._cursor.files
        return self._batch is not None and not (tally.batch == self._batch and name in tally.names)

    def _add(self, name: str, kind: Any, file_name: str, data: bytes) -> None:
        tally = self._cursor.files
        assert self._batch is not None
        if len(data) > _MAX_FILE_BYTES:
            self._warn(f"The logged {kind} {name} is left out: it has more than {_MAX_FILE_BYTES // 2**20} MiB.")
        elif tally.count >= _MAX_FILES or tally.size_bytes + len(data) > _MAX_TOTAL_BYTES:
            self._warn(f"No more images or files are kept: a run may log {_MAX_FILES:,}, and 1 GiB in all.")
        else:
            tally.names = [*(tally.names if tally.batch == self._batch else []), name]
            tally.batch, tally.count, tally.size_bytes = self._batch, tally.count + 1, tally.size_bytes + len(data)
            place = {"epoch": self._cursor.epoch + 1, "batch": self._batch}
            file_name = file_name.encode(errors="replace").decode()
            entry = LoggedFile(name=name, kind=kind, file_name=file_name, size=len(data), sha256=sha256(data), **place)
            self.files.append((entry, data))


def numbers_in(values: Mapping[Any, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if _is_number(value)}


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return isinstance(value, int | float | np.number) or (isinstance(value, np.ndarray) and value.size == 1)


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


def _check_name(method: str, name: object) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME_CHARACTERS and name.isprintable()):
        raise InputError(f"the recipe's {method} takes a name of 1 to 100 printable characters, not {name!r:.120}")


def _png(name: str, image: Any) -> bytes:
    """Floats from 0 to 1 are taken as they are, and any others are stretched to that range."""
    from PIL import Image

    if isinstance(image, torch.Tensor):
        image = (image if image.dtype == torch.uint8 else image.float()).numpy(force=True)
    if isinstance(image, np.ndarray) and image.ndim == 3 and image.shape[0] in (1, 3, 4) and image.shape[2] > 4:
        image = image.transpose(1, 2, 0)
    if isinstance(image, np.ndarray) and image.size and image.shape[2:] in ((), (1,), (3,), (4,)) and image.ndim > 1:
        if image.dtype != np.uint8:
            values = np.nan_to_num(image.astype(np.float64), posinf=0, neginf=0)
            low, high = min(values.min(), 0), max(values.max(), 1)
            image = ((values - low) / (high - low) * 255).round().astype(np.uint8)
        image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    if not isinstance(image, Image.Image):
        shown = f"shape {list(image.shape)}" if hasattr(image, "shape") else f"a {type(image).__name__}"
        raise InputError(
            f"the recipe's log_image({name!r}) takes a PIL image, [H, W], [C, H, W] or [H, W, C]: not {shown}"
        )
    (image if image.mode in ("L", "RGB", "RGBA") else image.convert("RGB")).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
