"""Well-known data sets that are tensors underneath. Cutting batches from those gives the same values, much sooner."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from steptrain.training.samples.base import Samples, Subset, to_device


@dataclass(frozen=True)
class _Columns(Samples):
    tensors: tuple[torch.Tensor, ...]

    def __len__(self) -> int:
        return len(self.tensors[0])

    def fetch(self, indices: torch.Tensor, device: torch.device) -> Any:
        return [to_device(tensor.index_select(0, indices), device) for tensor in self.tensors]


@dataclass(frozen=True)
class _Digits(Samples):
    """torchvision's MNIST or Fashion-MNIST behind ToTensor, and perhaps Normalize."""

    pixels: torch.Tensor
    labels: torch.Tensor
    normalizers: list[Any]

    def __len__(self) -> int:
        return len(self.pixels)

    def fetch(self, indices: torch.Tensor, device: torch.device) -> Any:
        images = self.pixels.index_select(0, indices).unsqueeze(1).to(torch.get_default_dtype()).div_(255)
        for normalize in self.normalizers:
            images = normalize(images)
        return to_device([images, self.labels.index_select(0, indices)], device)


def as_samples(dataset: Any) -> Samples | None:
    """None unless the type is exactly one that is known, since a subclass may do anything."""
    if type(dataset) is data.Subset:
        source, indices = as_samples(dataset.dataset), dataset.indices
        plain = source is not None and isinstance(indices, list | range) and all(type(i) is int for i in indices)
        return Subset(source, torch.tensor(indices)) if source and plain and min(indices, default=-1) >= 0 else None
    if type(dataset) is data.TensorDataset:
        return _Columns(dataset.tensors) if all(map(_is_plain, dataset.tensors)) else None
    vision = sys.modules.get("torchvision")
    if vision is None or type(dataset) not in (vision.datasets.MNIST, vision.datasets.FashionMNIST):
        return None
    composed = type(dataset.transform) is vision.transforms.Compose
    steps = dataset.transform.transforms if composed else [dataset.transform]
    known = [*map(type, steps)] == [vision.transforms.ToTensor, *[vision.transforms.Normalize] * (len(steps) - 1)]
    pixels, labels = dataset.data, dataset.targets
    if not (known and dataset.target_transform is None and _is_plain(pixels) and _is_plain(labels)):
        return None
    fits = (pixels.dtype, pixels.ndim, labels.dtype, labels.ndim) == (torch.uint8, 3, torch.int64, 1)
    return _Digits(pixels, labels, steps[1:]) if fits else None


def _is_plain(tensor: object) -> bool:
    return (
        type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad
    )
