"""Short hashes of tensors, batches and data sets, to notice when two that should be equal are not.

They guard against accidents and must be quick, so they are XXH3 for arrays and CRC-32 for the rest.
Nothing in them depends on the process or machine.
"""

import contextlib
import os
import types
import warnings
import zlib
from collections import UserDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

_SCALARS = (type(None), bool, int, float, complex, bytes, range)
# Of more than this, evenly spaced rows or items are read.
_MAX_BYTES = 128 * 2**20
_MAX_ITEMS = 200_000
_MAX_DEPTH = 6
_MAX_TABLES = 64
# A smaller dict in a data set is more likely its settings, which may name a time or a folder.
_MIN_TABLE_KEYS = 64


def bytes_of(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """A dense tensor's bytes in row-major order, without a copy if they lie so."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
    # Not Tensor.numpy, after which a tensor can never be resized.
    return np.from_dlpack(flat.as_strided(flat.shape, (1,)).view(torch.uint8))


def of_array(array: torch.Tensor | np.ndarray[Any, Any], start: int = 0) -> int:
    """All of its values, whatever its layout or device."""
    start = xxhash.xxh3_64_intdigest(f"{array.dtype}{tuple(array.shape)}".encode(), start)
    if isinstance(array, np.ndarray):
        return xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, start)
    if array.is_sparse:
        return of_array(array._values(), of_array(array._indices(), start))
    if array.layout != torch.strided or array.is_nested or array.is_meta or array.is_quantized:
        return start
    return xxhash.xxh3_64_intdigest(bytes_of(array).data, start)


def of_weights(tensors: list[torch.Tensor]) -> str:
    value = 0
    for tensor in tensors:
        value = value if nn.parameter.is_lazy(tensor) else of_array(tensor, value)
    return f"{value:08x}"


def of_value(value: object) -> str:
    """Of a batch, or of a table of samples."""
    with contextlib.suppress(Exception):  # users' data may be of any kind, and no fingerprint is worth a run
        return f"{_add(value, 0, _MAX_DEPTH, _MAX_BYTES, _MAX_ITEMS):08x}"
    return ""


def of_iterator(iterator: Any) -> str:
    """Of its position, as far as Python shows it."""
    if isinstance(iterator, types.GeneratorType):
        frame = iterator.gi_frame
        return of_value(frame and [frame.f_lasti, {k: v for k, v in frame.f_locals.items() if k != "self"}])
    if counts := {name: item for name, item in getattr(iterator, "__dict__", {}).items() if type(item) is int}:
        return of_value(counts.get("_num_yielded", counts))  # a DataLoader's also holds a seed and a process id
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        parts = iterator.__reduce__()[1:]  # nothing is pickled: these are the arguments that would make it again
        inner = [of_iterator(each) for each in parts[0] if isinstance(each, Iterator)]
        return of_value([parts, inner])
    return ""


def of_tables(dataset: object, path: str, constant: type) -> dict[str, tuple[object, str]]:
    """The arrays and lists that a data set holds, and those of the data sets in it, each with its fingerprint.

    No sample is fetched, since that could change the data set. One of the class `constant` is not read.
    """
    found: dict[str, tuple[object, str]] = {}
    queue, seen = [(path, dataset)], set[int]()
    while queue and len(found) < _MAX_TABLES:
        name, value = queue.pop(0)
        if id(value) in seen or isinstance(value, (str, bytes, nn.Module, constant)):
            continue
        seen.add(id(value))
        if isinstance(value, list | tuple) and 0 < len(value) <= _MAX_TABLES and all(map(_is_dataset, value)):
            queue += [(f"{name}[{place}]", item) for place, item in enumerate(value)]
        elif _is_table(value):
            found[name] = value, of_value(value)
        elif _is_dataset(value):
            queue += [(f"{name}.{attribute}", item) for attribute, item in vars(value).items()]
    return found


def _is_table(value: object) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray | list | tuple | range) or is_frame(value):
        return True
    return isinstance(value, dict) and (len(value) >= _MIN_TABLE_KEYS or all(map(_is_column, value.values())))


def _is_column(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | list)


def is_frame(value: object) -> bool:
    return type(value).__module__.startswith(("pandas", "polars")) and hasattr(value, "to_numpy")


def _is_dataset(value: object) -> bool:
    sized = all(hasattr(type(value), name) for name in ("__len__", "__getitem__"))
    return sized and hasattr(value, "__dict__") and not _is_table(value)


def _add(value: Any, crc: int, depth: int, room_bytes: int, room_items: int) -> int:
    if isinstance(value, str | os.PathLike):
        text = str(value)  # the folder of an absolute path differs between machines
        return zlib.crc32((os.path.basename(text) if os.path.isabs(text) else text).encode(errors="replace"), crc)  # noqa: PTH117, PTH119
    if isinstance(value, (*_SCALARS, np.generic)):
        return zlib.crc32(repr(value.item() if isinstance(value, np.generic) else value).encode() + b",", crc)
    if is_frame(value):
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biufcSU":
        value = value[:: value.size // room_items + 1].tolist() if value.ndim else None
    if isinstance(value, torch.Tensor | np.ndarray):
        dense = value.ndim and (isinstance(value, np.ndarray) or value.layout == torch.strided)
        return of_array(value[:: value.nbytes // room_bytes + 1] if dense else value, crc)
    if depth == 0 or not isinstance(value, dict | UserDict | list | tuple):  # another mapping may read a file
        return crc
    items = list(value.items()) if isinstance(value, dict | UserDict) else value
    items = items[:: len(items) // room_items + 1]
    for item in items:
        crc = _add(item, crc, depth - 1, max(room_bytes // len(items), 256), max(room_items // len(items), 16))
    return zlib.crc32(f"{len(value)}]".encode(), crc)
