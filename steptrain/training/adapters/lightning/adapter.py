"""The Recipe that runs a LightningModule. Its hooks are called in the order of Lightning's own loops."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader

from steptrain.errors import InputError
from steptrain.spec import Spec
from steptrain.training.adapters import gradients
from steptrain.training.adapters.lightning import optimization, scoring, setup
from steptrain.training.adapters.lightning.data import (
    BatchAddress,
    ScoredData,
    TrainingData,
    batches_in,
    listed_loaders,
)
from steptrain.training.adapters.lightning.package import defines, package_of, unsupported
from steptrain.training.adapters.lightning.trainer import Trainer
from steptrain.training.recipes import project
from steptrain.training.recipes.context import RecipeContext
from steptrain.training.recipes.recipe import Recipe
from steptrain.training.samples.base import Samples

_OWN_UPDATE_HOOKS = ("optimizer_step", "optimizer_zero_grad", "backward")
_LOADERS = {"train": "train_dataloader", "validation": "val_dataloader", "test": "test_dataloader"}


class LightningRecipe(Recipe):
    """For automatic optimization, where the loop makes the update."""

    scheduler_interval = "batch"

    @classmethod
    @contextlib.contextmanager
    def _environment(cls, context: RecipeContext) -> Iterator[None]:
        """`log` is replaced on the class, so that the module's parts have it too, and its copies do not."""
        base = package_of(project.resolve(context, "recipe.name")).LightningModule
        own_log = base.log

        def log(module: Any, *arguments: Any, **options: Any) -> None:
            if isinstance(module._trainer, Trainer):
                module._trainer.reporting.log(*arguments, **options)
            else:
                own_log(module, *arguments, **options)

        with mock.patch.object(base, "log", log):
            yield

    def __init__(self) -> None:
        context = self._recipe_context
        self._trainer = trainer = setup.build_trainer(self)
        self._spec, warnings = setup.take_callbacks(trainer, context.spec)
        for warning in warnings:
            context.warn(warning)
        self._scoring = scoring.ScoringLoop(trainer, context)
        self._schedules: list[optimization.Schedule] = []
        self._parts: list[object] = []
        """The optimizers, schedulers and callbacks that training began with, and that a checkpoint holds."""
        self._in_eval: list[str] = []
        """The parts that the module has put in evaluation mode. Lightning trains them so."""
        self._gradients: gradients.Carried = {}
        self._output: Any = None
        self._micro_batches = self._index = 0

    # Building

    def build_datasets(self) -> Mapping[str, Samples | None]:
        trainer, context = self._trainer, self._recipe_context
        if context.team.place.local_rank == 0:
            if trainer.datamodule is not None:
                trainer.datamodule.prepare_data()
            trainer.lightning_module.prepare_data()
        context.team.exchange()  # the other workers wait for that
        trainer.set_up("fit")
        trainer.lightning_module.configure_model()
        if not trainer.lightning_module.automatic_optimization or any(
            defines(trainer.lightning_module, hook) for hook in _OWN_UPDATE_HOOKS
        ):
            self.__class__ = _SelfUpdatingRecipe
        trainer.train_dataloader = self._loaders("train")
        if trainer.train_dataloader is None:
            raise InputError("recipe.datamodule: the module has no train_dataloader. Name a data module, or set data")
        self._train = TrainingData(trainer.train_dataloader)
        self._spec = self._train.applied_to(self._spec)
        for warning in self._train.ignored(context.spec):
            context.warn(warning)
        trainer.val_dataloaders = self._loaders("validation")
        validation = ScoredData("validation", lambda: trainer.val_dataloaders, context.team.size)
        validation.open()
        trainer.num_val_batches = validation.counts
        if not validation.batches and context.spec.validation_fraction is not None:
            raise InputError("a search or a monitored metric needs the module's validation_step, and a val_dataloader")
        is_own = defines(trainer.lightning_module, "test_step") and self._has_own_loader("test")
        test = ScoredData("test", self._test_loaders, context.team.size) if is_own or self._loaders("test") else None
        return {"train": self._train.samples, "validation": validation if validation.batches else None, "test": test}

    def _test_loaders(self) -> Any:
        """Only once training is over, since setup("test") may change what training uses."""
        self._trainer.set_up_trained("test")
        self._trainer.test_dataloaders = self._loaders("test")
        return self._trainer.test_dataloaders

    def _has_own_loader(self, split: str) -> bool:
        return defines(self._trainer.source_of(_LOADERS[split]), _LOADERS[split])

    def _loaders(self, split: str) -> Any:
        """A module without loaders of its own gets the spec's data, as if that were passed to `Trainer.fit`."""
        context = self._recipe_context
        if split != "train" and not defines(self._trainer.lightning_module, f"{split}_step"):
            return None
        if self._has_own_loader("train") or context.spec.data.source is None:
            source = self._trainer.source_of(_LOADERS[split])
            return getattr(source, _LOADERS[split])() if self._has_own_loader(split) else None
        samples, spec = context.data.splits().get(split), context.spec
        is_train = split == "train"
        return samples and DataLoader(samples, spec.batch_size, is_train, drop_last=is_train and spec.data.drop_last)

    def build_model(self) -> nn.Module:
        module: nn.Module = self._trainer.lightning_module
        return module

    def build_sampler(self, dataset: Any) -> Any:
        return self._train.sampler

    def build_optimizer(self, model: nn.Module) -> Any:
        """The hooks that begin training run here, in every new process, and a checkpoint is then loaded over them."""
        trainer, module = self._trainer, self._trainer.lightning_module
        try:
            trainer.optimizers, trainer.lr_scheduler_configs = optimization.read_configuration(
                module.configure_optimizers(), is_automatic=module.automatic_optimization
            )
            trainer.call("on_fit_start")
            trainer.call("on_train_start")
        finally:
            trainer.is_built = True
        self._schedules = [optimization.Schedule(trainer, config) for config in trainer.lr_scheduler_configs]
        by_steps = (each.reduce_on_plateau and each.interval == "step" for each in trainer.lr_scheduler_configs)
        if self._spec.resources.processes > 1 and any(by_steps):
            raise unsupported('With several workers, ReduceLROnPlateau with the interval "step"')
        self._parts = self._present_parts()
        self._note_modes()
        return list(trainer.optimizers)

    def _present_parts(self) -> list[object]:
        trainer = self._trainer
        return [*trainer.optimizers, *(each.scheduler for each in trainer.lr_scheduler_configs), *trainer.callbacks]

    def build_scheduler(self, optimizer: Any) -> Any:
        return self._schedules

    def _loose_roots(self) -> dict[str, object]:
        trainer = self._trainer
        datasets = [loader.dataset for loader in listed_loaders(trainer.val_dataloaders, "validation")]
        return {"datamodule": trainer.datamodule, "callbacks": trainer.callbacks, "validation_sets": datasets}

    def _effective_spec(self) -> Spec:
        return self._spec

    def _scoring_batch_size(self) -> int:
        return 1

    def _allows_channels_last(self) -> bool:
        return True

    def _gives_closure(self, optimizer: Any) -> bool:
        """Lightning gives one to each, except in fp16. Torch's own optimizers would only call it first."""
        is_torchs = type(optimizer).step.__module__.startswith(("torch.", "steptrain."))
        return not is_torchs and self._spec.precision != "fp16"

    def _repeats_scoring(self) -> bool:
        return True

    def _may_join_batches(self) -> bool:
        return self._spec.resources.processes > 1

    def _may_mistake_means(self) -> bool:
        return False

    # Training

    def on_epoch_start(self, model: nn.Module) -> None:
        with self._as_left(model.train()):
            self._trainer.call("on_train_epoch_start")

    def loss(self, model: nn.Module, batch: Any) -> torch.Tensor:
        """Called for each micro-batch, or for each time that an optimizer calls its closure."""
        with self._as_left(model):
            if self._micro_batches == 0 or self._spec.micro_batch_size:
                if self._output:  # of the micro-batch before
                    self._trainer.call("on_after_backward")
                self._end_batch()
                self._begin_batch(batch)
            loss = self._training_step()
            if self._micro_batches == 1:  # only now, so a backward pass within the step does not count
                self._trainer.call("on_before_zero_grad", self._trainer.optimizers[0])
                gradients.take(self._trainer.optimizers)
            if loss is None:  # the batch is skipped
                return torch.zeros((), device=self.device, requires_grad=True)
            self._trainer.call("on_before_backward", loss)
            return loss

    def before_update(self, model: nn.Module) -> None:
        if self._output or self._recipe_context.team.size > 1:  # the others' gradients are here too
            self._trainer.call("on_after_backward")
        self._trainer.before_optimizer_step(self._trainer.optimizers[0])

    def after_update(self, model: nn.Module) -> None:
        trainer = self._trainer
        trainer.global_step += trainer.lightning_module.automatic_optimization
        with self._as_left(model), torch.enable_grad():
            for schedule in self._schedules:
                schedule.after_batch(self.progress.batch_in_epoch + 1)
            self._end_batch()
        self._micro_batches = 0
        if self._recipe_context.team.size == 1:  # several must agree, which they do after the epoch
            self._recipe_context.cursor.stopped |= trainer.should_stop

    def on_epoch_end(self, model: nn.Module, metrics: dict[str, float]) -> None:
        trainer, context = self._trainer, self._recipe_context
        self._end_epoch(model)
        for schedule in self._schedules:
            schedule.after_epoch(trainer.current_epoch + 1)
        context.cursor.stopped |= any(context.team.exchange(bool(trainer.should_stop)))

    def on_train_end(self, model: nn.Module) -> None:
        trainer = self._trainer
        if self.progress.batch_in_epoch:
            self._end_epoch(model)
        with self._as_left(model.train()):
            trainer.call("on_train_end")
            trainer.call("on_fit_end")
        for stopper in self._stoppers() if trainer.should_stop else ():
            stopper.wait_count = 0  # for an extension
        for name in trainer.reporting.training.entries:
            self._recipe_context.warn(f"The logged {name} is left out, since the curves end with the last epoch.")
        trainer.reporting.training.entries = {}

    def _begin_batch(self, batch: Any) -> None:
        trainer = self._trainer
        self._index = self.progress.batch_in_epoch * trainer.accumulate_grad_batches + self._micro_batches
        if self._micro_batches == 0:
            self._move_plateaus()
        self._micro_batches += 1
        trainer.reporting.batch = trainer.transferred(batch, 0)
        if trainer.call("on_train_batch_start", trainer.reporting.batch, self._index) == -1:
            raise unsupported("Ending an epoch by returning -1 from on_train_batch_start")

    def _training_step(self) -> torch.Tensor | None:
        module = self._trainer.lightning_module
        output = self._trainer.call_step("training", self._trainer.reporting.batch, self._index)
        returned = dict(output) if isinstance(output, Mapping) else {} if output is None else {"loss": output}
        loss = returned.get("loss")
        if not isinstance(loss, torch.Tensor) and (loss is not None or (returned and module.automatic_optimization)):
            raise InputError("training_step must return the loss as a tensor, a dict with that under loss, or None")
        self._output = returned
        if loss is not None:
            returned["loss"] = loss.detach() / self._trainer.accumulate_grad_batches
        return loss

    def _end_batch(self) -> None:
        reporting = self._trainer.reporting
        if reporting.batch is not None:  # a worker may get no share of a small batch
            self._trainer.call("on_train_batch_end", self._output, reporting.batch, self._index)
        reporting.batch = self._output = None

    def _move_plateaus(self) -> None:
        for schedule in self._schedules:
            schedule.after_any_validation(self.progress.batch_in_epoch)

    def _end_epoch(self, model: nn.Module) -> None:
        trainer, reporting = self._trainer, self._trainer.reporting
        if trainer.num_val_batches:  # Lightning's validation drops them
            self._gradients = {}
        self._move_plateaus()
        reporting.join_training()
        stoppers = self._stoppers()
        with self._as_left(model.train()):
            trainer.call_callbacks([each for each in trainer.callbacks if each not in stoppers], "on_train_epoch_end")
            trainer.lightning_module.on_train_epoch_end()
            trainer.call_callbacks(stoppers, "on_train_epoch_end")
        reporting.end_training_epoch()

    def _stoppers(self) -> list[Any]:
        trainer = self._trainer
        return [each for each in trainer.callbacks if isinstance(each, trainer.package.callbacks.EarlyStopping)]

    @contextlib.contextmanager
    def _as_left(self, model: nn.Module) -> Iterator[None]:
        """Lightning leaves modes as the module has, and gradients where that zeroes them. The loop resets both."""
        optimizers, module = self._trainer.optimizers, self._trainer.lightning_module
        in_eval = set(self._in_eval)
        is_within_batch = self._trainer.reporting.batch is not None  # where the loop leaves them alone
        for name, part in () if is_within_batch else model.named_modules():
            if part.training is (name in in_eval):  # Lightning never calls `train`, which a part may have overridden
                part.training = not part.training
        gradients.put_back(self._gradients, optimizers)
        with self._trainer.autocast(enabled=False):
            yield
        if self._present_parts() != self._parts:
            raise unsupported("Replacing the trainer's optimizers, schedulers or callbacks during training")
        if not module.automatic_optimization or defines(module, "optimizer_zero_grad"):
            self._gradients = gradients.take(optimizers)
        self._note_modes()

    def _note_modes(self) -> None:
        self._in_eval = [name for name, part in self._trainer.lightning_module.named_modules() if not part.training]

    # Scoring

    def metrics(self, model: nn.Module, batch: BatchAddress) -> Mapping[str, float]:
        """The loop takes the mean over the batches, of which only the last gives anything."""
        if batch.split.stage == "test" and not self._trainer.num_test_batches:
            self._trainer.num_test_batches = batch.split.counts
        metrics = self._scoring.score(batch, self._in_eval)
        if self._trainer.should_stop and self._recipe_context.cursor.validating and batch.split.workers == 1:
            self._recipe_context.cursor.stopped = True
        return {name: value * len(batch.split.batches) for name, value in metrics.items()}

    def predict(self, model: nn.Module, paths: list[Path]) -> Iterable[Mapping[str, Any]]:
        trainer, source = self._trainer, self._trainer.source_of("predict_dataloader")
        if paths:
            trainer.enter("predict")
            return scoring.predictions(trainer, [batches_in(paths, self._spec.batch_size)], is_from_files=True)
        if not defines(source, "predict_dataloader"):
            raise InputError("name .npy files to predict on, since there is no predict_dataloader", field="input")
        trainer.set_up_trained("predict")
        return scoring.predictions(trainer, listed_loaders(source.predict_dataloader(), "predict"))

    # State

    def state_dict(self) -> Any:
        trainer, stopped = self._trainer, self._recipe_context.cursor.stopped
        trainer.logger.keep_files()
        checkpoint = self._standard_checkpoint()
        standard, weights = checkpoint.copy(), dict(checkpoint["state_dict"])
        trainer.call("on_save_checkpoint", checkpoint)
        others = {
            name: each for name, each in checkpoint.get("state_dict", {}).items() if each is not weights.get(name)
        }
        if others:
            self._recipe_context.warn(
                "on_save_checkpoint puts other weights into the state_dict. They go back to on_load_checkpoint, "
                "but a checkpoint is exported and scored with the weights that the module itself had."
            )
        return {
            "added": {key: value for key, value in checkpoint.items() if key not in standard},
            "other_weights": others,
            "callbacks": [[each.state_key, each.state_dict()] for each in trainer.callbacks],
            "datamodule": trainer.datamodule and trainer.datamodule.state_dict(),
            "reporting": trainer.reporting.state_dict(),
            "counts": [trainer.global_step, trainer.should_stop, stopped, self._scoring.done],
            "modes": [self._in_eval, self._scoring.in_training_mode, self._scoring.has_gradients],
            "gradients": self._gradients,
        }

    def load_state_dict(self, state: Any) -> None:
        trainer = self._trainer
        trainer.global_step, should_stop, had_stopped, self._scoring.done = state["counts"]
        trainer.should_stop = self._recipe_context.cursor.stopped if had_stopped else should_stop  # it may be lifted
        self._in_eval, self._scoring.in_training_mode, self._scoring.has_gradients = state["modes"]
        self._gradients = state["gradients"]
        trainer.reporting.load_state_dict(state["reporting"])
        checkpoint = self._standard_checkpoint() | state["added"]
        checkpoint["state_dict"].update(state["other_weights"])
        trainer.call("on_load_checkpoint", checkpoint)
        if state["datamodule"] and trainer.datamodule is not None:
            trainer.datamodule.load_state_dict(state["datamodule"])
        unclaimed = list(trainer.callbacks)
        for key, saved in state["callbacks"]:
            if callback := next((each for each in unclaimed if each.state_key == key), None):
                unclaimed.remove(callback)
                if saved:
                    callback.load_state_dict(saved)

    def _standard_checkpoint(self) -> dict[str, Any]:
        """The keys of Lightning's that hooks read. A run saves these in its own way."""
        trainer, module = self._trainer, self._trainer.lightning_module
        place = {"epoch": trainer.current_epoch, "global_step": trainer.global_step}
        return place | {"state_dict": module.state_dict(), "hyper_parameters": dict(module.hparams)}


class _SelfUpdatingRecipe(LightningRecipe):
    """For manual optimization, and for a module that has its own way to run backward or to step."""

    def train_batch(self, model: nn.Module, batch: Any, optimizer: Any) -> torch.Tensor | float:
        trainer, module = self._trainer, self._trainer.lightning_module
        trainer.strategy.last_loss = None
        with self._as_left(model):
            self._begin_batch(batch)
            if module.automatic_optimization:
                module.optimizer_step(trainer.current_epoch, self._index, module.optimizers(), self._closure)
            else:
                self._training_step()
        loss = (self._output or {}).get("loss", trainer.strategy.last_loss)
        return 0.0 if loss is None else loss.mean()

    def _closure(self) -> torch.Tensor | None:
        trainer, optimizer = self._trainer, self._trainer.optimizers[0]
        with torch.enable_grad():
            loss = self._training_step()
            trainer.call("on_before_zero_grad", optimizer)
            trainer.lightning_module.optimizer_zero_grad(trainer.current_epoch, self._index, optimizer)
            if loss is not None:
                trainer.strategy.backward(loss, optimizer)
        return loss
