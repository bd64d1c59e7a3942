"""Gathers and reads CIFAR-10's binary version, in which a record is a label byte and then three colour planes."""

import hashlib
import io
import math
import tarfile
from pathlib import Path, PurePosixPath

import numpy as np

from steptrain.data.builtin.catalog import CIFAR_ARCHIVE, CIFAR_BATCH_SHA1, MAX_CIFAR_BYTES
from steptrain.data.builtin.dataset import Dataset, Split
from steptrain.data.builtin.published import PublishedFiles, children_named
from steptrain.errors import DataError

_UNPACKED_FOLDERS = {"cifar-10-batches-bin", "cifar-10-binary"}
_PICKLED_COPIES = {"cifar-10-batches-py", "cifar-10-python.tar.gz"}


class CifarFiles(PublishedFiles):
    _remedy = f"Put {CIFAR_ARCHIVE}, or the folder that it unpacks to, in that folder"

    def load(self) -> Dataset:
        self._problems += [
            f"{path} is the Python version, which is never opened because a pickle can run code"
            for path in self._entries(_PICKLED_COPIES)
        ]
        *train, test = self._unpacked_batches() or _batches_in(self.read(CIFAR_ARCHIVE))
        return Dataset(train=self._split(train), test=self._split([test]), classes=self._dataset.classes)

    def _unpacked_batches(self) -> list[bytes] | None:
        found = {name: self._find(name) for name in CIFAR_BATCH_SHA1}
        missing = [name for name, batch in found.items() if batch is None]
        if 0 < len(missing) < len(found):
            self._problems.append(f"the unpacked copy has no good {', '.join(missing)}")
        return None if missing else [batch for batch in found.values() if batch]

    def _split(self, batches: list[bytes]) -> Split:
        shape = self._dataset.shape
        records = [np.frombuffer(batch, np.uint8).reshape(-1, 1 + math.prod(shape)) for batch in batches]
        pixels = np.concatenate([part[:, 1:] for part in records])
        return Split(pixels.reshape(-1, *shape), np.concatenate([part[:, 0] for part in records]).astype(np.int64))

    def _max_bytes(self) -> int:
        return MAX_CIFAR_BYTES

    def _published_name(self, name: str) -> str:
        return name

    def _inner_folders(self, own: list[Path]) -> list[Path]:
        # Windows unpacks the archive's folder into one that is named after the archive.
        outer = [child for folder in (*own, self._data_dir) for child in children_named(folder, _UNPACKED_FOLDERS)]
        return [*outer, *(child for folder in outer for child in children_named(folder, _UNPACKED_FOLDERS))]

    def _verified(self, name: str, packed: bytes, source: str) -> bytes:
        if name == CIFAR_ARCHIVE:
            good = hashlib.sha256(packed).hexdigest() in self._dataset.sha256
        else:
            good = hashlib.sha1(packed, usedforsecurity=False).hexdigest() == CIFAR_BATCH_SHA1[name]
        if not good:
            raise DataError(f"{source} is damaged, or is another file: its checksum is wrong")
        return packed


def _batches_in(verified_archive: bytes) -> list[bytes]:
    """Nothing is extracted to disk, and one pass spares unpacking the archive again for each batch."""
    files = {}
    with tarfile.open(fileobj=io.BytesIO(verified_archive)) as archive:
        for member in archive:
            if file := archive.extractfile(member):
                files[PurePosixPath(member.name).name] = file.read()
    return [files[name] for name in CIFAR_BATCH_SHA1]
