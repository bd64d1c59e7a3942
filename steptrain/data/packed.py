"""The packed form, into which every reader's samples go: shards of decoded samples, and a manifest."""

from typing import Any, Literal

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from steptrain.runs.records import Record
from steptrain.uploads.chunks import Hash, Manifest

SPLITS = ("train", "validation", "test")

Label = int | str


class Form(Record):
    """The shape, type and classes of the samples, and what is needed to convert a new file to match."""

    kind: Literal["image", "features"]
    shape: list[int]
    """[C, H, W] for images, [F] for features."""
    dtype: Literal["uint8", "float32"]
    """A model sees uint8 values divided by 255, and float32 values as they are."""
    classes: list[Label]
    """The user's own labels, by class index: all integers, or all text."""
    crop_share: float = 1.0
    """An image of another size is scaled to cover shape / crop_share, and its centre is cut out."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    columns: list[str] | None = None
    """A table's feature columns in order, where it had a header."""
    label_column: str | None = None


class Shard(Record):
    chunk: Hash
    samples: int


class PackedSplit(Record):
    shards: list[Shard]
    per_class: list[int]


class PackedData(Manifest):
    """Within a split the samples are in the order of their hashes, so classes are mixed over the shards."""

    kind: Literal["data"] = "data"
    form: Form
    splits: dict[str, PackedSplit]
    """`train`, and whichever of the other SPLITS exist."""
    mean: list[float]
    std: list[float]
    """Of the training split as a model sees it: one for each channel, or each feature. No std is 0."""
    fingerprint: Hash
    warnings: list[str] = []
    """Shown with each run on this data: what was held out, resized, guessed or skipped.

    They are hashed into the upload's reference. Rewording one gives the same files another reference, which a run
    with a checkpoint refuses as a change of data.
    """


def encode_shard(inputs: NDArray[Any], labels: NDArray[np.int64]) -> bytes:
    return safetensors.numpy.save({"inputs": np.ascontiguousarray(inputs), "labels": labels})


def decode_shard(data: bytes) -> tuple[NDArray[Any], NDArray[np.int64]]:
    arrays = safetensors.numpy.load(data)
    return arrays["inputs"], arrays["labels"]
