"""Randomness is derived from where a run is, never saved, so any batch boundary can be resumed."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Literal
from unittest import mock

import numpy as np
import torch

# "fetch" and "forward" are apart so that what loading a batch draws cannot shift the dropout.
Stream = Literal["build", "order", "fetch", "forward", "evaluate", "split", "hook"]

_entropy = [0, 0]
"""The last seed, and the number of unseeded generators made since."""


def derive(seed: int, stream: Stream, *place: int) -> int:
    """A 32-bit seed: all that torch's CPU generator and NumPy's global one use."""
    return int.from_bytes(hashlib.sha256(repr((seed, stream, *place)).encode()).digest()[:4], "little")


def reseed(seed: int, stream: Stream, *place: int) -> None:
    """Seed the global generators of torch, NumPy and Python."""
    value = derive(seed, stream, *place)
    torch.default_generator.manual_seed(value)  # torch.manual_seed costs 260 times as much
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.manual_seed_all(value)
    # NumPy and torch both use the Mersenne Twister, and would draw the same numbers from one seed.
    np.random.seed(value ^ 0x9E3779B9)
    random.seed(value)
    _entropy[:] = [value, 0]


@contextlib.contextmanager
def derived_entropy() -> Iterator[None]:
    """Make `np.random.default_rng()`, with no seed, follow the last `reseed` and not the operating system."""

    def draw(bits: int) -> int:
        _entropy[1] += 1
        return random.Random(repr(_entropy)).getrandbits(bits)

    with mock.patch.object(np.random.bit_generator, "randbits", draw, create=True):
        yield


@contextlib.contextmanager
def fixed() -> Iterator[None]:
    """Draw from a constant seed for a while, then continue as if nothing had been drawn."""
    saved = torch.get_rng_state(), np.random.get_state(), random.getstate(), list(_entropy)
    devices = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    reseed(0, "build")
    try:
        yield
    finally:
        torch.set_rng_state(saved[0])
        np.random.set_state(saved[1])
        random.setstate(saved[2])
        _entropy[:] = saved[3]
        torch.cuda.set_rng_state_all(devices)


def permutation(size: int, seed: int, stream: Stream, *place: int) -> torch.Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(derive(seed, stream, *place)))
