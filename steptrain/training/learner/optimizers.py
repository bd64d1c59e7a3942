"""The state of a run's optimizers, and of whatever they train that is not part of the model."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from steptrain.errors import InputError
from steptrain.training.recipes.recipe import Recipe, listed
from steptrain.training.speed import fusing, shortcuts


class Optimizers:
    def __init__(self, recipe: Recipe, model: nn.Module) -> None:
        self.built = recipe.build_optimizer(model)
        self.all: list[torch.optim.Optimizer] = listed(self.built)
        if not self.all or not all(isinstance(each, torch.optim.Optimizer) for each in self.all):
            raise InputError("build_optimizer must return a torch optimizer, or a list or dict of them")
        for optimizer in self.all:
            fusing.fuse(optimizer)
        self.need_closure = any(_needs_closure(each) or recipe._gives_closure(each) for each in self.all)
        """Such as LBFGS, which computes the loss several times for one step."""
        self._model = model
        self._named = dict(model.named_parameters())
        self._names = {id(parameter): name for name, parameter in self._named.items()}
        self._trainable = {name: parameter.requires_grad for name, parameter in self._named.items()}
        # Such as a discriminator or a temperature that the recipe keeps for itself.
        self.outside = [p for group in self.groups for p in group["params"] if id(p) not in self._names]
        trained = set(map(id, self.outside))
        self.companions = {
            name: value
            for name, value in vars(recipe).items()
            if isinstance(value, nn.Module) and not trained.isdisjoint(map(id, value.parameters()))
        }

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.all for group in optimizer.param_groups]

    @property
    def have_gradients(self) -> bool:
        return any(parameter.grad is not None for group in self.groups for parameter in group["params"])

    def before_each_step(self, call: Callable[[], None]) -> None:
        for optimizer in self.all:
            with contextlib.suppress(AttributeError):  # a wrapper that never called Optimizer.__init__
                optimizer.register_step_pre_hook(lambda *_: call())

    def zero_grad(self) -> None:
        for optimizer in self.all:
            shortcuts.zero_grad(optimizer)

    def undo_toggles(self) -> None:
        """Freeze and unfreeze the model's parameters as they were when the optimizers were built."""
        for name, was in self._trainable.items():
            if self._named[name].requires_grad != was:
                self._named[name].requires_grad_(was)

    def state_dict(self) -> dict[str, Any]:
        names = self._current_names()
        return {
            "each": [
                {
                    "kind": type(optimizer).__name__,
                    "names": [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups],
                    **optimizer.state_dict(),
                }
                for optimizer in self.all
            ],
            "outside": self.outside,
            "companions": {name: module.state_dict() for name, module in self.companions.items()},
            "toggled": [name for name, was in self._trainable.items() if self._named[name].requires_grad != was],
        }

    def load_state_dict(self, state: dict[str, Any], *, retuned: bool) -> Iterator[str]:
        """With `retuned`, the hyperparameters stay as they were built. Yields a warning for what does not fit."""
        if [p.shape for p in self.outside] == [saved.shape for saved in state["outside"]]:
            for parameter, saved in zip(self.outside, state["outside"], strict=True):
                parameter.detach().copy_(saved)
            for name in self.companions.keys() & state["companions"].keys():
                self.companions[name].load_state_dict(state["companions"][name])
        else:
            yield "What the optimizers train outside the model has changed in shape, and starts afresh."
        for name in self._named.keys() & state["toggled"]:
            self._named[name].requires_grad_(not self._trainable[name])
        fitted = [self._load(*pair, retuned) for pair in zip(self.all, state["each"], strict=False)]
        if not all(fitted) or len(self.all) != len(state["each"]):
            yield "An optimizer is now of another kind or trains other parameters, and its moments start afresh."

    def _load(self, optimizer: torch.optim.Optimizer, saved: dict[str, Any], retuned: bool) -> bool:
        if saved["kind"] != type(optimizer).__name__:
            return False
        names = self._current_names()
        if not retuned:
            self._add_parameters(optimizer, saved["names"], names)
        if [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups] != saved["names"]:
            return False
        built = [settings_of(group) for group in optimizer.param_groups]
        if "param_groups" in saved:
            groups = optimizer.state_dict()["param_groups"] if retuned else saved["param_groups"]
            optimizer.load_state_dict({"state": saved["state"], "param_groups": groups})
        else:  # a wrapper with a format of its own
            optimizer.load_state_dict({key: value for key, value in saved.items() if key not in ("kind", "names")})
            for group, settings in zip(optimizer.param_groups, built, strict=True) if retuned else ():
                group.update(settings)
        # Fused kernels walk a parameter and its moments in memory order, so their strides must agree.
        for parameter, moments in optimizer.state.items():
            for name, moment in moments.items():
                dense = isinstance(moment, torch.Tensor) and not moment.is_sparse
                if dense and moment.shape == parameter.shape and moment.stride() != parameter.stride():
                    moments[name] = torch.empty_like(parameter, dtype=moment.dtype).copy_(moment)
        return True

    def _current_names(self) -> dict[int, str]:
        """By id. Those of layers that were added while training begin with a plus, since they may reuse a name."""
        outside = set(map(id, self.outside))
        added = {id(each): f"+{name}" for name, each in self._model.named_parameters() if id(each) not in outside}
        return added | self._names

    def _add_parameters(self, optimizer: torch.optim.Optimizer, saved: list[list[str]], names: dict[int, str]) -> None:
        """Those that the recipe added while it trained, to a group or as a new one."""
        named = {names[id(p)]: p for p in (*self._model.parameters(), *self._named.values()) if id(p) in names}
        for place, wanted in enumerate(saved):
            held = optimizer.param_groups[place]["params"] if place < len(optimizer.param_groups) else None
            added = wanted[len(held or ()) :]
            if not named.keys() >= set(added) or wanted[: len(held or ())] != [names.get(id(p)) for p in held or ()]:
                return
            if held is None:
                optimizer.add_param_group({"params": [named[name] for name in added]})
            else:
                held += [named[name] for name in added]


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
