"""The data that a spec names, as preprocessed splits."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from steptrain.data.builtin.loading import builtin_form
from steptrain.data.packed import PackedData
from steptrain.errors import InputError
from steptrain.spec import Spec
from steptrain.spec.materials import TORCHVISION
from steptrain.system.machine import usable_memory_bytes
from steptrain.training.samples.base import Samples, Subset, hold_out
from steptrain.training.samples.preprocessing import Preprocessed, Preprocessing
from steptrain.training.samples.shards import ShardedSamples
from steptrain.training.samples.sources import Sources, cached_data
from steptrain.uploads.bundles import PREPROCESSING_FILE
from steptrain.uploads.chunks import read_manifest


@dataclass
class SpecData:
    spec: Spec
    sources: Sources
    saved_preprocessing: Preprocessing | None
    warn: Callable[[str], None]
    local_workers: int
    """How many processes share this machine's memory."""
    train_samples: Samples | None = None
    """Set by `splits`. It stays None if the recipe has data of its own."""

    @functools.cached_property
    def preprocessing(self) -> Preprocessing | None:
        """None when the spec names no data."""
        data = self.spec.data
        if self.saved_preprocessing is not None or data.source is None:
            return self.saved_preprocessing
        form = builtin_form(data.source) if data.is_builtin else self._packed.form
        shape, pretrained = list(form.shape), self._pretrained_preprocessing()
        if form.kind == "image":
            if data.is_builtin:  # users' own data has been resized by the packer
                shape[1:] = data.size or pretrained.get("image_size") or shape[1:]
            if shape[0] == 1 and (self.spec.model.name in TORCHVISION or len(pretrained.get("mean", [])) == 3):
                shape[0] = 3
        elif data.augment is not None:
            raise InputError("data.augment: flips and crops are for images, and this data is a table")
        if data.normalize is None and "mean" not in pretrained:
            return Preprocessing(form=form, shape=shape)
        given = data.normalize.model_dump(exclude_none=True) if data.normalize else {}
        chosen = pretrained | given
        moments = chosen if {"mean", "std"} <= chosen.keys() else self._moments(data.source) | chosen
        for name in ("mean", "std"):
            if len(moments[name]) not in (1, shape[0]):
                raise InputError(f"data.normalize.{name}: give one number or {shape[0]}, not {len(moments[name])}")
        return Preprocessing(form=form, shape=shape, mean=moments["mean"], std=moments["std"])

    def splits(self) -> dict[str, Samples]:
        preprocessing, data = self.preprocessing, self.spec.data
        if preprocessing is None or data.source is None:
            raise InputError("data: the spec names none, so the recipe must have a build_datasets method")
        splits = self._builtin_splits(data.source) if data.is_builtin else self._packed_splits()
        self.train_samples = splits["train"]
        return {
            name: Preprocessed(samples, preprocessing, data.augment if name == "train" else None)
            for name, samples in splits.items()
        }

    def hold_out_validation(self, train: Samples, fraction: float) -> tuple[Subset, Subset]:
        if self.spec.data.validation is None:
            self.warn(
                f"{fraction:.0%} of the training data is held out, to have a validation metric to monitor. "
                "Set data.validation to choose the share."
            )
        return hold_out(train, fraction)

    def _builtin_splits(self, name: str) -> dict[str, Samples]:
        train, test = self.sources.builtin(name)
        if self.spec.validation_fraction is None:
            return {"train": train, "test": test}
        kept, held = self.hold_out_validation(train, self.spec.validation_fraction)
        return {"train": kept, "validation": held, "test": test}

    def _packed_splits(self) -> dict[str, Samples]:
        packed = self._packed
        for warning in packed.warnings:
            self.warn(warning)
        keep_bytes = usable_memory_bytes() // 8 // self.local_workers

        def open_splits() -> dict[str, Samples]:
            return {
                name: ShardedSamples(split, packed.form, self.sources.fetch, keep_bytes, shuffled=name == "train")
                for name, split in packed.splits.items()
            }

        splits: dict[str, Samples] = cached_data(self.spec.data.source, open_splits)
        return splits

    @functools.cached_property
    def _packed(self) -> PackedData:
        return read_manifest(PackedData, self.spec.data.source or "", self.sources.fetch)

    def _moments(self, source: str) -> dict[str, Any]:
        """The mean and standard deviation of each channel of the training data."""
        if not self.spec.data.is_builtin:
            return {"mean": self._packed.mean, "std": self._packed.std}
        inputs, levels = self.sources.builtin(source)[0].inputs, np.arange(256) / 255
        counts = [channel.flatten().bincount(minlength=256).numpy() for channel in inputs.unbind(1)]
        means = [float(np.average(levels, weights=count)) for count in counts]
        variances = [np.average((levels - mean) ** 2, weights=n) for mean, n in zip(means, counts, strict=True)]
        return {"mean": [round(mean, 6) for mean in means], "std": [round(float(v) ** 0.5, 6) for v in variances]}

    def _pretrained_preprocessing(self) -> dict[str, Any]:
        weights = self.spec.model.weights
        file = weights and self.sources.path(weights, self.spec) / PREPROCESSING_FILE
        return dict(json.loads(file.read_bytes())) if file and file.exists() else {}
