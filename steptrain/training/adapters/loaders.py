"""Reading a DataLoader for what it was given. steptrain makes the batches itself, so that it can resume at any."""

import sys
from typing import Any

from torch.utils import data

from steptrain.spec import Spec
from steptrain.training.samples import in_memory
from steptrain.training.samples.base import DatasetSamples, Samples


def samples_of(loader: data.DataLoader[Any]) -> Samples:
    """Without a batch sampler, each item of the data set is a whole batch."""
    if loader.batch_sampler is None:
        return DatasetSamples(loader.dataset, lambda items: loader.collate_fn(*items))
    if loader.collate_fn is not data.default_collate:
        return DatasetSamples(loader.dataset, loader.collate_fn)
    quick = loader.dataset if isinstance(loader.dataset, Samples) else in_memory.as_samples(loader.dataset)
    return quick or DatasetSamples(loader.dataset, loader.collate_fn)


def loader_workers(loader: data.DataLoader[Any], spec: Spec) -> int:
    """Only forked workers are quick to start in each epoch, and trials side by side leave no core for one."""
    return min(loader.num_workers, 64) if sys.platform == "linux" and spec.resources.threads != 1 else 0
