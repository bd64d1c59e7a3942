"""Which samples an epoch trains on: by index in some order, or as a stream gives them."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from steptrain.errors import InputError
from steptrain.spec import Spec
from steptrain.training import codec, seeds
from steptrain.training.learner import spawning
from steptrain.training.learner.scorer import Scorer
from steptrain.training.recipes.context import RecipeContext
from steptrain.training.recipes.hooks import Hooks
from steptrain.training.samples import orders
from steptrain.training.samples.base import Samples, Stream, dataset_of, one_thread, to_device
from steptrain.training.samples.batches import Batches, Batching, MicroBatches, in_workers
from steptrain.training.samples.orders import Order

_UNLIMITED = 2**62


class Lengths(NamedTuple):
    """The lengths that a checkpoint's run was following. They hold even if a hook has since resized the data."""

    spec: Spec
    batches_per_epoch: int
    total_batches: int

    def holds_for(self, spec: Spec) -> bool:
        old, new = ((s.batch_size, s.data.drop_last, s.length, s.length_unit) for s in (self.spec, spec))
        return old == new


class Epochs:
    """A shuffled or plain order is derived from the position. Any other is drawn once, and kept in the cursor."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self._spec, self._cursor = scorer, scorer.spec, scorer.context.cursor
        self._train, spec = scorer.splits["train"], scorer.spec
        no_singles = any(isinstance(module, _BatchNorm) for module in scorer.model.modules())
        no_singles &= scorer.recipe._may_join_batches()
        self.batching = Batching(spec.batch_size, spec.data.drop_last, no_singles)
        self._micro_batching = Batching(spec.micro_batch_size or _UNLIMITED, False, no_singles)
        self._loader_workers = spec.data.loader_workers
        self.sampler: Any = None
        self.samples = self._train
        """What batches are fetched from: the training split, or its features."""
        self._built_length = len(self._train)
        self.batches_per_epoch = self._count_batches()
        if self._cursor.offset and not self._cursor.batch_in_epoch:  # the first release did not count them
            self._cursor.batch_in_epoch = -(-self._cursor.offset // spec.batch_size)

    @property
    def is_derived(self) -> bool:
        return self.sampler is None and not self._spec.data.balance

    @property
    def total_batches(self) -> int:
        """Counted from the cursor, since the batch size may have been changed on the way."""
        cursor, spec = self._cursor, self._spec
        if spec.batches or self.sampler is not None:  # whose epochs may differ in length
            return spec.batches or spec.epochs * self.batches_per_epoch
        this_epoch = 0 if cursor.validating and self.is_over else self.batching.count(self._samples_left)
        return cursor.batch + max(0, this_epoch + (spec.epochs - cursor.epoch - 1) * self.batches_per_epoch)

    @property
    def is_over(self) -> bool:
        return self._samples_left == 0 if self._sizes is not None else self.batching.exhausted(self._samples_left)

    @property
    def batch_size(self) -> int:
        """Of the batch that is being trained, over all workers."""
        sizes = self._sizes
        return self.batching.take(self._samples_left) if sizes is None else int(sizes[self._cursor.batch_in_epoch])

    def rest(self) -> Iterator[MicroBatches]:
        """The batches that are left of this epoch."""
        scorer, seed, cursor, train = self._scorer, self._spec.seed, self._cursor, self._train
        scorer.loose.generators.reseed(seed, "order", cursor.epoch)
        if len(train) != self._built_length and not self._spec.batches and self._follows_a_schedule:
            scorer.context.warn(
                "The training data's length has changed while training, and the schedule still counts with the first. "
                "Give the run's length in batches, if the schedule should end with it."
            )
        if cursor.order is None and cursor.offset == 0 and not self.is_derived:
            cursor.order = self._draw()
        if cursor.order is not None:
            order = cursor.order["indices"]
        else:
            order = train.order(seed, cursor.epoch) if self._spec.data.shuffle else torch.arange(len(train))
        if len(order) <= cursor.offset or order.max() >= len(train):
            raise InputError(f"the training data has shrunk to {len(train):,} samples since the checkpoint")
        ends = None if self._sizes is None else self._sizes[cursor.batch_in_epoch :].cumsum(0).tolist()
        position = seed, cursor.epoch, cursor.batch, scorer.team.place
        left, generators = order[cursor.offset :], scorer.loose.generators
        batches = Batches(self.samples, left, self.batching, self._micro_batching, generators, *position, ends)
        if self._loader_workers and batches.suits_workers:
            if not spawning.is_needed():
                return in_workers(batches, scorer.device, self._loader_workers)
            if loaded := spawning.load(batches, scorer.recipe, self._loader_workers):
                return loaded
            self._loader_workers = 0  # the run has been warned, and later epochs need not try again
        return batches.load(scorer.device)

    def after_batch(self) -> None:
        """Call once the cursor has counted it."""

    @property
    def _follows_a_schedule(self) -> bool:
        schedule = self._spec.schedule
        return schedule is not None and schedule.has_fixed_length

    @property
    def _samples_left(self) -> int:
        order = self._cursor.order
        return max(0, len(self._train if order is None else order["indices"]) - self._cursor.offset)

    @property
    def _sizes(self) -> Any:
        return self._cursor.order and self._cursor.order.get("sizes")

    def _count_batches(self) -> int:
        """Build the recipe's sampler, and try a copy of it, so that a wrong one fails now."""
        scorer, context, data = self._scorer, self._scorer.context, self._spec.data
        self.sampler, dataset = build_sampler(scorer.hooks, context, self._train)
        if self.sampler is None:
            return self.batching.count(len(self._train))
        if data.balance or not data.shuffle:
            raise InputError("data.shuffle and data.balance cannot go with the recipe's build_sampler")
        shared = {
            id(each): each for each in (dataset, context.datasets["train"], dataset_of(self._train), scorer.recipe)
        }
        trial = self.sampler if isinstance(self.sampler, Iterator) else copy.deepcopy(self.sampler, shared)
        order = orders.from_sampler(trial, len(self._train), 0)
        return len(order["sizes"]) if "sizes" in order else self.batching.count(len(order["indices"]))

    def _draw(self) -> Order:
        if self.sampler is not None:
            return orders.from_sampler(self.sampler, len(self._train), self._cursor.epoch)
        return orders.balanced(self._labels, self._spec.seed, self._cursor.epoch)

    @cached_property
    def _labels(self) -> torch.Tensor:
        with self._scorer.context.setting_up("reading the labels for data.balance"):
            return orders.labels_of(self._train)


class StreamEpochs(Epochs):
    """An epoch is one pass over the stream. It is read a batch ahead, to know when it has ended.

    The cursor's `order` holds whether it has, and the stream's own state after the last batch that was trained.
    """

    def __init__(self, scorer: Scorer, stream: Stream) -> None:
        self._stream, self._ahead, self._state_after = stream, list[Any](), None
        self._iterator: Iterator[Any] | None = None
        self._has_state = hasattr(stream.dataset, "state_dict") and hasattr(stream.dataset, "load_state_dict")
        super().__init__(scorer)

    @property
    def is_derived(self) -> bool:
        return False

    @property
    def is_over(self) -> bool:
        return bool(self._cursor.order and self._cursor.order["ended"])

    @property
    def batch_size(self) -> int:
        return len(self._ahead)

    def rest(self) -> Iterator[MicroBatches]:
        """Every worker reads the whole batch, and keeps its share."""
        scorer, cursor = self._scorer, self._cursor
        if self._iterator is None:
            is_replayed = not self._has_state and cursor.offset == 0
            with scorer.loose.beginning_a_pass() if is_replayed else contextlib.nullcontext():
                self._open()
        while True:
            scorer.loose.generators.reseed(self._spec.seed, "fetch", cursor.epoch, cursor.batch, scorer.team.rank)
            share = self.batching.share(torch.arange(len(self._ahead)), scorer.team.rank, scorer.team.size)
            parts = [[self._ahead[index] for index in part.tolist()] for part in self._micro_batching.split(share)]
            with one_thread():
                batch = [(to_device(self._stream.collate(part), scorer.device), len(part)) for part in parts]
            yield batch

    def after_batch(self) -> None:
        state = self._state_after
        self._read_ahead()
        self._cursor.order = {"state": state, "ended": not self._ahead}
        if not self._ahead:
            self._iterator = None
            self._scorer.loose.end_pass()

    def _count_batches(self) -> int:
        spec, context = self._spec, self._scorer.context
        if spec.batches is None:
            raise InputError("build_datasets gives a stream, whose length is unknown. Set batches", field="batches")
        if self._has_sampler() or spec.data.balance:
            raise InputError("build_datasets gives a stream, which cannot go with build_sampler or data.balance")
        if spec.data.loader_workers:
            context.warn("data.loader_workers has no effect on a stream, which the step reads itself.")
        if not self._has_state:
            context.warn(
                "The training stream has no state_dict and load_state_dict, so each step first reads its way back to "
                "where the last one ended. That takes longer as the run goes on."
            )
        return spec.batches

    def _has_sampler(self) -> bool:
        try:
            return self._scorer.hooks.call("build_sampler", self._stream.dataset) is not None
        except (AttributeError, NotImplementedError, TypeError):  # as from asking a stream for its length
            return True

    def _open(self) -> None:
        cursor, dataset = self._cursor, self._stream.dataset
        self._scorer.loose.generators.reseed(self._spec.seed, "order", cursor.epoch)
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(cursor.epoch)
        state = cursor.order.get("state") if self._has_state and cursor.order else None
        if state is not None:
            dataset.load_state_dict(copy.deepcopy(state))
        self._iterator = iter(dataset)
        for start in range(0, cursor.offset if state is None else 0, self.batching.size):
            self._read(start, min(self.batching.size, cursor.offset - start))
            self._scorer.context.sources.on_progress()
        self._read_ahead()
        if not self._ahead:
            where = f"after {cursor.offset:,} samples" if cursor.offset else f"in its pass {cursor.epoch + 1}"
            raise InputError(f"build_datasets: the training stream gives no batch {where}. Can it be read again?")

    def _read_ahead(self) -> None:
        batching, samples = self.batching, self._read(self._cursor.offset, self.batching.size)
        is_dropped = len(samples) < batching.size and (
            batching.drop_last or (batching.no_singles and len(samples) == 1)
        )
        self._ahead = [] if is_dropped else samples
        if self._has_state:  # a copy, and proof that a checkpoint can hold it
            self._state_after = codec.decode(codec.encode(self._stream.dataset.state_dict()))

    def _read(self, start: int, count: int) -> list[Any]:
        assert self._iterator is not None
        self._scorer.loose.generators.reseed(self._spec.seed, "order", self._cursor.epoch, start)
        with one_thread():
            return list(itertools.islice(self._iterator, count))


def build_sampler(hooks: Hooks, context: RecipeContext, train: Samples) -> tuple[Any, Any]:
    """The recipe's sampler, if it has one, and the data set that it was given."""
    if not hooks.defines("build_sampler"):
        return None, None
    dataset = orders.as_dataset(train, context.datasets["whole"], context.datasets["train"])
    seeds.reseed(context.spec.seed, "build", 4)
    with context.setting_up("build_sampler"):
        return hooks.call("build_sampler", dataset), dataset


def epochs_of(scorer: Scorer) -> Epochs:
    train = scorer.splits["train"]
    return StreamEpochs(scorer, train) if isinstance(train, Stream) else Epochs(scorer)
