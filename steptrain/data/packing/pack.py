"""Packs a user's data: decoded once, into shards that any step can stream."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steptrain.data.options import OnProgress, PackOptions
from steptrain.data.packed import PackedData, PackedSplit, Shard, encode_shard
from steptrain.data.packing.gathering import Gathered, gather
from steptrain.uploads.chunks import CHUNK_BYTES, Put

__all__ = ["PackOptions", "pack"]

_LABEL_BYTES = 8
_BLOCK_VALUES = 2**18


def pack(path: Path, options: PackOptions, put: Put, on_progress: OnProgress = lambda *_: None) -> PackedData:
    """Put the shards, and return their manifest without putting it. Nothing is put if the data has problems.

    The same content and options give the same shards, wherever the files lie and whatever they are called.
    """
    with gather(path, options, on_progress) as data:
        moments = _Moments(data.form.shape[0])
        splits = {}
        done, total = 0, sum(map(len, data.splits.values()))
        for split, rows in data.splits.items():
            shards = []
            for part in np.array_split(rows, _shard_count(data, len(rows))):
                inputs = data.values(part)
                if split == "train":
                    moments.add(inputs)
                shards.append(Shard(chunk=put(encode_shard(inputs, part["label"].astype(np.int64))), samples=len(part)))
                done += len(part)
                on_progress("Packing", done, total)
            splits[split] = PackedSplit(shards=shards, per_class=data.per_class(split))
        mean, std = moments.mean_and_std(255 if data.form.dtype == "uint8" else 1)
        return PackedData(
            chunks=list(dict.fromkeys(shard.chunk for split in splits.values() for shard in split.shards)),
            form=data.form,
            splits=splits,
            mean=mean,
            std=std,
            fingerprint=data.fingerprint,
            warnings=data.warnings,
        )


def _shard_count(data: Gathered, samples: int) -> int:
    sample_bytes = math.prod(data.form.shape) * np.dtype(data.form.dtype).itemsize + _LABEL_BYTES
    return math.ceil(samples / max(1, CHUNK_BYTES // sample_bytes))


class _Moments:
    """Running sums for each channel or feature."""

    def __init__(self, channels: int) -> None:
        self._count = 0
        self._origin = np.zeros(channels)
        self._sum = np.zeros(channels)
        self._squares = np.zeros(channels)

    def add(self, inputs: NDArray[Any]) -> None:
        inputs = inputs.reshape(len(inputs), len(self._sum), -1)
        if not self._count:
            # Measured from a value of the data, so that a column of timestamps keeps its small spread.
            self._origin = inputs[0, :, 0].astype(np.float64)
        step = max(1, _BLOCK_VALUES // inputs[0].size)
        for start in range(0, len(inputs), step):
            block = inputs[start : start + step] - self._origin[:, np.newaxis]
            self._sum += block.sum(axis=(0, 2))
            self._squares += np.square(block).sum(axis=(0, 2))
        self._count += inputs.shape[0] * inputs.shape[2]

    def mean_and_std(self, divisor: int) -> tuple[list[float], list[float]]:
        offset = self._sum / self._count
        spread = np.sqrt(np.maximum(self._squares / self._count - offset**2, 0))
        # As float32, which is what a model computes in, and which hides a last bit that summing may vary in.
        mean, std = ((values / divisor).astype(np.float32) for values in (self._origin + offset, spread))
        return [*map(float, mean)], [float(value) or 1.0 for value in std]
