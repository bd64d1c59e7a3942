"""A module's optimizers and schedulers: reading `configure_optimizers`, and stepping them as Lightning would."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from steptrain.errors import InputError

if TYPE_CHECKING:
    from steptrain.training.adapters.lightning.trainer import Trainer


@dataclass
class SchedulerConfig:
    """Lightning's LRSchedulerConfig."""

    scheduler: Any
    name: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True


def read_configuration(returned: Any, *, is_automatic: bool) -> tuple[list[Optimizer], list[SchedulerConfig]]:
    """Take any form that `configure_optimizers` may return."""
    items = list(returned) if isinstance(returned, list | tuple) else [returned]
    if len(items) == 2 and isinstance(items[0], list):
        optimizers = items[0]
        schedulers = [(each, None) for each in (items[1] if isinstance(items[1], list) else [items[1]])]
    else:
        parts = [each if isinstance(each, Mapping) else {"optimizer": each} for each in items]
        optimizers = [part.get("optimizer") for part in parts]
        schedulers = [(part["lr_scheduler"], part.get("monitor")) for part in parts if "lr_scheduler" in part]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise InputError(
            "configure_optimizers must return an optimizer, a list of them, a list of them and a list of schedulers, "
            "or dicts with `optimizer` and `lr_scheduler`"
        )
    if is_automatic and len(optimizers) > 1:
        raise InputError("configure_optimizers returns several optimizers, which needs automatic_optimization = False")
    return optimizers, [_config(each, monitor, is_automatic) for each, monitor in schedulers]


def _config(given: Any, monitor: str | None, is_automatic: bool) -> SchedulerConfig:
    keys = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    if not hasattr(keys.get("scheduler"), "state_dict") or keys.get("interval", "epoch") not in ("step", "epoch"):
        raise InputError('configure_optimizers: each lr_scheduler needs a scheduler, and "step" or "epoch" as interval')
    keys = {"reduce_on_plateau": isinstance(keys["scheduler"], ReduceLROnPlateau), "monitor": monitor} | keys
    config = SchedulerConfig(
        **{field.name: keys[field.name] for field in fields(SchedulerConfig) if field.name in keys}
    )
    if is_automatic and config.reduce_on_plateau and config.monitor is None:
        raise InputError('configure_optimizers: ReduceLROnPlateau needs a "monitor", such as "val_loss"')
    return config


class Schedule:
    """One scheduler of automatic optimization. The adapter moves it at the moments at which Lightning does."""

    def __init__(self, trainer: "Trainer", config: SchedulerConfig) -> None:
        self._trainer, self._config, self.scheduler = trainer, config, config.scheduler
        self._batches = self._epochs = self._told = 0

    def after_batch(self, batch_in_epoch: int) -> None:
        self._batches += 1
        if not self._config.reduce_on_plateau:
            self._move("step", batch_in_epoch)
            if batch_in_epoch == self._trainer.updates_per_epoch:
                self.after_epoch(self._trainer.current_epoch + 1)

    def after_any_validation(self, batch_in_epoch: int) -> None:
        """Once for each batch. A plateau that moves by steps waits for the validation that may follow the batch."""
        if self._config.reduce_on_plateau and batch_in_epoch:
            self._move("step", batch_in_epoch)

    def after_epoch(self, epochs: int) -> None:
        if self._epochs < epochs:
            self._epochs = epochs
            self._move("epoch", epochs)

    def step(self) -> None:
        """The loop's call after each batch. It is ahead only where it replays a scheduler that was built anew."""
        self._told += 1
        if self._told > self._batches:
            self._batches = self._told
            epochs, batch_in_epoch = divmod(self._told, self._trainer.updates_per_epoch)
            if not self._config.reduce_on_plateau:
                self._move("step", batch_in_epoch or self._trainer.updates_per_epoch)
                self.after_epoch(epochs)

    def state_dict(self) -> dict[str, Any]:
        return {"scheduler": self.scheduler, "counts": [self._batches, self._epochs, self._told]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The loop has loaded the scheduler itself."""
        self._batches, self._epochs, self._told = state["counts"]

    def _move(self, interval: str, count: int) -> None:
        config, module = self._config, self._trainer.lightning_module
        count *= self._trainer.accumulate_grad_batches if interval == "step" else 1  # Lightning counts micro-batches
        if not module.automatic_optimization or config.interval != interval or count % config.frequency:
            return
        known = self._trainer.callback_metrics if config.reduce_on_plateau else {}
        if not config.reduce_on_plateau or config.monitor in known:
            module.lr_scheduler_step(self.scheduler, known.get(config.monitor or ""))
        elif config.strict:
            logged = ", ".join(known) or "nothing"
            raise InputError(f"configure_optimizers: the scheduler monitors {config.monitor}. The module logs {logged}")


class CountedOptimizer:
    """What `self.optimizers()` gives: Lightning's wrapper, whose steps are `global_step`."""

    def __init__(self, trainer: "Trainer", optimizer: Optimizer) -> None:
        self._trainer, self.optimizer = trainer, optimizer

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        def closure_and_hooks() -> Any:
            result = closure() if closure else None
            self._trainer.before_optimizer_step(self.optimizer)
            return result

        if closure is None:
            closure_and_hooks()
            result = self.optimizer.step(**options)
        else:
            result = self.optimizer.step(closure_and_hooks, **options)
        self._trainer.global_step += not self._trainer.lightning_module.automatic_optimization
        return result

    @contextlib.contextmanager
    def toggle_model(self, sync_grad: bool = True) -> Iterator[None]:
        self._trainer.lightning_module.toggle_optimizer(self)
        yield
        self._trainer.lightning_module.untoggle_optimizer(self)

    def __getattr__(self, name: str) -> Any:
        return (
            getattr(vars(self)["optimizer"], name) if "optimizer" in vars(self) else object.__getattribute__(self, name)
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Lightning's wrapper is an instance of the optimizer's class too, and `optimizers()` relies on that."""
        return type(self.optimizer)
