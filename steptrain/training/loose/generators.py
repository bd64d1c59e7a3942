"""Random generators that users' code keeps for itself.

Those that exist once the code is built are seeded for each batch, like the global ones, since a loader worker's copy
could not be saved. One that is made later is saved with its state.
"""

import hashlib
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from steptrain.training import codec, seeds

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)

GLOBAL_GENERATORS = (torch.default_generator, vars(random)["_inst"], vars(np.random.mtrand)["_rand"])
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}
# Seeding one takes about 15 microseconds, twice in each batch. Any more are saved with their state instead.
_MAX_SEEDED = 200


class Generators:
    def __init__(self) -> None:
        self.seeded: dict[str, Any] = {}
        self._named: list[tuple[str, Any]] = []

    def adopt(self, by_path: Mapping[str, Any]) -> None:
        new = [(path, each) for path, each in by_path.items() if path not in self.seeded and not is_global(each)]
        # Twins, such as one for images and one for their masks, are meant to draw the same numbers. They share a name.
        names: dict[bytes, str] = {}
        for path, each in new[: _MAX_SEEDED - len(self.seeded)]:
            self.seeded[path] = each
            self._named.append((names.setdefault(codec.encode(state_of(each)), path), each))

    def reseed(self, seed: int, stream: seeds.Stream, *place: int) -> None:
        """Seed the global generators, and these."""
        seeds.reseed(seed, stream, *place)
        for name, generator in self._named:
            # This repr is part of every such run's weights, so it must never change.
            value = int.from_bytes(hashlib.sha256(repr((seed, stream, *place, name)).encode()).digest()[:4], "little")
            if isinstance(generator, torch.Generator):
                if generator.device.type == "cpu" or get_worker_info() is None:  # a forked process cannot call CUDA
                    generator.manual_seed(value)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(value).state
            elif (
                isinstance(generator, random.Random)
                or (kind := generator.get_state(legacy=False)["bit_generator"]) == "MT19937"
            ):
                generator.seed(value)
            else:
                generator.set_state(np.random.RandomState(_BIT_GENERATORS[kind](value)).get_state(legacy=False))


def is_global(value: object) -> bool:
    """True also for one that has no state."""
    return any(value is each for each in GLOBAL_GENERATORS) or type(value) is random.SystemRandom


def state_of(generator: Any) -> tuple[str, Any]:
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}", generator.get_state()
    if isinstance(generator, np.random.Generator):
        return "numpy", generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return "legacy numpy", generator.get_state(legacy=False)
    return "python", generator.getstate()


def from_state(kind: str, state: Any, generator: Any = None) -> Any:
    """Put a state into the generator, or into a new one."""
    if kind.startswith("torch "):
        return (generator or torch.Generator(kind.removeprefix("torch "))).set_state(state)
    if kind == "python":
        generator = generator or random.Random(0)
        generator.setstate(state)
    elif kind == "numpy":
        generator = generator or np.random.Generator(_BIT_GENERATORS[state["bit_generator"]](0))
        generator.bit_generator.state = state
    else:
        generator = generator or np.random.RandomState(_BIT_GENERATORS[state["bit_generator"]](0))
        generator.set_state(state)
    return generator
