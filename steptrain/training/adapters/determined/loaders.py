"""From a trial's DataLoader to samples that our loop can resume at any batch."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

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


class ScoredBatch(NamedTuple):
    """The loop takes the mean over a split's items. Times a share, a batch's value adds to it in another way."""

    samples: Any
    number: int
    mean_share: float
    """For the mean over samples."""
    sum_share: float
    """For the sum over batches."""


class Scored(Samples):
    """The validation data."""

    items_per_batch = 1

    @property
    def batch_count(self) -> int:
        return -(-len(self) // self.items_per_batch)

    @abstractmethod
    def load(self, number: int, device: torch.device) -> ScoredBatch: ...

    def fetch(self, indices: torch.Tensor, device: torch.device) -> ScoredBatch:
        return self.load(int(indices[0]) // self.items_per_batch, device)


class EqualBatches(Scored):
    """Its items are samples."""

    def __init__(self, source: Samples, batch_size: int) -> None:
        self.source, self.items_per_batch = source, batch_size

    def __len__(self) -> int:
        return len(self.source)

    def load(self, number: int, device: torch.device) -> ScoredBatch:
        start = number * self.items_per_batch
        indices = torch.arange(start, min(start + self.items_per_batch, len(self)))
        return ScoredBatch(self.source.fetch(indices, device), number, 1, len(self) / len(indices))


class SampledBatches(Scored):
    """Its items are a batch sampler's batches."""

    def __init__(self, source: Samples, batches: list[torch.Tensor]) -> None:
        self.source, self._batches = source, batches
        self._mean_size = sum(map(len, batches)) / len(batches)

    def __len__(self) -> int:
        return len(self._batches)

    @property
    def sample_count(self) -> int:
        return sum(map(len, self._batches))

    def load(self, number: int, device: torch.device) -> ScoredBatch:
        indices = self._batches[number]
        return ScoredBatch(self.source.fetch(indices, device), number, len(indices) / self._mean_size, len(self))


class Whole(Scored):
    """For `evaluate_full_dataset`: one batch that stands for all the data."""

    def __len__(self) -> int:
        return 1

    def load(self, number: int, device: torch.device) -> ScoredBatch:
        return ScoredBatch(None, 0, 1, 1)


def checked(loader: Any, method: str) -> data.DataLoader[Any]:
    if not isinstance(loader, data.DataLoader):
        raise InputError(f"{method} must return a DataLoader, not a {type(loader).__name__}")
    if isinstance(loader.dataset, data.IterableDataset):
        raise InputError(
            f"{method}: an iterable data set cannot be resumed at a batch. Give it __len__ and __getitem__"
        )
    if loader.batch_sampler is None:
        raise unsupported(f"{method}: a DataLoader with neither a batch_size nor a batch_sampler")
    if len(loader) == 0:
        raise InputError(f"{method}: the loader has no batches")
    return loader


def own_batch_sampler(loader: data.DataLoader[Any]) -> Any:
    """None for the one that a loader makes from its batch_size."""
    return loader.batch_sampler if loader.batch_size is None else None


def for_training(loader: data.DataLoader[Any]) -> Samples:
    source = samples_of(loader)
    return source if loader.batch_size is None else Sampled(source, torch.arange(len(source)), loader.sampler)


def for_validation(loader: data.DataLoader[Any]) -> Scored:
    source = samples_of(loader)
    if loader.batch_size is None:
        batches = [torch.tensor([*map(int, batch)]) for batch in own_batch_sampler(loader)]
        if not (batches and all(map(len, batches))):
            raise InputError("build_validation_data_loader: the batch_sampler gives no batch, or an empty one")
        return SampledBatches(source, batches)
    sequential = type(loader.sampler) is data.SequentialSampler
    indices = torch.arange(len(source)) if sequential else torch.tensor([*map(int, loader.sampler)])
    return EqualBatches(Subset(source, indices[: len(loader) * loader.batch_size]), loader.batch_size)


def reporting(loader: data.DataLoader[Any], on_progress: Callable[[], object]) -> data.DataLoader[Any]:
    """The same batches, from this process, with a sign of life for each."""

    def collate(samples: list[Any]) -> Any:
        on_progress()
        return loader.collate_fn(samples)

    if loader.batch_size is None:
        return data.DataLoader(loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=collate)
    return data.DataLoader(
        loader.dataset, loader.batch_size, sampler=loader.sampler, collate_fn=collate, drop_last=loader.drop_last
    )
