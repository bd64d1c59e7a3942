"""Values that are derived and never stored. If one changed, every paused run or search would get another future."""

import random

import numpy as np
import pytest
import torch

from steptrain.spec import parse_spec
from steptrain.spec.space import Space, uniform
from steptrain.training import seeds


@pytest.mark.parametrize(
    ("key", "seed"),
    [
        ((0, "build", 0), 1088897982),
        ((0, "build", 3), 2584294524),
        ((7, "order", 2), 3975110869),
        ((7, "fetch", 2, 190, 1), 2558547112),
        ((7, "forward", 2, 190, 1), 2339040338),
        ((7, "evaluate", 4), 2326717394),
        ((0, "split"), 1663742370),
    ],
)
def test_each_stream_derives_its_released_seed(key, seed):
    assert seeds.derive(*key) == seed


def test_each_global_generator_gets_its_released_seed():
    seeds.reseed(7, "forward", 2, 190, 0)
    assert (torch.initial_seed(), np.random.randint(10**6), random.randrange(10**6)) == (2581669650, 69241, 62448)


def test_an_epoch_has_its_released_order():
    assert seeds.permutation(8, 7, "order", 2).tolist() == [0, 6, 1, 7, 3, 2, 4, 5]


@pytest.mark.parametrize(
    ("spec", "project"),
    [
        ({"model": "net.py:Net"}, "ba52f38c5b0ab360"),
        ({"recipe": "src/train.py:Mine", "secrets": ["B_TOKEN", "A_TOKEN"]}, "e7070c803ce9196d"),
        ({"model": "net.py:Net", "recipe": "train.py:Mine"}, "7bf8397161bd711c"),
        ({"recipe": "model_def.py:Trial", "determined": {}}, "f9ab5371a12bc8e0"),
    ],
)
def test_a_project_has_the_name_that_stored_states_give_it(spec, project):
    assert parse_spec(spec | {"code": "sha256:" + "ab" * 32}).project == project


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ((0, 0), 0.61413398451984),
        ((7, 3), 0.1502490694727121),
        ((7, 3, ("optimizer", "lr")), 0.9286487897143568),
        ((7, 3, "größe"), 0.6613509622135181),
    ],
)
def test_a_key_draws_its_released_number(key, value):
    assert uniform(*key) == value


def test_a_trial_draws_by_seed_number_and_path():
    space = Space({"optimizer": {"lr": {"type": "double", "minval": 0.0, "maxval": 1.0}}})
    assert space.drawn(7, 3) == [0.9286487897143568]
