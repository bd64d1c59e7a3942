"""Writes small tables and arrays, and reads them back."""

import struct

import numpy as np

from steptrain.data.discovery import open_arrays
from steptrain.data.options import PackOptions
from steptrain.data.source import DataProblem, RawSample


def digits(count=12, side=28, seed=0):
    """Images whose border is blank, as MNIST's is, and their labels."""
    images = np.zeros((count, side, side), np.uint8)
    images[:, 1:-1, 1:-1] = np.random.default_rng(seed).integers(0, 256, (count, side - 2, side - 2))
    return images, (np.arange(count) % 3).astype(np.uint8)


def idx_bytes(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def csv_text(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


class Reading:
    def __init__(self, path, label_column=None, encoding=None):
        self.source = open_arrays(path, PackOptions(label_column=label_column, encoding=encoding))
        items = list(self.source.read())
        self.samples = [item for item in items if isinstance(item, RawSample)]
        self.problems = [item for item in items if isinstance(item, DataProblem)]
        self.warnings = "\n".join(self.source.warnings)

    def split(self, name="train"):
        assert self.problems == []
        return [(sample.values.tolist(), sample.label) for sample in self.samples if sample.split == name]


def as_read(images, labels):
    return [([image.tolist()], str(label)) for image, label in zip(images, labels, strict=True)]
