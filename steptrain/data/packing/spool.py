"""Keeps decoded samples in a temporary file, orders them by content, and holds some out.

Memory holds 40 bytes for each sample. Neither order nor splits depend on file names or on the order of reading.
"""

import contextlib
import hashlib
import math
import shutil
import struct
import tempfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steptrain.data.names import plural
from steptrain.data.packed import SPLITS
from steptrain.data.source import RawSample
from steptrain.errors import DataError

ROW = np.dtype(
    [
        ("digest", ">u8", 2),  # of the values alone; 128 bits of SHA-256
        ("label", "<i4"),
        ("split", "<i4"),
        ("offset", "<i8"),
        ("value_bytes", "<i4"),
        ("name_bytes", "<i4"),
    ]
)
_AFTER_DIGEST = struct.Struct("<iiqii")

Rows = NDArray[np.void]
"""An array of ROW."""
_TRAIN = SPLITS.index("train")


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="steptrain-")  # noqa: SIM115
        self._rows = bytearray()
        self._end = 0

    def __len__(self) -> int:
        return len(self._rows) // ROW.itemsize

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk has been reported already
            self._file.close()

    def check_room(self, needed_bytes: int) -> None:
        if needed_bytes > (free := shutil.disk_usage(tempfile.gettempdir()).free):
            raise _no_room(f"{needed_bytes:,} bytes are needed and {free:,} are free")

    def add(self, sample: RawSample, label: int, split: int) -> None:
        values = sample.values
        # A grey image is kept as one channel, so that its hash is the same however its file stored it.
        if values.ndim == 3 and len(values) == 3 and values[0].tobytes() == values[1].tobytes() == values[2].tobytes():
            values = values[:1]
        content = values.tobytes()
        names = f"{sample.origin}\0{sample.file or ''}".encode(errors="surrogatepass")
        try:
            self._file.write(content + names)
        except OSError as error:
            raise _no_room(str(error.strerror)) from None
        self._rows += hashlib.sha256(content).digest()[:16]
        self._rows += _AFTER_DIGEST.pack(label, split, self._end, len(content), len(names))
        self._end += len(content) + len(names)

    def rows(self) -> Rows:
        """Return the index of all samples. None can be added afterwards."""
        return np.frombuffer(self._rows, ROW)

    def values(self, rows: Rows, shape: list[int], dtype: str) -> NDArray[Any]:
        """Return the rows' samples as one array."""
        samples = np.empty((len(rows), shape[0], math.prod(shape[1:])), dtype)
        for sample, offset, size in zip(samples, rows["offset"], rows["value_bytes"], strict=True):
            self._file.seek(offset)
            sample[:] = np.frombuffer(self._file.read(size), dtype).reshape(-1, samples.shape[2])
        return samples.reshape(len(rows), *shape)

    def names(self, row: np.void) -> tuple[str, str | None]:
        """Return the sample's origin and file."""
        self._file.seek(row["offset"] + row["value_bytes"])
        origin, _, file = self._file.read(row["name_bytes"]).decode(errors="surrogatepass").rpartition("\0")
        return origin, file or None


def _no_room(reason: str) -> DataError:
    return DataError(
        f"the decoded data does not fit into {tempfile.gettempdir()}: {reason}. "
        "Set TMPDIR to a folder on a larger disk, or set a smaller data.image_size",
        field="data",
    )


def by_content(rows: Rows) -> Rows:
    return rows[np.lexsort((rows["label"], rows["digest"][:, 1], rows["digest"][:, 0]))]


def hold_out(rows: Rows, shares: dict[str, float], *, keep_duplicates_together: bool) -> None:
    """Move a share of each class from `train` to each split in `shares`. `rows` are ordered by content.

    Every class keeps a sample to train on, and gives one if it can. Identical images stay together, because
    a copy in another split would inflate the score. Equal rows of a table only show how often that case occurs.
    """
    train = np.flatnonzero(rows["split"] == _TRAIN)
    labels = rows["label"][train]
    starts = np.flatnonzero(np.r_[True, ~_is_copy(rows[train])]) if keep_duplicates_together else np.arange(len(train))
    sizes = np.diff(starts, append=len(train))
    splits = np.full(len(starts), _TRAIN)
    # Copies that disagree on their label belong to no one class, and stay.
    free = np.flatnonzero(labels[starts] == labels[starts + sizes - 1])
    free = free[np.argsort(labels[starts[free]], kind="stable")]
    for groups in np.split(free, np.flatnonzero(np.diff(labels[starts[free]])) + 1):
        total = len(groups)
        for split, share in shares.items():
            wanted = min(max(1, int(total * share + 0.5)), len(groups) - 1)
            if wanted > 0:
                # The order of hashes is random. Even steps through it also spread the choice over equal rows.
                chosen = (2 * np.arange(wanted) + 1) * len(groups) // (2 * wanted)
                splits[groups[chosen]] = SPLITS.index(split)
                groups = np.delete(groups, chosen)
    rows["split"][train] = np.repeat(splits, sizes)


def describe_duplicates(rows: Rows, spool: Spool) -> list[str]:
    """Warn of identical images with different labels or splits. `rows` are ordered by content."""
    is_copy = _is_copy(rows)
    warnings = []
    for column, harm in [("label", "with another label"), ("split", "in another split, which flatters the model")]:
        if len(found := np.flatnonzero(is_copy & (rows[column][1:] != rows[column][:-1]))):
            one, other = sorted(spool.names(row)[0] for row in rows[found[0] : found[0] + 2])
            warnings.append(
                f"Found {plural(len(found), 'image')} with an exact copy {harm}, such as {one} and {other}."
            )
    return warnings


def _is_copy(rows: Rows) -> NDArray[np.bool_]:
    """For each row but the first, whether it has the content of the one before."""
    return np.asarray((rows["digest"][1:] == rows["digest"][:-1]).all(axis=1))
