"""The classes that a trial imports from `determined.pytorch`, and the context that it is handed."""

import copy
import enum
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils import data

from steptrain.errors import InputError
from steptrain.training.adapters import gradients
from steptrain.training.adapters.determined import tensorboard
from steptrain.training.adapters.determined.reducers import Reducers
from steptrain.training.adapters.tensorboard import SummaryWriter
from steptrain.training.adapters.unsupported import unsupported_in
from steptrain.training.recipes.context import RecipeContext
from steptrain.training.recipes.recipe import Recipe
from steptrain.training.samples.base import to_device

unsupported = functools.partial(unsupported_in, "Determined")


class InvalidHP(Exception):
    """A trial raises this to refuse its hyperparameters."""


class PyTorchTrial:
    def __init__(self, context: object = None) -> None:
        pass


class PyTorchCallback:
    def on_trial_startup(self, first_batch_idx: int, checkpoint_uuid: str | None) -> None: ...

    def on_training_start(self) -> None: ...

    def on_training_epoch_start(self, epoch_idx: int) -> None: ...

    def on_training_epoch_end(self, epoch_idx: int) -> None: ...

    def on_validation_start(self) -> None: ...

    def on_validation_epoch_start(self) -> None: ...

    def on_validation_end(self, metrics: dict[str, Any]) -> None: ...

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None: ...

    def on_checkpoint_save_start(self, checkpoint: dict[str, Any]) -> None: ...

    def on_checkpoint_end(self, checkpoint_dir: str) -> None: ...

    def on_checkpoint_write_end(self, checkpoint_dir: str) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class DataLoader(data.DataLoader[Any]):
    """Only read for what it was given. steptrain makes the batches."""


class Reducer(enum.Enum):
    AVG = 1
    SUM = 2
    MAX = 3
    MIN = 4


class LRScheduler:
    """A torch scheduler, and when to step it."""

    class StepMode(enum.Enum):
        STEP_EVERY_EPOCH = 1
        STEP_EVERY_BATCH = 2
        MANUAL_STEP = 3
        STEP_EVERY_OPTIMIZER_STEP = 4

    def __init__(self, scheduler: Any, step_mode: StepMode, frequency: int = 1) -> None:
        self.scheduler, self.mode, self.frequency = scheduler, self.StepMode(step_mode), frequency


class SchedulerAdapter:
    """Looks to the loop like a scheduler that moves after each batch, and steps the trial's as its mode says."""

    def __init__(self, wrapped: LRScheduler, per_epoch: int, per_update: int) -> None:
        self._wrapped, self._per_epoch, self._per_update = wrapped, per_epoch, per_update
        self._scheduler = wrapped.scheduler
        self._batches = 0

    def step(self) -> None:
        self._batches += 1
        if self._batches % self._per_update == 0:
            for _ in range(self._due()):
                self._scheduler.step()

    def _due(self) -> int:
        """How many steps fall to the update that has just been made."""
        done, each, modes = self._batches, self._wrapped.frequency, LRScheduler.StepMode
        if self._wrapped.mode is modes.STEP_EVERY_BATCH:
            return done // each - (done - self._per_update) // each
        if self._wrapped.mode is modes.STEP_EVERY_EPOCH:  # before the update that reaches into the next epoch
            period = each * self._per_epoch
            return (done - 1 + self._per_update) // period - (done - 1) // period
        return int(self._wrapped.mode is modes.STEP_EVERY_OPTIMIZER_STEP and done % each == 0)

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self._batches, "scheduler": self._scheduler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batches = state["batches"]
        self._scheduler.load_state_dict(state["scheduler"])


class Distributed:
    """A trial runs in one process."""

    rank = local_rank = cross_rank = 0
    size = local_size = cross_size = 1

    def get_rank(self) -> int:
        return 0

    def get_size(self) -> int:
        return 1

    get_local_rank = get_cross_rank = get_rank
    get_local_size = get_cross_size = get_num_agents = get_size

    def allgather(self, value: Any) -> list[Any]:
        return [value]

    def broadcast(self, value: Any) -> Any:
        return value

    gather = gather_local = allgather_local = allgather
    broadcast_local = broadcast

    def __getattr__(self, name: str) -> NoReturn:
        raise unsupported(f"context.distributed.{name}")


class Experimental:
    def disable_dataset_reproducibility_checks(self) -> None:
        """Determined asks for this before it takes torch's DataLoader. Here both kinds resume exactly."""

    def __getattr__(self, name: str) -> NoReturn:
        raise unsupported(f"context.experimental.{name}")


class _Hyperparameters(dict[str, Any]):
    """Answers for a missing `global_batch_size` without holding it, since a trial may pass all of them on."""

    def __init__(self, values: dict[str, Any], batch_size: Callable[[], int]) -> None:
        super().__init__(values)
        self._batch_size = batch_size

    def __missing__(self, name: str) -> int:
        if name != "global_batch_size":
            raise KeyError(name)
        return self._batch_size()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class PyTorchTrialContext:
    def __init__(self, recipe: Recipe, context: RecipeContext) -> None:
        assert context.spec.determined is not None
        self._recipe, self._settings = recipe, context.spec.determined
        self._seed, self._cursor = context.spec.seed, context.cursor
        self.device, self.distributed, self.experimental = recipe.device, Distributed(), Experimental()
        self.models: list[nn.Module] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.lr_schedulers: list[LRScheduler] = []
        self.scalers: list[Any] = []
        self.reducers = Reducers()
        self.wrap_reducer = self.reducers.wrap
        self._writer = tensorboard.TorchWriter().writer
        self.last_loss: torch.Tensor | None = None
        self._hparams = _Hyperparameters(recipe.args, self.get_global_batch_size)

    def __getattr__(self, name: str) -> NoReturn:
        raise unsupported(f"context.{name}")

    def get_hparams(self) -> dict[str, Any]:
        return self._hparams

    def get_hparam(self, name: str) -> Any:
        try:
            return self._hparams[name]
        except KeyError:
            given = ", ".join(self._hparams) or "none"
            raise ValueError(f"the config has no hyperparameter {name}. It has {given}") from None

    def get_global_batch_size(self) -> int:
        size = self._recipe.args.get("global_batch_size", self._recipe.args.get("batch_size"))
        size = self._settings.global_batch_size if size is None else size
        if not isinstance(size, int | float) or size < 1:
            raise InputError(f"global_batch_size: must be a whole number above 0, not {size!r}")
        return int(size)

    get_per_slot_batch_size = get_global_batch_size

    def get_experiment_config(self) -> dict[str, Any]:
        return copy.deepcopy(self._settings.config) | {"hyperparameters": self._recipe.args}

    def get_data_config(self) -> Any:
        return copy.deepcopy(self._settings.config.get("data") or {})

    def get_trial_seed(self) -> int:
        return self._seed

    def get_tensorboard_writer(self) -> SummaryWriter:
        return self._writer

    def set_enable_tensorboard_logging(self, enable_tensorboard_logging: bool) -> None:
        """It switches off Determined's second copy of the metrics, and there is none here."""

    def to_device(self, data: Any) -> Any:
        return to_device(data, self.device)

    def wrap_model(self, model: nn.Module) -> nn.Module:
        self.models.append(model.to(self.device))
        return model

    def wrap_optimizer(
        self, optimizer: torch.optim.Optimizer, backward_passes_per_step: int = 1
    ) -> torch.optim.Optimizer:
        """The count of passes matters only between processes."""
        self.optimizers.append(optimizer)
        return optimizer

    def wrap_lr_scheduler(self, lr_scheduler: Any, step_mode: LRScheduler.StepMode, frequency: int = 1) -> Any:
        self.lr_schedulers.append(LRScheduler(lr_scheduler, step_mode, frequency))
        return lr_scheduler

    def wrap_scaler(self, scaler: Any) -> Any:
        self.scalers.append(scaler)
        return scaler

    def backward(
        self,
        loss: torch.Tensor,
        gradient: torch.Tensor | None = None,
        retain_graph: bool = False,
        create_graph: bool = False,
    ) -> None:
        self.last_loss = loss.detach()
        loss.backward(gradient, retain_graph, create_graph)  # type: ignore[no-untyped-call]

    def step_optimizer(
        self,
        optimizer: torch.optim.Optimizer,
        clip_grads: Callable[[list[torch.Tensor]], object] | None = None,
        auto_zero_grads: bool = True,
        scaler: Any = None,
    ) -> None:
        per_update = self._settings.aggregation_frequency
        if (self.current_train_batch() + 1) % per_update:
            return
        parameters = gradients.parameters_of([optimizer])
        for parameter in parameters if per_update > 1 else []:
            if parameter.grad is not None:
                parameter.grad.div_(per_update)
        if clip_grads is not None:
            clip_grads(parameters)
        if scaler is None:
            optimizer.step()
        else:
            scaler.step(optimizer)
        if auto_zero_grads:
            optimizer.zero_grad()

    def current_train_batch(self) -> int:
        return self._cursor.batch

    def current_train_epoch(self) -> int:
        return self._cursor.epoch

    @property
    def _epoch_len(self) -> int:
        """Private in Determined, but its own examples read it."""
        return self._recipe.batches_per_epoch

    def is_epoch_start(self) -> bool:
        return self._cursor.offset == 0

    def is_epoch_end(self) -> bool:
        if "sizes" in (order := self._cursor.order or {}):  # a batch sampler's, whose epochs may differ in length
            return self._cursor.batch_in_epoch + 1 == len(order["sizes"])
        return (self.current_train_batch() + 1) % self._recipe.batches_per_epoch == 0

    def get_stop_requested(self) -> bool:
        return self._cursor.stopped

    def set_stop_requested(self, stop_requested: bool) -> None:
        self._cursor.stopped = bool(stop_requested)
