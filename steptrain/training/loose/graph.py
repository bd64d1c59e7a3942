"""Finding the objects that users' code can reach, naming each by its path, and noting what it held once it was built.

A step builds the same objects every time, so a path means the same object in every process.
"""

import argparse
import contextlib
import enum
import functools
import inspect
import io
import logging
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

from steptrain.training import fingerprints
from steptrain.training.loose.generators import GENERATORS, is_global

SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
COLLECTIONS = (list, deque, set)
NAMESPACES = (types.SimpleNamespace, argparse.Namespace)

# The bounds of the walk. It is breadth-first, so what lies beyond them is what is furthest away.
_MAX_NODES = 50_000
MAX_ITEMS = 2_000
"""A longer list or dict is watched as a whole, and its items are not entered."""
_MAX_LIBRARY_DEPTH = 8

_OPAQUE = (
    *(enum.Enum, io.IOBase, logging.Filterer, threading.Thread, np.memmap),
    *(torch.jit.ScriptModule, nn.UninitializedParameter, nn.UninitializedBuffer),
)
_PARTS = (dict, tuple, torch.Tensor, np.ndarray, types.CellType, *COLLECTIONS, *GENERATORS)
# These are no more than their attributes. Another library's data set may hold a connection or a cache.
_PLAIN_DATASETS = (TensorDataset, Subset, ConcatDataset)
_PLAIN_PACKAGES = ("torch.distributions.", "sklearn.")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
# Hooks are keyed by a counter that differs between processes. Torch sets the marks on an optimizer as it steps.
_HOOKS = frozenset(name for name in vars(nn.Module()) if "hook" in name)
_OPTIMIZER_MARKS = frozenset({"step", "_opt_called", "_need_device_dtype_check_for_fused", "_numel_cache"})


@dataclass(eq=False)
class Node:
    path: str
    value: Any
    root: str
    tracked: bool
    """Whether its changes are saved. If not, it is only searched for generators and for objects that are."""
    owner: "Node | None" = None
    """For a list, dict, tensor or the like: the object whose state it is part of."""
    library_depth: int = 0
    children_prefix: str | None = None
    """For a module's table of parameters, buffers or layers: its items are named as the module's attributes."""
    built_memory: object = None
    """For a tensor: where its values lay when it was built."""


class Graph:
    def __init__(self, is_own: Callable[[str], bool]) -> None:
        """`is_own` says whether a module's name is that of the user's code."""
        self.is_own = is_own
        self.nodes: dict[int, Node] = {}
        """By the id of the object."""
        self.by_path: dict[str, Node] = {}

    def walk(self, roots: Mapping[str, object], saved_elsewhere: Iterable[object], *, again: bool) -> None:
        """Add what the roots reach. Objects that are known are entered only `again`, and keep their paths."""
        elsewhere, seen = set(map(id, saved_elsewhere)), set() if again else set(self.nodes)
        # What the user's objects reach comes first, so that it is not taken for part of a library's.
        queues = {True: deque[Node](), False: deque[Node]()}

        def add(path: str, value: Any, parent: Node | None) -> Node | None:
            if id(value) in seen or is_scalar(value) or len(seen) >= _MAX_NODES:
                return None
            seen.add(id(value))
            if (node := self.nodes.get(id(value))) is None:
                while path in self.by_path:
                    path += "'"
                node = Node(path, value, parent.root if parent else path, False)
                node.built_memory = memory_of(value)
                is_part = isinstance(value, _PARTS) or fingerprints.is_frame(value)
                node.owner = parent and (parent.owner or parent) if is_part else None
                self.nodes[id(value)] = self.by_path[path] = node
            node.tracked = id(value) not in elsewhere and self._is_tracked(value, parent)
            node.library_depth = 0 if node.tracked or parent is None else parent.library_depth + 1
            queues[node.tracked].append(node)
            return node

        for path, value in roots.items():
            add(path, value, None)
        while queue := queues[True] or queues[False]:
            node = queue.popleft()
            for path, value in self._children(node):
                child = add(path, value, node)
                if child and isinstance(node.value, nn.Module) and path.endswith(_MODULE_TABLES):
                    child.children_prefix = node.path

    def reached_from(self, roots: Iterable[object]) -> set[int]:
        """The ids of the known objects that these hold, short of other roots, modules and classes."""
        queue, found = [self.nodes[id(root)] for root in roots if id(root) in self.nodes], set[int]()
        while queue:
            found.add(id((node := queue.pop()).value))
            held = (self.nodes.get(id(value)) for _, value in self._children(node) if id(value) not in found)
            queue += [each for each in held if each and each.path != each.root and not _is_shared(each.value)]
        return found

    def can_rebuild(self, kind: type) -> bool:
        """Whether an object of this class is no more than its attributes, so that one can be made from them."""
        plain = inspect.getattr_static(kind, "__new__") is vars(object)["__new__"] or kind is types.SimpleNamespace
        known = issubclass(kind, nn.Module | Optimizer | torch.optim.lr_scheduler.LRScheduler) or kind in NAMESPACES
        known |= kind.__module__.startswith(_PLAIN_PACKAGES)
        return plain and (known or self.is_own(kind.__module__)) and not issubclass(kind, _OPAQUE)

    def has_own_protocol(self, value: object) -> bool:
        """True for a library's object that is saved through its state_dict, such as a GradScaler or a scheduler."""
        kind = type(value)
        if isinstance(value, nn.Module | Optimizer | DataLoader | Dataset) or self._is_own_object(value):
            return False
        return all(callable(getattr(kind, name, None)) for name in ("state_dict", "load_state_dict"))

    def is_foreign_iterator(self, value: object) -> bool:
        """True for one whose position is not in attributes of the user's, and so cannot be saved."""
        return issubclass(type(value), Iterator) and not (_is_opaque(value) or self._is_own_object(value))

    def _is_own_object(self, value: object) -> bool:
        """An instance of a class of the user's, or one of their modules, classes or functions."""
        if isinstance(value, types.ModuleType):
            return self.is_own(vars(value).get("__name__", ""))
        holder = value if isinstance(value, type | types.FunctionType) else type(value)
        return self.is_own(holder.__module__ or "")

    def _is_tracked(self, value: object, parent: Node | None) -> bool:
        """A library's object is left alone unless it is plain: a restored flag could corrupt a pool or a client."""
        if _is_opaque(value) or isinstance(value, nn.modules.lazy.LazyModuleMixin):
            return False
        if self._is_own_object(value) or isinstance(value, nn.Module | Optimizer) or type(value) in _PLAIN_DATASETS:
            return True
        if type(value).__module__.startswith("steptrain."):
            return False
        is_value = isinstance(value, (functools.partial, *_PARTS, *NAMESPACES)) or self.has_own_protocol(value)
        is_value = is_value or fingerprints.is_frame(value) or (_is_plain(value) and not isinstance(value, Dataset))
        return is_value and (parent is None or (parent.tracked and not self.has_own_protocol(parent.value)))

    def _children(self, node: Node) -> list[tuple[str, Any]]:
        with contextlib.suppress(Exception):  # an object that cannot be looked into is opaque, and fails no run
            return list(self._look_into(node)) if node.library_depth <= _MAX_LIBRARY_DEPTH else []
        return []

    def _look_into(self, node: Node) -> Iterator[tuple[str, Any]]:
        path, value = node.path, node.value
        if _is_opaque(value) or isinstance(value, (torch.Tensor, np.ndarray, *GENERATORS)):
            return
        if isinstance(value, dict) and len(value) <= MAX_ITEMS:
            for place, (key, item) in enumerate(dict.items(value)):
                name = repr(key) if type(key) in (str, int) else f"#{place}"
                yield f"{node.children_prefix}.{key}" if node.children_prefix else f"{path}[{name}]", item
        elif isinstance(value, list | tuple | deque) and len(value) <= MAX_ITEMS:
            yield from ((f"{path}[{place}]", item) for place, item in enumerate(value))
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            yield f"{path}.__self__", value.__self__
        elif isinstance(value, functools.partial):
            yield from ((f"{path}.{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
        elif isinstance(value, staticmethod | classmethod):
            yield f"{path}.__func__", value.__func__
        elif isinstance(value, types.FunctionType):
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            yield from ((f"{path}.<{name}>", cell) for name, cell in cells)
            if node.tracked:
                yield from ((f"{path}.{name}", getattr(value, name)) for name in ("__defaults__", "__kwdefaults__"))
        if self._has_readable_attributes(value):
            yield from ((f"{path}.{name}", item) for name, item in attributes(value).items())
        if isinstance(value, nn.Module):
            yield from ((f"{path}.hooks[{place}]", hook) for place, hook in enumerate(hooks_of(value)))
        kinds = value.__bases__ if isinstance(value, type) else [type(value)]
        yield from ((f"{path}.<{kind.__name__}>", kind) for kind in kinds if self.is_own(kind.__module__))

    def _has_readable_attributes(self, value: object) -> bool:
        if self._is_own_object(value) or isinstance(value, (types.CellType, nn.Module, Optimizer, *NAMESPACES)):
            return True
        return _is_library_object(value) and not fingerprints.is_frame(value)


def is_scalar(value: object) -> bool:
    return type(value) in SCALARS or isinstance(value, np.number | np.bool_ | np.str_)


def memory_of(value: object) -> object:
    """Equal for two tensors that are one view of the same values. None for anything else."""
    if type(value) not in (torch.Tensor, nn.Parameter):
        return None
    assert isinstance(value, torch.Tensor)
    if value.layout != torch.strided or value.is_nested or not value.numel():
        return None
    return value.device, value.data_ptr(), value.dtype, value.shape, value.stride()


def attributes(value: object, *, hooks: bool = False) -> dict[str, Any]:
    """What an object, a class, a module or a closure's cell holds by name. No property is evaluated."""
    if isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # an empty one
            return {"cell_contents": value.cell_contents}
        return {}
    found = {}
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(value)
    with contextlib.suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    left_out: frozenset[str] = frozenset()
    if isinstance(value, Optimizer):
        left_out = _OPTIMIZER_MARKS
    elif isinstance(value, nn.Module) and not hooks:
        left_out = _HOOKS
    return {name: item for name, item in found.items() if name not in left_out and not _is_special(name)}


def hooks_of(value: object) -> list[Any]:
    """Those on a module or a tensor that steptrain has not put there."""
    tables: list[Any] = []
    if isinstance(value, nn.Module):
        tables = [vars(value).get(name) for name in sorted(_HOOKS)]
    elif isinstance(value, torch.Tensor):
        tables = [value._backward_hooks, value._post_accumulate_grad_hooks]
    hooks = [hook for table in tables if isinstance(table, dict) for hook in table.values() if callable(hook)]
    return [hook for hook in hooks if not (getattr(hook, "__module__", None) or "").startswith("steptrain.")]


def set_attribute(value: object, name: str, item: object) -> None:
    """Past any __setattr__ of the object's own, as `attributes` read it."""
    (type.__setattr__ if isinstance(value, type) else object.__setattr__)(value, name, item)


def delete_attribute(value: object, name: str) -> None:
    with contextlib.suppress(AttributeError):
        (type.__delattr__ if isinstance(value, type) else object.__delattr__)(value, name)


def _is_special(name: object) -> bool:
    """Python's own names, and those that torch.compile adds to a module's globals."""
    return not isinstance(name, str) or name.startswith("__") or name == "_recipe_context"


def _is_library_object(value: object) -> bool:
    package = type(value).__module__.partition(".")[0]
    is_library = package not in sys.stdlib_module_names and package != "steptrain"
    return is_library and not issubclass(type(value), type | types.ModuleType)


def _is_plain(value: object, depth: int = _MAX_LIBRARY_DEPTH) -> bool:
    """True if it holds nothing but numbers, text and arrays, as a scaler or a Sobol sequence does."""
    if is_scalar(value) or isinstance(value, torch.Tensor | np.ndarray):
        return True
    if type(value) in (list, tuple, dict):
        items: Any = value.values() if isinstance(value, dict) else value
    elif _is_library_object(value) and type(value).__dictoffset__:
        items = attributes(value).values()
    else:
        return False
    return depth > 0 and len(items) <= MAX_ITEMS and all(_is_plain(item, depth - 1) for item in items)


def _is_shared(value: object) -> bool:
    return isinstance(value, nn.Module | Optimizer | type | types.ModuleType)


def _is_opaque(value: object) -> bool:
    # By type, since isinstance would ask a proxy for its __class__, and so run its code.
    return issubclass(type(value), _OPAQUE) or is_global(value)
