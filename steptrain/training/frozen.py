"""Finding the weights that training leaves alone, so that checkpoints can share one stored copy of them.

`requires_grad` and `_version` cannot be trusted for that, since a write through `.data` or NumPy shows in neither. So
each checkpoint takes an XXH3 of every such tensor, which goes at about the speed of memory.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping

import torch
import xxhash

from steptrain.runs.checkpoints import Frozen, Manifest
from steptrain.runs.records import sha256
from steptrain.store import Store
from steptrain.training import codec
from steptrain.training.fingerprints import bytes_of
from steptrain.training.learner.learner import Learner
from steptrain.training.speed.tensor_file import DTYPES
from steptrain.uploads import frozen as stored
from steptrain.uploads.chunks import MAX_CHUNK_BYTES, hold

# Less is not worth the store calls. This is also more than a message holds, so an inline state is always whole.
MIN_BYTES = 2**20
CHUNK_BYTES = MAX_CHUNK_BYTES
# These go last. They are the likeliest to change after all, as a BatchNorm's do, and then only the last chunk is new.
_SMALL_BYTES = 2**16
_SLICE_BYTES = 4 * 2**20


class ChangedError(Exception):
    """A frozen tensor no longer holds what it did at the checkpoint."""


class ChangeDetector:
    """Knows which of a model's tensors have kept their values. Make it once the learner is restored."""

    def __init__(self, learner: Learner, last: Manifest | None) -> None:
        self._learner = learner
        self.stored = last.frozen if last else None
        """What the last checkpoint refers to."""
        self.hashed_start: tuple[list[tuple[str, bytes]], hashlib._Hash] = [], hashlib.sha256()
        """The frozen weights that come first by name, with their marks, and `weights_sha256` up to there."""
        self.changing = set(last.changing if last else ())
        """Not trained by an optimizer, but once seen to change. They stay out for good, or each change would leave
        another copy of the chunks behind."""
        self._marks = {name: _mark(tensor) for name, tensor in self._candidates().items()}

    def unchanged(self, state: object) -> "FrozenTensors | None":
        """Those that are part of `state`. Call it between batches."""
        found = self._candidates()
        marks, held = {name: _mark(tensor) for name, tensor in found.items()}, found and codec.identities(state)
        self.changing |= {name for name, mark in marks.items() if self._marks.get(name, mark) != mark}
        # One that was frozen only since the last look has yet to show that it stays so.
        names = [name for name in found if self._marks.get(name) == marks[name] and codec.identity(found[name]) in held]
        self._marks |= marks
        names.sort(key=lambda name: found[name].nbytes < _SMALL_BYTES)
        if sum(found[name].nbytes for name in names) < MIN_BYTES:
            return None
        return FrozenTensors([found[name] for name in names], [self._marks[name] for name in names], self)

    def _candidates(self) -> dict[str, torch.Tensor]:
        model, found = self._learner.model, dict[str, torch.Tensor]()
        parameters = (each for group in self._learner.optimizers.groups for each in group["params"])
        seen = {codec.identity(each) for each in parameters if each.requires_grad and _is_plain(each)}
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if _is_plain(tensor) and (identity := codec.identity(tensor)) not in seen:
                seen.add(identity)
                if name not in self.changing:
                    found[name] = tensor.detach()
        return found if sum(tensor.nbytes for tensor in found.values()) >= MIN_BYTES else {}


class FrozenTensors:
    """The frozen tensors at one checkpoint. They are copied only if the last checkpoint did not hold the same.

    The methods may run on any thread. Whatever they read from a live tensor is checked against its mark.
    """

    def __init__(self, tensors: list[torch.Tensor], marks: list[bytes], detector: ChangeDetector) -> None:
        self._detector, known = detector, detector.stored
        self.tensors, self._marks = tensors, dict(zip(map(id, tensors), marks, strict=True))
        self.size = sum(tensor.nbytes for tensor in tensors)
        self._fingerprint = xxhash.xxh3_128_hexdigest(b"".join(marks))
        self._known = known if known and known.fingerprint == self._fingerprint else None
        self._copy = [] if self._known else list(_chunks(tensors, CHUNK_BYTES))

    def weights_sha256(self, weights: Mapping[str, object]) -> str:
        """Raises ChangedError if a frozen tensor has changed since the checkpoint."""
        names = itertools.takewhile(lambda name: id(weights[name]) in self._marks, sorted(weights))
        start = {name: self._marks[id(weights[name])] for name in names}
        if self._detector.hashed_start[0] != list(start.items()):
            digest = codec.hash_weights(hashlib.sha256(), {name: weights[name] for name in start}, self._read_live)
            self._detector.hashed_start = list(start.items()), digest
        rest = {name: value for name, value in weights.items() if name not in start}
        return codec.hash_weights(self._detector.hashed_start[1].copy(), rest, self._read_live).hexdigest()

    def _read_live(self, tensor: torch.Tensor) -> Iterator[memoryview]:
        """Yield a tensor's bytes. For a frozen one, raise ChangedError at the end unless they were the checkpoint's."""
        if id(tensor) not in self._marks:
            yield from codec.whole_bytes(tensor)
            return
        digest, values = _digest(tensor), bytes_of(tensor)
        for start in range(0, len(values), _SLICE_BYTES):
            part = values[start : start + _SLICE_BYTES].copy().data  # so that both hashes see the same bytes
            digest.update(part)
            yield part
        if digest.digest() != self._marks[id(tensor)]:
            raise ChangedError

    def stream(self, store: Store) -> Iterator[bytes]:
        """The bytes as they were at the checkpoint, from the copy or else from the store."""
        return stored.stream(store, self._known) if self._known else iter(self._copy)

    def store(self, store: Store, tick: Callable[[], None]) -> Frozen:
        """Write what neither this run nor another has stored yet. A manifest may then refer to the result."""
        if self._known is None:
            digests = [*map(sha256, self._copy)]
            hold(store, set(digests))
            for digest, chunk in dict(zip(digests, self._copy, strict=True)).items():
                if store.read(stored.key_of(digest)) != chunk:
                    store.write(stored.key_of(digest), chunk)
                tick()
            return Frozen(size=self.size, chunk_bytes=CHUNK_BYTES, chunks=digests, fingerprint=self._fingerprint)
        return self._known

    def store_again(self, store: Store, frozen: Frozen, lost: list[str], tick: Callable[[], None]) -> None:
        """Write lost chunks again, if the live tensors still hold their bytes."""
        left = set(lost)
        for chunk in _chunks(self.tensors, frozen.chunk_bytes):
            if (digest := sha256(chunk)) in left:
                store.write(stored.key_of(digest), chunk)
                left.remove(digest)
            tick()
        if left:
            raise stored.LostChunkError(min(left))


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense and tensor.dtype in DTYPES


def _digest(tensor: torch.Tensor) -> xxhash.xxh3_128:
    return xxhash.xxh3_128(f"{tensor.dtype}{list(tensor.shape)}".encode())


def _mark(tensor: torch.Tensor) -> bytes:
    digest = _digest(tensor)
    digest.update(bytes_of(tensor).data)
    return digest.digest()


def _chunks(tensors: list[torch.Tensor], chunk_bytes: int) -> Iterator[bytes]:
    """Copies of the tensors' bytes, joined and cut anew."""
    parts, room = list[memoryview](), chunk_bytes
    for tensor in tensors:
        rest = bytes_of(tensor).data
        while len(rest):
            parts.append(rest[:room])
            rest, room = rest[room:], room - len(parts[-1])
            if room == 0:
                yield b"".join(parts)
                parts, room = [], chunk_bytes
    if parts:
        yield b"".join(parts)
