"""Saving and restoring the state that users' code keeps where no state_dict sees it."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from steptrain.runs.logs import Level
from steptrain.training import fingerprints
from steptrain.training.loose import changes
from steptrain.training.loose.changes import Baseline
from steptrain.training.loose.generators import GENERATORS, Generators, is_global
from steptrain.training.loose.graph import COLLECTIONS, MAX_ITEMS, Graph, Node, attributes
from steptrain.training.loose.values import Packer, Unpacker, UnsavableError
from steptrain.training.speed import uncompiled

# An object's changes may take this much, and as much again as a copy of every module with Adam's two moments.
_SPARE_BYTES = 64 * 2**20
_MODULE_COPIES = 3
# Tensors outside modules are hashed up to this total. They are mostly data, and each checkpoint reads them all.
_HASHED_BYTES = 256 * 2**20
_MAX_LISTED = 12
_MAX_MENTIONED = 50
# What these roots reach first is needed only for training, and stays out of the model state.
_TRAINING_ROOTS = ("optimizers[", "schedulers[", "datasets[")


@dataclass
class Captured:
    """The changes at one moment. They refer to live tensors, so encode them before training continues."""

    for_model: Any = None
    for_training: Any = None
    names: list[str] = field(default_factory=list)
    """What is saved, for the log."""
    unsaved: list[str] = field(default_factory=list)
    """A sentence for each change that cannot be saved."""
    losses: list[str] = field(default_factory=list)
    """Those of them that are likely to matter."""
    changed_ids: set[int] = field(default_factory=set)


class LooseState:
    """Call `reach` once the model is built, and again with the optimizers. Then `mark_built`, `restore`, `capture`."""

    def __init__(self, is_own: Callable[[str], bool], device: torch.device) -> None:
        self.generators = Generators()
        self.last_capture = Captured()
        self._graph, self._device = Graph(is_own), device
        self._roots: dict[str, object] = {}
        self._elsewhere: list[object] = []
        self._ignored: dict[int, frozenset[str]] = {}
        self._baselines: dict[Node, Baseline] = {}
        self._room_bytes = _SPARE_BYTES

    def reach(self, roots: Mapping[str, object]) -> None:
        """Paths that an earlier call gave are kept, so they are the same in an evaluation, which makes no second."""
        self._roots |= roots
        self._graph.walk(self._roots, self._elsewhere)

    def leave_model(self, model: nn.Module) -> None:
        """Its parameters and buffers are saved elsewhere, and the loop sets its mode."""
        for part in model.modules():
            self._elsewhere += [part._parameters, part._buffers, *part.buffers(recurse=False)]
            self._ignored[id(part)] = frozenset({"training"})
        for parameter in filter(lambda each: not nn.parameter.is_lazy(each), model.parameters()):
            self._ignored[id(parameter)] = frozenset({"values", "requires_grad"})

    def leave_optimizers(self, optimizers: list[Optimizer], schedulers: list[Any]) -> None:
        """Their state_dict is saved elsewhere, and their gradients are zeroed before each batch."""
        for optimizer in optimizers:
            self._elsewhere += [optimizer.param_groups, *optimizer.param_groups, optimizer.defaults]
            if uncompiled.original_class(optimizer).state_dict is Optimizer.state_dict:
                self._elsewhere.append(optimizer.state)
            for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
                self._ignored[id(parameter)] = self._ignored.get(id(parameter), frozenset()) | {"grad"}
        self._elsewhere += [part for scheduler in schedulers for part in _with_inner_schedulers(scheduler)]

    def adopt_generators(self) -> None:
        """From now on, those that have been reached are seeded for each batch."""
        reached = {node.path: node.value for node in self._graph.nodes.values() if isinstance(node.value, GENERATORS)}
        self.generators = Generators({path: each for path, each in reached.items() if not is_global(each)})

    def mark_built(self, is_wanted: Callable[[str], bool] = bool) -> None:
        """Changes count from here, for the paths that are wanted."""
        nodes = list(self._graph.nodes.values())
        modules = [node.value for node in nodes if isinstance(node.value, nn.Module)]
        weights = {id(each): each for part in modules for each in (*part._parameters.values(), *part._buffers.values())}
        self._room_bytes += _MODULE_COPIES * sum(map(_size_bytes, weights.values()))
        spare_bytes = _HASHED_BYTES
        for node in nodes:
            value, ignored = node.value, self._ignored.get(id(node.value), frozenset())
            is_weight = id(value) in weights and "values" in ignored
            if (node.tracked or is_weight) and node.path not in self.generators.seeded and is_wanted(node.path):
                cost_bytes = 0 if id(value) in weights else _size_bytes(value)
                hashed = cost_bytes <= min(spare_bytes, self._room_bytes)
                spare_bytes -= cost_bytes if hashed else 0
                protocol = self._graph.has_own_protocol(value)
                self._baselines[node] = Baseline(value, ignored, protocol=protocol, hashed=hashed)

    def capture(self) -> Captured:
        captured = Captured()
        packers = {part: Packer(self._graph) for part in ("for_model", "for_training")}
        saved: dict[str, dict[str, Any]] = {part: {} for part in packers}
        for node, baseline in self._baselines.items():
            part = "for_training" if node.root.startswith(_TRAINING_ROOTS) else "for_model"
            packer, size = packers[part], len(packers[part].table)
            packer.room_bytes = self._room_bytes
            try:
                change = baseline.change(packer)
            except (UnsavableError, RecursionError) as error:
                # All of an object's changes or none: a flag that says "opened" must not outlive the file.
                packer.take_back(size)
                _note_unsaved(captured, node, error if isinstance(error, UnsavableError) else UnsavableError("a chain"))
                continue
            if change:
                saved[part][node.path] = type(node.value).__name__, change
                captured.changed_ids.add(id(node.value))
                captured.names += [self._shown(node, name) for name in changes.changed_names(change)]
        for part, packer in packers.items():
            setattr(captured, part, {"changes": saved[part], "table": packer.table} if saved[part] else None)
        captured.names = list(dict.fromkeys(captured.names))
        self.last_capture = dataclasses.replace(captured, for_model=None, for_training=None)
        return captured

    def restore(self, saved: Any) -> None:
        """Apply one part of a capture. What has not been built here, or is now of another class, is skipped."""
        if saved is None:
            return
        unpacker = Unpacker(self._graph, saved["table"], self._device)
        for path, (kind, change) in saved["changes"].items():
            node = self._graph.by_path.get(path)
            if node is not None and type(node.value).__name__ == kind:
                changes.apply(node.value, change, unpacker, self._device)

    def report(self, only_new: Callable[[list[str]], list[str]] = list) -> Iterator[tuple[Level, str]]:
        """Sentences for the run's log, about the last capture."""
        captured = self.last_capture
        seeded, saved = (list(names)[:_MAX_MENTIONED] for names in (self.generators.seeded, captured.names))
        new = set(only_new([*seeded, *saved, *captured.unsaved[:_MAX_LISTED]]))
        if names := [name for name in seeded if name in new]:
            yield "info", f"These generators are seeded for each batch: {_listed(names)}."
        if names := [name for name in saved if name in new]:
            yield "info", f"Checkpoints also hold what training has changed in: {_listed(names)}."
        for sentence in filter(new.__contains__, captured.unsaved):
            if sentence in captured.losses:
                yield "warning", f"{sentence}. If training depends on it, save it in the recipe's state_dict."
            else:
                yield "info", f"{sentence}."

    def iterators(self) -> dict[str, str]:
        """How far each iterator has got, by path. None of them can be saved, so a witness compares this."""
        found = {}
        for node in self._baselines:
            value = node.value
            held = {f".{name}": item for name, item in attributes(value).items()}
            if isinstance(value, (dict, tuple, *COLLECTIONS)) and len(value) <= MAX_ITEMS:
                pairs = value.items() if isinstance(value, dict) else enumerate(value)
                held |= {f"[{key!r}]": item for key, item in pairs if type(key) in (str, int)}
            for name, item in held.items():
                if self._graph.is_foreign_iterator(item):
                    found[f"{node.path}{name}"] = fingerprints.of_iterator(item)
        return found

    @contextlib.contextmanager
    def keeping_links(self) -> Iterator[None]:
        """Wrap the loading of optimizers in this.

        Torch gives an optimizer a new `state` and new `param_groups`, which parts it from any optimizer that shared
        them, and from the objects that paths name. So the new contents are moved into the old objects.
        """
        optimizers = [node.value for node in self._graph.nodes.values() if isinstance(node.value, Optimizer)]
        built = [(vars(each), name, vars(each).get(name)) for each in optimizers for name in ("state", "param_groups")]
        yield
        for holder, name, old in built:
            if old is None or (new := holder[name]) is old:
                continue
            if isinstance(old, list):
                for old_group, new_group in zip(old, new, strict=False):
                    _replace_contents(old_group, new_group)
                old += new[len(old) :]
            else:
                _replace_contents(old, new)
            holder[name] = old

    def _shown(self, node: Node, suffix: str) -> str:
        """The attribute that a user would know the change by: a whole module, and not each of its tensors."""
        path = f"{node.children_prefix or node.path}{suffix}".replace(".cell_contents", "")
        inside = path.removeprefix(node.root)
        if node.root == "model":
            return path
        first = re.match(r"(\.<\w+>)*\.?[^.\[]*", inside)
        return f"{node.root}{first[0] if first else ''}"


def _listed(names: Collection[str]) -> str:
    more = ", and more" if len(names) > _MAX_LISTED else ""
    return ", ".join(list(names)[:_MAX_LISTED]).replace(".cell_contents", "") + more


def _note_unsaved(captured: Captured, node: Node, error: UnsavableError) -> None:
    sentence = f"{node.path}{error.place} holds {error}, which no checkpoint can keep"
    if error.others:
        sentence += f", so the other changes to {node.path} are not kept either"
    captured.unsaved.append(sentence)
    captured.changed_ids.add(id(node.value))
    if error.matters and not node.root.startswith("datasets["):  # where it is usually a cache or an open file
        captured.losses.append(sentence)


def _with_inner_schedulers(scheduler: object) -> Iterator[object]:
    """A scheduler's state_dict holds that of the ones it chains or wraps."""
    yield scheduler
    for value in attributes(scheduler).values():
        for item in value if isinstance(value, list | tuple) else [value]:
            if hasattr(item, "step") and hasattr(item, "state_dict") and not isinstance(item, Optimizer | nn.Module):
                yield from _with_inner_schedulers(item)


def _replace_contents(old: dict[Any, Any], new: dict[Any, Any]) -> None:
    if old is not new:
        old.clear()
        old.update(new)


def _size_bytes(value: object) -> int:
    if isinstance(value, torch.Tensor):
        return value.nbytes if value.layout == torch.strided and not nn.parameter.is_lazy(value) else 0
    return value.nbytes if isinstance(value, np.ndarray) else 0
