"""The Recipe that runs a PyTorchTrial."""

import contextlib
import inspect
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import data

from steptrain.errors import InputError
from steptrain.spec import Spec
from steptrain.training.adapters.determined import loaders, modules
from steptrain.training.adapters.determined.api import (
    PyTorchCallback,
    PyTorchTrial,
    PyTorchTrialContext,
    Reducer,
    SchedulerAdapter,
    unsupported,
)
from steptrain.training.adapters.loaders import loader_workers
from steptrain.training.recipes import project
from steptrain.training.recipes.context import RecipeContext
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
        self._callbacks = _callbacks(self._trial)
        self._gradients: dict[int, torch.Tensor] = {}
        """Those that a batch leaves for the next, by the parameter's place in the optimizers."""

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
            if {*map(id, part.parameters())} & {*map(id, self._parameters())} - wrapped:
                self._warn(f"The trial never calls context.wrap_model on self.{name}, so that is done for it.")
                context.wrap_model(part)
        if not context.models:
            raise InputError("the trial never calls context.wrap_model")

    def build_datasets(self) -> Mapping[str, Samples]:
        train, validation = (loaders.checked(getattr(self._trial, name)(), name) for name in _REQUIRED[1:])
        self._train, self._validation = train, validation
        by_batch = hasattr(self._trial, "evaluate_batch")
        self._scored = loaders.for_validation(validation) if by_batch else loaders.Whole()
        return {"train": loaders.for_training(train), "validation": self._scored}

    def _loose_roots(self) -> dict[str, object]:
        return {"self": self._trial, "callbacks": self._callbacks, "loaders": [self._train, self._validation]}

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
        return spec.model_copy(update={"batch_size": train.batch_size, "data": reading})

    def _scoring_batch_size(self) -> int | None:
        return self._validation.batch_size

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
        self._call("on_trial_startup", self._recipe_context.cursor.batch, None)
        self._call("on_training_start")
        per_update = self._context._settings.aggregation_frequency
        return [SchedulerAdapter(each, self.batches_per_epoch, per_update) for each in self._context.lr_schedulers]

    def train_batch(self, model: nn.Module, batch: Any, optimizer: Any) -> torch.Tensor | float:
        context, parameters = self._context, self._parameters()
        epoch = context.current_train_epoch()
        for place, gradient in self._gradients.items():
            parameters[place].grad = gradient.to(self.device)
        if context.is_epoch_start():
            self._call("on_training_epoch_start", epoch)
        method, places = self._trial.train_batch, {"epoch_idx": epoch, "batch_idx": context.current_train_batch()}
        returned = method(batch, *_wanted(method, places))
        self._gradients = {place: each.grad for place, each in enumerate(parameters) if each.grad is not None}
        if context.is_epoch_end():
            self._call("on_training_epoch_end", epoch)
        return _loss_in(returned, context.last_loss)

    def metrics(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        samples, first, count = batch
        if first == 0 and self._recipe_context.cursor.validating:
            self._call("on_validation_start")
            self._call("on_validation_epoch_start")
        if method := getattr(self._trial, "evaluate_batch", None):
            returned = method(samples, *_wanted(method, {"batch_idx": first // (self._validation.batch_size or 1)}))
        else:
            returned = self._trial.evaluate_full_dataset(self._whole_loader())
        if not isinstance(returned, Mapping):
            raise InputError(f"the trial's evaluation must return a dict of metrics, not a {type(returned).__name__}")
        self._warn_of_other_metric_name(returned)
        # The loop takes the mean over samples, which this share turns into the sum over batches.
        share = len(self._scored) / count
        return {name: mean * (share if self._is_summed(name) else 1) for name, mean in _means(returned).items()}

    def _after_validation(self, means: dict[str, float]) -> None:
        self._call("on_validation_end", means)

    def state_dict(self) -> Any:
        return {
            "callbacks": {name: callback.state_dict() for name, callback in self._callbacks.items()},
            "scalers": [scaler.state_dict() for scaler in self._context.scalers],
            "gradients": self._gradients,
        }

    def load_state_dict(self, state: Any) -> None:
        if "attributes" in state:
            self._load_first_release_attributes(**state["attributes"])
        for name in self._callbacks.keys() & state["callbacks"].keys():
            self._callbacks[name].load_state_dict(state["callbacks"][name])
        for scaler, saved in zip(self._context.scalers, state["scalers"], strict=False):
            scaler.load_state_dict(saved)
        self._gradients = state["gradients"]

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

    def _parameters(self) -> list[torch.Tensor]:
        groups = (group for optimizer in self._context.optimizers for group in optimizer.param_groups)
        return [parameter for group in groups for parameter in group["params"]]

    def _call(self, hook: str, *arguments: object) -> None:
        for callback in self._callbacks.values():
            method = getattr(callback, hook)
            method(*arguments[: len(inspect.signature(method).parameters)])  # older ones take no epoch

    def _whole_loader(self) -> data.DataLoader[Any]:
        loader = self._validation

        def collate(samples: list[Any]) -> Any:
            self._recipe_context.sources.on_progress()
            return loader.collate_fn(samples)

        return data.DataLoader(
            loader.dataset, loader.batch_size, sampler=loader.sampler, collate_fn=collate, drop_last=loader.drop_last
        )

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


def _callbacks(trial: Any) -> dict[str, PyTorchCallback]:
    callbacks = dict(trial.build_callbacks()) if hasattr(trial, "build_callbacks") else {}
    for callback in callbacks.values():
        for name in dir(callback):
            if name.startswith("on_") and not hasattr(PyTorchCallback, name):
                raise unsupported(f"PyTorchCallback.{name}")
    return callbacks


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
        elif isinstance(value, int | float | list | np.ndarray | np.number) and np.array(value).dtype.kind in "biuf":
            means[name] = float(np.mean(value))
    return means


def _loss_in(returned: Any, backward: torch.Tensor | None) -> float:
    """`loss`, else the first metric with that in its name, else what the batch passed to `backward`."""
    means = _means(returned if isinstance(returned, Mapping) else {"loss": returned})
    named = [means[name] for name in sorted(means, key=lambda name: name != "loss") if "loss" in str(name).lower()]
    if not (found := [*named, *_means({"loss": backward}).values(), *means.values()]):
        raise InputError("train_batch must return the loss, or a dict that holds it")
    return found[0]
