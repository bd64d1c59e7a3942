"""Saving and restoring the state that users' code keeps where no state_dict sees it."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from steptrain.runs.logs import Level
from steptrain.training import codec, fingerprints
from steptrain.training.loose import changes
from steptrain.training.loose.buffers import Buffers
from steptrain.training.loose.changes import Baseline, Change
from steptrain.training.loose.generators import GENERATORS, Generators
from steptrain.training.loose.graph import COLLECTIONS, MAX_ITEMS, Graph, Node, attributes
from steptrain.training.loose.values import HookError, Packer, Unpacker, UnsavableError
from steptrain.training.speed import uncompiled

# An object's changes may take this much, and as much again as a copy of every module with Adam's two moments.
_SPARE_BYTES = 64 * 2**20
_MODULE_COPIES = 3
_REMEDY = "If that affects training, make it while the recipe is built, or save what is lost in state_dict."
_MAX_LISTED = 12
_MAX_MENTIONED = 50
# What these roots reach first is needed only for training, and stays out of the model state.
_TRAINING_ROOTS = ("optimizers[", "schedulers[", "datasets[")
_STREAM_ROOT = "datasets['train']"
_NOTHING: dict[str, Any] = {"changes": {}, "table": [], "modules": []}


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
    has_changed_data: bool = False
    """A data set has changes that the model state lacks, and so an evaluation from it."""


class LooseState:
    """Call `reach` once the model is built, and then `reach_training`, `mark_built`, `restore`, `capture`."""

    def __init__(self, own_modules: set[str], device: torch.device, generators: Generators, *, seeding: bool) -> None:
        self.generators, self.last_capture = generators, Captured()
        self._own_modules, self._device, self._seeding = own_modules, device, seeding
        self._graph = Graph(own_modules.__contains__)
        self._roots: dict[str, object] = {}
        self._late_modules: list[str] = []
        self._elsewhere: list[object] = []
        self._ignored: dict[int, frozenset[str]] = {}
        self._optimizers: list[Optimizer] = []
        self._is_wanted: Callable[[str], bool] | None = None
        self._baselines: dict[Node, dict[Node, Baseline]] = {}
        """By the object whose state they are part of."""
        self._data_ids: set[int] = set()
        self._weight_ids: set[int] = set()
        self._room_bytes = _SPARE_BYTES
        self._buffers: Buffers | None = None
        self._stream_start: bytes | None = None
        self._lost: list[str] = []
        self._layer_tables: set[int] = set()

    def reach(self, roots: Mapping[str, object]) -> None:
        """Paths that an earlier call gave are kept, so they are the same in an evaluation, which makes no second."""
        self._roots |= roots
        self._graph.walk(self._roots, self._elsewhere, again=True)
        self._adopt_generators()

    def reach_module(self, root: str, module: ModuleType) -> None:
        """Call it as soon as one of the user's modules has been imported, if that is after the first `reach`."""
        self._own_modules.add(module.__name__)
        self._late_modules.append(module.__name__)
        self._roots[root], known = module, len(self._graph.nodes)
        self._graph.walk({root: module}, self._elsewhere, again=False)
        self._adopt_generators()
        if self._is_wanted is not None:
            self._note_baselines(list(self._graph.nodes.values())[known:], self._is_wanted)

    def leave_model(self, model: nn.Module) -> None:
        """Its parameters and buffers are saved elsewhere, and the loop sets its mode."""
        self._buffers = Buffers(model) if self._seeding else None
        for part in model.modules():
            self._elsewhere += [part._parameters, part._buffers, *part.buffers(recurse=False)]
            self._elsewhere.append(getattr(part, "_non_persistent_buffers_set", None))
            self._layer_tables.add(id(part._modules))
            self._ignored[id(part)] = frozenset({"training"})
        for parameter in filter(lambda each: not nn.parameter.is_lazy(each), model.parameters()):
            self._ignored[id(parameter)] = frozenset({"values", "requires_grad"})

    def reach_training(self, optimizers: list[Optimizer], schedulers: list[Any], sampler: object) -> None:
        """The state_dict of the first two is saved elsewhere, and their gradients are zeroed before each batch."""
        self._optimizers = optimizers
        for optimizer in optimizers:
            self._elsewhere += [optimizer.param_groups, *optimizer.param_groups, optimizer.defaults]
            if uncompiled.original_class(optimizer).state_dict is Optimizer.state_dict:
                self._elsewhere.append(optimizer.state)
        self._elsewhere += [part for scheduler in schedulers for part in with_inner_schedulers(scheduler)]
        roots: dict[str, object] = {f"optimizers[{place}]": each for place, each in enumerate(optimizers)}
        if sampler is not None:
            roots["datasets['sampler']"] = sampler
        self.reach(roots | {f"schedulers[{place}]": each for place, each in enumerate(schedulers)})

    def mark_built(self, is_wanted: Callable[[str], bool] = bool) -> None:
        """Changes count from here, for the paths that are wanted."""
        nodes = list(self._graph.nodes.values())
        modules = [node.value for node in nodes if isinstance(node.value, nn.Module) and node.tracked]
        weights = {id(each): each for part in modules for each in (*part._parameters.values(), *part._buffers.values())}
        self._room_bytes += _MODULE_COPIES * sum(map(_size_bytes, weights.values()))
        datasets = [value for root, value in self._roots.items() if root.startswith("datasets[")]
        self._data_ids, self._weight_ids, self._is_wanted = self._graph.reached_from(datasets), set(weights), is_wanted
        self._note_baselines(nodes, is_wanted)

    def capture(self) -> Captured:
        is_held = self._stream_start is not None
        captured = self._capture(lambda owner: not (is_held and owner.root == _STREAM_ROOT))
        captured.has_changed_data |= is_held
        self.last_capture = dataclasses.replace(captured, for_model=None, for_training=None)
        if self._buffers is not None and (forms := self._buffers.changes()):
            captured.for_model = (captured.for_model or _NOTHING) | {"buffers": forms}
        if unsaved := list(dict.fromkeys([*captured.unsaved, *self._lost])):  # what a resume lost is still missing
            captured.for_model = (captured.for_model or _NOTHING) | {"unsaved": unsaved[:_MAX_MENTIONED]}
        if is_held:
            captured.for_training = (captured.for_training or _NOTHING) | {"stream_start": self._stream_start}
        return captured

    @contextlib.contextmanager
    def beginning_a_pass(self) -> Iterator[None]:
        """Wrap the first read of a stream that resumes by being read again from its start.

        If reading changes the stream, as a shuffle in place does, captures hold it as it was before, until `end_pass`.
        """

        def stream_state() -> bytes:
            return codec.encode(self._capture(lambda owner: owner.root == _STREAM_ROOT).for_training or _NOTHING)

        before = stream_state()
        yield
        self._stream_start = before if stream_state() != before else None

    def end_pass(self) -> None:
        self._stream_start = None

    def _capture(self, is_wanted: Callable[[Node], bool]) -> Captured:
        """An object's changes are saved all or not at all, so that a flag cannot outlive the file it stands for."""
        self._ignore_gradients()
        captured, is_whole = Captured(), True
        packers = {part: Packer(self._graph) for part in ("for_model", "for_training")}
        saved: dict[str, dict[str, Any]] = {part: {} for part in packers}
        for owner, baselines in self._baselines.items():
            if not is_wanted(owner):
                continue
            part = "for_training" if owner.root.startswith(_TRAINING_ROOTS) else "for_model"
            size = len(packers[part].table)
            found, fault = self._changes_in(baselines, packers[part])
            captured.changed_ids.update(id(node.value) for node in found)
            captured.has_changed_data |= bool(found) and owner.root.startswith("datasets[")
            if fault is None:
                for node, change in found.items():
                    saved[part][node.path] = type(node.value).__name__, id(node.value) in self._data_ids, change
                    captured.names += [self._shown(node, name) for name in changes.changed_names(change)]
            else:
                packers[part].take_back(size)
                is_whole &= not isinstance(fault[1], HookError)  # what guards a hook may be anywhere
                has_others = len(found) > 1 or baselines[fault[0]].count_changes() > 1
                self._note_unsaved(captured, *fault, owner.path if has_others else None)
        captured.names = list(dict.fromkeys(captured.names)) if is_whole else []
        for part, packer in packers.items():
            modules = self._late_modules if part == "for_model" else []
            if is_whole and (saved[part] or modules):
                setattr(captured, part, {"changes": saved[part], "table": packer.table, "modules": list(modules)})
        return captured

    def restore(self, saved: Any, *, with_data: bool = True, load: Callable[[], None] = lambda: None) -> list[str]:
        """Apply one part of a capture, and return the names of what it held.

        What has not been built here, or is now of another class, is skipped. `load` loads the weights. It is called
        once the model has the saved layers and buffers, and before the rest, since a load_state_dict of the user's may
        add to what it finds.
        """
        unpacker, names, found = Unpacker(self._graph, saved["table"] if saved else [], self._device), [], []
        for path, (kind, is_data, change) in saved["changes"].items() if saved else ():
            node = self._graph.by_path.get(path)
            if node is not None and type(node.value).__name__ == kind and (with_data or not is_data):
                found.append((node, change))
        for node, change in found:
            if id(node.value) in self._layer_tables:
                changes.apply(node.value, change, unpacker, self._device)
        if saved and self._buffers is not None:
            self._buffers.apply(saved.get("buffers", {}), self._device)
        load()
        self._lost += saved.get("unsaved", []) if saved else []
        if saved and "stream_start" in saved:
            self._stream_start = saved["stream_start"] if with_data else codec.encode(_NOTHING)
            self.restore(codec.decode(self._stream_start))
        for node, change in found:
            changes.apply(node.value, change, unpacker, self._device)
            names += [self._shown(node, name) for name in changes.changed_names(change, numbers=False)]
        return list(dict.fromkeys(names))

    def report(self, only_new: Callable[[list[str]], list[str]] = list) -> Iterator[tuple[Level, str]]:
        """Sentences for the run's log, about the last capture."""
        captured = self.last_capture
        seeded, saved = (list(names)[:_MAX_MENTIONED] for names in (self.generators.seeded, captured.names))
        new = set(only_new([*seeded, *saved, *captured.unsaved[:_MAX_LISTED]]))
        if names := [name for name in seeded if name in new]:
            yield "info", f"These generators are seeded for each batch: {list_names(names)}."
        if names := [name for name in saved if name in new]:
            yield "info", f"Checkpoints also hold what training has changed in: {list_names(names)}."
        for sentence in filter(new.__contains__, captured.unsaved):
            if sentence in captured.losses:
                yield "warning", f"{sentence}. {_REMEDY}"
            else:
                yield "info", f"{sentence}."

    def explain(self, error: Exception) -> None:
        """Add a note to an error about an attribute that the restored checkpoint could not keep."""
        name = error.name if isinstance(error, AttributeError) else None
        for sentence in self._lost if name else ():
            if f".{name} holds " in sentence:
                error.add_note(f"Before this resume, {sentence}. Make it while the recipe is built.")

    def iterators(self) -> dict[str, str]:
        """How far each iterator has got, by path. None of them can be saved, so a witness compares this."""
        found = {}
        for node in (node for baselines in self._baselines.values() for node in baselines):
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

    def _adopt_generators(self) -> None:
        if self._seeding:
            nodes = self._graph.nodes.values()
            self.generators.adopt({node.path: node.value for node in nodes if isinstance(node.value, GENERATORS)})

    def _note_baselines(self, nodes: list[Node], is_wanted: Callable[[str], bool]) -> None:
        for node in nodes:
            value, ignored = node.value, self._ignored.get(id(node.value), frozenset())
            if (
                (node.tracked or "values" in ignored)
                and node.path not in self.generators.seeded
                and is_wanted(node.path)
            ):
                protocol, only_numbers = self._graph.has_own_protocol(value), not self._seeding and node.path == "self"
                with contextlib.suppress(Exception):  # an object that cannot be read is opaque, and fails no run
                    baseline = Baseline(value, ignored, protocol=protocol, only_numbers=only_numbers)
                    self._baselines.setdefault(node.owner or node, {})[node] = baseline

    def _ignore_gradients(self) -> None:
        """Those of the parameters that the optimizers have by now, since training may add a group."""
        zeroed = {id(each) for one in self._optimizers for group in one.param_groups for each in group["params"]}
        for baselines in self._baselines.values():
            for node, baseline in baselines.items():
                if id(node.value) in zeroed:
                    baseline.ignore("grad")

    def _changes_in(
        self, baselines: dict[Node, Baseline], packer: Packer
    ) -> tuple[dict[Node, Change], tuple[Node, UnsavableError] | None]:
        """The parts of one object that have changed, and the first of them that cannot be saved."""
        found, fault = dict[Node, Change](), None
        for node in sorted(baselines, key=self._is_bulk):
            if self._is_bulk(node) and not found:
                break
            packer.room_bytes = self._room_bytes
            try:
                if change := baselines[node].change(packer):
                    found[node] = change
            except Exception as error:
                known = error if isinstance(error, UnsavableError) else UnsavableError("something unreadable")
                found[node], fault = {}, (node, known) if fault is None or isinstance(known, HookError) else fault
        return found, fault

    def _is_bulk(self, node: Node) -> bool:
        """Such a tensor is too large to save, and mostly data. It is read again only if its owner has other changes."""
        return id(node.value) not in self._weight_ids and _size_bytes(node.value) > self._room_bytes

    def _note_unsaved(self, captured: Captured, node: Node, error: UnsavableError, dropped: str | None) -> None:
        sentence = f"{node.path}{error.place} holds {error}, which no checkpoint can keep"
        if isinstance(error, HookError):
            sentence += ", so no loose state is kept"
        elif dropped:
            sentence += f", so the other changes to {dropped} are not kept either"
        captured.unsaved.append(sentence)
        if (dropped or error.matters) and id(node.value) not in self._data_ids:  # there it is usually a cache
            captured.losses.append(sentence)

    def _shown(self, node: Node, suffix: str) -> str:
        """The attribute that a user would know the change by: a whole module, and not each of its tensors."""
        path = f"{node.children_prefix or node.path}{suffix}".replace(".cell_contents", "")
        inside = path.removeprefix(node.root)
        if node.root == "model":
            return path
        first = re.match(r"(\.<\w+>)*\.?[^.\[]*", inside)
        return f"{node.root}{first[0] if first else ''}"


def list_names(names: Collection[str]) -> str:
    more = ", and more" if len(names) > _MAX_LISTED else ""
    return ", ".join(list(names)[:_MAX_LISTED]).replace(".cell_contents", "") + more


def is_scheduler(value: object) -> bool:
    return hasattr(value, "step") and hasattr(value, "state_dict") and not isinstance(value, Optimizer | nn.Module)


def with_inner_schedulers(scheduler: object) -> Iterator[object]:
    """A scheduler's state_dict holds that of the ones it chains or wraps."""
    yield scheduler
    for value in attributes(scheduler).values():
        for item in value if isinstance(value, list | tuple) else [value]:
            if is_scheduler(item):
                yield from with_inner_schedulers(item)


def _replace_contents(old: dict[Any, Any], new: dict[Any, Any]) -> None:
    if old is not new:
        old.clear()
        old.update(new)


def _size_bytes(value: object) -> int:
    if isinstance(value, torch.Tensor):
        return value.nbytes if value.layout == torch.strided and not nn.parameter.is_lazy(value) else 0
    return value.nbytes if isinstance(value, np.ndarray) else 0
