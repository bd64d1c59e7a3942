"""Cutting an epoch into batches, and loading them here or in loader workers with the same result."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from steptrain.training.loose.generators import Generators
from steptrain.training.samples.base import CPU, DatasetSamples, Samples, Subset, to_device
from steptrain.training.workers import Place

MicroBatches = list[tuple[Any, int]]
"""A worker's share of a batch, as (micro-batch, number of samples)."""


@dataclass(frozen=True)
class Batching:
    """Cuts samples into batches. It works from what remains, so the size may change within an epoch."""

    size: int
    drop_last: bool = False
    no_singles: bool = False
    """BatchNorm cannot train on one sample, so a last single one joins the batch before it."""

    def take(self, remaining: int) -> int:
        joins = self.no_singles and not self.drop_last and remaining - 1 == self.size > 1
        return remaining if joins else min(self.size, remaining)

    def exhausted(self, remaining: int) -> bool:
        return remaining == 0 or (self.drop_last and remaining < self.size)

    def count(self, remaining: int) -> int:
        full, rest = divmod(remaining, self.size)
        absorbed = self.drop_last or (self.no_singles and rest == 1)
        return full + bool(rest and not (full and absorbed))

    def share(self, indices: torch.Tensor, rank: int, workers: int) -> torch.Tensor:
        """One worker's part of a batch. Too small a batch leaves the last workers with nothing."""
        if workers == 1:
            return indices
        busy = max(1, min(workers, len(indices) // (2 if self.no_singles else 1)))
        return indices.tensor_split(busy)[rank] if rank < busy else indices[:0]

    def split(self, indices: torch.Tensor) -> list[torch.Tensor]:
        if 0 < indices.shape[0] <= self.size:
            return [indices]
        parts = []
        while len(indices):
            size = self.take(len(indices))
            parts.append(indices[:size])
            indices = indices[size:]
        return parts


@dataclass(frozen=True)
class Batches(Dataset[MicroBatches]):
    """Each batch is seeded by its position in the run, so it does not matter who fetches it, or when."""

    samples: Samples
    order: torch.Tensor
    """The epoch's samples that are still to come."""
    batching: Batching
    micro_batching: Batching
    generators: Generators
    seed: int
    epoch: int
    first_batch: int
    place: Place
    ends: list[int] | None = None
    """Where in `order` each batch ends, if a batch sampler has chosen that."""

    def __len__(self) -> int:
        return self.batching.count(len(self.order)) if self.ends is None else len(self.ends)

    def __getitem__(self, index: int) -> MicroBatches:
        return self._fetch(index, CPU)

    @property
    def suits_workers(self) -> bool:
        """Loader workers help only with a user's own data set. Ours are cut from tensors faster than they are sent."""
        source = self.samples
        while isinstance(source, Subset):
            source = source.source
        return isinstance(source, DatasetSamples)

    def load(self, device: torch.device) -> Iterator[MicroBatches]:
        return (self._fetch(index, device) for index in range(len(self)))

    def _fetch(self, index: int, device: torch.device) -> MicroBatches:
        if self.ends is None:
            start = index * self.batching.size
            indices = self.order[start : start + self.batching.take(len(self.order) - start)]
        else:
            indices = self.order[self.ends[index - 1] if index else 0 : self.ends[index]]
        self.generators.reseed(self.seed, "fetch", self.epoch, self.first_batch + index, self.place.rank)
        indices = self.batching.share(indices, self.place.rank, self.place.size)
        return [(self.samples.fetch(part, device), len(part)) for part in self.micro_batching.split(indices)]


def in_workers(batches: Dataset[MicroBatches], device: torch.device, loader_workers: int) -> Iterator[MicroBatches]:
    for parts in DataLoader(batches, None, num_workers=loader_workers, collate_fn=_unchanged):
        yield [(to_device(part, device), size) for part, size in parts]


def _unchanged(parts: Any) -> Any:
    return parts
