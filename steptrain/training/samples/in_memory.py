"""Well-known data sets that are tensors underneath. Cutting batches from those gives the same values, much sooner."""

import sys
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from steptrain.training.samples.base import DatasetSamples, Samples, to_device


@dataclass(frozen=True)
class _CutSamples(Samples):
    """It looks at the data set for each batch, since a hook may give that other tensors, indices or transforms."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def fetch(self, indices: torch.Tensor, device: torch.device) -> Any:
        if (batch := _cut(self.dataset, indices)) is None:
            return DatasetSamples(self.dataset, data.default_collate).fetch(indices, device)
        return to_device(batch, device)


def as_samples(dataset: Any) -> Samples | None:
    """None unless the type is exactly one that is known, since a subclass may do anything."""
    is_known = isinstance(dataset, Sized) and len(dataset) and _cut(dataset, torch.tensor([0])) is not None
    return _CutSamples(dataset) if is_known else None


def _cut(dataset: Any, indices: torch.Tensor) -> list[torch.Tensor] | None:
    """None if the data set has to make the samples itself."""
    while type(dataset) is data.Subset and isinstance(dataset.indices, list | range):
        inner = [dataset.indices[index] for index in indices.tolist()]
        if not {*map(type, inner)} <= {int} or min(inner, default=0) < 0:
            return None
        dataset, indices = dataset.dataset, torch.tensor(inner, dtype=torch.int64)
    if type(dataset) is not data.TensorDataset:
        return _cut_digits(dataset, indices)
    is_plain = all(map(_is_plain, dataset.tensors))
    return [tensor.index_select(0, indices) for tensor in dataset.tensors] if is_plain else None


def _cut_digits(dataset: Any, indices: torch.Tensor) -> list[torch.Tensor] | None:
    """torchvision's MNIST or Fashion-MNIST behind ToTensor, and perhaps Normalize."""
    vision = sys.modules.get("torchvision")
    if vision is None or type(dataset) not in (vision.datasets.MNIST, vision.datasets.FashionMNIST):
        return None
    composed = type(dataset.transform) is vision.transforms.Compose
    steps = dataset.transform.transforms if composed else [dataset.transform]
    known = [*map(type, steps)] == [vision.transforms.ToTensor, *[vision.transforms.Normalize] * (len(steps) - 1)]
    pixels, labels = dataset.data, dataset.targets
    if not (known and dataset.target_transform is None and _is_plain(pixels) and _is_plain(labels)):
        return None
    if (pixels.dtype, pixels.ndim, labels.dtype, labels.ndim) != (torch.uint8, 3, torch.int64, 1):
        return None
    images = pixels.index_select(0, indices).unsqueeze(1).to(torch.get_default_dtype()).div_(255)
    for normalize in steps[1:]:
        images = normalize(images)
    return [images, labels.index_select(0, indices)]


def _is_plain(tensor: object) -> bool:
    return (
        type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad
    )
