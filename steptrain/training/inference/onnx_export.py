"""Tracing a model into an ONNX graph that takes batches of any size."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from steptrain.errors import SteptrainError
from steptrain.training.inference.trained import Rebuilt, own_traceback
from steptrain.training.samples.base import CPU
from steptrain.training.samples.preprocessing import Preprocessing

# The tracer takes a size of 0 or 1 for a constant. This one is also unlike most sizes that are not the batch's.
_EXAMPLE_SAMPLES = 5
_MAX_REASON = 600

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Called(BaseException):
    """Ends the recipe's code at its call of the model, past any `except Exception` of its own."""


def convert(built: Rebuilt, preprocessing: Preprocessing | None) -> torch.onnx.ONNXProgram:
    with own_traceback("no example input could be made for ONNX"):
        args, kwargs = _example(built, preprocessing)
        with torch.no_grad():
            output = built.model(*args, **kwargs)
    inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    batch = torch.export.Dim("batch")
    for tensor in inputs:
        if _EXAMPLE_SAMPLES in tensor.shape:
            shapes[tensor] = {tensor.shape.index(_EXAMPLE_SAMPLES): batch}
    try:
        with _quietly():
            graph = torch.onnx.export(
                built.model,
                args,
                kwargs=kwargs,
                dynamo=True,
                dynamic_shapes=shapes.dynamic_shapes(built.model, args, kwargs),  # type: ignore[no-untyped-call]
                input_names=["input"] if len(inputs) == 1 else None,
                output_names=["output"] if isinstance(output, torch.Tensor) else None,
                verbose=False,
            )
    except Exception as error:
        cause = error.__cause__ or error  # the exporter's own message is a page of advice to its developers
        raise _refusal(f"{type(cause).__name__}: {str(cause).strip().splitlines()[0][:_MAX_REASON]}") from error
    assert graph is not None
    if len(shapes) and all(isinstance(size, int) for value in signature(graph)["inputs"] for size in value["shape"]):
        raise _refusal("its forward method depends on the size of the batch")
    return graph


def signature(graph: torch.onnx.ONNXProgram) -> dict[str, Any]:
    def describe(value: Any) -> dict[str, Any]:
        shape = [size if isinstance(size, int) else str(size) for size in value.shape or ()]
        return {"name": value.name, "dtype": value.dtype and value.dtype.numpy().name, "shape": shape}

    return {
        "inputs": [*map(describe, graph.model.graph.inputs)],
        "outputs": [*map(describe, graph.model.graph.outputs)],
    }


def _example(built: Rebuilt, preprocessing: Preprocessing | None) -> Arguments:
    """What the recipe passes to the model when it scores a batch."""
    batch: Any
    if preprocessing is None or built.has_own_inputs:
        samples = built.training_samples()
        batch = samples.fetch(torch.arange(_EXAMPLE_SAMPLES) % len(samples), CPU)
    else:
        batch = torch.zeros(_EXAMPLE_SAMPLES, *preprocessing.shape), torch.zeros(_EXAMPLE_SAMPLES, dtype=torch.int64)
    calls: list[Arguments] = []

    def intercept(_model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append((args, kwargs))
        raise _Called

    if not isinstance(built.model, torch.jit.ScriptModule):  # which takes no hooks
        hook = built.model.register_forward_pre_hook(intercept, with_kwargs=True, prepend=True)
        with hook, contextlib.suppress(_Called), torch.no_grad():
            built.recipe.metrics(built.model, batch)
    example: Arguments = calls[0] if calls else ((batch[0] if isinstance(batch, tuple | list) else batch,), {})
    # The tracer would take a tensor that is passed twice for one input.
    copied: Arguments = pytree.tree_map_only(torch.Tensor, torch.clone, example)
    return copied


def _refusal(reason: str) -> SteptrainError:
    return SteptrainError(f"the model cannot be exported to ONNX ({reason}). Export it as safetensors or pt")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter prints, logs and warns about its own workings, and on failure prints the graph so far."""
    disabled, sink = logging.root.manager.disable, io.StringIO()
    logging.disable()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(sink),
            contextlib.redirect_stderr(sink),
        ):
            yield
    finally:
        logging.disable(disabled)
