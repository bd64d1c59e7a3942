"""Predicting on new inputs: through the recipe's `predict`, or as a classifier, a batch at a time."""

import itertools
import json
import reprlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from steptrain.data.inputs import Named, read_inputs
from steptrain.errors import DataError, InputError
from steptrain.training import seeds
from steptrain.training.inference.trained import Rebuilt, Trained, own_traceback
from steptrain.training.recipes.outputs import logits_of
from steptrain.training.recipes.recipe import is_classifier
from steptrain.training.samples.preprocessing import Preprocessing

_MAX_BATCH = 64
_REMEDY = (
    "Give the recipe a predict(self, model, paths) method. Or, in Python, steptrain.Client().get(ID).load_model() "
    "gives the model, to call on inputs of your own"
)


Prediction = dict[str, Any]


def predict(trained: Trained, paths: Sequence[Path]) -> Iterator[Prediction]:
    """What the recipe's `predict` yields, or else the `input`, `label` and `confidence` of each input."""
    preprocessing, absolute = trained.saved.preprocessing, [path.absolute() for path in paths]
    with trained.rebuilt() as built:
        if built.hooks.defines("predict"):
            yield from _by_recipe(built, absolute)
            return
    if not paths:
        raise InputError("name at least one file or folder to predict on", field="input")
    if preprocessing is None:
        raise InputError(f"this run's recipe builds its own data, so only it knows how to read a file. {_REMEDY}")
    if built.has_own_inputs:
        warnings.warn(
            "The recipe has its own build_datasets or collate, and only the spec's preprocessing is applied "
            f"here. {_REMEDY}.",
            stacklevel=1,
        )
    spec = trained.saved.spec
    inputs = read_inputs(paths, preprocessing.form, spec.data.encoding)
    size = min(_MAX_BATCH, spec.micro_batch_size or spec.batch_size)
    try:
        while batch := list(itertools.islice(inputs, size)):
            yield from _label(built, preprocessing, batch)
    except DataError as error:
        raise InputError(error.message, field="input") from None


def _by_recipe(built: Rebuilt, paths: list[Path]) -> Iterator[Prediction]:
    with own_traceback("the recipe's predict failed"), seeds.fixed(), torch.no_grad():
        rows = built.hooks.call("predict", built.model, paths)
        if not isinstance(rows, Iterable) or isinstance(rows, Mapping | str):
            raise InputError(
                f"the recipe's predict must yield a dict for each prediction, not return {reprlib.repr(rows)}"
            )
        for number, row in enumerate(rows, 1):
            yield _json_ready(row, number)


def _json_ready(row: object, number: int) -> Prediction:
    """A copy, since a recipe may fill one dict again and again."""
    problem = f"the recipe's predict must yield JSON-ready dicts, and prediction {number}"
    if not isinstance(row, Mapping):
        raise InputError(f"{problem} is a {type(row).__name__}")
    copied: Prediction = {}
    for key, value in row.items():
        try:
            copied |= json.loads(json.dumps({key: value}, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{problem} has {reprlib.repr(value)} under {key!r} ({error}). Use .tolist() for a tensor or a NumPy "
                "value, str() for a path, and None for NaN"
            ) from None
    return copied


def _label(built: Rebuilt, preprocessing: Preprocessing, batch: list[Named]) -> Iterator[Prediction]:
    classes = preprocessing.form.classes
    inputs = preprocessing.apply(torch.from_numpy(np.stack([values for _, values in batch])))
    with own_traceback("the model could not score the inputs"), seeds.fixed(), torch.no_grad():
        scores = logits_of(built.model(inputs), is_classifier=is_classifier(built.recipe))
    is_tensor = isinstance(scores, torch.Tensor)
    if not (is_tensor and scores.ndim == 2 and len(scores) == len(batch) and scores.shape[1] >= len(classes)):
        shown = f"shape {list(scores.shape)}" if is_tensor else f"a {type(scores).__name__}"
        raise InputError(f"the model returns {shown}, and not a score for each of {len(classes)} classes. {_REMEDY}")
    # A head may have more outputs than the data has classes, and the spare ones stand for no label.
    confidences, indices = scores[:, : len(classes)].double().softmax(1).max(1)
    for (name, _), index, confidence in zip(batch, indices.tolist(), confidences.tolist(), strict=True):
        if not 0 <= confidence <= 1:
            raise InputError(f"{name}: the model's scores for it are not finite", field="input")
        yield {"input": name, "label": classes[index], "confidence": round(confidence, 6)}
