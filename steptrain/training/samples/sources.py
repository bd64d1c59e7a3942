"""Getting what a spec names onto this machine, and opening its data as preprocessed splits.

Unpacked uploads and built-in data outlast a step, so the next one of the run need not fetch them.
"""

import functools
import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from steptrain.data.builtin.loading import builtin_form, load_builtin
from steptrain.data.packed import PackedData
from steptrain.errors import InputError
from steptrain.spec import Spec
from steptrain.system.machine import usable_memory_bytes
from steptrain.system.scratch import new_scratch_folder
from steptrain.training.samples.base import Samples, Subset, TensorSamples, hold_out
from steptrain.training.samples.preprocessing import Preprocessed, Preprocessing
from steptrain.training.samples.shards import ShardedSamples
from steptrain.uploads import cache
from steptrain.uploads.bundles import PREPROCESSING_FILE, Bundle, extract
from steptrain.uploads.chunks import Fetch, read_manifest


@dataclass
class _Unpacked:
    folder: Path
    path: Path
    stamp: set[tuple[Path, int, int]]
    spec: Spec
    size_bytes: int


_unpacked: dict[str, _Unpacked] = {}
_data: dict[object, Any] = {}


@dataclass(frozen=True)
class Sources:
    fetch: Fetch
    """Reads an uploaded chunk: from the store in a step, over HTTP in a client."""
    data_dir: Path = Path("data")
    data_mirror: str | None = None
    on_progress: Callable[[], None] = lambda: None
    local_files: tuple[Path, ...] = ()
    """For `eval` in a client: the paths that the spec may name in place of uploads."""
    replaced_splits: Mapping[str, Samples] = field(default_factory=dict)
    """For `eval` too: what takes the place of the spec's data. With `train`, none of that is opened."""

    def path(self, reference: str, spec: Spec) -> Path:
        """Unpack an upload. What users' code wrote there under another spec, such as a cache, is removed."""
        if Path(reference) in self.local_files:
            return Path(reference)
        known = _unpacked.get(reference)
        if known is not None and (known.spec == spec or known.stamp == _stamp(known.folder)):
            known.spec = spec
            return known.path
        # In the same folder, since the import path and the working folder may name it.
        folder = known.folder if known else new_scratch_folder()
        for child in folder.iterdir():
            if child.is_dir() and not child.is_symlink():
                shutil.rmtree(child)
            else:
                child.unlink()
        _unpacked.pop(reference, None)
        size_bytes = read_manifest(Bundle, reference, self._fetch_chunk).size_bytes
        try:
            _reserve_disk(more_bytes=size_bytes)
            path = extract(reference, self._fetch_chunk, folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            _reserve_disk()
            raise
        _unpacked[reference] = _Unpacked(folder, path, _stamp(folder), spec, size_bytes)
        return path

    def builtin(self, name: str) -> list[TensorSamples]:
        """The training and the test samples."""

        def load() -> list[TensorSamples]:
            dataset = load_builtin(name, self.data_dir, self.on_progress, mirror=self.data_mirror)
            splits = dataset.train, dataset.test
            return [TensorSamples(torch.from_numpy(split.inputs), torch.from_numpy(split.labels)) for split in splits]

        samples: list[TensorSamples] = _cached_data((name, self.data_dir), load)
        return samples

    def _fetch_chunk(self, digest: str) -> bytes:
        self.on_progress()
        return self.fetch(digest)


def remove_other_uploads(spec: Spec) -> None:
    """Remove the unpacked uploads that the spec does not name. Nothing in this process may use them any more."""
    for reference in _unpacked.keys() - spec.uploads().values():
        shutil.rmtree(_unpacked.pop(reference).folder, ignore_errors=True)
        _reserve_disk()


def _reserve_disk(more_bytes: int = 0) -> None:
    cache.reserve(more_bytes + sum(each.size_bytes for each in _unpacked.values()))


def _cached_data(key: object, load: Callable[[], Any]) -> Any:
    """A process keeps one data set. The last one is dropped before the next is loaded."""
    if key not in _data:
        _data.clear()
        _data[key] = load()
    return _data[key]


def _stamp(folder: Path) -> set[tuple[Path, int, int]]:
    files = (file for file in folder.rglob("*") if file.suffix != ".pyc" and not file.is_dir())
    return {(file, (status := file.lstat()).st_size, status.st_mtime_ns) for file in files}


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
            if shape[0] == 1 and (self.spec.model.takes_colour or len(pretrained.get("mean", [])) == 3):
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
        splits = dict(self.sources.replaced_splits)
        if "train" not in splits:
            splits = (self._builtin_splits(data.source) if data.is_builtin else self._packed_splits()) | splits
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

        splits: dict[str, Samples] = _cached_data(self.spec.data.source, open_splits)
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
