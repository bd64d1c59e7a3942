"""From stored samples to a model's input. Training and prediction share it, so they cannot drift apart."""

import functools
from dataclasses import dataclass

import torch
from torch.nn import functional

from steptrain.data.packed import Form
from steptrain.runs.records import Record
from steptrain.spec.materials import AugmentSpec
from steptrain.training.samples.base import Samples, to_device


class Preprocessing(Record):
    form: Form
    """The samples as they are stored."""
    shape: list[int]
    """One input as the model takes it. It differs from the form's where built-in data is fitted to a model."""
    mean: list[float] | None = None
    std: list[float] | None = None

    def apply(self, inputs: torch.Tensor, augment: AugmentSpec | None = None) -> torch.Tensor:
        """Bytes become floats from 0 to 1, as with ToTensor. Then come resizing and normalisation."""
        if augment is not None:
            inputs = _augmented(inputs, augment)
        if inputs.dtype == torch.uint8:
            inputs = inputs.float().div_(255)
        if list(inputs.shape[2:]) != self.shape[1:]:
            inputs = functional.interpolate(inputs, self.shape[1:], mode="bilinear", antialias=True)
        if inputs.shape[1] != self.shape[0]:
            inputs = inputs.repeat(1, self.shape[0], 1, 1)
        if self.mean is not None and self.std is not None:
            across = (-1, *[1] * (len(self.shape) - 1))
            mean, std = (_constant(tuple(each), inputs.device).view(across) for each in (self.mean, self.std))
            inputs = (inputs - mean).div_(std)
        return inputs


@dataclass(frozen=True)
class Preprocessed(Samples):
    source: Samples
    preprocessing: Preprocessing
    augment: AugmentSpec | None

    def __len__(self) -> int:
        return len(self.source)

    def fetch(self, indices: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, labels = self.source.fetch(indices, device)
        return self.preprocessing.apply(inputs, self.augment), labels

    def order(self, seed: int, epoch: int) -> torch.Tensor:
        return self.source.order(seed, epoch)


@functools.lru_cache(maxsize=8)
def _constant(values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    """Kept, since a copy to the GPU would wait for all its work."""
    return torch.tensor(values, dtype=torch.float32, device=device)


def _augmented(images: torch.Tensor, augment: AugmentSpec) -> torch.Tensor:
    """Draws from the CPU's global generator, which the loop has seeded for this batch."""
    count, _, height, width = images.shape
    if augment.flip:
        flipped = to_device(torch.rand(count) < 0.5, images.device).view(-1, 1, 1, 1)
        images = torch.where(flipped, images.flip(3), images)
    if augment.crop:
        padding = augment.padding or max(1, min(height, width) // 8)
        padded = functional.pad(images, [padding] * 4)
        corners = torch.randint(2 * padding + 1, (count, 2)).tolist()
        images = torch.stack(
            [padded[n, :, top : top + height, left : left + width] for n, (top, left) in enumerate(corners)]
        )
    return images
