"""The rest of an epoch's batches, fetched here or by loader workers with the same result."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from steptrain.training import seeds
from steptrain.training.samples.samples import CPU, Batching, DatasetSamples, Samples, Subset, to_device

Parts = list[tuple[Any, int]]
"""A worker's share of a batch, as its micro-batches with their numbers of samples."""


@dataclass(frozen=True)
class Batches(Dataset[Parts]):
    """Each batch is seeded by its place in the run, so it does not matter who fetches it, or when."""

    samples: Samples
    order: torch.Tensor
    """The epoch's samples that are still to come."""
    batching: Batching
    micro_batching: Batching
    seed: int
    epoch: int
    first_batch: int
    device: torch.device = CPU
    rank: int = 0
    workers: int = 1

    def __len__(self) -> int:
        return self.batching.count(len(self.order))

    def __getitem__(self, index: int) -> Parts:
        start = index * self.batching.size
        indices = self.order[start : start + self.batching.take(len(self.order) - start)]
        seeds.reseed(self.seed, "fetch", self.epoch, self.first_batch + index, self.rank)
        indices = self.batching.share(indices, self.rank, self.workers)
        return [(self.samples.fetch(part, self.device), len(part)) for part in self.micro_batching.split(indices)]


def feed(batches: Batches, workers: int) -> Iterator[Parts]:
    """Workers help only with a user's own data set. Ours are cut from tensors, faster than they could be sent."""
    source = batches.samples
    while isinstance(source, Subset):
        source = source.source
    if not workers or not isinstance(source, DatasetSamples):
        yield from (batches[index] for index in range(len(batches)))
        return
    on_cpu = replace(batches, device=CPU)
    pin = batches.device.type == "cuda"
    for parts in DataLoader(on_cpu, batch_size=None, num_workers=workers, collate_fn=_unchanged, pin_memory=pin):
        yield [(to_device(part, batches.device), size) for part, size in parts]


def _unchanged(parts: Any) -> Any:
    return parts
