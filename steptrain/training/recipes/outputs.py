"""Finding the class scores in what a model returns."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn


@contextlib.contextmanager
def outputs_of(model: nn.Module) -> Iterator[list[Any]]:
    """Collect what the model returns, so that scoring needs no second forward pass."""
    outputs: list[Any] = []
    if isinstance(model, torch.jit.ScriptModule):  # which takes no hooks
        yield outputs
        return
    with model.register_forward_hook(lambda _model, _inputs, output: outputs.append(output)):
        yield outputs


def logits_of(output: Any, *, is_classifier: bool) -> Any:
    """The output itself, or its `logits`.

    Of a model that is known to classify, they may also be the first of a tuple, and one logit stands for two classes.
    """
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    elif hasattr(output, "logits"):
        output = output.logits
    elif is_classifier and isinstance(output, tuple | list) and output:
        output = output[0]
    if is_classifier and isinstance(output, torch.Tensor) and output.ndim in (1, 2) and output.numel() == len(output):
        positive = output.reshape(-1, 1)
        return torch.cat([torch.zeros_like(positive), positive], 1)  # whose softmax is the logit's sigmoid
    return output


def are_class_labels(labels: Any) -> bool:
    return isinstance(labels, torch.Tensor) and labels.ndim == 1 and labels.dtype == torch.int64


def classification(batch: Any, outputs: list[Any], *, is_classifier: bool) -> tuple[torch.Tensor, torch.Tensor] | None:
    """(labels, scores), if the batch ends in one integer label per sample and the model scored classes."""
    if not (isinstance(batch, tuple | list) and len(batch) > 1 and len(outputs) == 1 and are_class_labels(batch[-1])):
        return None
    labels, scores = batch[-1], logits_of(outputs[0], is_classifier=is_classifier)
    fits = isinstance(scores, torch.Tensor) and scores.ndim == 2 and scores.shape[1] > 1 and len(scores) == len(labels)
    return (labels, scores) if fits else None


def are_probabilities(scores: torch.Tensor) -> bool:
    if scores.ndim < 2 or scores.shape[1] < 2:
        return False
    return bool((scores >= 0).all() and ((scores.float().sum(1) - 1).abs() < 0.01).all())


def ends_in_sigmoid(output: Any) -> bool:
    """Told from its graph, since logits too may all lie between 0 and 1."""
    step = getattr(output, "grad_fn", None)
    while step is not None and step.name().startswith(("Squeeze", "View", "Reshape", "Select")):
        step = step.next_functions[0][0]
    return step is not None and step.name().startswith("Sigmoid")
