"""The training loop: restore, fetch, seed, forward, backward, step, validate, commit, stop.

It moves one batch at a time. Between any two batches its state can be saved, and restored in another process.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from steptrain.errors import InputError
from steptrain.runs.checkpoints import Kind
from steptrain.spec import Spec
from steptrain.spec.changes import same_length
from steptrain.spec.monitor import TRAIN_LOSS
from steptrain.training import state
from steptrain.training.cursor import Cursor, Scoring
from steptrain.training.failures import blaming
from steptrain.training.frozen import ChangeDetector
from steptrain.training.learner.learner import Learner, Loss, as_loss
from steptrain.training.metrics import MetricLog
from steptrain.training.runtime import Runtime
from steptrain.training.samples.batches import MicroBatches
from steptrain.training.speed import shortcuts
from steptrain.training.state import Capture, SavedModel, SavedTraining
from steptrain.training.witness import Recorder


class Driver:
    """Decides when `Loop.run` commits and stops. The one for a run's step is in work/step.py."""

    def should_stop(self) -> bool:
        return False

    def commit_if_due(self) -> None:
        """Called before each batch."""

    def commit_after_failure(self) -> str:
        """Called when a batch has raised. Returns what was saved, for the error message."""
        return ""

    def after_batch(self) -> None:
        """Report progress."""


class Loop:
    # Restore

    def __init__(
        self, runtime: Runtime, spec: Spec, model: SavedModel | None = None, training: SavedTraining | None = None
    ) -> None:
        """Build the recipe's data, model and optimizers, then load the states that are given."""
        self.cursor = training.cursor if training else Cursor()
        if model and not same_length(model.spec, spec):  # an extension lifts the code's own stop
            self.cursor.stopped = False
        context = runtime.recipe_context(spec, model, self.cursor)
        layout = model.layout_for(spec) if model else None
        lengths = model.lengths_for(spec) if model and training else None
        self.learner = Learner(runtime.open_recipe(context), context, layout, lengths, fresh=model is None)
        state.restore(self.learner, model, training)
        self.learner.choose_features(model.spec if model else None)
        self.spec, self.metrics = self.learner.spec, MetricLog(self.learner)
        self.recorder = Recorder(self.learner)
        self.detector: ChangeDetector | None = None
        """Set where checkpoints share their frozen tensors."""
        self.extra_validation_batch: int | None = None
        """In a run whose length is in batches: validate after this one too."""
        self.is_looking_ahead = False
        """The batch after a step's last checkpoint is trained for its witness, and counts only after `go_on`."""
        self._postponed: Callable[[], None] | None = None
        self._place = ""
        self._validation_splits = self.learner.splits_named("validation")
        self._batches: Iterator[MicroBatches] | None = None

    def run(self, driver: Driver) -> None:
        while not driver.should_stop():
            driver.commit_if_due()
            self.advance(driver.commit_after_failure)
            driver.after_batch()

    def go_on(self, after_failure: Callable[[], str] = str) -> None:
        """Begin another step with these objects. The batch that was trained ahead is its first."""
        postponed, self._postponed, self.is_looking_ahead = self._postponed, None, False
        if postponed is not None:
            with blaming(self._place, after_failure):
                postponed()

    def advance(self, after_failure: Callable[[], str] = str) -> None:
        """Train one batch or, while a validation is under way, score one. Features that are to be kept come first."""
        if self.learner.features is not None:
            with blaming("computing the features"):
                if self.learner.features.prepare():
                    return None
        self._place = self.cursor.next_place
        with blaming(self._place, after_failure):
            if self.cursor.validating:
                return self._validate_batch()
            try:
                self._train_batch()
            except Exception as error:
                self.learner.loose.explain(error)
                if not self.learner.fall_back_to_plain_layout(error):
                    raise
                self.close()  # so that the batch is fetched again
                self._train_batch()

    # Fetch, seed, forward, backward, step

    def _train_batch(self) -> None:
        cursor, learner = self.cursor, self.learner
        learner.heap.between_batches()
        learner.replica.begin_batch()
        if cursor.offset == 0 and not cursor.epoch_begun:
            self._call_epoch_hook("on_epoch_start")
            cursor.epoch_begun = True
        learner.undo.mark()

        self._batches = self._batches or learner.epochs.rest()
        micro_batches = next(self._batches)
        samples = learner.epochs.batch_size
        self.recorder.before_forward(micro_batches)

        self._seed_forward()
        learner.schedules.before_batch()
        learner.enter_train_mode()
        with learner.context.logbook.training(cursor.batch + 1, samples):
            loss, weight = self._update(micro_batches, samples)

        self.metrics.add_loss(loss, weight)
        learner.schedules.step("batch", cursor.batch + 1)
        cursor.batch += 1
        cursor.batch_in_epoch += 1
        cursor.offset += samples
        cursor.validation = Scoring()
        self.metrics.after_batch()
        self.recorder.after_update(loss)
        learner.epochs.after_batch()
        if learner.epochs.is_over or self._validation_is_due_within_epoch():
            self._begin_validation()

    def _update(self, micro_batches: MicroBatches, samples: int) -> tuple[Loss, float]:
        learner = self.learner
        if learner.recipe_makes_update:
            loss, weight = self._let_recipe_update(micro_batches[0][0], samples)
        elif learner.optimizers.need_closure:
            loss, weight = self._step_with_closure(micro_batches, samples)
        else:
            loss, weight = self._forward_and_backward(micro_batches, samples)
            if weight:
                self._step_optimizers()
        learner.undo.mark_irreversible()
        self.cursor.lr = learner.schedules.learning_rate
        if learner.hooks.defines("after_update"):
            learner.context.logbook.weight = samples / learner.team.size
            with torch.no_grad():
                learner.hooks.call("after_update", learner.model)
        return loss, weight

    def _seed_forward(self) -> None:
        cursor, learner = self.cursor, self.learner
        learner.loose.generators.reseed(self.spec.seed, "forward", cursor.epoch, cursor.batch, learner.team.rank)

    def _forward_and_backward(self, micro_batches: MicroBatches, samples: int) -> tuple[Loss, float]:
        """Leave the gradient of the whole batch, over all workers, in the parameters.

        Returns the batch's mean loss, and what it is a mean over: its samples, or the recipe's loss_weight.
        """
        learner, workers, shares = self.learner, self.learner.team.size, []
        weights = [learner.hooks.loss_weight(batch, size) for batch, size in micro_batches]
        # The other workers' weights are known only after the backward pass, so until then the samples stand in.
        total = sum(weights) if workers == 1 else samples
        learner.optimizers.zero_grad()
        learner.heap.after_freeing_gradients()
        for (batch, _), weight in zip(micro_batches, weights, strict=True):
            if not weight:  # all padding, so its mean would be NaN
                continue
            learner.context.logbook.weight = weight
            with learner.computing():
                loss = learner.context.logbook.take_loss(learner.recipe.loss(learner.network, batch))
            if weight * workers != total:  # the workers' gradients are averaged with equal weights
                loss = loss * (weight * workers / total)
            shares.append(as_loss(loss, "loss"))
            learner.scaler.scale(loss).backward()
        if not shares:  # this worker got no sample, but its scaler must see a loss before it can step
            shares.append(as_loss(learner.scaler.scale(torch.zeros((), device=learner.device)), "loss"))
        mean, weight = learner.replica.average(sum(shares[1:], shares[0]), sum(weights))
        if not learner.hooks.defines("loss_weight"):
            return mean, samples
        if weight and weight != total:
            mean = mean * (total / weight)
            for parameter in learner.trained_parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(total / weight)
        return mean, weight

    def _step_optimizers(self) -> None:
        learner = self.learner
        learner.undo.mark_irreversible()
        self._prepare_gradients()
        for optimizer in learner.optimizers.all:
            if learner.scaler.is_enabled() or not shortcuts.step(optimizer):
                learner.scaler.step(optimizer)
        learner.scaler.update()

    def _prepare_gradients(self) -> None:
        learner, has_hook = self.learner, self.learner.hooks.defines("before_update")
        for optimizer in learner.optimizers.all if has_hook or self.spec.clip_norm is not None else ():
            learner.scaler.unscale_(optimizer)
        if has_hook:
            learner.hooks.call("before_update", learner.model)
        if self.spec.clip_norm is not None:
            nn.utils.clip_grad_norm_(learner.clipped_parameters, self.spec.clip_norm)

    def _step_with_closure(self, micro_batches: MicroBatches, samples: int) -> tuple[Loss, float]:
        """All passes draw the same random numbers, so a line search sees one function. Returns the first's loss."""
        learner, passes = self.learner, []

        def closure() -> Any:
            self._seed_forward()
            with torch.enable_grad():
                passes.append(self._forward_and_backward(micro_batches, samples))
            learner.replica.begin_batch()  # the workers may sync only after the last pass
            self._prepare_gradients()
            return torch.as_tensor(passes[-1][0], dtype=torch.float64)

        learner.undo.mark_irreversible()
        for optimizer in learner.optimizers.all:
            optimizer.step(closure=closure)
        if not passes:
            raise InputError(f"{type(optimizer).__name__}.step never calls the closure that computes the loss")
        learner.replica.average(0.0, 0.0)
        return passes[0]

    def _let_recipe_update(self, batch: Any, samples: int) -> tuple[Loss, float]:
        learner = self.learner
        weight = learner.hooks.loss_weight(batch, samples)
        learner.optimizers.zero_grad()
        learner.heap.after_freeing_gradients()
        # Autocast's cached copy of a weight would outlast the optimizer's step.
        with learner.computing(caching=learner.context.began_in_first_release):
            result = learner.recipe.train_batch(learner.model, batch, learner.optimizers.built)
        learner.check_own_update()
        return as_loss(learner.context.logbook.take_loss(result), "train_batch"), weight

    def _call_epoch_hook(self, name: str, *arguments: Any) -> None:
        learner = self.learner
        if learner.hooks.defines(name):
            learner.undo.mark_irreversible()
            # No checkpoint holds the mode or the gradients, so the hook must not see what the last batch left.
            learner.model.eval()
            learner.optimizers.zero_grad()
            learner.loose.generators.reseed(self.spec.seed, "hook", self.cursor.epoch, len(arguments))
            weight = None if name == "on_train_end" else 0  # no row is left for its numbers
            with learner.context.logbook.open(self.cursor.batch, weight), learner.layout.guard():
                learner.hooks.call(name, learner.model, *arguments)

    @property
    def starts_with_hook(self) -> bool:
        """True if the next batch would call the recipe's on_epoch_start."""
        return self.cursor.offset == 0 and not self.cursor.epoch_begun and self.learner.hooks.defines("on_epoch_start")

    # Validate

    def _validation_is_due_within_epoch(self) -> bool:
        spec, batch = self.spec, self.cursor.batch
        if self.cursor.stopped or (spec.batches is not None and batch in (spec.batches, self.extra_validation_batch)):
            return True
        period = spec.monitor and spec.monitor.every_batches
        return bool(period and batch % period == 0)

    def _begin_validation(self) -> None:
        self.learner.team.awaiting_order = True
        self.metrics.read_losses()
        self.metrics.gather_logged()
        self.cursor.validating = bool(self._validation_splits)
        if not self.cursor.validating:
            self._end_validation(None)

    def _validate_batch(self) -> None:
        cursor, learner = self.cursor, self.learner
        learner.undo.mark()
        with (
            learner.replica.scoring(first=cursor.validation.batches == 0),
            learner.context.logbook.open(cursor.batch, None),
        ):
            scoring = learner.score_round(self._validation_splits, cursor.validation, in_training=True)
        learner.undo.mark_irreversible()
        cursor.validation = scoring
        self.recorder.after_validation_batch()
        if len(scoring.finished) == len(self._validation_splits):
            with learner.context.logbook.open(cursor.batch, 0):
                learner.recipe._after_validation(scoring.results())
            if learner.team.size == 1:  # what an adapter has logged belongs in this validation's row
                self.metrics.gather_logged()
            self._end_validation(scoring.results())

    def _end_validation(self, means: dict[str, float] | None) -> None:
        """Within an epoch, this changes nothing that training uses."""
        if self.is_looking_ahead:  # hooks are called only once, by whoever trains the next step
            self._postponed = lambda: self._end_validation(means)
            return
        epoch_is_over = self.learner.epochs.is_over  # the hook may change the data's length
        if epoch_is_over and self.learner.hooks.defines("on_epoch_end"):
            self._call_epoch_hook("on_epoch_end", {**(means or {}), TRAIN_LOSS: self.cursor.epoch_loss.value or 0.0})
            self.metrics.gather_logged()
        monitored = self.metrics.after_validation(means, epoch_is_over)
        self.cursor.validating = False
        if epoch_is_over:
            self.close()
            self.learner.schedules.step("epoch", self.cursor.epoch + 1, monitored)
            self.cursor.begin_next_epoch()
        if self.finished:
            self._call_epoch_hook("on_train_end")

    # Commit

    def checkpoint_due(self) -> Kind | None:
        """The checkpoint that the spec asks for at this position. The driver adds those that the clock asks for."""
        cursor, policy = self.cursor, self.spec.checkpoint
        if any(position == cursor.position for *_, position in cursor.watch.best[: policy.keep_best]):
            return "best"
        if policy.every_batches and cursor.batch % policy.every_batches == 0 and not cursor.validating:
            return "periodic"
        return None

    def capture(self) -> Capture:
        """Copy all that a checkpoint holds. Training can continue while the copy is encoded and written."""
        self.metrics.read_losses()
        if self.learner.team.size == 1:  # after a failed batch, on_epoch_start may have logged
            self.metrics.gather_logged()
        self.learner.check_weights()
        return Capture(self.learner, self.detector)

    # Stop

    @property
    def finished(self) -> bool:
        stopping, cursor = self.spec.early_stopping, self.cursor
        out_of_patience = stopping is not None and cursor.watch.stopping.stale_epochs >= stopping.patience
        stopped_by_recipe = cursor.stopped and not cursor.validating
        return self.has_reached(self.spec.length) or stopped_by_recipe or (out_of_patience and cursor.offset == 0)

    def has_reached(self, length: int) -> bool:
        """`length` is in the spec's unit: batches or epochs."""
        cursor = self.cursor
        return (cursor.batch if self.spec.batches else cursor.epoch) >= length and not cursor.validating

    def close(self) -> None:
        """End the loader workers, if there are any."""
        self._batches = None
