"""Drawing an epoch's order from a recipe's sampler, or so that the classes come equally often."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import data

from steptrain.errors import InputError
from steptrain.training import seeds
from steptrain.training.samples.base import CPU, DatasetSamples, Samples, Subset, TensorSamples
from steptrain.training.samples.preprocessing import Preprocessed

Order = dict[str, Any]
"""`indices`, and from a batch sampler also `sizes`, as tensors. A checkpoint holds it."""

# A sampler that yields more than this, and more than this many times its data, is taken never to end.
_MAX_DRAWS = 5_000_000
_MAX_REPEATS = 20
_LABELS_AT_ONCE = 256


def as_dataset(samples: Samples, whole: Samples, dataset: Any) -> Any:
    """The recipe's own data set, less what has been held out of it."""
    if samples is whole or not isinstance(samples, Subset):
        return dataset
    return data.Subset(as_dataset(samples.source, whole, dataset), samples.indices.tolist())


def from_sampler(sampler: Any, samples: int, epoch: int) -> Order:
    """Call it with the generators seeded."""
    if isinstance(sampler, data.DataLoader) or not isinstance(sampler, Iterable) or isinstance(sampler, Iterator):
        raise InputError(f"the recipe's build_sampler must return a sampler, not a {type(sampler).__name__}")
    if isinstance(sampler, data.DistributedSampler) and sampler.num_replicas > 1:
        raise InputError("the recipe's build_sampler must give the whole order: steptrain shares it among the workers")
    for each in (sampler, getattr(sampler, "sampler", None)):
        if (set_epoch := getattr(each, "set_epoch", None)) is not None:
            set_epoch(epoch)
    limit = max(_MAX_DRAWS, _MAX_REPEATS * samples)
    drawn = list(itertools.islice(sampler, limit + 1))
    if not 0 < len(drawn) <= limit:
        raise InputError(f"the recipe's build_sampler must yield 1 to {limit:,} indices in an epoch, and then end")
    in_batches = isinstance(drawn[0], list | tuple) or getattr(drawn[0], "ndim", 0) > 0
    try:
        batches = [[*map(operator.index, batch)] for batch in (drawn if in_batches else [drawn])]
    except TypeError as error:
        raise InputError(f"the recipe's build_sampler must yield indices, or lists of them: {error}") from None
    indices = torch.tensor([*itertools.chain(*batches)], dtype=torch.int64)
    if len(wrong := indices[(indices < 0) | (indices >= samples)]) or not all(batches):
        found = f"the index {int(wrong[0])}" if len(wrong) else "an empty batch"
        raise InputError(f"the recipe's build_sampler yields {found}, and the training data has {samples:,} samples")
    return {"indices": indices} | ({"sizes": torch.tensor([*map(len, batches)])} if in_batches else {})


def balanced(labels: torch.Tensor, seed: int, epoch: int) -> Order:
    """As many draws as there are samples. None is drawn again until all of its class have been."""
    classes = [(labels == label).nonzero().flatten() for label in labels[labels >= 0].unique()]  # type: ignore[no-untyped-call]
    generator, share = (
        torch.Generator().manual_seed(seeds.derive(seed, "order", epoch)),
        math.ceil(len(labels) / len(classes)),
    )
    drawn = []
    for members in classes:
        rounds = torch.rand(math.ceil(share / len(members)), len(members), generator=generator).argsort(1)
        drawn.append(members[rounds.flatten()[:share]])
    indices = torch.cat(drawn)
    return {"indices": indices[torch.randperm(len(indices), generator=generator)[: len(labels)]]}


def labels_of(samples: Samples) -> torch.Tensor:
    """Each sample's class. Unless the data set lists them, every sample is fetched."""
    if isinstance(samples, Subset):
        return labels_of(samples.source)[samples.indices]
    if isinstance(samples, Preprocessed):
        return labels_of(samples.source)
    if isinstance(samples, TensorSamples):
        return _checked(samples.labels)
    listed = getattr(samples.dataset, "targets", None) if isinstance(samples, DatasetSamples) else None
    if listed is not None and len(listed) == len(samples):
        return _checked(torch.as_tensor(listed))
    with seeds.fixed():
        batches = (samples.fetch(part, CPU) for part in torch.split(torch.arange(len(samples)), _LABELS_AT_ONCE))
        return torch.cat([_checked(_labels_in(batch)) for batch in batches])


def _labels_in(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return batch.get("labels", batch.get("label"))
    return batch[-1] if isinstance(batch, tuple | list) else None


def _checked(labels: Any) -> torch.Tensor:
    if isinstance(labels, torch.Tensor) and labels.numel() == len(labels) and (labels == labels.long()).all():
        return labels.flatten().long()
    raise InputError(
        "data.balance: a batch must end in one class for each sample, or have them under `labels`. "
        "For anything else, define build_sampler",
        field="data.balance",
    )
