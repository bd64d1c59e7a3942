"""Turning losses and validation scores into the run's metric rows, and monitoring the metric that picks the best."""

import math

from steptrain.errors import InputError, UnknownMetricError
from steptrain.runs.checkpoints import Row, Standing
from steptrain.spec.monitor import TRAIN_LOSS, MonitorSpec
from steptrain.training.cursor import Mean, Watch
from steptrain.training.failures import DivergedError
from steptrain.training.learner.learner import Learner, Loss
from steptrain.training.recipes.logbook import BATCHES_PER_ROW, MAX_NAMES


class MetricLog:
    """Whatever must outlast a step is kept in the cursor."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self._cursor, self._spec = learner, learner.context.cursor, learner.spec
        self.rows: list[Row] = []
        """The rows since the last checkpoint."""
        self._unread: list[tuple[Loss, float, int]] = []
        """(loss, samples, batch). Reading a loss would make the CPU wait for the GPU, so it is put off."""
        self._choose_monitored_metric()

    def add_loss(self, loss: Loss, samples: float) -> None:
        """Call before the cursor counts the batch."""
        self._unread.append((loss, samples, self._cursor.batch + 1))
        if isinstance(loss, float):
            self.read_losses()

    def read_losses(self) -> None:
        """Bring the cursor's means up to date."""
        while self._unread:
            loss, samples, batch = self._unread[0]
            if not math.isfinite(value := float(loss) if samples else 0.0):
                raise DivergedError(f"the loss is {value}", batch)
            self._cursor.epoch_loss.add(value, samples)
            self._cursor.recent_loss.add(value, samples)
            del self._unread[0]

    def after_batch(self) -> None:
        cursor, team = self._cursor, self._learner.team
        is_due = cursor.batch % BATCHES_PER_ROW == 0
        team.awaiting_order |= is_due and not self._learner.built_in
        if team.awaiting_order:
            self.gather_logged()
        if is_due:
            self.read_losses()
            self._add_row("batch", cursor.recent_loss.value, None, cursor.recent_logged)
            cursor.recent_loss, cursor.recent_logged = Mean(), {}

    def gather_logged(self) -> None:
        """All workers call this whenever they sync. Numbers are added batch by batch, so it does not matter when."""
        cursor, context = self._cursor, self._learner.context
        if self._learner.built_in:
            return
        own, context.logbook.numbers = context.logbook.numbers, []
        numbers = [number for some in self._learner.team.exchange(own) for number in some]
        for _, name, value, weight in sorted(numbers, key=lambda number: number[0]):
            if name not in cursor.logged_names and len(cursor.logged_names) == MAX_NAMES:
                context.warn(f"Some logged numbers are left out: a run may log {MAX_NAMES} names.")
                continue
            if name not in cursor.logged_names:
                cursor.logged_names.append(name)
            cursor.epoch_logged.setdefault(name, Mean()).add(value, weight or 1)
            if weight:
                cursor.recent_logged.setdefault(name, Mean()).add(value, weight)

    def after_validation(self, means: dict[str, float] | None, epoch_is_over: bool) -> float | None:
        """Record a validation, or the place of one in a run without validation data. Returns the monitored value."""
        cursor, spec = self._cursor, self._spec
        loss = cursor.epoch_loss.value or 0.0
        if epoch_is_over or means is not None or cursor.epoch_logged:
            self._add_row("epoch" if epoch_is_over else "validation", loss, means, cursor.epoch_logged)
        reported = {**(means or {}), TRAIN_LOSS: loss}
        name = spec.reported_name(cursor.watch.metric, reported)
        if name is None and (spec.monitored or self._learner.schedules.plateaus):
            choices = ", ".join(reported)
            raise UnknownMetricError(f"monitor.metric: {cursor.watch.metric} is not reported. Choose from {choices}")
        cursor.final_loss = loss
        if name is None:
            return None
        if epoch_is_over:
            cursor.plateaus += cursor.watch.observe(spec, reported[name], cursor.epoch + 1, cursor.position)
        else:
            cursor.watch.rank(spec, reported[name], cursor.epoch + 1, cursor.position)
        return reported[name]

    def standing(self) -> Standing:
        cursor = self._cursor
        loss, features = cursor.epoch_loss.value, self._learner.features
        return Standing(
            epoch=cursor.epoch,
            mid_epoch=cursor.offset > 0,
            position=cursor.position,
            batches_total=self._learner.total_batches,
            loss=cursor.final_loss if loss is None else loss,
            final_loss=cursor.final_loss,
            best=cursor.watch.scores(),
            validates="validation" in self._learner.splits,
            features_done=None if features is None else features.share_done,
        )

    def _choose_monitored_metric(self) -> None:
        """By default, the best epoch is the one with the lowest validation loss."""
        monitor, plateaus = self._spec.monitored, self._learner.schedules.plateaus
        if monitor is None and "validation" in self._learner.splits:
            monitor = MonitorSpec(metric="loss")
        elif monitor is None and plateaus:
            monitor = MonitorSpec(metric=TRAIN_LOSS)
        watch = Watch(monitor.metric, monitor.sign) if monitor else Watch()
        kept = self._cursor.watch
        if (
            self._learner.context.began_in_first_release
            and monitor
            and not monitor.mode
            and kept.metric == watch.metric
        ):
            watch.sign = kept.sign  # that release knew the direction of fewer metrics
        if (watch.metric, watch.sign) != (kept.metric, kept.sign):
            self._cursor.watch = watch
        if any((plateau.mode == "min") != (watch.sign == 1) for plateau in plateaus):
            raise InputError(
                f"monitor: the recipe's ReduceLROnPlateau is given the {watch.metric} after each epoch, and its mode "
                "points the other way. Set monitor to the metric that it should follow"
            )

    def _add_row(
        self, kind: str, loss: float | None, validation: dict[str, float] | None, logged: dict[str, Mean]
    ) -> None:
        place = {"kind": kind, "epoch": self._cursor.epoch + 1, "batch": self._cursor.batch}
        scores = None if validation is None else finite_or_none(validation)
        row: Row = place | {"loss": loss, "lr": self._cursor.lr, "validation": scores}
        if logged:
            row["logged"] = finite_or_none({name: logged[name].total / logged[name].samples for name in sorted(logged)})
        self.rows.append(row)


def finite_or_none(metrics: dict[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}
