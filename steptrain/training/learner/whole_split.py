"""Metrics that are no mean over batches: joining what a recipe collects, and the states of torchmetrics objects."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from steptrain.errors import InputError


def checked(collected: Any, samples: int) -> dict[str, Any]:
    """One batch's part, as copies on the CPU."""
    if not isinstance(collected, Mapping):
        raise InputError(f"the recipe's collect must return a dict, not a {type(collected).__name__}")
    part: dict[str, Any] = {}
    for name, values in collected.items():
        if isinstance(values, np.ndarray):
            values = torch.from_numpy(values.copy()) if values.dtype.kind in "biuf" else values.tolist()
        is_tensor = isinstance(values, torch.Tensor) and values.ndim > 0
        if not (is_tensor or isinstance(values, list | tuple)) or len(values) != samples:
            shown = f"shape {list(values.shape)}" if torch.is_tensor(values) else f"a {type(values).__name__}"
            raise InputError(
                f"the recipe's collect must give a tensor or list with an entry for each of the batch's {samples} "
                f"samples, and {name} is {shown}"
            )
        part[str(name)] = on_cpu(values if is_tensor else list(values))
    return part


def joined(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Tensors that differ in shape from batch to batch, as padded ones do, become a list with one for each sample."""
    whole: dict[str, Any] = {}
    for name in parts[0] if parts else ():
        if any(name not in part for part in parts):
            raise InputError(f"the recipe's collect must give {name} for every batch, or for none")
        pieces = [part[name] for part in parts]
        are_alike = all(torch.is_tensor(piece) for piece in pieces) and len({piece.shape[1:] for piece in pieces}) == 1
        whole[name] = torch.cat(pieces) if are_alike else [entry for piece in pieces for entry in piece]
    return whole


def on_cpu(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        is_half = value.dtype in (torch.float16, torch.bfloat16)  # which NumPy and scikit-learn do not all take
        return value.detach().to("cpu", torch.float32 if is_half else value.dtype, copy=True)
    if isinstance(value, dict):
        return {key: on_cpu(item) for key, item in value.items()}
    return type(value)(map(on_cpu, value)) if type(value) in (list, tuple) else value


def is_torchmetric(value: Any) -> bool:
    return isinstance(value, torch.nn.Module) and hasattr(value, "compute") and hasattr(value, "reset")


def take_state(metric: Any) -> dict[str, Any]:
    """What the metric has seen since it was reset, by the name of each of its parts."""
    return {path: on_cpu(dict(part.metric_state)) for path, part in _parts(metric)}


def compute(metric: Any, states: list[dict[str, Any]]) -> Any:
    """Join the batches' states as torchmetrics joins those of several processes, and compute from them."""
    metric.reset()
    kept = {}
    for path, part in _parts(metric):
        for name, reduction in part._reductions.items():
            pieces = [state[path][name] for state in states]
            if isinstance(pieces[0], list):
                value: Any = [_to(item, part.device) for piece in pieces for item in piece]
            else:
                stacked = torch.stack(pieces).to(part.device)
                value = reduction(stacked) if reduction else stacked
            setattr(part, name, value)
        # All workers' states are here already, so it must not ask for them.
        kept[part], part.distributed_available_fn, part._update_count = part.distributed_available_fn, bool, len(states)
    try:
        return metric.compute()
    finally:
        for part, available in kept.items():
            part.distributed_available_fn = available
        metric.reset()


def numbers(values: Any, hook: str, prefix: str = "") -> dict[str, float]:
    """Flatten a dict of metrics, which may hold further dicts."""
    if isinstance(values, Mapping):
        nested = (numbers(value, hook, f"{prefix}_{name}" if prefix else str(name)) for name, value in values.items())
        return {name: value for each in nested for name, value in each.items()}
    if not prefix:
        raise InputError(f"the recipe's {hook} must return a dict of numbers by name, not a {type(values).__name__}")
    try:
        return {prefix[:100]: float(f"{float(values):.12g}")}
    except (TypeError, ValueError, RuntimeError):
        shown = f"shape {list(values.shape)}" if hasattr(values, "shape") else f"a {type(values).__name__}"
        raise InputError(f"the recipe's {hook} must give one number for {prefix}, not {shown}") from None


def _parts(metric: Any) -> Iterator[tuple[str, Any]]:
    return (
        (path, part)
        for path, part in metric.named_modules()
        if hasattr(part, "metric_state") and hasattr(part, "_reductions")
    )


def _to(item: Any, device: torch.device) -> Any:
    return item.to(device) if isinstance(item, torch.Tensor) else item
