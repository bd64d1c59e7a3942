"""A module's loaders, as samples that the loop can resume at any batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from steptrain.errors import InputError
from steptrain.spec import Spec
from steptrain.training.adapters.lightning.package import unsupported
from steptrain.training.adapters.loaders import loader_workers, samples_of
from steptrain.training.samples.base import Samples, Stream, to_device


class TrainingData:
    def __init__(self, loader: Any) -> None:
        if not isinstance(loader, data.DataLoader):
            raise unsupported(f"A train_dataloader that returns a {type(loader).__name__}, and not one DataLoader,")
        self.loader, self.sampler = loader, None
        self._shuffles = type(loader.sampler) is not data.SequentialSampler
        if isinstance(loader.dataset, data.IterableDataset):
            collate = loader.collate_fn if loader.batch_size else lambda items: loader.collate_fn(*items)
            self.samples: Samples = Stream(loader.dataset, collate)
            return
        self.samples = samples_of(loader)
        if loader.batch_size is None and loader.batch_sampler is not None:
            self.sampler, self._shuffles = loader.batch_sampler, True
        elif self._shuffles and not _is_plain_shuffle(loader.sampler, len(self.samples)):
            self.sampler = loader.sampler

    def applied_to(self, spec: Spec) -> Spec:
        """The loader's batch size holds, unless the spec accumulates micro-batches."""
        loader = self.loader
        reading = {"drop_last": loader.drop_last, "shuffle": self._shuffles and spec.data.shuffle}
        reading["loader_workers"] = 0 if isinstance(self.samples, Stream) else loader_workers(loader, spec)  # type: ignore[assignment]
        if loader.batch_size is None and loader.batch_sampler is not self.sampler and spec.resources.processes > 1:
            raise unsupported("With several workers, a DataLoader without a batch_size")
        size = spec.batch_size if spec.micro_batch_size and loader.batch_size else loader.batch_size or 1
        return spec.model_copy(update={"batch_size": size, "data": spec.data.model_copy(update=reading)})


def _is_plain_shuffle(sampler: Any, samples: int) -> bool:
    return type(sampler) is data.RandomSampler and not sampler.replacement and len(sampler) == samples


class Place(NamedTuple):
    """What the loop is given as a batch to score. The adapter fetches the real one."""

    split: "ScoredData"
    number: int


@dataclass(frozen=True)
class ScoredData(Samples):
    """The batches of all validation or test loaders, one after another.

    A module keeps what it has seen of them in itself, so every worker scores every batch. The loop gives each worker
    the next sample, so each batch stands here once for each worker.
    """

    stage: str
    """validation or test."""
    loaders: list[Any]
    batches: list[tuple[int, int, Samples | None, Any]]
    """The loader's index, the batch's index in it, and where it is: samples and indices, or else the batch itself."""
    workers: int

    @classmethod
    def of(cls, stage: str, returned: Any, workers: int) -> "ScoredData | None":
        loaders = listed_loaders(returned, stage)
        batches: list[tuple[int, int, Samples | None, Any]] = []
        for index, loader in enumerate(loaders):
            if isinstance(loader.dataset, data.IterableDataset):
                batches += [(index, number, None, batch) for number, batch in enumerate(loader)]
            else:
                samples, order = samples_of(loader), loader.batch_sampler or ([each] for each in loader.sampler)
                batches += [(index, number, samples, torch.as_tensor(part)) for number, part in enumerate(order)]
        return cls(stage, loaders, batches, workers) if batches else None

    def __len__(self) -> int:
        return len(self.batches) * self.workers

    def fetch(self, indices: torch.Tensor, device: torch.device) -> Place:
        return Place(self, int(indices[0]) // self.workers)

    def load(self, number: int, device: torch.device) -> tuple[Any, int, int]:
        """The batch, its index in its loader, and that loader's."""
        loader, index, samples, part = self.batches[number]
        return to_device(part, device) if samples is None else samples.fetch(part, device), index, loader

    @property
    def counts(self) -> list[int]:
        return [sum(batch[0] == index for batch in self.batches) for index in range(len(self.loaders))]


def listed_loaders(returned: Any, stage: str) -> list[Any]:
    loaders = list(returned.values()) if isinstance(returned, dict) else returned
    loaders = list(loaders) if isinstance(loaders, list | tuple) else [] if loaders is None else [loaders]
    for loader in loaders:
        if not isinstance(loader, data.DataLoader):
            raise InputError(f"the {stage} data must be DataLoaders, not a {type(loader).__name__}")
    return loaders


def batches_in(paths: list[Path], size: int) -> Iterator[torch.Tensor]:
    """Ready inputs to predict on. Only the module's own loaders know how to prepare anything else."""
    for path in paths:
        try:
            inputs = torch.from_numpy(np.lib.format.open_memmap(path, "c"))
        except (OSError, TypeError, ValueError) as error:
            remedy = "Name .npy files of the module's inputs, or nothing to use its predict_dataloader"
            raise InputError(f"{path.name} is not a .npy array of numbers ({error}). {remedy}", field="input") from None
        yield from (part.float() if part.is_floating_point() else part for part in torch.split(inputs, size))
