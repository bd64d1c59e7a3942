"""The packer's options, which come from the spec and the model. Importing this does not load NumPy."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

OnProgress = Callable[[str, int, int | None], None]
"""Takes the phase, how many of its samples are done, and their total if that is known."""


@dataclass(frozen=True)
class PackOptions:
    image_size: tuple[int, int] | None = None
    """(H, W), asked for by the user or by pretrained weights."""
    default_image_size: tuple[int, int] | None = None
    """The model's natural size. Used when the images are of mixed sizes or large, and `image_size` is None."""
    channels: int | None = None
    """3 forces RGB. None gives 1 if every image is stored as grey, else 3."""
    crop_share: float = 1.0
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    validation: float | Path | None = None
    """A share to hold out if the data has no such split, or other data to use as that split."""
    test: float | Path | None = None
    label_column: str | None = None
    encoding: str | None = None
    """Of tables and map files. None detects it."""
    skip_bad: bool = False

    def extra_splits(self) -> dict[str, float | Path]:
        asked = {"test": self.test, "validation": self.validation}
        return {split: value for split, value in asked.items() if value is not None}
