"""What a module's `self.log` does: Lightning's names and reductions, in a state that a checkpoint can hold."""

import numbers
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict

import torch
from torch import nn

from steptrain.errors import InputError
from steptrain.training.adapters.lightning.package import unsupported
from steptrain.training.learner.whole_split import is_torchmetric

_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "min": "min", "max": "max"}
FROM_LOGGER = " (logger)"
"""Ends the key of a value that was given to the logger. It yields to one of that name from `self.log`."""


class Entry(TypedDict):
    names: list[str]
    """Of its value over the epoch: the one for the curves, then any other that a monitor may use. Or none."""
    is_shown: bool
    reduction: str
    """mean, sum, min, max; metric, for the torchmetrics object at `path` in the module; or final, once computed."""
    path: str
    total: float
    weight: float


class Ledger:
    """The values of one training epoch, or of one pass over the validation or test data."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.entries: dict[str, Entry] = {}

    def add(self, key: str, value: Any, names: list[str], *, is_shown: bool, reduce_fx: Any, weight: float) -> None:
        if is_torchmetric(value):
            path = (key in self.entries and self.entries[key]["path"]) or self._path_of(value, key)
            entry = Entry(names=names, is_shown=is_shown, reduction="metric", path=path, total=0.0, weight=0.0)
        else:
            reduction = _REDUCTIONS.get(str(getattr(reduce_fx, "__name__", reduce_fx)).lower())
            if reduction is None:
                raise unsupported(f"self.log(reduce_fx={reduce_fx!r})")
            total = number_of(value, key) * (weight if reduction == "mean" else 1)
            entry = Entry(names=names, is_shown=is_shown, reduction=reduction, path="", total=total, weight=weight)
        self._merge(key, entry)

    def join(self, workers: Iterable[dict[str, Entry]]) -> None:
        """Replace the entries by those of all workers. A torchmetrics object joins its own states."""
        self.entries = {}
        for entries in workers:
            for key, entry in entries.items():
                self._merge(key, entry)

    def values(self) -> Iterator[tuple[Entry, float]]:
        hidden = {key + FROM_LOGGER for key in self.entries}
        for key, entry in self.entries.items():
            if entry["names"] and key not in hidden:
                yield entry, self._value(key)

    def finalize(self, *, only_metrics: bool = False) -> None:
        """Compute the values. Later updates of a metric, or its reset, no longer change them."""
        for key, entry in self.entries.items():
            if entry["names"] and (entry["path"] or not only_metrics):
                entry["total"], entry["reduction"] = self._value(key), "final"

    def reset(self) -> None:
        for entry in self.entries.values():
            if entry["path"]:
                self._metric(entry).reset()
        self.entries = {}

    def _value(self, key: str) -> float:
        entry = self.entries[key]
        if entry["reduction"] == "metric":
            return number_of(self._metric(entry).compute(), key)
        return entry["total"] / (entry["weight"] if entry["reduction"] == "mean" else 1)

    def _merge(self, key: str, new: Entry) -> None:
        old = self.entries.setdefault(key, new)
        if old is new:
            return
        if old["reduction"] == "final":  # what an epoch's last hook logs replaces what its batches did
            new["path"], self.entries[key] = new["path"] or old["path"], new
        else:
            combine = {"min": min, "max": max}.get(old["reduction"], sum)
            old["total"], old["weight"] = combine([old["total"], new["total"]]), old["weight"] + new["weight"]

    def _metric(self, entry: Entry) -> Any:
        return self._module.get_submodule(entry["path"])

    def _path_of(self, metric: object, name: str) -> str:
        for path, part in self._module.named_modules():
            if part is metric:
                return str(path)
        raise InputError(f"self.log({name!r}) is given a metric that is not an attribute of the module")


def number_of(value: Any, name: str) -> float:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return float(value.item())
    if isinstance(value, numbers.Real):
        return float(value)
    shown = f"shape {list(value.shape)}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
    raise InputError(f"self.log({name!r}) takes one number, or a metric that computes one: not {shown}")
