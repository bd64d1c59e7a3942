"""A run's features: reading them from the store, computing those that are missing, and serving them as samples."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from steptrain.runs import features as stored
from steptrain.runs.records import RunFolder
from steptrain.training.features.blocks import Block, FeatureTable
from steptrain.training.recipes.context import RecipeContext
from steptrain.training.samples.base import Samples, to_device

# A kill loses no more work than this.
_SAVE_SECONDS = 30
_REHEARSED_BATCHES = 3

_last_set: dict[tuple[str, str], list[FeatureTable]] = {}
"""A process keeps one set, for its next step or trial."""


def forget_last_set() -> None:
    _last_set.clear()


@dataclass(eq=False)
class Features:
    """`prepare` fills them in short pieces before training. Without a run, each batch is computed when it is needed."""

    context: RecipeContext
    sources: Mapping[str, Samples]
    compute: Callable[[torch.Tensor], torch.Tensor]
    example: torch.Tensor
    """One sample's features."""
    batch_size: int
    own_key: str
    """Names the bits that this machine computes."""
    run_key: str
    """The key that the run began with. On another kind of machine it is only read."""

    def __post_init__(self) -> None:
        keys = self.own_key, self.run_key
        if keys not in _last_set:
            _last_set.clear()
            _last_set[keys] = self._new_tables()
        self.tables = {table.split: table for table in _last_set[keys]}
        self.batches_computed = 0
        self._run: RunFolder | None = None
        self._pending: list[Block] = []
        self._looked_up: set[Block] = set()
        self._is_ready = True
        self._saved_at = time.monotonic()

    def splits(self) -> dict[str, Samples]:
        return {name: FeatureSamples(self, name) for name in self.sources}

    def share_through(self, run: RunFolder) -> None:
        """Use the run's store from now on. Every worker calls it."""
        is_known, self._run = self._run is not None and self._run.nonce == run.nonce, run
        if is_known:
            return
        for key in {self.own_key, self.run_key}:
            stored.claim(run, key)
        blocks = [block for table in self.tables.values() for block in table.blocks]
        if held := [block for block in blocks if block.batches_that_are(done=True) and not block.is_borrowed]:
            listed = {entry.key for entry in run.store.entries(stored.blocks_prefix(self.own_key))}
            for block in held:
                block.is_saved &= _store_key(self.own_key, block) in listed
        self._pending = [block for block in blocks if block.batches_that_are(done=False) or not block.is_saved]
        # Workers and trials that start together then compute different blocks, and read each other's.
        random.SystemRandom().shuffle(self._pending)
        self._is_ready = False

    def prepare(self) -> bool:
        """Read one block, or compute one batch. False if no worker has any left. Every worker calls it."""
        if self._is_ready:
            return False
        if self._pending:
            block = self._pending[-1]
            if missing := block.batches_that_are(done=False):
                self._provide(block.table, missing[0])
            if not block.batches_that_are(done=False):
                self._save(block)
                self._pending.pop()
            elif time.monotonic() - self._saved_at > _SAVE_SECONDS:
                self._save(block)
        self._is_ready = not any(self.context.team.exchange(bool(self._pending)))
        return True

    @property
    def share_done(self) -> float | None:
        """None unless `prepare` has some left to read or compute."""
        if self._is_ready or not self._pending:
            return None
        return float(torch.cat([table.is_done for table in self.tables.values()]).float().mean())

    def save(self) -> None:
        """Store what is done of the unfinished blocks."""
        for block in self._pending:
            self._save(block)

    def rehearse(self) -> float:
        """For a dry run: compute a few batches, and let them stand in for all. Returns the seconds that all take."""
        self.tables = {table.split: table for table in self._new_tables()}
        train, seconds = self.tables["train"], []
        for batch in range(min(_REHEARSED_BATCHES, len(train.is_done))):
            began = time.perf_counter()
            self._provide(train, batch)
            seconds.append((time.perf_counter() - began) / len(train.rows([batch])))
        features, labels = train.features[0].clone(), train.labels[0].clone()
        for table in self.tables.values():
            table.features[:], table.labels[:], table.is_done[:] = features, labels, True
        return statistics.median_low(seconds) * sum(map(len, self.sources.values()))

    def fetch(self, split: str, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        table = self.tables[split]
        batches = indices // table.batch_size
        for batch in sorted(set(batches[~table.is_done[batches]].tolist())):
            self._provide(table, batch)
        return table.features.index_select(0, indices), table.labels.index_select(0, indices)

    def _new_tables(self) -> list[FeatureTable]:
        return [FeatureTable(name, len(source), self.batch_size, self.example) for name, source in self.sources.items()]

    def _provide(self, table: FeatureTable, batch: int) -> None:
        block = table.block_of(batch)
        if self._run is not None and block not in self._looked_up:
            self._read(self._run, block)
            self._looked_up.add(block)
        if not table.is_done[batch]:
            inputs, labels = self.sources[table.split].fetch(table.rows([batch]), self.context.device)
            table.fill([batch], self.compute(inputs), labels)
            block.is_saved = False
            self.batches_computed += 1
        self.context.sources.on_progress()

    def _read(self, run: RunFolder, block: Block) -> None:
        """The run's first features come first: with them it stays closest to an undisturbed run."""
        if self.run_key != self.own_key:
            key = _store_key(self.run_key, block)
            if block.load(key, run.store.read(key), only_whole=True):
                block.is_borrowed = block.is_saved = True
                return
        key = _store_key(self.own_key, block)
        block.is_saved = block.load(key, run.store.read(key)) == len(block.batches_that_are(done=True))

    def _save(self, block: Block) -> None:
        if self._run is not None and not block.is_saved:
            key = _store_key(self.own_key, block)
            self._run.store.write(key, block.encode(key))
            block.is_saved = True
            self.context.sources.on_progress()
        self._saved_at = time.monotonic()


@dataclass(frozen=True)
class FeatureSamples(Samples):
    """A split with features in place of its inputs, in the same order."""

    features: Features
    split: str

    def __len__(self) -> int:
        return len(self.features.sources[self.split])

    def fetch(self, indices: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        features, labels = self.features.fetch(self.split, indices)
        return to_device(features, device), to_device(labels, device)


def _store_key(key: str, block: Block) -> str:
    return stored.blocks_prefix(key) + block.name
