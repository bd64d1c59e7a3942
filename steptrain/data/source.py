"""What a reader gives the packer: samples, the layout of their values, and problems, which are reported together."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from steptrain.data.names import Shortlist, encodable, plural
from steptrain.errors import DataError

# Below 8 by 8, a square number of columns is more likely chance than a picture.
MIN_GUESSED_PIXELS = 64
NOT_FINITE = "a value that is NaN, infinite or too large for float32"
MULTI_LABEL_ADVICE = (
    "To predict several labels for a sample (multi-label), write a Recipe that reads the data through `files`"
)


@dataclass(frozen=True)
class RawSample:
    values: NDArray[Any]
    """uint8 or float32 [C, H, W] for an image, float32 [F] for features."""
    label: str
    """As the user wrote it, without padding. An integer in a table or an array is in plain decimal."""
    origin: str
    """Where it is, relative to the data's folder: `cats/7.jpg`, or `train.csv line 12`."""
    split: str = "train"
    file: str | None = None
    """The absolute path of an image that has a file to itself."""


@dataclass(frozen=True)
class DataProblem:
    """Something broken or ambiguous. Readers yield these and continue, so that all are reported at once."""

    message: str
    """With file and line: `trainmap.txt line 12: "cats/7.jpg" is not in photos/`."""
    skippable: bool = True
    """Whether it spoils one sample only, so that `skip_bad` can drop it."""


@dataclass
class Source(ABC):
    kind: Literal["image", "features"]
    columns: list[str] | None = None
    label_column: str | None = None
    expected_samples: int | None = None
    """For the progress bar, where it is cheap to know."""
    warnings: list[str] = field(default_factory=list)
    """One for every guess that was made. It may grow while `read` runs."""

    @abstractmethod
    def read(self) -> Iterator[RawSample | DataProblem]:
        """Decode the samples one by one, without holding them all in memory."""


class Problems:
    """Collects a data set's problems, to report them all at once."""

    def __init__(self, *, skip_bad: bool = False) -> None:
        self._skip_bad = skip_bad
        self.fatal = Shortlist()
        self._skippable = Shortlist()

    def add(self, problem: DataProblem) -> None:
        (self._skippable if problem.skippable else self.fatal).add(problem.message)

    def check(self, subject: str, *, offer_skipping: bool = True) -> None:
        """Raise a DataError that lists the problems, unless all may be skipped."""
        if not self.fatal and (self._skip_bad or not self._skippable):
            return
        count = plural(self.fatal.count + self._skippable.count, "problem")
        lines = "".join(f"\n  {line}" for line in [*self.fatal.lines(), *self._skippable.lines()])
        advice = ""
        if offer_skipping and self._skippable and not self._skip_bad:
            advice = f"\nSet data.skip_bad to true to leave out {plural(self._skippable.count, 'bad sample')}."
        raise DataError(encodable(f"{subject} has {count}:{lines}{advice}"), field="data")

    def skipped(self) -> list[str]:
        """Return a warning that lists the skipped samples, if there are any."""
        if not self._skippable:
            return []
        return ["\n  ".join([f"Skipped {plural(self._skippable.count, 'bad sample')}:", *self._skippable.lines()])]


def not_classes(where: str, example: str) -> DataError:
    return DataError(
        f"{where} holds {example}, which is a quantity and not a class. To predict a quantity, "
        "write a Recipe that reads the file through `files`. If the classes are elsewhere, set data.label_column.",
        field="data.label_column",
    )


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
