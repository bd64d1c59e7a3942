"""What the loop trains on: samples that can be fetched by index."""

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import Dataset

from steptrain.errors import InputError
from steptrain.training import seeds

CPU = torch.device("cpu")
# Data may take this much of a GPU's free memory. The rest is for the model.
_RESIDENT_SHARE = 0.1


class Samples(Dataset[Any]):
    """Gives whole batches at once. It is also an ordinary Dataset, so that a recipe can wrap one."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetch(self, indices: torch.Tensor, device: torch.device) -> Any:
        """One batch of these samples, on the device."""

    def open(self) -> None:
        """Called before any are scored. Samples that are made only now have a provisional length until then."""

    @property
    def sample_count(self) -> int:
        """The length, unless the items are whole batches."""
        return len(self)

    def order(self, seed: int, epoch: int) -> torch.Tensor:
        return seeds.permutation(len(self), seed, "order", epoch)

    def strata(self) -> torch.Tensor:
        """Each sample's class, where that is known without fetching it."""
        return torch.zeros(len(self), dtype=torch.int64)

    def __getitem__(self, index: int) -> Any:
        inputs, labels = self.fetch(torch.tensor([range(len(self))[index]]), CPU)
        return inputs[0], labels[0]


@dataclass(frozen=True)
class TensorSamples(Samples):
    """Cuts batches from one tensor. On a GPU with room for it, that is a copy there."""

    inputs: torch.Tensor
    labels: torch.Tensor
    _copies: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.labels)

    def fetch(self, indices: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        if device not in self._copies:
            holder = device if has_room(device, self.inputs.nbytes) else CPU
            self._copies[device] = self.inputs.to(holder), self.labels.to(holder)
        inputs, labels = self._copies[device]
        indices = to_device(indices, inputs.device)
        return to_device(inputs.index_select(0, indices), device), to_device(labels.index_select(0, indices), device)

    def strata(self) -> torch.Tensor:
        return self.labels


@dataclass(frozen=True)
class DatasetSamples(Samples):
    """A user's map-style data set."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    wrapped: Samples | None = None
    """The spec's data, if the data set wraps it sample for sample. Its order reads each shard only once."""

    def __len__(self) -> int:
        return len(self.dataset)

    def fetch(self, indices: torch.Tensor, device: torch.device) -> Any:
        with one_thread():
            many = getattr(self.dataset, "__getitems__", None)
            items = many(indices.tolist()) if many else [self.dataset[index] for index in indices.tolist()]
            return to_device(self.collate(items), device)

    def order(self, seed: int, epoch: int) -> torch.Tensor:
        return super().order(seed, epoch) if self.wrapped is None else self.wrapped.order(seed, epoch)


@dataclass(frozen=True)
class Stream(Samples):
    """A user's iterable data set. It has no known length, and learner/epochs.py reads it."""

    dataset: Any
    collate: Callable[[list[Any]], Any]

    def __len__(self) -> int:
        return 0

    def fetch(self, indices: torch.Tensor, device: torch.device) -> Any:
        """Its first samples, as an example of a batch."""
        return to_device(self.collate(list(itertools.islice(self.dataset, len(indices)))), device)


@dataclass(frozen=True)
class Subset(Samples):
    source: Samples
    indices: torch.Tensor

    def __len__(self) -> int:
        return len(self.indices)

    def fetch(self, indices: torch.Tensor, device: torch.device) -> Any:
        return self.source.fetch(self.indices[indices], device)

    def strata(self) -> torch.Tensor:
        return self.source.strata()[self.indices]


def dataset_of(samples: Samples) -> object:
    """The user's data set that the samples are fetched from, if there is one."""
    while isinstance(source := getattr(samples, "source", None), Samples):
        samples = source
    return getattr(samples, "dataset", None)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """A loader worker has one thread, and a sum over several rounds differently."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


def has_room(device: torch.device, size_bytes: int) -> bool:
    return device.type == "cuda" and size_bytes <= _RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]


def to_device(batch: Any, device: torch.device) -> Any:
    """From pinned memory the copy is only queued, so the next batch is fetched while the GPU works on this one."""
    if device == CPU:
        return batch
    if isinstance(batch, torch.Tensor) and batch.is_cpu and not batch.is_sparse:
        # An expanded tensor cannot be pinned, since its elements share memory.
        return (batch.contiguous() if 0 in batch.stride() else batch).pin_memory().to(device, non_blocking=True)
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: to_device(item, device) for key, item in batch.items()}
    if isinstance(batch, tuple | list):
        moved = [to_device(item, device) for item in batch]
        return type(batch)(*moved) if hasattr(batch, "_fields") else type(batch)(moved)
    return batch


def hold_out(samples: Samples, fraction: float, field: str = "data.validation") -> tuple[Subset, Subset]:
    """Split into (kept, held out), stratified by class.

    The run's seed plays no part, so runs with different seeds are scored on the same samples.
    """
    order = seeds.permutation(len(samples), 0, "split")
    held = torch.zeros(len(samples), dtype=torch.bool)
    strata = samples.strata()[order]
    for label in strata.unique():  # type: ignore[no-untyped-call]
        members = order[strata == label]
        held[members[: min(round(len(members) * fraction), len(members) - 1)]] = True
    if not held.any():
        raise InputError(f"{field}: {fraction:g} of {len(samples):,} samples leaves none to hold out", field=field)
    return Subset(samples, (~held).nonzero().flatten()), Subset(samples, held.nonzero().flatten())
