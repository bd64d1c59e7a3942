"""From a trial's DataLoader to samples that our loop can resume at any batch."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from steptrain.errors import InputError
from steptrain.training import seeds
from steptrain.training.adapters.determined.api import unsupported
from steptrain.training.adapters.loaders import samples_of
from steptrain.training.samples.base import Samples, Subset


@dataclass(frozen=True)
class Sampled(Subset):
    """Training samples, in the order of the loader's sampler."""

    sampler: Any

    def __len__(self) -> int:
        return len(self.sampler)

    def order(self, seed: int, epoch: int) -> torch.Tensor:
        if type(self.sampler) is data.SequentialSampler:
            return self.indices
        seeds.reseed(seed, "order", epoch)
        if isinstance(generator := getattr(self.sampler, "generator", None), torch.Generator):
            generator.manual_seed(seeds.derive(seed, "order", epoch))
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        return torch.tensor([*map(int, self.sampler)])


@dataclass(frozen=True)
class Numbered(Samples):
    """Validation batches, each with the number of its first sample and its size."""

    source: Samples

    def __len__(self) -> int:
        return len(self.source)

    def fetch(self, indices: torch.Tensor, device: torch.device) -> tuple[Any, int, int]:
        return self.source.fetch(indices, device), int(indices[0]), len(indices)


class Whole(Samples):
    """For `evaluate_full_dataset`: one batch that stands for all the data."""

    def __len__(self) -> int:
        return 1

    def fetch(self, indices: torch.Tensor, device: torch.device) -> tuple[None, int, int]:
        return None, 0, 1


def checked(loader: Any, method: str) -> data.DataLoader[Any]:
    if not isinstance(loader, data.DataLoader):
        raise InputError(f"{method} must return a DataLoader, not a {type(loader).__name__}")
    if isinstance(loader.dataset, data.IterableDataset):
        raise InputError(
            f"{method}: an iterable data set cannot be resumed at a batch. Give it __len__ and __getitem__"
        )
    if loader.batch_size is None:
        raise unsupported(f"{method}: a DataLoader with a batch_sampler, or without a batch_size,")
    if len(loader) == 0:
        raise InputError(f"{method}: the loader has no batches")
    return loader


def for_training(loader: data.DataLoader[Any]) -> Samples:
    source = samples_of(loader)
    return Sampled(source, torch.arange(len(source)), loader.sampler)


def for_validation(loader: data.DataLoader[Any]) -> Samples:
    source = samples_of(loader)
    sequential = type(loader.sampler) is data.SequentialSampler
    indices = torch.arange(len(source)) if sequential else torch.tensor([*map(int, loader.sampler)])
    return Numbered(Subset(source, indices[: len(loader) * (loader.batch_size or 1)]))
