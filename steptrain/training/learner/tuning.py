"""A run's optimizers together with what sets their learning rates: the spec's schedule, or the recipe's own."""

import warnings
from typing import Any

from torch import nn
from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import ReduceLROnPlateau

from steptrain.errors import InputError
from steptrain.runs.records import sha256
from steptrain.training import codec
from steptrain.training.cursor import Cursor
from steptrain.training.learner.optimizers import Optimizers
from steptrain.training.learner.schedule import learning_rate
from steptrain.training.recipes.recipe import Recipe, listed


class Tuning:
    def __init__(self, recipe: Recipe, model: nn.Module, per_epoch: int, total: int) -> None:
        self._recipe, self._spec, self._warnings = recipe, recipe._materials.spec, recipe._materials.warnings
        recipe.batches_per_epoch, recipe.total_batches = per_epoch, total
        self.optimizers = Optimizers(recipe, model)
        self._schedulers = listed(recipe.build_scheduler(self.optimizers.built))
        if self._schedulers and self._spec.schedule is not None:
            raise InputError(
                "schedule: the recipe builds a scheduler of its own. Keep one of the two", field="schedule"
            )
        self.plateaus = [each for each in self._schedulers if isinstance(each, ReduceLROnPlateau)]
        self._counting = [each for each in self._schedulers if each not in self.plateaus]
        epochs = -(-total // per_epoch) if self._spec.batches else self._spec.epochs
        self._interval: str = recipe.scheduler_interval or _likely_interval(self._counting, epochs)
        # Tells on resuming whether spec and code still ask for the same hyperparameters, however they say it.
        settings = [optimizer.state_dict()["param_groups"] for optimizer in self.optimizers.all]
        plans = [scheduler.state_dict() for scheduler in self._schedulers]
        schedule = self._spec.schedule and self._spec.schedule.to_json()
        self._design = sha256(codec.encode([settings, plans, schedule, recipe.scheduler_interval]))

    @property
    def rate(self) -> float:
        return float(self.optimizers.groups[0]["lr"])

    @property
    def guess(self) -> str | None:
        """A warning, if it had to be guessed how often the recipe's scheduler moves."""
        if not self._counting or self._recipe.scheduler_interval is not None:
            return None
        return (
            f"The recipe's {type(self._counting[0]).__name__} is stepped after each {self._interval}, which is a "
            'guess. Set scheduler_interval = "batch" or "epoch" on the recipe.'
        )

    def before_batch(self, cursor: Cursor) -> None:
        if self._spec.schedule is not None:
            per_epoch, total = self._recipe.batches_per_epoch, self._recipe.total_batches
            for group in self.optimizers.groups:
                peak = group.setdefault("initial_lr", group["lr"])
                group["lr"] = learning_rate(self._spec.schedule, peak, cursor, per_epoch, total)

    def after(self, interval: str, monitored: float | None = None) -> None:
        """Step the schedulers that move after each "batch", or each "epoch"."""
        if monitored is not None:
            for plateau in self.plateaus:
                plateau.step(monitored)
        for scheduler in self._counting if interval == self._interval else []:
            # Its warning about the order of calls is wrong after a resume, or a batch that fp16 skipped.
            with warnings.catch_warnings(action="ignore"):
                scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        return {
            "design": self._design,
            "optimizers": self.optimizers.state_dict(),
            "schedulers": [scheduler.state_dict() for scheduler in self._schedulers],
            "interval": self._interval,
        }

    def load_state_dict(self, state: dict[str, Any], cursor: Cursor) -> None:
        """Where the hyperparameters have changed, the new ones win."""
        retuned = state["design"] != self._design
        self._warnings += self.optimizers.load_state_dict(state["optimizers"], retuned=retuned)
        if not retuned:
            self._interval = state["interval"]  # a longer run must not change the guess
            for scheduler, saved in zip(self._schedulers, state["schedulers"], strict=True):
                scheduler.load_state_dict(saved)
        elif self._schedulers:
            for _ in range(cursor.batch if self._interval == "batch" else cursor.epoch):
                self.after(self._interval)
            self._warnings.append(
                f"The recipe's scheduler or optimizer changed at batch {cursor.batch}. The scheduler was built anew "
                f"and stepped to that place, where the learning rate is {self.rate:.3g}."
            )


def _likely_interval(schedulers: list[Any], epochs: int) -> str:
    """Epochs if the scheduler's own lengths fit within the run's epochs, or it decays at every call."""
    if any(isinstance(each, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR) for each in schedulers):
        return "batch"
    lengths: list[int] = []
    for each in schedulers:
        lengths += [vars(each)[name] for name in ("step_size", "T_max", "T_0", "total_iters") if name in vars(each)]
        lengths += [*getattr(each, "milestones", []), *[1] * isinstance(each, lr_scheduler.ExponentialLR)]
    return "epoch" if lengths and min(lengths) <= epochs else "batch"
