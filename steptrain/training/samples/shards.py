"""Packed data, read shard by shard, so that it may be larger than memory or the disk."""

import math
from collections import OrderedDict

import torch

from steptrain.data.packed import Form, PackedSplit, decode_shard
from steptrain.training import seeds
from steptrain.training.samples.base import Samples, TensorSamples, to_device
from steptrain.uploads.chunks import Fetch

# Samples are shuffled within windows of this size. It fixes their order, so it must not follow the host's memory.
WINDOW_BYTES = 256 * 2**20

_Shard = tuple[torch.Tensor, torch.Tensor]


class ShardedSamples(Samples):
    """An epoch visits the shards in a shuffled order, a window of them at a time, so it reads each just once.

    A split that fits one window is shuffled as a whole. One that fits `keep_bytes` is read only once at all.
    """

    def __init__(self, split: PackedSplit, form: Form, fetch: Fetch, keep_bytes: int, *, shuffled: bool) -> None:
        self._shards, self._fetch, self._form = split.shards, fetch, form
        sizes = torch.tensor([shard.samples for shard in split.shards])
        self._ends = sizes.cumsum(0)
        self._starts = self._ends - sizes
        shard_bytes = int(sizes.max()) * math.prod(form.shape) * (1 if form.dtype == "uint8" else 4)
        self._window = max(1, WINDOW_BYTES // shard_bytes)
        fits = shard_bytes * len(sizes) <= keep_bytes
        self._room = len(sizes) if fits else self._window if shuffled else 1
        self._held: OrderedDict[int, _Shard] = OrderedDict()
        self._whole: TensorSamples | None = None

    def __len__(self) -> int:
        return int(self._ends[-1])

    @property
    def chunks(self) -> list[str]:
        """The shards' hashes."""
        return [shard.chunk for shard in self._shards]

    @property
    def streamed(self) -> bool:
        return self._room < len(self._shards)

    def order(self, seed: int, epoch: int) -> torch.Tensor:
        if len(self._shards) <= self._window:
            return super().order(seed, epoch)
        shards = seeds.permutation(len(self._shards), seed, "order", epoch)
        windows = []
        for number, window in enumerate(shards.tensor_split(math.ceil(len(shards) / self._window))):
            members = torch.cat([torch.arange(int(self._starts[i]), int(self._ends[i])) for i in window])
            windows.append(members[seeds.permutation(len(members), seed, "order", epoch, number)])
        return torch.cat(windows)

    def fetch(self, indices: torch.Tensor, device: torch.device) -> _Shard:
        # Only once every shard has been needed, so that a short step does not read more than it trains on.
        if self._whole is None and len(self._held) == len(self._shards):
            self._whole = self._joined()
        if self._whole is not None:
            return self._whole.fetch(indices, device)
        inputs = torch.empty((len(indices), *self._form.shape), dtype=getattr(torch, self._form.dtype))
        labels = torch.empty(len(indices), dtype=torch.int64)
        owners = torch.bucketize(indices, self._ends, right=True)
        # In order of first use, so that a batch which spans two windows is done with the first before it loads more.
        for number in dict.fromkeys(owners.tolist()):
            shard_inputs, shard_labels = self._shard(number)
            places = (owners == number).nonzero().flatten()
            rows = indices[places] - self._starts[number]
            inputs.index_copy_(0, places, shard_inputs.index_select(0, rows))
            labels.index_copy_(0, places, shard_labels.index_select(0, rows))
        return to_device(inputs, device), to_device(labels, device)

    def _joined(self) -> TensorSamples:
        inputs = torch.empty((len(self), *self._form.shape), dtype=getattr(torch, self._form.dtype))
        labels = torch.empty(len(self), dtype=torch.int64)
        for number, (start, end) in enumerate(zip(self._starts, self._ends, strict=True)):
            inputs[start:end], labels[start:end] = self._held[number]
        self._held.clear()
        return TensorSamples(inputs, labels)

    def _shard(self, number: int) -> _Shard:
        if number not in self._held:
            while len(self._held) >= self._room:
                self._held.popitem(last=False)
            inputs, labels = decode_shard(self._fetch(self._shards[number].chunk))
            self._held[number] = torch.from_numpy(inputs), torch.from_numpy(labels)
        self._held.move_to_end(number)
        return self._held[number]
