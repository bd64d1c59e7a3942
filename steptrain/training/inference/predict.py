"""Labelling new inputs with a trained classifier, a batch at a time."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from steptrain.data.inputs import Named, read_inputs
from steptrain.data.packed import Label
from steptrain.errors import DataError, InputError
from steptrain.training import seeds
from steptrain.training.inference.trained import Trained, own_traceback
from steptrain.training.recipes.outputs import logits_of
from steptrain.training.samples.preprocessing import Preprocessing

_MAX_BATCH = 64
_REMEDY = "In Python, steptrain.Client().get(ID).load_model() gives the model, to call on inputs of your own"


class Prediction(NamedTuple):
    input: str
    label: Label
    confidence: float


def predict(trained: Trained, paths: Sequence[Path]) -> Iterator[Prediction]:
    """Inputs that cannot be read are reported together, by an InputError after the others."""
    spec, preprocessing = trained.saved.spec, trained.saved.preprocessing
    if preprocessing is None:
        raise InputError(f"this run's recipe builds its own data, so only it knows how to read a file. {_REMEDY}")
    with trained.rebuilt() as built:
        if built.has_own_inputs:
            warnings.warn(
                "The recipe has its own build_datasets or collate, and only the spec's preprocessing is applied "
                f"here. {_REMEDY}.",
                stacklevel=1,
            )
    inputs = read_inputs(paths, preprocessing.form, spec.data.encoding)
    size = min(_MAX_BATCH, spec.micro_batch_size or spec.batch_size)
    try:
        while batch := list(itertools.islice(inputs, size)):
            yield from _label(built.model, preprocessing, batch)
    except DataError as error:
        raise InputError(error.message, field="input") from None


def _label(model: nn.Module, preprocessing: Preprocessing, batch: list[Named]) -> Iterator[Prediction]:
    classes = preprocessing.form.classes
    inputs = preprocessing.apply(torch.from_numpy(np.stack([values for _, values in batch])))
    with own_traceback("the model could not score the inputs"), seeds.fixed(), torch.no_grad():
        scores = logits_of(model(inputs), is_classifier=True)
    is_tensor = isinstance(scores, torch.Tensor)
    if not (is_tensor and scores.ndim == 2 and len(scores) == len(batch) and scores.shape[1] >= len(classes)):
        shown = f"shape {list(scores.shape)}" if is_tensor else f"a {type(scores).__name__}"
        raise InputError(f"the model returns {shown}, and not a score for each of {len(classes)} classes. {_REMEDY}")
    # A head may have more outputs than the data has classes, and the spare ones stand for no label.
    confidences, indices = scores[:, : len(classes)].double().softmax(1).max(1)
    for (name, _), index, confidence in zip(batch, indices.tolist(), confidences.tolist(), strict=True):
        if not 0 <= confidence <= 1:
            raise InputError(f"{name}: the model's scores for it are not finite", field="input")
        yield Prediction(name, classes[index], round(confidence, 6))
