"""Filling a gallery from the batches that an evaluation scores anyway. No sample is fetched a second time."""

import base64
import io

import torch
from PIL import Image

from steptrain.runs.scores import Gallery, Pick
from steptrain.training.learner.scorer import Classified
from steptrain.training.samples.base import Samples, Subset
from steptrain.training.samples.preprocessing import Preprocessed

MAX_SIDE = 64
_MIN_SIDE = 4
# Above this a colour image gets a palette, which makes a photo's PNG less than half the size.
_MAX_FULL_COLOUR_PIXELS = 32 * 32
_ROUNDING = 1e-3


def extended(gallery: Gallery, batch: Classified, split: Samples) -> Gallery:
    """The gallery with what this batch adds to it."""
    columns = batch.indices, batch.labels, batch.predictions, _confidences(batch.scores)
    picks = map(Pick._make, zip(*(column.tolist() for column in columns), strict=True))
    chosen = Gallery.of([*gallery.picks, *(pick for pick in picks if pick.label >= 0)], gallery.images)
    inputs = _as_images(batch.inputs, len(batch.indices))
    if inputs is None:
        return chosen
    wanted = {pick.place for pick in chosen.picks}
    rows = {place: row for row, place in enumerate(batch.indices.tolist()) if place in wanted}
    added = {place: _png(_unnormalised(inputs[row].cpu(), split)) for place, row in rows.items()}
    return chosen.model_copy(update={"images": chosen.images | added})


def _confidences(scores: torch.Tensor) -> torch.Tensor:
    """Scores are logits or log-probabilities, unless the model has ended in a softmax itself."""
    scores = scores.cpu().double()
    is_probability = (scores.amin(1) >= 0) & ((scores.sum(1) - 1).abs() < _ROUNDING)
    return torch.where(is_probability, scores.amax(1), scores.softmax(1).amax(1)).nan_to_num(0).clamp(0, 1)


def _as_images(inputs: object, count: int) -> torch.Tensor | None:
    """[N, C, H, W], if the inputs have one or three channels, first or last."""
    if not (isinstance(inputs, torch.Tensor) and inputs.layout == torch.strided and not inputs.is_complex()):
        return None
    if inputs.ndim != 4 or len(inputs) != count:
        return None
    layouts = inputs.detach(), inputs.detach().permute(0, 3, 1, 2)
    return next((each for each in layouts if each.shape[1] in (1, 3) and min(each.shape[2:]) >= _MIN_SIDE), None)


def _unnormalised(image: torch.Tensor, split: Samples) -> torch.Tensor:
    """Bytes. How a recipe has scaled its own data is unknown, so what is not from 0 to 1 is stretched to fit."""
    if image.dtype == torch.uint8:
        return image
    image = image.float().nan_to_num(0, 0, 0)
    while isinstance(split, Subset):
        split = split.source
    if isinstance(split, Preprocessed) and split.preprocessing.mean and split.preprocessing.std:
        mean, std = (torch.tensor(each).view(-1, 1, 1) for each in (split.preprocessing.mean, split.preprocessing.std))
        image = image * std + mean
    low, high = float(image.min()), float(image.max())
    if low < -_ROUNDING or high > 1 + _ROUNDING:
        image = (image - low) / (high - low or 1)
    return (image * 255).round().clamp(0, 255).to(torch.uint8)


def _png(pixels: torch.Tensor) -> str:
    is_grey = bool((pixels == pixels[0]).all())
    image = Image.fromarray((pixels[0] if is_grey else pixels.permute(1, 2, 0)).contiguous().numpy())
    image.thumbnail((MAX_SIDE, MAX_SIDE))
    if not is_grey and image.width * image.height > _MAX_FULL_COLOUR_PIXELS:
        image = image.quantize(method=Image.Quantize.FASTOCTREE)
    file = io.BytesIO()
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
