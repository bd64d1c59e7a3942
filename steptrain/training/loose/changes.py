"""What training has changed in one object since it was built, and making the same change in a new process.

Only changes are saved. So constant data stays out of checkpoints, and a fork can be built with other arguments.
"""

import operator
from collections import deque
from typing import Any

import numpy as np
import torch

from steptrain.errors import InputError
from steptrain.training import codec, fingerprints
from steptrain.training.loose import generators
from steptrain.training.loose.graph import (
    COLLECTIONS,
    MAX_ITEMS,
    attributes,
    delete_attribute,
    hooks_of,
    is_scalar,
    set_attribute,
)
from steptrain.training.loose.values import HookError, MissingError, Packer, Unpacker, UnsavableError

Change = dict[str, Any]

_ABSENT = object()
_NUMBERS = (int, float, torch.Tensor)


class Baseline:
    """One object, and what it held when it was built."""

    def __init__(self, value: Any, ignored: frozenset[str], *, protocol: bool, only_numbers: bool = False) -> None:
        """`ignored` names what is saved elsewhere. With `protocol`, the object's state_dict is used."""
        self._value, self._ignored, self._protocol, self._only_numbers = value, ignored, protocol, only_numbers
        self._is_long = _is_long_and_deep(value)
        self._attributes, self._items, self._content = self._read_attributes(), self._read_items(), self._read_content()
        self._hooks = len(hooks_of(value))

    def ignore(self, name: str) -> None:
        """From now on."""
        self._ignored |= {name}
        self._attributes.pop(name, None)

    def count_changes(self) -> int:
        """Of its attributes, entries and items, without packing any."""
        attributes, items = self._read_attributes(), self._read_items()
        count = sum(not _same(self._attributes.get(name, _ABSENT), item) for name, item in attributes.items())
        if isinstance(items, dict):
            return count + sum(not _same(self._items.get(key, _ABSENT), item) for key, item in items.items())
        return count + (items is not None and not _same_items(self._items, items))

    def change(self, packer: Packer) -> Change:
        """Empty if there is none. Raises UnsavableError."""
        change, value, now = Change(), self._value, self._read_attributes()
        if self._only_numbers:
            now = self._attributes | {name: item for name, item in now.items() if isinstance(item, _NUMBERS)}
        elif len(hooks_of(value)) != self._hooks:
            raise HookError
        if patch := _patch(self._attributes, now, packer, ordered=False):
            change["attributes"] = patch
        if not self._only_numbers and (other := packer.shared_with(value)):
            change["shares"] = other
        items, has_other_content = self._read_items(), self._read_content() != self._content
        if isinstance(items, dict):
            before = dict.fromkeys(self._items, _ABSENT) if has_other_content else self._items
            if patch := _patch(before, items, packer, ordered=True):
                change["entries"] = patch
        elif isinstance(items, list):
            if has_other_content or not _same_items(self._items, items):
                change["items"] = [*map(packer.pack, items)]
        elif has_other_content:
            if fingerprints.is_frame(value):
                raise UnsavableError(f"a {type(value).__name__} that training has changed", matters=True)
            if isinstance(value, torch.Tensor | np.ndarray):
                packer.charge(0 if getattr(value, "is_sparse", False) else value.nbytes)
                change["values"] = value
            elif self._protocol:
                change["state"], change["on_gpu"] = (state := value.state_dict()), codec.gpu_tensors(state)
            else:
                change["generator"] = generators.state_of(value)
        return change

    def _read_attributes(self) -> dict[str, Any]:
        value = self._value
        if isinstance(value, torch.Tensor):
            found = {"requires_grad": value.requires_grad, "grad": value.grad} if value.is_leaf else {}
        else:
            is_whole = self._protocol or isinstance(value, generators.GENERATORS) or fingerprints.is_frame(value)
            found = {} if is_whole else attributes(value)
        return {name: item for name, item in found.items() if name not in self._ignored}

    def _read_items(self) -> Any:
        if isinstance(self._value, dict):
            return dict(self._value.items())
        return list(self._value) if isinstance(self._value, COLLECTIONS) else None

    def _read_content(self) -> object:
        value = self._value
        if "values" in self._ignored:
            return None
        if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufcSU"):
            return fingerprints.of_array(value)  # a write through .data or NumPy leaves no other trace
        if self._is_long or fingerprints.is_frame(value):
            return fingerprints.of_value(value)
        if isinstance(value, generators.GENERATORS):
            return codec.encode(generators.state_of(value))
        try:
            return codec.encode(value.state_dict()) if self._protocol else None
        except InputError:  # it holds what no checkpoint can
            return None


def apply(value: Any, change: Change, unpacker: Unpacker, device: torch.device) -> None:
    """In place, so that all who refer to the object see it."""
    for _, other in _unpack_each([(None, change["shares"])] if "shares" in change else [], unpacker):
        value.data = other.data
    if "values" in change:
        _refill(value, change["values"])
    if "state" in change:
        codec.return_to_gpu(change["on_gpu"], device)
        value.load_state_dict(change["state"])
    if "generator" in change:
        kind, state = change["generator"]
        generators.from_state(kind, state, value)
    removed, changed = change.get("attributes", ([], []))
    for name in removed:
        delete_attribute(value, name)
    for name, item in _unpack_each(changed, unpacker):
        set_attribute(value, name, item)
    removed, changed = change.get("entries", ([], []))
    for key, _ in _unpack_each([(key, None) for key in removed], unpacker):
        value.pop(key, None)
    for key, item in _unpack_each(changed, unpacker):
        value[key] = item
    if "items" in change:
        items = [item for _, item in _unpack_each([(None, item) for item in change["items"]], unpacker)]
        value.clear()
        (value.extend if isinstance(value, list | deque) else value.update)(items)


def changed_names(change: Change, *, numbers: bool = True) -> list[str]:
    """As suffixes to the object's path. Without `numbers`, an attribute that holds only a scalar is left out."""
    if change.keys() != {"attributes"} or not change["attributes"][1]:
        return [""]
    return [f".{name}" for name, item in change["attributes"][1] if numbers or not is_scalar(item)]


def _patch(before: dict[Any, Any], now: dict[Any, Any], packer: Packer, *, ordered: bool) -> Any:
    """(removed keys, changed pairs), or None. In a dict, keys that have moved are removed and added again."""
    removed = [key for key in before if key not in now]
    if ordered and not all(map(_same, (key for key in before if key in now), now)):
        removed, before = [*before], {}
    changed = []
    for key, item in now.items():
        if not _same(before.get(key, _ABSENT), item):
            try:
                changed.append((packer.pack(key), packer.pack(item)))
            except UnsavableError as error:
                error.place = f"[{key!r:.40}]" if ordered else f".{key}"
                error.matters |= isinstance(item, torch.nn.Module | torch.optim.Optimizer)
                raise
    return ([*map(packer.pack, removed)], changed) if removed or changed else None


def _is_long_and_deep(value: object) -> bool:
    """True for a list or dict that the walk has not entered, and whose items can change."""
    if not isinstance(value, list | dict) or len(value) <= MAX_ITEMS:
        return False
    return isinstance(next(iter(value.values() if isinstance(value, dict) else value)), dict | list)


def _same(before: object, now: object) -> bool:
    """By repr for scalars, which tells -0.0 from 0.0 and finds NaN equal to itself."""
    return before is now or (type(before) is type(now) and is_scalar(now) and repr(before) == repr(now))


def _same_items(before: list[Any], now: list[Any]) -> bool:
    return len(before) == len(now) and (all(map(operator.is_, before, now)) or all(map(_same, before, now)))


def _unpack_each(pairs: list[tuple[Any, Any]], unpacker: Unpacker) -> list[tuple[Any, Any]]:
    unpacked = []
    for key, item in pairs:
        try:
            unpacked.append((unpacker.unpack(key), unpacker.unpack(item)))
        except MissingError:
            continue
    return unpacked


def _refill(target: Any, values: Any) -> None:
    if isinstance(target, np.ndarray):
        if target.shape == values.shape and target.flags.writeable:  # a read-only one is a view of one that is not
            target[...] = values
    elif (target.shape, target.dtype) == (values.shape, values.dtype) and not target.is_sparse:
        overwrite(target.detach(), values)
    else:
        target.data = values.to(target.device)


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """An expanded tensor, as position ids often are, can be written to only through one of its repeats."""
    once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())
    tensor[once] = values[once]
