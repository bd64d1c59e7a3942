"""A split's features in memory, and the blocks in which they are stored."""

import hashlib
import math
from dataclasses import dataclass

import safetensors.torch
import torch

# A split is stored in up to this many blocks, since each store call is billed. Small splits get fewer.
_MAX_BLOCKS = 32
_MIN_BATCHES = 8
_CHECKSUM_BYTES = 32


class FeatureTable:
    """Filled in fixed batches: batch n always holds the same samples, since a kernel's bits depend on the batch."""

    def __init__(self, split: str, samples: int, batch_size: int, example: torch.Tensor) -> None:
        self.split, self.batch_size = split, batch_size
        self.features = torch.empty((samples, *example.shape), dtype=example.dtype)
        self.labels = torch.empty(samples, dtype=torch.int64)
        self.is_done = torch.zeros(math.ceil(samples / batch_size), dtype=torch.bool)
        """For each batch."""
        count = len(self.is_done)
        self._block_batches = size = max(_MIN_BATCHES, math.ceil(count / _MAX_BLOCKS))
        self.blocks = [Block(self, range(first, min(first + size, count))) for first in range(0, count, size)]

    def block_of(self, batch: int) -> "Block":
        return self.blocks[batch // self._block_batches]

    def rows(self, batches: list[int]) -> torch.Tensor:
        rows = (torch.tensor(batches).view(-1, 1) * self.batch_size + torch.arange(self.batch_size)).flatten()
        return rows[rows < len(self.labels)]

    def fill(self, batches: list[int], features: torch.Tensor, labels: torch.Tensor) -> None:
        rows = self.rows(batches)
        self.features[rows], self.labels[rows] = features.cpu(), labels.cpu()
        self.is_done[batches] = True


@dataclass(eq=False)
class Block:
    """Consecutive batches under one key of the store. It may be stored with only some of them."""

    table: FeatureTable
    batches: range
    is_saved: bool = True
    """The store has all that is done of it."""
    is_borrowed: bool = False
    """It was computed on another kind of machine, so it must not be stored under this one's key."""

    @property
    def name(self) -> str:
        return f"{self.table.split}-{self.batches.start}"

    def batches_that_are(self, *, done: bool) -> list[int]:
        flags = self.table.is_done[self.batches.start : self.batches.stop].tolist()
        return [batch for batch, flag in zip(self.batches, flags, strict=True) if flag == done]

    def encode(self, store_key: str) -> bytes:
        batches = self.batches_that_are(done=True)
        rows = self.table.rows(batches)
        tensors = {"features": self.table.features[rows], "labels": self.table.labels[rows]}
        body = safetensors.torch.save(tensors | {"batches": torch.tensor(batches)})
        return _checksum(store_key, body) + body

    def load(self, store_key: str, data: bytes | None, *, only_whole: bool = False) -> int:
        """Returns how many batches it took: none from a block that is missing or damaged."""
        if data is None or data[:_CHECKSUM_BYTES] != _checksum(store_key, body := data[_CHECKSUM_BYTES:]):
            return 0
        tensors = safetensors.torch.load(body)
        batches = tensors["batches"].tolist()
        if only_whole and len(batches) < len(self.batches):
            return 0
        self.table.fill(batches, tensors["features"], tensors["labels"])
        return len(batches)


def _checksum(store_key: str, body: bytes) -> bytes:
    """It covers the key, so a block in the wrong place counts as damaged."""
    checksum = hashlib.sha256(store_key.encode())
    checksum.update(body)
    return checksum.digest()
