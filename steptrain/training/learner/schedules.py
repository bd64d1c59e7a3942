"""What sets the optimizers' learning rates: the spec's schedule, or the recipe's own schedulers."""

import math
import warnings
from typing import Any

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import ReduceLROnPlateau

from steptrain.errors import InputError
from steptrain.runs.records import sha256
from steptrain.spec.schema import ScheduleSpec
from steptrain.training import codec
from steptrain.training.cursor import Cursor
from steptrain.training.learner.optimizers import Optimizers, settings_of
from steptrain.training.loose.tracker import is_scheduler, with_inner_schedulers
from steptrain.training.recipes.context import RecipeContext
from steptrain.training.recipes.recipe import Recipe, listed

# The defaults of torch's OneCycleLR.
_RISING_SHARE = 0.3
_START_DIVISOR = 25
_END_DIVISOR = 1e4


class Schedules:
    """Its state includes the optimizers', since both are kept or dropped by whether the hyperparameters changed."""

    def __init__(self, recipe: Recipe, context: RecipeContext, optimizers: Optimizers) -> None:
        self._recipe, self._context, self._spec, self._optimizers = recipe, context, context.spec, optimizers
        self.schedulers = listed(recipe.build_scheduler(self._optimizers.built))
        if self.schedulers and self._spec.schedule is not None:
            raise InputError(
                "schedule: the recipe builds a scheduler of its own. Keep one of the two", field="schedule"
            )
        if any(isinstance(getattr(each, "lr_scheduler", None), ReduceLROnPlateau) for each in self.schedulers):
            raise InputError(
                "build_scheduler: timm's PlateauLRScheduler leaves its patience out of its state, so it cannot be "
                "resumed. Return torch's ReduceLROnPlateau"
            )
        self.plateaus = [each for each in self.schedulers if isinstance(each, ReduceLROnPlateau)]
        self._stepped = [each for each in self.schedulers if each not in self.plateaus]
        epochs = math.ceil(recipe.total_batches / recipe.batches_per_epoch) if self._spec.batches else self._spec.epochs
        self._interval: str = recipe.scheduler_interval or _likely_interval(self._stepped, epochs, recipe.total_batches)
        # Tells a resume whether spec and code still ask for the same hyperparameters, however they say it.
        settings = [
            optimizer.state_dict().get("param_groups") or [*map(settings_of, optimizer.param_groups)]
            for optimizer in self._optimizers.all
        ]
        plans = [_state_of(scheduler) for scheduler in self.schedulers]
        schedule = self._spec.schedule and self._spec.schedule.to_json()
        self._design = sha256(codec.encode([settings, plans, schedule, recipe.scheduler_interval]))

    @property
    def learning_rate(self) -> float:
        return float(self._optimizers.groups[0]["lr"])

    @property
    def interval_warning(self) -> str | None:
        """A warning, if it had to be guessed how often the recipe's scheduler moves."""
        if all(map(_is_timms, self._stepped)) or self._recipe.scheduler_interval is not None:
            return None
        return (
            f"The recipe's {type(self._stepped[0]).__name__} is stepped after each {self._interval}, which is a "
            'guess. Set scheduler_interval = "batch" or "epoch" on the recipe.'
        )

    def before_batch(self) -> None:
        if self._spec.schedule is not None:
            per_epoch, total = self._recipe.batches_per_epoch, self._recipe.total_batches
            for group in self._optimizers.groups:
                peak = group.setdefault("initial_lr", group["lr"])
                group["lr"] = _scheduled_rate(self._spec.schedule, peak, self._context.cursor, per_epoch, total)

    def step(self, interval: str, count: int, monitored: float | None = None) -> None:
        """Step the schedulers that move after each "batch", or each "epoch", of which `count` are now finished."""
        if monitored is not None:
            for plateau in self.plateaus:
                plateau.step(monitored)
        for scheduler in self._stepped:
            if _is_timms(scheduler) and interval == "batch":
                scheduler.step_update(count)
            if interval == self._interval:
                # Its warning about the order of calls is wrong after a resume, or a batch that fp16 skipped.
                with warnings.catch_warnings(action="ignore"):
                    scheduler.step(count, monitored) if _is_timms(scheduler) else scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        return {
            "design": self._design,
            "optimizers": self._optimizers.state_dict(),
            "schedulers": [_state_of(scheduler) for scheduler in self.schedulers],
            "interval": self._interval,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Where the hyperparameters have changed, the new ones win."""
        cursor, retuned = self._context.cursor, state["design"] != self._design
        for warning in self._optimizers.load_state_dict(state["optimizers"], retuned=retuned):
            self._context.warn(warning)
        if not retuned:
            self._interval = state["interval"]  # a longer run must not change the guess
            for scheduler, saved in zip(self.schedulers, state["schedulers"], strict=True):
                _load_state(scheduler, saved)
        elif self.schedulers:
            for interval, finished in {"batch": cursor.batch, "epoch": cursor.epoch}.items():
                for count in range(1, finished + 1):
                    self.step(interval, count)
            self._context.warn(
                f"The recipe's scheduler or optimizer changed at batch {cursor.batch}. The scheduler was built again "
                f"and stepped to that place, where the learning rate is {self.learning_rate:.3g}."
            )


def _is_timms(scheduler: Any) -> bool:
    """timm's schedulers are told the count, after each batch and each epoch, and know which of the two they follow."""
    return hasattr(scheduler, "step_update")


def _state_of(value: Any) -> Any:
    """A scheduler's state_dict often holds the schedulers and optimizers in its attributes, as they are."""
    if is_scheduler(value):
        return {name: _state_of(item) for name, item in value.state_dict().items() if not isinstance(item, Optimizer)}
    if isinstance(value, list | tuple) and any(map(is_scheduler, value)):
        return [_state_of(item) for item in value]
    return value


def _load_state(scheduler: Any, saved: dict[str, Any]) -> None:
    saved = dict(saved)
    for name, built in scheduler.state_dict().items():
        if any(map(is_scheduler, inner := built if isinstance(built, list | tuple) else [built])):
            for each, state in zip(inner, saved[name] if inner is built else [saved[name]], strict=True):
                if is_scheduler(each):
                    _load_state(each, state)
            saved[name] = built
    scheduler.load_state_dict(saved)


def _likely_interval(schedulers: list[Any], epochs: int, batches: int) -> str:
    """Epochs if the scheduler's own lengths fit within the run's epochs, or it decays at every call."""
    if schedulers and all(map(_is_timms, schedulers)):
        return "epoch"
    parts = [part for each in schedulers for part in with_inner_schedulers(each)]
    if any(isinstance(each, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR) for each in parts):
        return "batch"
    lengths: list[int] = []
    for each in parts:
        lengths += [vars(each)[name] for name in ("step_size", "T_max", "T_0", "total_iters") if name in vars(each)]
        lengths += getattr(each, "milestones", [])
        if isinstance(each, lr_scheduler.ExponentialLR):
            lengths.append(1)
    if lengths and len(parts) > len(schedulers):  # a warm-up is short in either unit, so the longest part decides
        changes = [at for each in parts for at in (*getattr(each, "_milestones", []), getattr(each, "total_iters", 0))]
        fits = min(lengths) <= epochs and max(changes) <= epochs
        return "epoch" if fits and max(lengths) <= math.sqrt(epochs * batches) else "batch"
    return "epoch" if lengths and min(lengths) <= epochs else "batch"


def _scheduled_rate(schedule: ScheduleSpec, peak: float, cursor: Cursor, per_epoch: int, total: int) -> float:
    """The rate for the batch after `cursor`. It follows from the position, so the spec's schedule has no state."""
    warmup = round((schedule.warmup_epochs or 0) * per_epoch)
    if schedule.name == "one-cycle":
        top = (_RISING_SHARE * total if schedule.warmup_epochs is None else min(warmup, total)) - 1
        start = peak / _START_DIVISOR
        if cursor.batch <= top and top > 0:
            return _cosine(start, peak, cursor.batch / top)
        top = max(top, 0)
        return _cosine(peak, start / _END_DIVISOR, (cursor.batch - top) / max(total - 1 - top, 1))
    if cursor.batch < warmup:
        return peak * (cursor.batch + 1) / warmup
    if schedule.name == "cosine":
        return _cosine(peak, schedule.min_lr, (cursor.batch - warmup) / max(total - warmup, 1))
    if schedule.name == "plateau":
        return max(peak * schedule.gamma**cursor.plateaus, min(schedule.min_lr, peak))
    if schedule.name == "step":
        if schedule.milestones:
            return peak * schedule.gamma ** sum(cursor.epoch >= epoch for epoch in schedule.milestones)
        return peak * schedule.gamma ** (cursor.epoch // (schedule.every_epochs or 1))
    return peak


def _cosine(start: float, end: float, share: float) -> float:
    return end + (start - end) / 2 * (1 + math.cos(math.pi * min(share, 1)))
