"""Getting uploads and built-in data onto this machine. Both outlast a step, so the next one need not fetch them."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from steptrain.data.builtin.loading import load_builtin
from steptrain.spec import Spec
from steptrain.system.scratch import new_scratch_folder
from steptrain.training.samples.base import TensorSamples
from steptrain.uploads.bundles import extract
from steptrain.uploads.chunks import Fetch


@dataclass
class _Unpacked:
    folder: Path
    path: Path
    stamp: set[tuple[Path, int, int]]
    spec: Spec


_unpacked: dict[str, _Unpacked] = {}
_data: dict[object, Any] = {}


@dataclass(frozen=True)
class Sources:
    fetch: Fetch
    """Reads an uploaded chunk: from the store in a step, over HTTP in a client."""
    data_dir: Path = Path("data")
    data_mirror: str | None = None
    on_progress: Callable[[], None] = lambda: None

    def path(self, reference: str, spec: Spec) -> Path:
        """Unpack an upload. What users' code wrote there under another spec, such as a cache, is removed."""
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
        _unpacked[reference] = _Unpacked(folder, extract(reference, self._fetch_chunk, folder), _stamp(folder), spec)
        return _unpacked[reference].path

    def builtin(self, name: str) -> list[TensorSamples]:
        """The training and the test samples."""

        def load() -> list[TensorSamples]:
            dataset = load_builtin(name, self.data_dir, self.on_progress, mirror=self.data_mirror)
            splits = dataset.train, dataset.test
            return [TensorSamples(torch.from_numpy(split.inputs), torch.from_numpy(split.labels)) for split in splits]

        samples: list[TensorSamples] = cached_data((name, self.data_dir), load)
        return samples

    def _fetch_chunk(self, digest: str) -> bytes:
        self.on_progress()
        return self.fetch(digest)


def cached_data(key: object, load: Callable[[], Any]) -> Any:
    """A process keeps one data set. The last one is dropped before the next is loaded."""
    if key not in _data:
        _data.clear()
        _data[key] = load()
    return _data[key]


def _stamp(folder: Path) -> set[tuple[Path, int, int]]:
    files = (file for file in folder.rglob("*") if file.suffix != ".pyc" and not file.is_dir())
    return {(file, (status := file.lstat()).st_size, status.st_mtime_ns) for file in files}
