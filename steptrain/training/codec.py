"""A lossless codec for training state: tensors in safetensors, the structure around them in JSON.

JSON's own scalars stand for themselves. Everything else is `[type, ...]`, which keeps integer keys, tuples,
counters, infinities and dtypes. A tensor that appears twice is stored once and comes back as one object.
Decoding builds only the types listed here, so it never runs code that the bytes name.
"""

import base64
import hashlib
import json
import math
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from steptrain.errors import DamagedError, InputError, NewerFormatError, SteptrainError
from steptrain.training.fingerprints import bytes_of
from steptrain.training.speed.tensor_file import DTYPES, TensorFile, TensorReader

FORMAT = 1

_MAPPINGS: dict[str, type[dict[Any, Any]]] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_SEQUENCES: dict[str, Any] = {"Size": torch.Size, "tuple": tuple, "list": list}
_SETS: dict[str, Any] = {"set": set, "frozenset": frozenset}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_ARRAY_KINDS = "biufcSU"  # numbers and text; never "O", whose bytes are pointers


class Staged:
    """A state copied once, into what will be its bytes. All else can be done while the original changes."""

    def __init__(self, state: object, ending: Sequence[torch.Tensor] = ()) -> None:
        """Raises InputError, with the path, for a value that has no encoding.

        `ending` lists tensors of the state that are not copied. The file is `to_bytes`, followed by their bytes.
        """
        encoder = _Encoder()
        self._tree = encoder.pack(state, "")
        document = json.dumps([FORMAT, self._tree], separators=(",", ":"), allow_nan=False)
        last = {encoder.seen[identity(tensor)][1][1]: tensor for tensor in ending}
        self._file = TensorFile(encoder.tensors | last, {"steptrain": document}, list(last))

    def peek(self) -> Any:
        """The state, with tensors that are views of the copy, or those of `ending` themselves."""
        return _unpack(self._tree, self._file.tensors())

    def to_bytes(self) -> bytes:
        return self._file.to_bytes()


def encode(state: object) -> bytes:
    """Equal states give equal bytes."""
    return Staged(state).to_bytes()


def decode(data: bytes | Iterator[bytes]) -> Any:
    """Decode the bytes, or a stream of them. Tensors come back contiguous, on the CPU."""
    pieces = iter([data]) if isinstance(data, bytes) else data
    try:
        reader = TensorReader(pieces)
        version, tree = json.loads(reader.metadata["steptrain"])
        if version <= FORMAT:
            return _unpack(tree, reader.tensors())
        fault: SteptrainError = NewerFormatError(f"the state has format {version}; this release reads up to {FORMAT}")
    except SteptrainError:
        raise
    except Exception as error:
        fault = DamagedError(f"the bytes are not steptrain state ({type(error).__name__}: {error})")
        if isinstance(error, MemoryError) or "allocate memory" in str(error):
            deque(pieces, 0)
            raise  # the state is whole, and must not be set aside
    deque(pieces, 0)  # a stream is verified at its end, and its own error says more
    raise fault


def whole_bytes(tensor: torch.Tensor) -> Iterator[memoryview]:
    yield bytes_of(tensor.to_dense()).data


def encode_text(state: object) -> str:
    """`encode`, in base64, for a record or a message that is JSON."""
    return base64.b64encode(encode(state)).decode()


def decode_text(text: str) -> Any:
    return decode(base64.b64decode(text))


def weights_sha256(weights: Mapping[str, object]) -> str:
    """A hash of the tensors' names, dtypes, shapes and values, in name order, whatever their layout."""
    return hash_weights(hashlib.sha256(), weights, whole_bytes).hexdigest()


def hash_weights(
    digest: "hashlib._Hash", weights: Mapping[str, object], read: Callable[[torch.Tensor], Iterator[memoryview]]
) -> "hashlib._Hash":
    """Add these weights to `digest`, and return it."""
    for name in sorted(weights):
        if isinstance(tensor := weights[name], torch.Tensor):
            digest.update(f"{name}\0{_dtype_name(tensor.dtype)}\0{list(tensor.shape)}\0".encode())
            for part in read(tensor):
                digest.update(part)
    return digest


def identity(tensor: torch.Tensor) -> tuple[object, ...]:
    """Dense tensors that agree in this are stored once."""
    view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return (tensor.device, tensor.data_ptr(), *view)


def identities(state: object) -> set[tuple[object, ...]]:
    encoder = _Encoder()
    encoder.pack(state, "")
    return set(encoder.seen)


def gpu_tensors(state: object) -> list[torch.Tensor]:
    """Save this list beside the state. Decoded, it holds the very tensors that `return_to_gpu` has to move."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return []
    encoder = _Encoder()
    encoder.pack(state, "")
    return [tensor for tensor in encoder.tensors.values() if not tensor.is_cpu]


def return_to_gpu(tensors: list[torch.Tensor], device: torch.device) -> None:
    for tensor in tensors:
        tensor.data = tensor.to(device)


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        # Holding each tensor keeps its address from being reused by another.
        self.seen: dict[tuple[object, ...], tuple[torch.Tensor, list[Any]]] = {}

    def pack(self, value: object, path: str) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(value.detach(), path)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _ARRAY_KINDS:
            kind = "ndarray" if isinstance(value, np.ndarray) else "npscalar"
            raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
            return [kind, value.dtype.str, list(value.shape), self._store(raw, path)]
        if isinstance(value, float) and not math.isfinite(value):
            return ["float", struct.pack(">d", value).hex()]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, complex):
            return ["complex", self.pack(value.real, path), self.pack(value.imag, path)]
        if isinstance(value, bytes):
            return ["bytes", base64.b64encode(value).decode()]
        if isinstance(value, torch.dtype):
            return ["dtype", _dtype_name(value)]
        if isinstance(value, torch.device):
            return ["device", str(value)]
        return self._container(value, path)

    def _container(self, value: Any, path: str) -> list[Any]:
        def below(key: object) -> str:
            return f"{path}.{key}" if path else str(key)

        for name, factory in _FACTORIES.items():
            if type(value) is defaultdict and value.default_factory is factory:
                return ["defaultdict", self._container(dict(value), path), name]
        # Exact types, since a subclass such as a named tuple would come back as something else.
        for name, mapping in _MAPPINGS.items():
            if type(value) is mapping:
                pairs = [[self.pack(key, path), self.pack(item, below(key))] for key, item in value.items()]
                # A module's state_dict carries its layers' versions in this attribute.
                return [name, pairs, self.pack(getattr(value, "_metadata", None), path)]
        for name, kind in (_SEQUENCES | _SETS | {"deque": deque}).items():
            if type(value) is kind:
                items = [self.pack(item, below(index)) for index, item in enumerate(value)]
                if name in _SETS:
                    items.sort(key=json.dumps)
                return [name, items, value.maxlen] if name == "deque" else [name, items]
        raise InputError(
            f"{path or 'the state'} is a {type(value).__name__}, which cannot be checkpointed. "
            "Use tensors, arrays, numbers, text, and lists or dicts of them"
        )

    def _tensor(self, tensor: torch.Tensor, path: str) -> list[Any]:
        if tensor.is_sparse:
            parts = [self._tensor(part, path) for part in (tensor._indices(), tensor._values())]
            return ["sparse", *parts, list(tensor.shape), tensor.is_coalesced()]
        if (key := identity(tensor)) not in self.seen:
            node: list[Any]
            if tensor.dtype in DTYPES:
                node = ["tensor", self._store(tensor, path)]
            else:
                raw = self._store(_as_bytes(tensor), path)
                node = ["rawtensor", raw, _dtype_name(tensor.dtype), list(tensor.shape)]
            self.seen[key] = (tensor, node)
        return self.seen[key][1]

    def _store(self, tensor: torch.Tensor, path: str) -> str:
        name = path.encode("ascii", "backslashreplace").decode() or "tensor"
        while name in self.tensors or name == "__metadata__":
            name += "'"
        self.tensors[name] = tensor
        return name


def _unpack(node: Any, tensors: dict[str, torch.Tensor]) -> Any:
    match node:
        case None | bool() | int() | float() | str():
            return node
        case ["tensor", name]:
            return tensors[name]
        case ["rawtensor", name, dtype, shape]:
            if tensors[name].dtype == torch.uint8:
                typed = torch.empty(shape, dtype=_dtype(dtype))
                _as_bytes(typed).copy_(tensors[name])
                tensors[name] = typed
            return tensors[name]
        case ["sparse", indices, values, shape, coalesced]:
            parts = _unpack(indices, tensors), _unpack(values, tensors)
            return torch.sparse_coo_tensor(*parts, shape, is_coalesced=coalesced, check_invariants=True)
        case ["ndarray" | "npscalar" as kind, dtype, shape, name] if np.dtype(dtype).kind in _ARRAY_KINDS:
            array = np.ndarray(shape, dtype, tensors[name].numpy().tobytes())
            return array.copy() if kind == "ndarray" else array[()]
        case ["float", bits]:
            return struct.unpack(">d", bytes.fromhex(bits))[0]
        case ["complex", real, imaginary]:
            return complex(_unpack(real, tensors), _unpack(imaginary, tensors))
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["dtype", name]:
            return _dtype(name)
        case ["device", name]:
            return torch.device(name)
        case ["defaultdict", items, factory]:
            return defaultdict(_FACTORIES[factory], _unpack(items, tensors))
        case ["deque", items, maxlen]:
            return deque((_unpack(item, tensors) for item in items), maxlen)
        case [kind, pairs, metadata] if kind in _MAPPINGS:
            mapping = _MAPPINGS[kind]({_unpack(key, tensors): _unpack(item, tensors) for key, item in pairs})
            if metadata is not None and kind == "OrderedDict":
                vars(mapping)["_metadata"] = _unpack(metadata, tensors)
            return mapping
        case [kind, items]:
            return (_SEQUENCES | _SETS)[kind]([_unpack(item, tensors) for item in items])
    raise ValueError(f"unknown node {str(node)[:40]}")


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name} is not a dtype")
    return dtype
