"""Batches that are cut from a known data set's tensors are those that a DataLoader would make."""

import pytest
import torch
from torch.utils.data import Subset, TensorDataset, default_collate
from torchvision import datasets, transforms

from steptrain.training.samples.base import CPU
from steptrain.training.samples.in_memory import as_samples


def digits(transform, kind=datasets.MNIST):
    dataset = kind.__new__(kind)
    dataset.data, dataset.targets = torch.randint(256, (9, 28, 28), dtype=torch.uint8), torch.arange(9)
    dataset.transform, dataset.target_transform = transform, None
    return dataset


NORMALIZED = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.1307,), (0.3081,))])


@pytest.mark.parametrize(
    "dataset",
    [
        digits(transforms.ToTensor()),
        Subset(digits(NORMALIZED), [8, 1, 5, 0]),
        TensorDataset(torch.rand(9, 2), torch.arange(9)),
    ],
)
def test_the_batches_are_equal_bit_for_bit(dataset):
    expected = default_collate([dataset[index] for index in (3, 0, 2)])
    torch.testing.assert_close(as_samples(dataset).fetch(torch.tensor([3, 0, 2]), CPU), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dataset", "name", "value"),
    [
        (TensorDataset(torch.rand(9, 2)), "tensors", (torch.rand(9, 2),)),
        (Subset(TensorDataset(torch.rand(9, 2)), [0, 1, 2, 3]), "indices", [8, 7, -3, 5]),
        (digits(NORMALIZED), "targets", torch.arange(9).flip(0)),
        (digits(NORMALIZED), "transform", transforms.Compose([transforms.CenterCrop(20), transforms.ToTensor()])),
    ],
)
def test_the_batches_follow_what_a_hook_changes_in_the_data_set(dataset, name, value):
    samples = as_samples(dataset)
    setattr(dataset, name, value)
    expected = default_collate([dataset[index] for index in (3, 0, 2)])
    torch.testing.assert_close(samples.fetch(torch.tensor([3, 0, 2]), CPU), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "dataset",
    [
        digits(transforms.Compose([transforms.RandomRotation(5), transforms.ToTensor()])),
        digits(None),
        digits(NORMALIZED, type("Own", (datasets.MNIST,), {})),
        Subset(TensorDataset(torch.rand(3)), [-1]),
    ],
)
def test_anything_else_is_left_to_itself(dataset):
    assert as_samples(dataset) is None
