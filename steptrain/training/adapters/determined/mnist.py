"""Tutorials keep torchvision's MNIST under a root such as /data/mnist. If it is not there, the data folder serves."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from steptrain.training.recipes.context import RecipeContext


@contextlib.contextmanager
def from_the_data_folder(context: RecipeContext) -> Iterator[None]:
    from torchvision import datasets

    names = {str(datasets.MNIST.resources): "mnist", str(datasets.FashionMNIST.resources): "fashion-mnist"}
    base: Any = datasets.MNIST
    own_check, own_load = base._check_exists, base._load_data

    def stand_in(dataset: Any) -> str | None:
        """Not for the likes of EMNIST, which inherit these methods and have other files."""
        return None if own_check(dataset) else names.get(str(dataset.resources))

    def load(dataset: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if (name := stand_in(dataset)) is None:
            return tuple(own_load(dataset))
        context.warn(f"{dataset.root} does not hold {name}, so it is taken from the data folder (STEPTRAIN_DATA_DIR).")
        samples = context.sources.builtin(name)[0 if dataset.train else 1]
        return samples.inputs.squeeze(1).clone(), samples.labels.clone()

    base._check_exists = lambda dataset: bool(stand_in(dataset)) or own_check(dataset)
    base._load_data = load
    try:
        yield
    finally:
        base._check_exists, base._load_data = own_check, own_load
