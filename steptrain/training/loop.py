"""The training loop. It moves one batch at a time, and can be saved and resumed between any two."""

import math
from collections.abc import Iterator
from typing import Any, SupportsFloat

from steptrain.errors import InputError, UnknownMetricError
from steptrain.runs.checkpoints import Standing
from steptrain.runs.journal import Row
from steptrain.spec.monitor import TRAIN_LOSS, MonitorSpec
from steptrain.training import seeds
from steptrain.training.cursor import Cursor, Mean, Scoring, Watch
from steptrain.training.learner.learner import Learner, finite
from steptrain.training.recipes.guards import LooseState
from steptrain.training.samples.feeder import Batches, Parts, feed

BATCHES_PER_ROW = 50


class Loop:
    def __init__(self, learner: Learner, cursor: Cursor) -> None:
        self.learner, self.cursor, self.spec = learner, cursor, learner.spec
        self.rows: list[Row] = []
        """Metrics since the last checkpoint."""
        self.rung: int | None = None
        """A length at which a search wants to know the validation metrics."""
        self.own_states: dict[int, Any] = {}
        """What `gather` has last found."""
        self._train = learner.splits["train"]
        self._batches: Iterator[Parts] | None = None
        self._unread: list[tuple[SupportsFloat, int, int]] = []
        """(loss, samples, batch). Reading a loss would make the CPU wait for the GPU, so it is put off."""
        # Unless the spec says otherwise, the best epoch is the one with the lowest validation loss.
        implied = "loss" if "validation" in learner.splits else TRAIN_LOSS if learner.tuning.plateaus else None
        monitor = self.spec.monitored or (MonitorSpec(metric=implied) if implied else None)
        watch = Watch(monitor.metric, monitor.sign) if monitor else Watch()
        if (watch.metric, watch.sign) != (cursor.watch.metric, cursor.watch.sign):
            cursor.watch = watch
        if any((plateau.mode == "min") != (watch.sign == 1) for plateau in learner.tuning.plateaus):
            raise InputError(
                f"monitor: the recipe's ReduceLROnPlateau is given the {watch.metric} after each epoch, and its mode "
                "points the other way. Set monitor to the metric that it should follow"
            )
        kept: list[object] = [*learner.optimizers.outside, *learner.optimizers.companions.values()]
        self.loose_state = LooseState(learner.recipe, learner.model, kept)

    @property
    def finished(self) -> bool:
        stopping, cursor = self.spec.early_stopping, self.cursor
        stale = stopping is not None and cursor.watch.stopping.stale_epochs >= stopping.patience
        stopped = cursor.stopped and not cursor.validating
        return self.has_reached(self.spec.length) or stopped or (stale and cursor.offset == 0)

    def has_reached(self, length: int) -> bool:
        cursor = self.cursor
        return (cursor.batch if self.spec.batches else cursor.epoch) >= length and not cursor.validating

    def advance(self) -> None:
        """Train one batch or, after an epoch's last, validate one."""
        if self.learner.replica is not None and not self.cursor.validating:
            self.learner.replica.begin_batch()
        self.learner.undo.mark()
        if self.cursor.validating:
            self._validate_batch()
            return
        try:
            self._train_batch()
        except Exception as error:
            if not self.learner.fall_back(error):
                raise
            self.close()  # so that the batch is fetched again
            self.advance()

    def gather(self) -> None:
        """All workers call this before the leader takes a checkpoint."""
        if self.learner.replica is not None:
            self.own_states = self.learner.replica.gather_own_states()

    def read_losses(self) -> None:
        """Bring the cursor's means up to date."""
        while self._unread:
            loss, size, batch = self._unread[0]
            value = finite(float(loss), batch)
            self.cursor.epoch_loss.add(value, size)
            self.cursor.recent_loss.add(value, size)
            del self._unread[0]

    def close(self) -> None:
        """End the loader workers, if there are any."""
        self._batches = None

    def _train_batch(self) -> None:
        cursor, learner = self.cursor, self.learner
        self._batches = self._batches or self._rest_of_epoch()
        parts = next(self._batches)
        size = learner.batching.take(len(self._train) - cursor.offset)

        seeds.reseed(self.spec.seed, "forward", cursor.epoch, cursor.batch, learner.team.rank)
        learner.tuning.before_batch(cursor)
        loss = learner.train_batch(parts, size)
        learner.undo.past_return()
        self._unread.append((loss, size, cursor.batch + 1))
        if isinstance(loss, float):
            self.read_losses()
        cursor.lr = learner.tuning.rate
        learner.tuning.after("batch")

        cursor.batch += 1
        cursor.offset += size
        cursor.validation = Scoring()
        if cursor.batch % BATCHES_PER_ROW == 0:
            self.read_losses()
            self._record("batch", cursor.recent_loss.value, None)
            cursor.recent_loss = Mean()
        if self._epoch_is_over or self._is_due_within_epoch():
            learner.team.convened = True
            self.read_losses()
            cursor.validating = "validation" in learner.splits
            if not cursor.validating:
                self._take_stock(None)

    @property
    def _epoch_is_over(self) -> bool:
        return self.learner.batching.exhausted(max(0, len(self._train) - self.cursor.offset))

    def _is_due_within_epoch(self) -> bool:
        spec, batch = self.spec, self.cursor.batch
        period = spec.monitor and spec.monitor.every_batches
        ends = self.cursor.stopped or (spec.batches is not None and batch in (spec.batches, self.rung))
        return ends or bool(period and batch % period == 0)

    def _rest_of_epoch(self) -> Iterator[Parts]:
        seed, cursor, learner = self.spec.seed, self.cursor, self.learner
        order = self._train.order(seed, cursor.epoch)[cursor.offset :]
        if len(order) == 0:
            raise InputError(f"the training data has shrunk to {len(self._train):,} samples since the checkpoint")
        batches = Batches(
            self._train,
            order,
            learner.batching,
            learner.micro_batching,
            seed,
            cursor.epoch,
            cursor.batch,
            learner.device,
            learner.team.rank,
            learner.team.size,
        )
        return feed(batches, self.spec.data.loader_workers)

    def _validate_batch(self) -> None:
        samples, replica = self.learner.splits["validation"], self.learner.replica
        if replica is not None and self.cursor.validation.batches == 0:
            replica.align_buffers()
        scoring = self.learner.score_round(samples, self.cursor.validation)
        if replica is not None and not self.learner.ours:  # users' code may change buffers while it scores
            replica.align_buffers()
        self.learner.undo.past_return()
        self.cursor.validation = scoring
        if scoring.samples == len(samples):
            self.learner.recipe._validated(scoring.means())
            self._take_stock(scoring.means())

    def _take_stock(self, validation: dict[str, float] | None) -> None:
        """After a validation, or where one would be. Within an epoch, this changes nothing that training uses."""
        cursor, closing = self.cursor, self._epoch_is_over
        loss = cursor.epoch_loss.total / cursor.epoch_loss.samples
        if closing or validation is not None:
            self._record("epoch" if closing else "validation", loss, validation)
        reported = {**(validation or {}), TRAIN_LOSS: loss}
        name = self.spec.reported_name(cursor.watch.metric, reported)
        if name is None and (self.spec.monitored or self.learner.tuning.plateaus):
            choices = ", ".join(reported)
            raise UnknownMetricError(f"monitor.metric: {cursor.watch.metric} is not reported. Choose from {choices}")
        if name is not None and closing:
            cursor.plateaus += cursor.watch.observe(self.spec, reported[name], cursor.epoch + 1, cursor.position)
        elif name is not None:
            cursor.watch.rank(self.spec, reported[name], cursor.epoch + 1, cursor.position)
        cursor.validating, cursor.final_loss = False, loss
        if closing:
            self.close()
            self.learner.tuning.after("epoch", None if name is None else reported[name])
            cursor.epoch, cursor.offset, cursor.epoch_loss = cursor.epoch + 1, 0, Mean()

    def _record(self, kind: str, loss: float | None, validation: dict[str, float] | None) -> None:
        place = {"kind": kind, "epoch": self.cursor.epoch + 1, "batch": self.cursor.batch}
        scores = None if validation is None else finite_or_none(validation)
        self.rows.append(place | {"loss": loss, "lr": self.cursor.lr, "validation": scores})

    def standing(self) -> Standing:
        cursor = self.cursor
        loss = cursor.epoch_loss.value
        return Standing(
            epoch=cursor.epoch,
            mid_epoch=cursor.offset > 0,
            position=cursor.position,
            batches_total=self.learner.total_batches,
            loss=cursor.final_loss if loss is None else loss,
            final_loss=cursor.final_loss,
            best=cursor.watch.scores(),
        )


def finite_or_none(metrics: dict[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}
