"""State that a trial keeps in its attributes and never wraps. Determined loses it at a restart; we restart often."""

from typing import Any

import torch
from torch import nn


class Attributes:
    """Numbers and tensors are saved only once they have changed, so that a fork can have other hyperparameters."""

    def __init__(self, trial: object, saved_elsewhere: list[Any]) -> None:
        self._values = vars(trial)
        modules = [each for each in saved_elsewhere if isinstance(each, nn.Module)]
        inner = (part for module in modules for part in (*module.modules(), *module.parameters(), *module.buffers()))
        self._elsewhere = {id(each): each for each in (*saved_elsewhere, *inner)}
        self._first: dict[str, tuple[Any, int]] = {}

    def take_as_given(self) -> None:
        """Call once the trial has built its loaders, and with them any data that it keeps."""
        self._first = {name: (value, _version(value)) for name, value in self._values.items()}

    def state_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in self._values.items() if id(value) not in self._elsewhere}
        return {
            "values": {name: value for name, value in own.items() if self._has_changed(name, value)},
            "objects": {name: value.state_dict() for name, value in own.items() if _has_state(value)},
        }

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        for name, saved in state["values"].items():
            present = self._values.get(name)
            if not isinstance(saved, torch.Tensor):
                self._values[name] = saved
            elif isinstance(present, torch.Tensor) and (present.shape, present.dtype) == (saved.shape, saved.dtype):
                present.detach().copy_(saved)
            else:
                self._values[name] = saved.to(getattr(present, "device", device))
        for name, saved in state["objects"].items():
            if _has_state(self._values.get(name)):
                self._values[name].load_state_dict(saved)

    def _has_changed(self, name: str, value: object) -> bool:
        first, version = self._first.get(name, (None, 0))
        if isinstance(value, torch.Tensor):
            return value is not first or value.requires_grad or _version(value) != version
        return type(value) in (int, float, bool) and (type(first) is not type(value) or first != value)


def _version(value: object) -> int:
    return value._version if isinstance(value, torch.Tensor) else 0


def _has_state(value: object) -> bool:
    return all(callable(getattr(type(value), method, None)) for method in ("state_dict", "load_state_dict"))
