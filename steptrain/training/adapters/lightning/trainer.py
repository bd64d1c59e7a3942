"""What a module finds as `self.trainer`, and the calling of its hooks and callbacks."""

import contextlib
import copy
import importlib
import math
from typing import Any, NoReturn, Self

import torch
from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from steptrain.errors import UnsupportedError
from steptrain.training import seeds
from steptrain.training.adapters.lightning.logger import Logger
from steptrain.training.adapters.lightning.optimization import CountedOptimizer, SchedulerConfig
from steptrain.training.adapters.lightning.package import call_step, defines, unsupported
from steptrain.training.adapters.lightning.reporting import Reporting
from steptrain.training.adapters.unsupported import UnsupportedAttributeError
from steptrain.training.recipes.recipe import Recipe

_PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
# The other attributes only describe the spec, so a new value would change nothing.
_CHANGING = {
    *("callbacks", "optimizers", "lr_scheduler_configs", "global_step", "should_stop", "is_built"),
    *("train_dataloader", "val_dataloaders", "test_dataloaders", "num_val_batches", "num_test_batches"),
    *("training", "sanity_checking", "validating", "testing", "predicting", "evaluating"),
}


class Trainer:
    """It describes one device, since the workers share each batch among them."""

    world_size = num_devices = num_nodes = check_val_every_n_epoch = 1
    limit_train_batches = limit_val_batches = limit_test_batches = 1.0
    min_epochs = min_steps = ckpt_path = progress_bar_callback = gradient_clip_algorithm = None
    fast_dev_run = barebones = interrupted = False
    node_rank = num_sanity_val_steps = 0
    log_every_n_steps = 50

    def __init__(self, recipe: Recipe, package: Any, module: Any, datamodule: Any) -> None:
        self._recipe, self._context, spec = recipe, recipe._recipe_context, recipe._recipe_context.spec
        self.package, self.lightning_module, self.model, self.datamodule = package, module, module, datamodule
        self._states = importlib.import_module(f"{package.__name__}.trainer.states")
        self.state = self._states.TrainerState(status=self._states.TrainerStatus.RUNNING)
        self.enter("train")
        batch_size_of = importlib.import_module(f"{package.__name__}.utilities.data").extract_batch_size
        self.reporting = Reporting(recipe, module, batch_size_of)
        self.logger = Logger(self._context, self.reporting, self._log_image)
        self.loggers = [self.logger]
        self.strategy = Strategy(self, recipe.device, self._context.team.size)
        self.precision, self.precision_plugin = _PRECISIONS[spec.precision], package.plugins.Precision()
        self.gradient_clip_val = spec.clip_norm
        self.val_check_interval = (spec.monitor and spec.monitor.every_batches) or 1.0
        self.accumulate_grad_batches = math.ceil(spec.batch_size / (spec.micro_batch_size or spec.batch_size))
        self.max_epochs, self.max_steps = (-1, spec.batches) if spec.batches else (spec.epochs, -1)
        self.global_rank, self.local_rank = self._context.team.rank, self._context.team.place.local_rank
        self.is_global_zero = self.global_rank == 0
        self.callbacks: list[Any] = []
        self.optimizers: list[Optimizer] = []
        self.lr_scheduler_configs: list[SchedulerConfig] = []
        self.train_dataloader: Any = None
        self.val_dataloaders: Any = None
        self.test_dataloaders: Any = None
        self.num_val_batches: list[int] = []
        self.num_test_batches: list[int] = []
        self.global_step, self.should_stop = 0, False
        self.is_built = False
        """Until then the module sees the run's beginning, so that every step builds the same."""

    @property
    def current_epoch(self) -> int:
        return self._context.cursor.epoch if self.is_built else 0

    @property
    def updates_per_epoch(self) -> int:
        if hasattr(self._recipe, "batches_per_epoch"):
            return self._recipe.batches_per_epoch
        loader = self.train_dataloader or self.source_of("train_dataloader").train_dataloader()
        return math.ceil(len(loader) / self.accumulate_grad_batches)

    @property
    def num_training_batches(self) -> int:
        return self.updates_per_epoch * self.accumulate_grad_batches

    @property
    def estimated_stepping_batches(self) -> int:
        return self.max_steps if self.max_steps > 0 else self.max_epochs * self.updates_per_epoch

    @property
    def is_last_batch(self) -> bool:
        if isinstance(self.train_dataloader.dataset, IterableDataset):  # whose end is seen only after the batch
            raise UnsupportedError("trainer.is_last_batch is not known for an iterable training set")
        cursor = self._context.cursor
        return cursor.batch_in_epoch + (not cursor.validating) >= self.updates_per_epoch

    @property
    def callback_metrics(self) -> dict[str, torch.Tensor]:
        return self.reporting.callback_metrics

    logged_metrics = callback_metrics

    @property
    def log_dir(self) -> str:
        return self.logger.log_dir

    default_root_dir = log_dir

    def enter(self, stage: str) -> None:
        """One of Lightning's: train, sanity_check, validate, test or predict."""
        self.state.stage = self._states.RunningStage(stage)
        self.state.fn = self._states.TrainerFn(stage if stage in ("test", "predict") else "fit")
        self.training, self.sanity_checking = stage == "train", stage == "sanity_check"
        self.validating, self.testing, self.predicting = stage == "validate", stage == "test", stage == "predict"
        self.evaluating = self.sanity_checking or self.validating or self.testing

    def source_of(self, hook: str) -> Any:
        """A data module's hook comes before the module's."""
        return self.datamodule if defines(self.datamodule, hook) else self.lightning_module

    def call(self, hook: str, *arguments: Any) -> Any:
        """Call the callbacks' hook, and then the module's."""
        self.call_callbacks(self.callbacks, hook, *arguments)
        return getattr(self.lightning_module, hook)(*arguments)

    def call_callbacks(self, callbacks: list[Any], hook: str, *arguments: Any) -> None:
        for callback in callbacks:
            try:
                getattr(callback, hook)(self, self.lightning_module, *arguments)
            except UnsupportedAttributeError as error:  # the user may never have seen what the callback uses
                problem = f"The callback {type(callback).__name__} cannot run: {error}"
                raise UnsupportedAttributeError(problem) from error

    def autocast(self, *, enabled: bool) -> contextlib.AbstractContextManager[Any]:
        """The loop has it on for the hooks too. Lightning has it on only for the steps, and keeps no cast weights."""
        if self.precision == _PRECISIONS["fp32"]:
            return contextlib.nullcontext()
        return torch.autocast(self._recipe.device.type, enabled=enabled, cache_enabled=False)

    def call_step(self, stage: str, *arguments: Any) -> Any:
        with self.autocast(enabled=True):
            return call_step(getattr(self.lightning_module, f"{stage}_step"), *arguments)

    def set_up(self, stage: str) -> None:
        """Every stage draws the same numbers, so a random split that is made again stays the same."""
        seeds.reseed(self._context.spec.seed, "build", 0)
        if self.datamodule is not None:
            self.datamodule.setup(stage=self._states.TrainerFn(stage))
        self.call("setup", self._states.TrainerFn(stage))

    def set_up_trained(self, stage: str) -> None:
        """A module's `setup` may make its layers again, so its weights are loaded once more."""
        module = self.lightning_module
        weights = copy.deepcopy(module.state_dict()) if defines(module, "setup") else None
        self.enter(stage)
        self.logger.forget_files()
        with self._context.setting_up(f"setup({stage!r})"):
            self.set_up(stage)
        if weights is not None:
            module.to(self._recipe.device).load_state_dict(weights)

    def transferred(self, batch: Any, loader: int) -> Any:
        """The batch is on the device already, but for what only Lightning can move, such as a dataclass."""
        before, move, after = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"
        batch = getattr(self.source_of(before), before)(batch, loader)
        batch = getattr(self.source_of(move), move)(batch, self._recipe.device, loader)
        return getattr(self.source_of(after), after)(batch, loader)

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        self.call("on_before_optimizer_step", optimizer)
        if self.lightning_module.automatic_optimization and defines(self.model, "configure_gradient_clipping"):
            self.model.configure_gradient_clipping(optimizer, gradient_clip_val=None, gradient_clip_algorithm=None)

    def print(self, *arguments: Any, **options: Any) -> None:
        self.lightning_module.print(*arguments, **options)

    def _log_image(self, name: str, image: Any) -> None:
        if self.testing or not self.is_built:
            self._context.warn(f"The image {name} is left out: images are kept only during training and validation.")
        self._recipe.log_image(name, image)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _CHANGING and "is_built" in vars(self):
            raise unsupported(f"Setting trainer.{name}")
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise unsupported(f"trainer.{name}")


class Strategy:
    """The part of `trainer.strategy` that LightningModule's own methods and EarlyStopping use."""

    def __init__(self, trainer: Trainer, device: torch.device, workers: int) -> None:
        self._trainer, self.root_device, self._workers = trainer, device, workers
        self.last_loss: torch.Tensor | None = None

    @property
    def _lightning_optimizers(self) -> list[CountedOptimizer]:
        return [CountedOptimizer(self._trainer, each) for each in self._trainer.optimizers]

    def backward(self, loss: torch.Tensor, optimizer: object, *arguments: Any, **options: Any) -> None:
        self._trainer.call("on_before_backward", loss)
        self._trainer.lightning_module.backward(loss, *arguments, **options)
        self._trainer.call("on_after_backward")
        self.last_loss = loss.detach()

    def all_gather(self, tensor: torch.Tensor, group: object = None, sync_grads: bool = False) -> torch.Tensor:
        """Every worker scores all batches, so only in training would there be something to gather."""
        if self._workers > 1 and self._trainer.training:
            raise unsupported("all_gather while several workers train")
        return tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision

    def __getattr__(self, name: str) -> NoReturn:
        raise unsupported(f"trainer.strategy.{name}")
