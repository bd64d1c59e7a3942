"""Writing the safetensors format with one copy of each tensor.

The library's own writer makes several, and holds the GIL meanwhile, so training could not go on beside it.
"""

import io
import json
import struct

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


class TensorFile:
    def __init__(self, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
        header: dict[str, object] = {"__metadata__": metadata}
        self._places: dict[str, tuple[int, int, torch.dtype, torch.Size]] = {}
        end = 0
        # The widest types first, so that each tensor is aligned.
        for name, tensor in sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])):
            start, end = end, end + tensor.nbytes
            header[name] = {"dtype": DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
            self._places[name] = (start, end, tensor.dtype, tensor.shape)
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _ALIGNMENT)
        self._header_bytes = 8 + len(text)
        # A BytesIO lends its bytes out for writing, and later hands them over without a copy.
        self._file = io.BytesIO(bytes(self._header_bytes + end))
        self._file.write(struct.pack("<Q", len(text)) + text)
        for name, view in self.tensors().items():
            view.copy_(tensors[name])

    def tensors(self) -> dict[str, torch.Tensor]:
        whole = torch.frombuffer(self._file.getbuffer(), dtype=torch.uint8)[self._header_bytes :]
        return {
            name: whole[start:end].view(dtype).view(shape) for name, (start, end, dtype, shape) in self._places.items()
        }

    def to_bytes(self) -> bytes:
        return self._file.getvalue()
