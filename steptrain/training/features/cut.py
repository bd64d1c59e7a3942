"""Cutting a model into a frozen start, whose output depends only on the sample, and the rest.

The cut is read from a torch.fx graph, and then proved on a batch against the model's own forward pass.
"""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from steptrain.training import seeds

# Relative to the norm. Where the same kernels run, only a GPU's order of summing may differ.
_SAME_KERNELS = 1e-5
# Another batch size or mode may choose other kernels, on a GPU with TF32.
_OTHER_KERNELS = 1e-2
# Of each gradient, about this many values are compared, so that the proof holds no copies of them.
_SAMPLED = 4096


class NotKept(Exception):
    """Says why a run cannot keep its features."""


class CutModel(nn.Module):
    """Called with features, it runs the rest of the model. It shares the model's layers, and changes none."""

    def __init__(self, model: nn.Module, enter_train_mode: Callable[[], None]) -> None:
        super().__init__()
        self.model, self._enter_train_mode = model, enter_train_mode
        self.position = 0
        """The place in the graphs of the node that gives the features."""
        # Tracing fixes each use of `self.training`, so there is a graph for each mode.
        self._interpreters: dict[bool, fx.Interpreter] = {}
        self._nodes: dict[bool, list[fx.Node]] = {}
        for training in (True, False):
            self._set_mode(training)
            root = _Root(model)
            try:
                graph = _Tracer().trace(root)
            except Exception as error:
                raise NotKept(f"torch.fx cannot trace the model ({_brief(error)})") from error
            self._interpreters[training] = fx.Interpreter(root, garbage_collect_values=False, graph=graph)
            self._nodes[training] = list(graph.nodes)

    def forward(self, features: torch.Tensor) -> Any:
        return self._run(self.position, len(self._nodes[self.model.training]) - 1, features)

    def features(self, inputs: torch.Tensor) -> torch.Tensor:
        features: torch.Tensor = self._run(0, self.position, inputs)
        return features

    def frozen_tensors(self) -> list[torch.Tensor]:
        """The parameters and buffers that the features depend on."""
        return [tensor for node in self._nodes[False][: self.position + 1] for tensor in self._tensors_of(node)]

    def find(self, inputs: torch.Tensor) -> str:
        """Set `position` as late as it can be, and prove it. Returns a phrase that says where that is."""
        with _restoring_buffers(self.model), seeds.fixed():
            with _blaming_the_cut():
                place = self._choose(inputs)
            expected = {training: self._results(training, self.model.forward, inputs) for training in (True, False)}
            with _blaming_the_cut():
                self._prove(inputs, expected)
        return place

    def _choose(self, inputs: torch.Tensor) -> str:
        nodes = self._nodes[True]
        self.position, obstacle = self._probe(inputs)
        frozen = [
            [node for node in part if any(map(_is_frozen, self._tensors_of(node)))]
            for part in (nodes[: self.position + 1], nodes[self.position + 1 :])
        ]
        # Dropout among a classifier's dense layers leaves nearly all of the work before it.
        if obstacle and not (frozen[0] and all(isinstance(self._target(node), nn.Linear) for node in frozen[1])):
            raise NotKept(obstacle)
        if not frozen[0]:
            raise NotKept("the model does not begin with frozen layers that lead to a single tensor")
        place = f"up to {_name(frozen[0][-1])}"
        return f"{place} (not the later ones, since {obstacle})" if obstacle and frozen[1] else place

    def _probe(self, inputs: torch.Tensor) -> tuple[int, str | None]:
        """Run the graph as training would, up to the first node that trains or is not deterministic.

        Returns the last place before it where one tensor is all that later nodes need, and what is wrong with that
        node unless it trains.
        """
        self._set_mode(True)
        nodes, interpreter, position = self._nodes[True], self._interpreters[True], 0
        interpreter.env = values = {nodes[0]: inputs.clone()}
        for place, (node, twin) in enumerate(zip(nodes[1:-1], self._nodes[False][1:], strict=False), 1):
            if any(tensor.requires_grad for tensor in self._tensors_of(node)):
                break
            if node.format_node() != twin.format_node():
                return position, f"{_name(node)} works differently in training"
            if obstacle := self._run_watched(node, inputs.device):
                return position, obstacle
            done = set(nodes[: place + 1])
            for spent in [each for each in values if done.issuperset(each.users)]:
                del values[spent]
            value = values.get(node)
            if len(values) == 1 and isinstance(value, torch.Tensor) and value.shape[:1] == inputs.shape[:1]:
                position = place
        return position, None

    def _run_watched(self, node: fx.Node, device: torch.device) -> str | None:
        """Run one node. Returns why its output cannot be kept, if that is so."""
        interpreter, target, drawing = self._interpreters[True], self._target(node), list[str]()
        parts = dict(target.named_modules(prefix=_name(node))) if isinstance(target, nn.Module) else {}
        for name, part in parts.items():
            if isinstance(part, _NormBase) and _uses_the_batch(part):
                return f"the statistics of {name} depend on the batch"
        state, tensors = _random_state(device), self._tensors_of(node)
        versions = [tensor._version for tensor in tensors]

        def watch(name: str) -> Callable[..., None]:
            return lambda *_: drawing.append(name) if not drawing and _random_state(device) != state else None

        with torch.no_grad():
            interpreter.env[node] = interpreter.run_node(node)
            if _random_state(device) != state:
                state = _random_state(device)
                with contextlib.ExitStack() as hooks:  # once more, to name the innermost layer
                    for name, part in parts.items():
                        hooks.enter_context(part.register_forward_hook(watch(f"{name} ({type(part).__name__})")))
                    interpreter.run_node(node)
                return f"{drawing[0] if drawing else _name(node)} is random in training"
        if versions != [tensor._version for tensor in tensors]:
            return f"{_name(node)} changes its buffers in training"
        return None

    def _prove(self, inputs: torch.Tensor, expected: dict[bool, list[torch.Tensor]]) -> None:
        found = []

        def in_two_parts(inputs: torch.Tensor) -> Any:
            found.append(self.features(inputs).detach())  # so a trained layer before the cut would lose its gradient
            return self(found[-1].clone())

        for training, results in expected.items():
            pairs = zip(results, self._results(training, in_two_parts, inputs), strict=True)
            if not all(_is_close(*pair, _SAME_KERNELS) for pair in pairs):
                raise NotKept("the model gives other results when it is run in two parts")
        self._set_mode(False)
        with torch.no_grad():
            alone = self.features(inputs[-1:].clone())
        if not _is_close(found[0][-1:], alone, _OTHER_KERNELS):
            raise NotKept("the frozen layers' outputs depend on the training mode, or on the rest of the batch")

    def _results(
        self, training: bool, forward: Callable[[torch.Tensor], Any], inputs: torch.Tensor
    ) -> list[torch.Tensor]:
        """The output, and also a sample of the gradients, since a new head may be all zeros."""
        self._set_mode(training)
        seeds.reseed(0, "build")
        with _restoring_buffers(self.model), torch.enable_grad():
            output = forward(inputs.clone())
        if not (isinstance(output, torch.Tensor) and output.requires_grad):
            raise NotKept("the model does not return one tensor of scores")
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(output, trained, torch.randn_like(output), materialize_grads=True)
        return [output.detach(), torch.cat([each.flatten()[:: each.numel() // _SAMPLED + 1] for each in gradients])]

    def _run(self, first: int, last: int, value: Any) -> Any:
        """The value of node `last`, from that of node `first`."""
        nodes, interpreter = self._nodes[self.model.training], self._interpreters[self.model.training]
        interpreter.env = {nodes[first]: value}
        try:
            for node in nodes[first + 1 : last + 1]:
                value = interpreter.env[node] = interpreter.run_node(node)
        finally:
            interpreter.env = {}
        return value

    def _set_mode(self, training: bool) -> None:
        if training:
            self._enter_train_mode()
        else:
            self.model.eval()

    def _target(self, node: fx.Node) -> Any:
        """The layer that a node calls, or the tensor that it reads."""
        if node.op not in ("call_module", "get_attr"):
            return None
        return self._interpreters[node.graph is self._interpreters[True].graph].fetch_attr(str(node.target))

    def _tensors_of(self, node: fx.Node) -> list[torch.Tensor]:
        if isinstance(target := self._target(node), nn.Module):
            return [*target.parameters(), *target.buffers()]
        return [target] if isinstance(target, torch.Tensor) else []


class _Root(nn.Module):
    """Gives the model one argument, avoids its hooks, and takes the constants that tracing leaves behind."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: torch.Tensor) -> Any:
        return self.model.forward(inputs)


class _Tracer(fx.Tracer):
    """Looks only into layers that are partly frozen. The others run their own code, which need not be traceable."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        is_mixed = len({parameter.requires_grad for parameter in m.parameters()}) == 2
        is_plain = isinstance(m, _NormBase) or next(m.children(), None) is None
        return not is_mixed or is_plain or super().is_leaf_module(m, module_qualified_name)


@contextlib.contextmanager
def _blaming_the_cut() -> Iterator[None]:
    try:
        yield
    except (NotKept, MemoryError, torch.OutOfMemoryError):  # a lack of memory says nothing of the model
        raise
    except Exception as error:
        raise NotKept(f"the model cannot be run in two parts ({_brief(error)})") from error


@contextlib.contextmanager
def _restoring_buffers(model: nn.Module) -> Iterator[None]:
    saved = [(part, name, buffer) for part in model.modules() for name, buffer in part.named_buffers(recurse=False)]
    for part, name, buffer in saved:
        setattr(part, name, buffer.clone())
    try:
        yield
    finally:
        for part, name, buffer in saved:
            setattr(part, name, buffer)


def _is_frozen(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad


def _uses_the_batch(norm: _NormBase) -> bool:
    return norm.training if norm.running_mean is not None else isinstance(norm, _BatchNorm)


def _random_state(device: torch.device) -> object:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    _, words, *place = np.random.get_state()
    return [each.numpy().tobytes() for each in states], bytes(words), place, random.getstate()  # type: ignore[arg-type]


def _is_close(expected: torch.Tensor, found: torch.Tensor, tolerance: float) -> bool:
    if expected.shape != found.shape:
        return False
    return bool((expected.double() - found.double()).norm() <= tolerance * expected.double().norm())


def _name(node: fx.Node) -> str:
    return node.target.removeprefix("model.") if isinstance(node.target, str) else node.name


def _brief(error: Exception) -> str:
    return str(error).partition("\n")[0][:200] or type(error).__name__
