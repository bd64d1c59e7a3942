"""Writing and reading the safetensors format with one copy of each tensor.

The library's own writer makes several, and holds the GIL meanwhile, so training could not go on beside it. Its reader
needs the whole file at once.
"""

import ctypes
import io
import json
import math
import struct
from collections.abc import Iterator

import torch

DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_ALIGNMENT = 8
# The format's own limit.
_MAX_HEADER_BYTES = 100_000_000


class TensorFile:
    def __init__(self, tensors: dict[str, torch.Tensor], metadata: dict[str, str], ending: list[str]) -> None:
        """The tensors named in `ending` come last, in that order. They are not copied, and `to_bytes` lacks them."""
        header: dict[str, object] = {"__metadata__": metadata}
        self._places: dict[str, tuple[int, int, torch.dtype, torch.Size]] = {}
        self._ending, end = {name: tensors[name] for name in ending}, 0
        # The widest types first, so that each tensor is aligned.
        for name in [*sorted(tensors.keys() - ending, key=lambda name: (-tensors[name].itemsize, name)), *ending]:
            tensor = tensors[name]
            start, end = end, end + tensor.nbytes
            header[name] = {"dtype": DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
            if name not in self._ending:
                self._places[name] = (start, end, tensor.dtype, tensor.shape)
        end -= sum(tensor.nbytes for tensor in self._ending.values())
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _ALIGNMENT)
        self._header_bytes = 8 + len(text)
        # A BytesIO lends its bytes out for writing, and later hands them over without a copy.
        self._file = io.BytesIO(bytes(self._header_bytes + end))
        self._file.write(struct.pack("<Q", len(text)) + text)
        for name, view in self._views().items():
            view.copy_(tensors[name])

    def tensors(self) -> dict[str, torch.Tensor]:
        """Views of the copy, and the ending's tensors as they were given."""
        return self._views() | self._ending

    def to_bytes(self) -> bytes:
        return self._file.getvalue()

    def _views(self) -> dict[str, torch.Tensor]:
        whole = torch.frombuffer(self._file.getbuffer(), dtype=torch.uint8)[self._header_bytes :]
        return {
            name: whole[start:end].view(dtype).view(shape) for name, (start, end, dtype, shape) in self._places.items()
        }


class TensorReader:
    """Reads a file from its pieces, and holds one of them at a time. Raises ValueError if it is malformed."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")
        (size,) = struct.unpack("<Q", b"".join(self._take(8)))
        if size > _MAX_HEADER_BYTES:
            raise ValueError("the header is too large")
        self._header = json.loads(b"".join(self._take(size)))
        self.metadata: dict[str, str] = self._header.pop("__metadata__")

    def tensors(self) -> dict[str, torch.Tensor]:
        """Each is in torch's own aligned memory: a kernel may round differently at another alignment."""
        dtypes, tensors, end = {name: dtype for dtype, name in DTYPES.items()}, {}, 0
        for name, entry in sorted(self._header.items(), key=lambda item: item[1]["data_offsets"]):
            dtype, shape = dtypes[entry["dtype"]], entry["shape"]
            start, end = end, end + math.prod(shape) * dtype.itemsize
            if entry["data_offsets"] != [start, end]:
                raise ValueError(f"{name} is not where it should be")
            tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
            unfilled = _memory_of(tensors[name])
            for part in self._take(end - start):
                unfilled[: len(part)] = part
                unfilled = unfilled[len(part) :]
        if self._rest or any(self._pieces):
            raise ValueError("there are bytes after the last tensor")
        return tensors

    def _take(self, size: int) -> Iterator[memoryview]:
        while size:
            while not self._rest:
                if (piece := next(self._pieces, None)) is None:
                    raise ValueError("the file is cut short")
                self._rest = memoryview(piece)
            part, self._rest = self._rest[:size], self._rest[size:]
            size -= len(part)
            yield part


def _memory_of(tensor: torch.Tensor) -> memoryview:
    """A new tensor's bytes, for writing. After Tensor.numpy, the recipe could never resize it."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
