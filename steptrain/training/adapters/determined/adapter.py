"""The Recipe that runs a PyTorchTrial."""

import contextlib
import inspect
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from steptrain.errors import InputError
from steptrain.spec import Spec
from steptrain.training.adapters import gradients
from steptrain.training.adapters.determined import loaders, modules, tensorboard
from steptrain.training.adapters.determined.api import (
    PyTorchTrial,
    PyTorchTrialContext,
    Reducer,
    SchedulerAdapter,
    unsupported,
)
from steptrain.training.adapters.determined.callbacks import Callbacks
from steptrain.training.adapters.determined.reducers import Stage
from steptrain.training.adapters.loaders import loader_workers
from steptrain.training.recipes import project
from steptrain.training.recipes.context import RecipeContext
from steptrain.training.recipes.logbook import BATCHES_PER_ROW
from steptrain.training.recipes.recipe import Recipe
from steptrain.training.samples.base import Samples

_REQUIRED = ("train_batch", "build_training_data_loader", "build_validation_data_loader")


class TrialRecipe(Recipe):
    scheduler_interval = "batch"

    @classmethod
    def _environment(cls, context: RecipeContext) -> contextlib.AbstractContextManager[None]:
        return modules.provided(context)

    def __init__(self) -> None:
        self._context, self._warn = PyTorchTrialContext(self, self._recipe_context), self._recipe_context.warn
        with modules.explaining_missing_imports():
            kind = _trial_class(project.resolve(self._recipe_context, "recipe.name"))
            takes_hparams = "hparams" in inspect.signature(kind).parameters
            self._trial = kind(self._context, **{"hparams": self._context.get_hparams()} if takes_hparams else {})
        self._wrap_unwrapped()
        self._callbacks = Callbacks(self._trial, self._context, self._warn)
        self._gradients: gradients.Carried = {}
        self._validation_scalars: list[str] = []
        """The names that the last validation gave to the TensorBoard writer."""

    def _wrap_unwrapped(self) -> None:
        """Tutorials leave out wrap_optimizer, or wrap_model for a module that they train all the same."""
        context, attributes = self._context, vars(self._trial)
        for name, part in attributes.items():
            if isinstance(part, torch.optim.Optimizer) and part not in context.optimizers:
                self._warn(f"The trial never calls context.wrap_optimizer on self.{name}, so that is done for it.")
                context.wrap_optimizer(part)
        if not context.optimizers:
            raise InputError("the trial never calls context.wrap_optimizer")
        modules = [(name, part) for name, part in attributes.items() if isinstance(part, nn.Module)]
        for name, part in sorted(modules, key=lambda named: -len([*named[1].modules()])):  # a whole before its parts
            wrapped = {id(parameter) for model in context.models for parameter in model.parameters()}
            if {*map(id, part.parameters())} & {*map(id, gradients.parameters_of(context.optimizers))} - wrapped:
                self._warn(f"The trial never calls context.wrap_model on self.{name}, so that is done for it.")
                context.wrap_model(part)
        if not context.models:
            raise InputError("the trial never calls context.wrap_model")

    def build_datasets(self) -> Mapping[str, Samples]:
        train, validation = (loaders.checked(getattr(self._trial, name)(), name) for name in _REQUIRED[1:])
        self._train, self._validation = train, validation
        if train.batch_size is None and self._recipe_context.began_in_first_release:
            raise InputError("a run of an earlier release cannot change to a batch_sampler. Start a new run")
        by_batch = hasattr(self._trial, "evaluate_batch")
        self._scored = loaders.for_validation(validation) if by_batch else loaders.Whole()
        return {"train": loaders.for_training(train), "validation": self._scored}

    def build_sampler(self, dataset: Any) -> Any:
        return loaders.own_batch_sampler(self._train)

    def _loose_roots(self) -> dict[str, object]:
        roots = {"self": self._trial, "callbacks": self._callbacks.by_name, "loaders": [self._train, self._validation]}
        return roots | self._context.reducers.loose_roots() | {"writer": self._context.get_tensorboard_writer()}

    def _saved_by_first_release(self, path: str) -> bool:
        """The trial's own attributes, and among them the contents of tensors and of objects with a state_dict."""
        name = re.match(r"self\.(\w+)", path)
        value = vars(self._trial).get(name[1]) if name else None
        return path == "self" or isinstance(value, torch.Tensor) or hasattr(value, "state_dict")

    def _effective_spec(self) -> Spec:
        """The loaders' own batch sizes hold, whatever the config says."""
        spec, train = self._recipe_context.spec, self._train
        workers = loader_workers(train, spec)
        reading = spec.data.model_copy(update={"drop_last": train.drop_last, "loader_workers": workers})
        return spec.model_copy(update={"batch_size": train.batch_size or spec.batch_size, "data": reading})

    def _scoring_batch_size(self) -> int | None:
        return self._scored.items_per_batch

    def _allows_channels_last(self) -> bool:
        return True

    def _may_mistake_means(self) -> bool:
        return False

    def _required_metric(self) -> tuple[str, str, str]:
        settings = self._context._settings
        return settings.stem, "searcher.metric", settings.metric

    def build_model(self) -> nn.Module:
        models = self._context.models
        return models[0] if len(models) == 1 else nn.ModuleList(models)

    def build_optimizer(self, model: nn.Module) -> Any:
        return self._context.optimizers

    def build_scheduler(self, optimizer: Any) -> Any:
        # Before any state is loaded, so that what these calls change cannot depend on how often a step starts.
        self._callbacks.call("on_trial_startup", self._recipe_context.cursor.batch, None)
        self._callbacks.call("on_training_start")
        per_update = self._context._settings.aggregation_frequency
        return [SchedulerAdapter(each, self.batches_per_epoch, per_update) for each in self._context.lr_schedulers]

    def train_batch(self, model: nn.Module, batch: Any, optimizer: Any) -> torch.Tensor | float:
        context, reducers = self._context, self._context.reducers
        epoch, number = context.current_train_epoch(), context.current_train_batch()
        gradients.put_back(self._gradients, context.optimizers)
        if (seen := reducers.seen("training")) == 0:
            reducers.reset()
        if context.is_epoch_start():
            self._callbacks.call("on_training_epoch_start", epoch)
        method = self._trial.train_batch
        returned = method(batch, *_wanted(method, {"epoch_idx": epoch, "batch_idx": number}))
        self._gradients = gradients.take(context.optimizers)
        if context.is_epoch_end():  # the hook sees the gradients, and the loop must find none
            gradients.put_back(self._gradients, context.optimizers)
            self._callbacks.call("on_training_epoch_end", epoch)
            gradients.take(context.optimizers)
        means = self._numbers(returned) if isinstance(returned, Mapping) else _means({"loss": returned})
        self._log_all({name: mean for name, mean in means.items() if name != "loss"})
        reducers.mark("training", seen + 1)
        if (number + 1) % BATCHES_PER_ROW == 0:
            self._reduce_training()
        return _loss_in(means, context.last_loss)

    def _reduce_training(self) -> None:
        """Log what the reducers have gathered, weighted by its batches, and reset them."""
        reducers = self._context.reducers
        if batches := reducers.seen("training"):
            self._recipe_context.logbook.weight = batches
            self._log_all(self._reduced("training"))
        reducers.reset()

    def _log_all(self, means: Mapping[Any, float]) -> None:
        for name, mean in means.items():
            try:
                self.log(str(name), mean)
            except InputError:
                self._warn(f"The training metric {name!r:.120} is left out: a name has 1 to 100 printable characters.")

    def _reduced(self, stage: Stage) -> dict[str, float]:
        """An array is no mean over anything here, but a value for each class or the like."""
        reduced = self._context.reducers.reduce(stage)
        return self._numbers({name: value if _is_single(value) else None for name, value in reduced.items()})

    def _numbers(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        means = _means(metrics)
        for name in metrics:
            if name not in means:
                self._warn(f"The trial's metric {name!s:.100} is left out, since it is not one number.")
        return means

    def metrics(self, model: nn.Module, batch: loaders.ScoredBatch) -> Mapping[str, Any]:
        """Outside training, this repeats a validation or checks for the metric, and nothing is logged."""
        if not self._recipe_context.cursor.validating:
            with tensorboard.muted():
                return self._score(batch)
        if batch.number == 0:
            self._reduce_training()
            while self._validation_scalars:  # or this row would show their mean over the epoch's validations
                self._recipe_context.cursor.epoch_logged.pop(self._validation_scalars.pop(), None)
        with self._logging_to_validation_row():
            if batch.number == 0:
                self._callbacks.call("on_validation_start")
                self._callbacks.call("on_validation_epoch_start")
            return self._score(batch)

    @contextlib.contextmanager
    def _logging_to_validation_row(self) -> Iterator[None]:
        logbook = self._recipe_context.logbook
        logbook.weight, before = 0, len(logbook.numbers)
        yield
        names = {name for _, name, _, _ in logbook.numbers[before:]}
        self._validation_scalars = sorted(names.union(self._validation_scalars))

    def _score(self, batch: loaders.ScoredBatch) -> dict[str, float]:
        reducers, is_last = self._context.reducers, batch.number + 1 == self._scored.batch_count
        if batch.number == 0:
            reducers.reset()
        is_complete = reducers.seen("validation") == batch.number
        reducers.mark("validation", 0)  # in case the batch fails halfway, and is tried again
        returned = self._evaluate(batch)
        reducers.mark("validation", batch.number + 1 if is_complete else 0)
        means = {
            name: mean * (batch.sum_share if self._is_summed(name) else batch.mean_share)
            for name, mean in self._numbers(returned).items()
        }
        if not reducers.serve("validation"):
            self._warn_of_other_metric_name(returned)
        elif is_last:
            if not is_complete:
                self._refill_reducers()
            reduced = self._reduced("validation")
            if twice := reduced.keys() & means.keys():
                raise InputError(f"both a reducer and the trial's evaluation give {min(twice)}. Rename one of them")
            means |= {name: value * batch.sum_share for name, value in reduced.items()}
            self._warn_of_other_metric_name(means)
        return means

    def _refill_reducers(self) -> None:
        """Score all batches again. A cut loses what a reducer holds if that cannot be saved."""
        context = self._recipe_context
        self._context.reducers.reset()
        with tensorboard.muted():
            for number in range(self._scored.batch_count):
                context.generators.reseed(context.spec.seed, "evaluate", number)
                self._evaluate(self._scored.load(number, self.device))
                context.sources.on_progress()

    def _evaluate(self, batch: loaders.ScoredBatch) -> Mapping[str, Any]:
        if method := getattr(self._trial, "evaluate_batch", None):
            returned = method(batch.samples, *_wanted(method, {"batch_idx": batch.number}))
        else:
            loader = loaders.reporting(self._validation, self._recipe_context.sources.on_progress)
            returned = self._trial.evaluate_full_dataset(loader)
        if not isinstance(returned, Mapping):
            raise InputError(f"the trial's evaluation must return a dict of metrics, not a {type(returned).__name__}")
        return returned

    def _after_validation(self, means: dict[str, float]) -> None:
        with self._logging_to_validation_row():
            self._callbacks.call("on_validation_end", means)
        self._context.reducers.reset()  # which keeps the checkpoint small

    def state_dict(self) -> Any:
        scalers = [scaler.state_dict() for scaler in self._context.scalers]
        own = {"scalers": scalers, "gradients": self._gradients, "validation_scalars": self._validation_scalars}
        return self._callbacks.state_dict() | own

    def load_state_dict(self, state: Any) -> None:
        if "attributes" in state:
            self._load_first_release_attributes(**state["attributes"])
        self._callbacks.load_state_dict(state)
        for scaler, saved in zip(self._context.scalers, state["scalers"], strict=False):
            scaler.load_state_dict(saved)
        self._gradients, self._validation_scalars = state["gradients"], list(state.get("validation_scalars", []))

    def _load_first_release_attributes(self, values: dict[str, Any], objects: dict[str, Any]) -> None:
        attributes = vars(self._trial)
        for name, saved in values.items():
            present = attributes.get(name)
            if not isinstance(saved, torch.Tensor):
                attributes[name] = saved
            elif isinstance(present, torch.Tensor) and (present.shape, present.dtype) == (saved.shape, saved.dtype):
                present.detach().copy_(saved)
            else:
                attributes[name] = saved.to(getattr(present, "device", self.device))
        for name, saved in objects.items():
            if hasattr(attributes.get(name), "load_state_dict"):
                attributes[name].load_state_dict(saved)

    def _is_summed(self, metric: str) -> bool:
        chosen = self._trial.evaluation_reducer() if hasattr(self._trial, "evaluation_reducer") else Reducer.AVG
        reducer = chosen.get(metric, Reducer.AVG) if isinstance(chosen, Mapping) else chosen
        if reducer not in (Reducer.AVG, Reducer.SUM):
            raise unsupported(f"evaluation_reducer: {reducer}")
        return reducer is Reducer.SUM

    def _warn_of_other_metric_name(self, reported: Mapping[str, Any]) -> None:
        settings = self._context._settings
        name = self._recipe_context.spec.reported_name(settings.stem, map(str, reported))
        if name not in (None, settings.metric):
            self._warn(f"searcher.metric is {settings.metric}, which the trial does not report. Its {name} is used.")


def _trial_class(kind: Any) -> Any:
    if not (isinstance(kind, type) and issubclass(kind, PyTorchTrial)):
        raise InputError(f"entrypoint: {getattr(kind, '__name__', kind)} must be a subclass of PyTorchTrial")
    for name in _REQUIRED:
        if not hasattr(kind, name):
            raise InputError(f"entrypoint: {kind.__name__} has no {name}")
    if not (hasattr(kind, "evaluate_batch") or hasattr(kind, "evaluate_full_dataset")):
        raise InputError(f"entrypoint: {kind.__name__} has neither evaluate_batch nor evaluate_full_dataset")
    return kind


def _wanted(method: Any, offered: dict[str, int]) -> list[int]:
    """The arguments after the batch: by their names if those are the usual ones, and else by their places."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [offered[name] for name in names] if set(names) <= offered.keys() else [*offered.values()][: len(names)]


def _means(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Of those that are numbers. Determined also takes text and the like."""
    means = {}
    for name, value in metrics.items():
        if isinstance(value, torch.Tensor):
            means[name] = float(value.detach().double().mean())
        elif isinstance(value, int | float | list | np.ndarray | np.number):
            with contextlib.suppress(ValueError, RuntimeError, TypeError):  # a list that makes no array
                if (array := np.array(value)).dtype.kind in "biuf":
                    means[name] = float(array.mean())
    return means


def _is_single(value: Any) -> bool:
    return not isinstance(value, list) and math.prod(getattr(value, "shape", ())) == 1


def _loss_in(means: dict[str, float], backward: torch.Tensor | None) -> float:
    """`loss`, else the first metric with that in its name, else what the batch passed to `backward`."""
    named = [means[name] for name in sorted(means, key=lambda name: name != "loss") if "loss" in str(name).lower()]
    if not (found := [*named, *_means({"loss": backward}).values(), *means.values()]):
        raise InputError("train_batch must return the loss, or a dict that holds it")
    return found[0]
