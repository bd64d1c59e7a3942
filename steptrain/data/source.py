"""What a reader gives the packer: samples, and problems, which are collected and reported together."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from numpy.typing import NDArray

from steptrain.data.names import Shortlist, encodable, plural
from steptrain.errors import DataError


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
