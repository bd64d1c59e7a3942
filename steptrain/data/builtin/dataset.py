"""The one form that every reader produces."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Split:
    """Both arrays are writable, because torch warns when it wraps one that is not."""

    inputs: NDArray[np.uint8]
    """Shaped [N, C, H, W]."""
    labels: NDArray[np.int64]
    """Shaped [N]: indices into the data set's classes."""


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split
    classes: tuple[str, ...]
