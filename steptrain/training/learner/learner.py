"""The arithmetic of one training batch."""

import math

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from steptrain.errors import InputError, SteptrainError, UnknownMetricError
from steptrain.training import seeds
from steptrain.training.cursor import Cursor, Scoring
from steptrain.training.failures import blaming
from steptrain.training.learner import fine_tuning
from steptrain.training.learner.replica import LayoutAbandoned, Replica, check_replicable
from steptrain.training.learner.scorer import Scorer
from steptrain.training.learner.tuning import Tuning
from steptrain.training.learner.undo import Undo
from steptrain.training.recipes import guards
from steptrain.training.recipes.recipe import Recipe, overrides
from steptrain.training.samples.feeder import Parts
from steptrain.training.samples.samples import Batching
from steptrain.training.speed.layout import Choice
from steptrain.uploads.bundles import WEIGHTS_FILE


class DivergedError(SteptrainError):
    code = "diverged"


class Learner(Scorer):
    def __init__(self, recipe: Recipe, cursor: Cursor, fresh: bool, layout: Choice | None) -> None:
        recipe._materials.cursor = cursor
        super().__init__(recipe, layout)
        spec = self.spec
        self._own_update = overrides(recipe, "train_batch")
        if self._own_update and (spec.clip_norm or spec.micro_batch_size or spec.precision == "fp16"):
            raise InputError(
                "clip_norm, micro_batch_size and precision: fp16 act on the update, which this recipe's train_batch "
                "makes itself. Do it there, or define loss instead"
            )
        self.new_head: str | None = None
        if fresh and spec.model.weights is not None:
            file = self.materials.path(spec.model.weights) / WEIGHTS_FILE
            self.new_head = fine_tuning.load_initial_weights(self.model, file, self.materials.warnings)
        self._frozen_norms = fine_tuning.freeze(self.model, spec.model.freeze)
        if spec.resources.processes > 1:
            check_replicable(self)

        samples = len(self.splits["train"])
        no_singles = any(isinstance(module, _BatchNorm) for module in self.model.modules())
        self.batching = Batching(spec.batch_size, spec.data.drop_last, no_singles)
        self.micro_batching = Batching(spec.micro_batch_size or samples, False, no_singles)
        per_epoch = self.batching.count(samples)
        remaining = max(0, samples - cursor.offset)
        rest = 0 if cursor.validating and self.batching.exhausted(remaining) else self.batching.count(remaining)
        self.total_batches = spec.batches or cursor.batch + max(0, rest + (spec.epochs - cursor.epoch - 1) * per_epoch)

        seeds.reseed(spec.seed, "build", 3)
        self.tuning = Tuning(recipe, self.model, per_epoch, self.total_batches)
        self.optimizers = self.tuning.optimizers
        self.replica = Replica(self, self.optimizers) if self.team.size > 1 else None
        self.scaler = torch.GradScaler(self.device.type, enabled=spec.precision == "fp16")
        self.undo = Undo(self.model, opaque=overrides(recipe, "state_dict") or bool(self.optimizers.outside))
        for optimizer in self.optimizers.all:
            optimizer.register_step_pre_hook(lambda *_: self.undo.past_return())
        self.tables = guards.tables(recipe)
        self.materials.warnings += guards.unused(recipe)
        if fresh and spec.determined is not None:
            self.check_reported(spec.determined.stem, "searcher.metric")
        elif fresh and self._own_update and not (overrides(recipe, "loss") or overrides(recipe, "metrics")):
            self._check_default_metrics()

    def _check_default_metrics(self) -> None:
        """Now, and not after all the training."""
        for name in self.splits.keys() - {"train"}:
            try:
                self.score_batch(self.splits[name], Scoring())
            except (TypeError, ValueError, RuntimeError, IndexError) as error:
                raise InputError(
                    f"the {name} data cannot be scored with the default, cross-entropy on (inputs, labels): {error}. "
                    "Give the recipe a metrics method"
                ) from error

    def check_reported(self, metric: str, field: str) -> None:
        """Before any training. One batch is scored, or as many as it takes to see the metric."""
        samples, scoring = self.splits["validation"], Scoring()
        while self.spec.reported_name(metric, scoring.sums) is None:
            if scoring.samples == len(samples):
                asked = self.spec.determined.metric if self.spec.determined else metric
                reported = ", ".join(sorted(scoring.sums)) or "nothing"
                raise UnknownMetricError(f"{field}: {asked} is not reported. The trial reports {reported}", field=field)
            with blaming(f"validation batch {scoring.batches + 1}"):
                scoring = self.score_batch(samples, scoring)
            self.materials.on_progress()

    def train_batch(self, parts: Parts, samples: int) -> torch.Tensor | float:
        """Make one update from `samples` over all workers. Returns their mean loss, which a GPU may be computing."""
        self.model.train()
        for norm in self._frozen_norms:
            norm.eval()
        for optimizer in self.optimizers.all:
            optimizer.zero_grad()
        if self._own_update:
            with self.computing():
                result = self.recipe.train_batch(self.model, parts[0][0], self.optimizers.built)
            return _one_number(result, "train_batch")
        loss = self._backward(parts, samples)
        self.undo.past_return()
        if self.spec.clip_norm is not None:
            for optimizer in self.optimizers.all:
                self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_([*self.model.parameters(), *self.optimizers.outside], self.spec.clip_norm)
        for optimizer in self.optimizers.all:
            self.scaler.step(optimizer)
        self.scaler.update()
        return loss

    def _backward(self, parts: Parts, samples: int) -> torch.Tensor | float:
        shares, workers = [], self.team.size
        for number, (part, size) in enumerate(parts, 1):
            with self.computing():
                loss = self.recipe.loss(self.model, part)
            if size * workers != samples:  # DDP takes the plain mean over workers
                loss = loss * (size * workers / samples)
            shares.append(_one_number(loss, "loss"))
            if self.replica is not None and number == len(parts):
                self.replica.before_last_backward()
            self.scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
        if not parts:  # the scaler must have seen a loss before it can step
            shares.append(_one_number(self.scaler.scale(torch.zeros((), device=self.device)), "loss"))
        total = sum(shares[1:], shares[0])
        return total if self.replica is None else self.replica.average(total)

    def fall_back(self, error: Exception) -> bool:
        """If channels-last made a batch fail, take the batch back and go on without it. False if that cannot be."""
        told = isinstance(error, LayoutAbandoned)
        if not (told or self.layout.is_to_blame(error)):
            return False
        if self.undo.restore() is None:
            error.add_note("This may come from the channels-last layout. Resume with resources.layout: plain.")
            return False
        if not told:
            self.team.exchange()  # which makes the other workers give the batch up too
        self.layout.abandon()
        return True

    def check_weights(self, batch: int) -> None:
        trained = [parameter.detach() for parameter in self.model.parameters() if parameter.requires_grad]
        # A sum is much quicker, but may also overflow.
        if not all(weight.sum().isfinite() or weight.isfinite().all() for weight in trained):
            raise _diverged("the weights are not finite", batch)


def _one_number(loss: object, method: str) -> torch.Tensor | float:
    if isinstance(loss, torch.Tensor) and loss.numel() == 1:
        return float(loss.item()) if loss.is_cpu else loss.detach().to(torch.float64, copy=True)
    if isinstance(loss, int | float):
        return float(loss)
    shown = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
    raise InputError(f"the recipe's {method} must return the batch's mean loss, as one number: not {shown}")


def finite(loss: float, batch: int) -> float:
    if not math.isfinite(loss):
        raise _diverged(f"the loss is {loss}", batch)
    return loss


def _diverged(problem: str, batch: int) -> DivergedError:
    return DivergedError(
        f"training diverged: {problem} at batch {batch}. Lower the learning rate or clip the gradients, then resume"
    )
