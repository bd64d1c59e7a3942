"""A module's loaders, as samples that the loop can resume at any batch."""

import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data
from torch.utils._pytree import tree_leaves

from steptrain.errors import InputError
from steptrain.spec import Spec
from steptrain.training.adapters.lightning.package import unsupported
from steptrain.training.adapters.loaders import loader_workers, samples_of
from steptrain.training.samples.base import DatasetSamples, Samples, Stream, one_thread, to_device


class TrainingData:
    def __init__(self, loader: Any) -> None:
        if not isinstance(loader, data.DataLoader):
            raise unsupported(f"A train_dataloader that returns a {type(loader).__name__}, and not one DataLoader,")
        self.loader, self.sampler = _readable(loader), None
        self._shuffles = type(loader.sampler) is not data.SequentialSampler
        if isinstance(loader.dataset, data.IterableDataset):
            collate = loader.collate_fn if loader.batch_size else lambda items: loader.collate_fn(*items)
            self.samples: Samples = Stream(loader.dataset, collate)
            return
        takes_lists = loader.batch_sampler is None and isinstance(loader.sampler, data.BatchSampler)
        self.samples = _SamplesByList(loader.dataset, loader.collate_fn) if takes_lists else samples_of(loader)
        if loader.batch_size is None and loader.batch_sampler is not None:
            self.sampler, self._shuffles = loader.batch_sampler, True
        elif self._shuffles and not _is_plain_shuffle(loader.sampler, len(self.samples)):
            self.sampler = loader.sampler

    def ignored(self, spec: Spec) -> Iterator[str]:
        """A warning for each setting of the loader's or the spec's that has no effect."""
        size = self.loader.batch_size
        if spec.micro_batch_size and size not in (None, spec.micro_batch_size):
            yield f"The loader's batch size of {size} has no effect: the spec's micro_batch_size holds."
        if not spec.micro_batch_size and spec.batch_size not in (size, Spec.model_fields["batch_size"].default):
            yield "The spec's batch_size has no effect without micro_batch_size: the loader's own holds."
        if self.loader.worker_init_fn is not None and self.loader.num_workers:
            yield "The loader's worker_init_fn is not called. Each batch is seeded by its place in the run."

    def applied_to(self, spec: Spec) -> Spec:
        """The loader's batch size holds, unless the spec accumulates micro-batches."""
        loader = self.loader
        reading = {"drop_last": loader.drop_last, "shuffle": self._shuffles and spec.data.shuffle}
        reading["loader_workers"] = 0 if isinstance(self.samples, Stream) else loader_workers(loader, spec)  # type: ignore[assignment]
        if loader.batch_size is None and loader.batch_sampler is not self.sampler and spec.resources.processes > 1:
            raise unsupported("With several workers, a DataLoader without a batch_size")
        size = spec.batch_size if spec.micro_batch_size and loader.batch_size else loader.batch_size or 1
        return spec.model_copy(update={"batch_size": size, "data": spec.data.model_copy(update=reading)})


class _SamplesByList(DatasetSamples):
    """A data set that is given a list of indices, and makes the batch itself."""

    def fetch(self, indices: torch.Tensor, device: torch.device) -> Any:
        with one_thread():
            return to_device(self.collate(self.dataset[indices.tolist()]), device)


def _readable(loader: data.DataLoader[Any]) -> data.DataLoader[Any]:
    """The batches are made from a loader's parts, so what its own __iter__ does to them would be lost."""
    if type(loader).__iter__ is not data.DataLoader.__iter__:
        raise unsupported(f"{type(loader).__name__}, a DataLoader with its own __iter__,")
    return loader


def _is_plain_shuffle(sampler: Any, samples: int) -> bool:
    return type(sampler) is data.RandomSampler and not sampler.replacement and len(sampler) == samples


class BatchAddress(NamedTuple):
    """What the loop is given as a batch to score. The adapter fetches the real one."""

    split: "ScoredData"
    number: int


class ScoredData(Samples):
    """The batches of all validation or test loaders, one after another.

    A module keeps what it has seen of them in itself, so every worker scores every batch. The loop gives each worker
    the next sample, so each batch stands here once for each worker.
    """

    def __init__(self, stage: str, make_loaders: Callable[[], Any], workers: int) -> None:
        self.stage, self._make_loaders, self.workers = stage, make_loaders, workers
        self.loaders: list[Any] | None = None
        self.batches: list[tuple[int, int, Samples | None, Any]] = []
        """The loader's index, the batch's index in it, and where it is: samples and indices, or the batch itself."""

    def open(self) -> None:
        if self.loaders is not None:
            return
        loaders = listed_loaders(self._make_loaders(), self.stage)
        for index, loader in enumerate(loaders):
            if isinstance(loader.dataset, data.IterableDataset):
                self.batches += [(index, number, None, batch) for number, batch in enumerate(loader)]
            else:
                samples, order = samples_of(_readable(loader)), loader.batch_sampler or ([i] for i in loader.sampler)
                self.batches += [(index, number, samples, torch.as_tensor(part)) for number, part in enumerate(order)]
        if self.stage == "test" and not self.batches:
            raise InputError("test_dataloader gives no batch")
        self.loaders = loaders

    def __len__(self) -> int:
        return max(1, len(self.batches)) * self.workers

    @property
    def sample_count(self) -> int:
        return sum(_length_of(part) for *_, part in self.batches)

    def fetch(self, indices: torch.Tensor, device: torch.device) -> BatchAddress:
        return BatchAddress(self, int(indices[0]) // self.workers)

    def load(self, number: int, device: torch.device) -> tuple[Any, int, int]:
        """The batch, its index in its loader, and that loader's."""
        loader, index, samples, part = self.batches[number]
        if samples is None:  # a copy, since a step may change its batch
            return to_device(copy.deepcopy(part), device), index, loader
        return samples.fetch(part, device), index, loader

    def ends_loader(self, number: int) -> bool:
        return number + 1 == len(self.batches) or self.batches[number + 1][1] == 0

    @property
    def counts(self) -> list[int]:
        return [sum(batch[0] == index for batch in self.batches) for index in range(len(self.loaders or ()))]


def _length_of(batch: Any) -> int:
    return next((len(leaf) for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor) and leaf.ndim), 1)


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
            inputs = np.lib.format.open_memmap(path, "r")
            if inputs.dtype.kind not in "biuf":
                raise ValueError(f"it holds {inputs.dtype}")
        except (OSError, EOFError, ValueError) as error:
            remedy = "Name .npy files of the module's inputs, or nothing to use its predict_dataloader"
            raise InputError(f"{path.name} is not a .npy array of numbers ({error}). {remedy}", field="input") from None
        if not (inputs.ndim and inputs.size):
            raise InputError(f"{path.name} holds no inputs: its shape is {list(inputs.shape)}", field="input")
        dtype = np.float32 if inputs.dtype.kind == "f" else inputs.dtype.newbyteorder("=")
        for start in range(0, len(inputs), size):
            yield torch.from_numpy(np.array(inputs[start : start + size], dtype, order="C"))
