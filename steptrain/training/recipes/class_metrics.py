"""A classifier's metrics over a whole split, as scikit-learn defines them."""

from collections.abc import Mapping
from typing import Any

import torch


def of(collected: Mapping[str, Any]) -> dict[str, float]:
    """From `labels`, and `scores` or else `predictions`. Negative labels are left out. Empty if they are not there."""
    if (found := labels_and_scores(collected)) is not None:
        labels, scores = found
        predictions = scores.argmax(1)
    elif all(_is_whole(collected.get(name)) for name in ("labels", "predictions")):
        labels, predictions, scores = collected["labels"].long(), collected["predictions"].long(), None
    else:
        return {}
    counted = labels >= 0
    labels, predictions = labels[counted], predictions[counted]
    if len(labels) == 0:
        return {}
    classes = int(max(labels.max(), predictions.max())) + 1
    truths, guesses, hits = (
        each.bincount(minlength=classes).double() for each in (labels, predictions, labels[labels == predictions])
    )
    metrics = {
        "f1": float((2 * hits / (truths + guesses))[truths + guesses > 0].mean()),
        "balanced_accuracy": float((hits / truths)[truths > 0].mean()),
    }
    return metrics if scores is None else metrics | {"auc": _auc(labels, probabilities(scores[counted]))}


def accuracy(collected: Mapping[str, Any]) -> dict[str, float]:
    """Empty without `labels` and `scores`."""
    if (found := labels_and_scores(collected)) is None:
        return {}
    labels, scores = found
    return {"accuracy": float((scores.argmax(1) == labels)[labels >= 0].double().mean())}


def labels_and_scores(collected: Mapping[str, Any]) -> tuple[torch.Tensor, torch.Tensor] | None:
    """With a score for each class. One score for each sample is a logit or a probability of class 1."""
    labels, scores = collected.get("labels"), collected.get("scores", collected.get("logits"))
    if not (isinstance(labels, torch.Tensor) and isinstance(scores, torch.Tensor) and scores.is_floating_point()):
        return None
    if not _is_whole(labels) or len(labels) != len(scores) or scores.ndim > 2 or len(labels) == 0:
        return None
    if scores.numel() == len(scores):
        positive = scores.reshape(-1, 1)
        are_logits = "scores" not in collected or bool(((positive < 0) | (positive > 1)).any())
        scores = torch.cat([torch.zeros_like(positive) if are_logits else 1 - positive, positive], 1)
    return (labels.long(), scores) if labels.max() < scores.shape[1] else None


def probabilities(scores: torch.Tensor) -> torch.Tensor:
    scores = scores.double()
    are_already = bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-3).all())
    return scores if are_already else scores.softmax(1)


def _is_whole(values: Any) -> bool:
    return isinstance(values, torch.Tensor) and values.ndim == 1 and not values.is_floating_point()


def _auc(labels: torch.Tensor, probabilities: torch.Tensor) -> float:
    """Of class 1 if there are two, and otherwise the mean of each class against the rest. NaN with only one class."""
    areas = []
    for label in [1] if probabilities.shape[1] == 2 else labels.unique().tolist():  # type: ignore[no-untyped-call]
        own, others = probabilities[labels == label, label], probabilities[labels != label, label].sort().values
        # The share of pairs that are in the right order. A tie counts half.
        wins = torch.searchsorted(others, own) + torch.searchsorted(others, own, right=True)
        areas.append(wins.double().sum() / (2 * len(own) * len(others)))
    return float(torch.stack(areas).mean())
