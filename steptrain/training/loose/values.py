"""Turning the values that training has put into objects into plain state for the codec, and back.

A scalar stands for itself, an object that was built before training is `("built", path)`, and any other is
`("new", number)`, with its description in a table. So objects that were shared or circular are again.

Nothing is imported or called by name. An object is made only without its constructor, and only of a class that is
already loaded and that `Graph.can_rebuild` allows.
"""

import datetime
import functools
import os
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch import nn

from steptrain.training.loose import generators
from steptrain.training.loose.graph import Graph, attributes, is_scalar, memory_of, set_attribute

_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
_IMMUTABLE = {kind.__name__: kind for kind in (tuple, frozenset)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
# What a value counts for at least, since many small ones take time as well as space.
_SCALAR_BYTES = 64
_OBJECT_BYTES = 1024


class UnsavableError(Exception):
    def __init__(self, what: str, *, matters: bool = False) -> None:
        """`what` completes "it holds ...". A handle that is opened on first use does not matter: it is opened again."""
        super().__init__(what)
        self.matters = matters
        self.place = ""
        """The attribute or key at fault, as a suffix to the object's path."""


class HookError(UnsavableError):
    def __init__(self) -> None:
        super().__init__("a hook that was added or removed while training", matters=True)


class MissingError(Exception):
    """A saved value refers to something that has not been built here, as in an evaluation or after a change of code."""


class Packer:
    def __init__(self, graph: Graph) -> None:
        self.table: list[Any] = []
        self.room_bytes = 0
        self._graph = graph
        self._numbers: dict[int, tuple[int, object]] = {}
        """By id. Holding the object keeps its id from being reused."""

    def take_back(self, size: int) -> None:
        """Forget all that was added since the table had this size."""
        del self.table[size:]
        self._numbers = {key: entry for key, entry in self._numbers.items() if entry[0] < size}

    def charge(self, size_bytes: int) -> None:
        self.room_bytes -= size_bytes
        if self.room_bytes < 0:
            raise UnsavableError("too much to save", matters=True)

    def pack(self, value: Any) -> Any:
        if is_scalar(value):
            self.charge(_SCALAR_BYTES + (len(value) if isinstance(value, str | bytes) else 0))
            if isinstance(value, str) and len(value) > 1 and os.path.isabs(value) and os.path.exists(value):  # noqa: PTH110, PTH117
                raise UnsavableError("a path on this machine")
            return value
        if node := self._graph.nodes.get(id(value)):
            return "built", node.path
        if id(value) not in self._numbers:
            self.charge(_OBJECT_BYTES)
            number = len(self.table)
            self._numbers[id(value)] = number, value
            self.table.append(None)
            self.table[number] = self._describe(value)
        return "new", self._numbers[id(value)][0]

    def shared_with(self, value: object) -> Any:
        """For a built tensor whose `.data` has been set to another's: that one, packed."""
        node = self._graph.nodes.get(id(value))
        if node is None or node.built_memory is None or (place := memory_of(value)) in (None, node.built_memory):
            return None
        return None if (path := self._built_memory[place]) == node.path else ("built", path)

    def _describe(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if kind in (torch.Tensor, nn.Parameter):
            return self._describe_tensor(value)
        if kind is np.ndarray and value.dtype.kind in "biufcSU":
            self.charge(value.nbytes)
            return "array", value
        if kind in generators.GENERATORS:
            return "generator", *generators.state_of(value)
        if kind in _MAPPINGS.values():
            factory: Any = getattr(value, "default_factory", None)
            packed = factory.__name__ if factory in _FACTORIES.values() else self.pack(factory)
            return "mapping", kind.__name__, [(self.pack(key), self.pack(item)) for key, item in value.items()], packed
        if kind in (list, set, deque, *_IMMUTABLE.values()):
            return kind.__name__, [*map(self.pack, value)], getattr(value, "maxlen", None)
        if kind is types.MethodType:
            return "method", self.pack(value.__self__), value.__name__
        if kind is datetime.datetime:
            return "datetime", value.isoformat()
        if kind is datetime.timedelta:
            return "timedelta", value.days, value.seconds, value.microseconds
        if kind.__module__ == "torch.return_types":
            return "returned", kind.__name__, [*map(self.pack, value)]
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return "namedtuple", self._name_class(kind), [*map(self.pack, value)]
        if self._graph.can_rebuild(kind):
            items = {name: self.pack(item) for name, item in attributes(value, hooks=True).items()}
            return "object", self._name_class(kind), items
        raise UnsavableError(f"a {kind.__name__}")

    def _describe_tensor(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        if tensor.is_nested or tensor.is_quantized or tensor.layout not in (torch.strided, torch.sparse_coo):
            raise UnsavableError("a tensor of a special kind")
        trains = tensor.requires_grad and tensor.is_leaf
        if not trains and (path := self._built_memory.get(memory_of(tensor))):
            return "view", path  # as the values of a state_dict are
        self.charge(0 if tensor.is_sparse else tensor.nbytes)
        # A kernel may round differently in another layout.
        strides = None if tensor.is_sparse else torch.empty_like(tensor, device="meta").stride()
        gradient = self.pack(tensor.grad) if trains else None
        return "tensor", tensor, strides, not tensor.is_cpu, type(tensor) is nn.Parameter, trains, gradient

    @functools.cached_property
    def _built_memory(self) -> dict[object, str]:
        """Of several tensors with one memory, the first that has not moved, or else the first."""
        found: dict[object, str] = {}
        places = [(memory_of(node.value), node) for node in self._graph.nodes.values() if node.built_memory]
        for place, node in sorted(places, key=lambda pair: pair[0] != pair[1].built_memory):
            if place:
                found.setdefault(place, node.path)
        return found

    def _name_class(self, kind: type) -> tuple[str, str]:
        if node := self._graph.nodes.get(id(kind)):
            return "", node.path
        if _loaded_class(kind.__module__, kind.__qualname__) is not kind:
            raise UnsavableError(f"a {kind.__name__}, whose class is made while training")
        return kind.__module__, kind.__qualname__


class Unpacker:
    def __init__(self, graph: Graph, table: list[Any], device: torch.device) -> None:
        self._graph, self._table, self._device = graph, table, device
        self._made: dict[int, Any] = {}

    def unpack(self, packed: Any) -> Any:
        match packed:
            case ("built", str(path)):
                if path not in self._graph.by_path:
                    raise MissingError(path)
                return self._graph.by_path[path].value
            case ("new", int(number)):
                if number not in self._made:
                    try:
                        self._made[number] = self._make(number)
                    except MissingError:
                        self._made.pop(number, None)
                        raise
                return self._made[number]
        return packed

    def _make(self, number: int) -> Any:
        """A mutable object is noted before it is filled, since its items may lead back to it."""
        made: Any
        match self._table[number]:
            case ("tensor", values, strides, on_gpu, is_parameter, trains, gradient):
                made = values.detach().to(self._device if on_gpu else "cpu")
                if strides is not None and made.stride() != strides:
                    made = made.new_empty_strided(made.shape, strides).copy_(made)
                made = nn.Parameter(made, trains) if is_parameter else made.requires_grad_(trains)
                made.grad = self.unpack(gradient)
            case ("view", path):
                made = self.unpack(("built", path)).detach()
            case ("array", values):
                made = values
            case ("generator", kind, state):
                made = generators.from_state(kind, state)
            case ("mapping", kind, pairs, factory):
                made = self._made[number] = _MAPPINGS[kind]()
                if kind == "defaultdict":
                    made.default_factory = _FACTORIES[factory] if isinstance(factory, str) else self.unpack(factory)
                for key, item in pairs:
                    made[self.unpack(key)] = self.unpack(item)
            case ("list" | "deque" as kind, items, limit):
                made = self._made[number] = [] if kind == "list" else deque(maxlen=limit)
                made.extend(map(self.unpack, items))
            case ("set" | "tuple" | "frozenset" as kind, items, _):
                made = (_IMMUTABLE | {"set": set})[kind](map(self.unpack, items))
            case ("datetime", text):
                made = datetime.datetime.fromisoformat(text)
            case ("timedelta", days, seconds, microseconds):
                made = datetime.timedelta(days, seconds, microseconds)
            case ("returned", name, items) if issubclass(kind := self._class("torch.return_types", name), tuple):
                made = kind([*map(self.unpack, items)])
            case ("method", owner, name):
                made = getattr(self.unpack(owner), name)
            case ("namedtuple", name, items) if issubclass(kind := self._class(*name), tuple):
                made = tuple.__new__(kind, map(self.unpack, items))
            case ("object", name, items) if self._graph.can_rebuild(kind := self._class(*name)):
                made = self._made[number] = kind.__new__(kind)
                for attribute, item in items.items():
                    set_attribute(made, attribute, self.unpack(item))
            case unknown:
                raise MissingError(unknown[0])
        return made

    def _class(self, module: str, name: str) -> Any:
        kind = _loaded_class(module, name) if module else self.unpack(("built", name))
        if not isinstance(kind, type):
            raise MissingError(name)
        return kind


def _loaded_class(module: str, name: str) -> object:
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found
