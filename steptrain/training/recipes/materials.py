"""What a spec names, made ready for use: its uploads as local paths, and its data as samples."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from steptrain.data.builtin.loading import builtin_form, load_builtin
from steptrain.data.packed import PackedData
from steptrain.errors import InputError
from steptrain.spec import Spec
from steptrain.spec.materials import TORCHVISION
from steptrain.system.machine import usable_memory_bytes
from steptrain.training.cursor import Cursor
from steptrain.training.recipes import unpacked
from steptrain.training.samples.preprocessing import Preprocessed, Preprocessing
from steptrain.training.samples.samples import Samples, TensorSamples, hold_out
from steptrain.training.samples.shards import ShardedSamples
from steptrain.training.team import Team
from steptrain.uploads.bundles import PREPROCESSING_FILE
from steptrain.uploads.chunks import Fetch, read_manifest

# This outlasts a step, so that the next one in this process finds its data at hand.
_data: dict[object, Any] = {}


@dataclass
class Materials:
    spec: Spec
    fetch: Fetch
    """Reads an uploaded chunk: from the store in a step, over HTTP in a client."""
    data_dir: Path = Path("data")
    data_mirror: str | None = None
    on_progress: Callable[[], None] = lambda: None
    saved_preprocessing: Preprocessing | None = None
    """A checkpoint's. With it, a model can be built without looking at the data."""
    warnings: list[str] = field(default_factory=list)
    consulted: set[str] = field(default_factory=set)
    """The spec's sections that the recipe has asked for."""
    train_samples: Samples | None = None
    """The spec's training data, once the recipe has asked for it."""
    cursor: Cursor = field(default_factory=Cursor)
    evaluation_batch_size: int | None = None
    """Where the recipe needs a certain one."""
    team: Team = field(default_factory=Team)

    def path(self, reference: str) -> Path:
        return unpacked.path(reference, self._fetch_chunk, self.spec)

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
        moments = chosen if {"mean", "std"} <= chosen.keys() else self._moments() | chosen
        for name in ("mean", "std"):
            if len(moments[name]) not in (1, shape[0]):
                raise InputError(f"data.normalize.{name}: give one number or {shape[0]}, not {len(moments[name])}")
        return Preprocessing(form=form, shape=shape, mean=moments["mean"], std=moments["std"])

    def datasets(self) -> dict[str, Samples]:
        preprocessing, data = self.preprocessing, self.spec.data
        if preprocessing is None:
            raise InputError("data: the spec names none, so the recipe must have a build_datasets method")
        splits = self._builtin_splits() if data.is_builtin else self._packed_splits()
        self.train_samples = splits["train"]
        return {
            name: Preprocessed(samples, preprocessing, data.augment if name == "train" else None)
            for name, samples in splits.items()
        }

    def _builtin_splits(self) -> dict[str, Samples]:
        train, test = self.builtin(self.spec.data.source)
        if self.spec.validation_fraction is None:
            return {"train": train, "test": test}
        kept, held = hold_out(train, self.spec.validation_fraction)
        self.warn_of_implied_validation()
        return {"train": kept, "validation": held, "test": test}

    def _packed_splits(self) -> dict[str, Samples]:
        packed = self._packed
        self.warnings += packed.warnings
        keep_bytes = (usable_memory_bytes() or 2**32) // 8 // self.team.place.local_size

        def open_splits() -> dict[str, Samples]:
            return {
                name: ShardedSamples(split, packed.form, self.fetch, keep_bytes, shuffled=name == "train")
                for name, split in packed.splits.items()
            }

        splits: dict[str, Samples] = _only_data(self.spec.data.source, open_splits)
        return splits

    def warn_of_implied_validation(self) -> None:
        if self.spec.data.validation is None:
            self.warnings.append(
                f"{self.spec.validation_fraction:.0%} of the training data is held out, to have a validation "
                "metric to monitor. Set data.validation to choose the share."
            )

    @functools.cached_property
    def _packed(self) -> PackedData:
        return read_manifest(PackedData, self.spec.data.source or "", self.fetch)

    def builtin(self, name: str | None) -> list[TensorSamples]:
        """The training and the test samples."""
        folder = self.data_dir

        def load() -> list[TensorSamples]:
            dataset = load_builtin(name or "", folder, self.on_progress, mirror=self.data_mirror)
            splits = dataset.train, dataset.test
            return [TensorSamples(torch.from_numpy(split.inputs), torch.from_numpy(split.labels)) for split in splits]

        samples: list[TensorSamples] = _only_data((name, folder), load)
        return samples

    def _moments(self) -> dict[str, Any]:
        """Of the training data, channel by channel."""
        if not self.spec.data.is_builtin:
            return {"mean": self._packed.mean, "std": self._packed.std}
        inputs, levels = self.builtin(self.spec.data.source)[0].inputs, np.arange(256) / 255
        counts = [channel.flatten().bincount(minlength=256).numpy() for channel in inputs.unbind(1)]
        means = [float(np.average(levels, weights=count)) for count in counts]
        variances = [np.average((levels - mean) ** 2, weights=n) for mean, n in zip(means, counts, strict=True)]
        return {"mean": [round(mean, 6) for mean in means], "std": [round(float(v) ** 0.5, 6) for v in variances]}

    def _pretrained_preprocessing(self) -> dict[str, Any]:
        file = self.spec.model.weights and self.path(self.spec.model.weights) / PREPROCESSING_FILE
        return dict(json.loads(file.read_bytes())) if file and file.exists() else {}

    def _fetch_chunk(self, digest: str) -> bytes:
        self.on_progress()
        return self.fetch(digest)


def _only_data(key: object, load: Callable[[], Any]) -> Any:
    if key not in _data:
        _data.clear()
        _data[key] = load()
    return _data[key]
