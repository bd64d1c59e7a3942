"""Checkpoints: writing, finding and pruning them. Each is two payloads, then the manifest that commits them."""

import contextlib
import functools
import hashlib
import itertools
import re
import secrets
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import Field

from steptrain.errors import DamagedError, UnavailableError
from steptrain.runs.lifecycle import Best, Transition
from steptrain.runs.records import Record, RunFolder, in_parallel, seal, sha256
from steptrain.store import KeyInfo, Store

SEGMENT_ROWS = 100
# A step keeps the bytes of a payload up to this size, since its result may hold them. A larger one is streamed.
SMALL_PAYLOAD_BYTES = 2**20
_RANGE_BYTES = 32 * 2**20

Row = dict[str, Any]
Read = TypeVar("Read")

CHECKPOINT_ID = r"g(\d{1,9})-b(\d{1,18})(?:v(\d{1,12}))?-[0-9a-f]{8}"
PARTS = ("model", "optimizer")

Kind = Literal["step", "periodic", "best", "breakpoint", "fork"]


class Segment(Record):
    rows: list[Row]


class RowList(Record):
    """A growing list of rows that a manifest commits, at a cost that hardly grows with its length.

    Full segments are stored under their hash, so repeated work writes the same key. A row counts only if a
    manifest leads to it, so a retry never doubles one.
    """

    segments: list[str] = []
    tail: list[Row] = []

    def __len__(self) -> int:
        return len(self.segments) * SEGMENT_ROWS + len(self.tail)

    def extended(self, run: RunFolder, rows: Iterable[Row]) -> "RowList":
        segments, tail = list(self.segments), [*self.tail, *rows]
        while len(tail) >= SEGMENT_ROWS:
            segment, tail = Segment(rows=tail[:SEGMENT_ROWS]), tail[SEGMENT_ROWS:]
            segments.append(sha256(seal(segment))[:24])
            run.write(f"segments/{segments[-1]}", segment)
        return RowList(segments=segments, tail=tail)

    def read(self, run: RunFolder, start: int = 0) -> tuple[list[Row], list[str]]:
        """Read the rows that survive from row `start` on, with a warning if some are lost."""
        skipped, damage = min(start // SEGMENT_ROWS, len(self.segments)), []

        def rows_of(name: str) -> Sequence[Row | None]:
            try:
                return _segment(run, name).rows
            except DamagedError as error:
                damage.append(error.message)
                return [None] * SEGMENT_ROWS

        rows = [*itertools.chain(*in_parallel(rows_of, self.segments[skipped:]), self.tail)]
        warnings = [f"{len(damage) * SEGMENT_ROWS:,} rows are lost: {min(damage)}."] if damage else []
        return [row for row in rows[start - skipped * SEGMENT_ROWS :] if row is not None], warnings


@functools.lru_cache(maxsize=1024)
def _segment(run: RunFolder, name: str) -> Segment:
    segment = run.read(Segment, f"segments/{name}")
    if segment is None:
        raise DamagedError(f"{run.prefix}segments/{name}.json is missing")
    return segment


class Position(NamedTuple):
    """How far a run is. It only ever grows."""

    batch: int
    validated: int
    """Validation batches done since that training batch."""


class Score(Best):
    position: Position


class Standing(Record):
    """A run's training progress, readable without loading its state."""

    epoch: int = 0
    mid_epoch: bool = False
    position: Position = Position(0, 0)
    batches_total: int | None = None
    loss: float | None = None
    final_loss: float | None = None
    best: list[Score] = []
    validates: bool | None = None
    """Whether the run has a validation split. The first release did not say."""
    features_done: float | None = None
    """While the frozen layers' outputs are computed, before training: the share of them that is done."""

    @property
    def lacks_validation(self) -> bool:
        """With a validation split, every epoch is ranked by some metric."""
        return self.epoch > 0 and not self.best if self.validates is None else not self.validates


class Digest(Record):
    size: int
    sha256: str

    @classmethod
    def of(cls, data: bytes) -> "Digest":
        return cls(size=len(data), sha256=sha256(data))

    def verify(self, data: bytes | None, name: str) -> bytes:
        if data is None:
            raise DamagedError(f"{name} is missing")
        self._compare(len(data), sha256(data), name)
        return data

    def stream(self, store: Store, key: str, name: str) -> Iterator[bytes]:
        """Yield a payload in ranges. It is verified only once the last has been taken."""
        digest, size = hashlib.sha256(), 0
        while True:
            is_last = self.size - size <= _RANGE_BYTES
            wanted = self.size - size + 1 if is_last else _RANGE_BYTES  # one more shows a file that is too long
            if (piece := store.read_range(key, size, wanted)) is None:
                raise DamagedError(f"{name} is missing")
            digest.update(piece)
            size += len(piece)
            if size > self.size:
                raise DamagedError(f"{name} has more than its {self.size:,} bytes")
            yield piece
            if is_last or len(piece) < wanted:
                return self._compare(size, digest.hexdigest(), name)

    def _compare(self, size: int, found: str, name: str) -> None:
        if size != self.size:
            raise DamagedError(f"{name} has {size:,} bytes instead of {self.size:,}")
        if found != self.sha256:
            raise DamagedError(f"{name} does not match its SHA-256")


class Frozen(Record):
    """The end of a model file, where the tensors are that training leaves alone. uploads/frozen.py stores it."""

    size: int
    chunk_bytes: int
    chunks: list[Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]]
    fingerprint: str
    """A quick hash, by which a step knows that its live tensors are these."""


class LoggedFile(Record):
    """An image or file that a recipe has logged. Its bytes are under `file_key`."""

    name: str
    kind: Literal["image", "file"]
    file_name: str
    epoch: int
    batch: int
    size: int
    sha256: str


def file_key(run: RunFolder, digest: str) -> str:
    return f"{run.prefix}files/{digest}"


class Books(Record):
    """The metrics, steps, logged files and compute time that each checkpoint carries over from the one before."""

    metrics: RowList = RowList()
    steps: RowList = RowList()
    files: RowList = RowList()
    """Each row is a LoggedFile."""
    step_start: tuple[int, int] = (0, 0)
    """The epoch and batch at which the last finished step ended."""
    compute_seconds: float = 0.0


class Manifest(Record):
    id: str
    created_at: str
    kind: Kind
    cause: str | None = None
    note: str | None = None
    standing: Standing
    books: Books
    model: Digest
    """Of the payload. The model file is that payload, followed by the chunks of `frozen`."""
    optimizer: Digest
    frozen: Frozen | None = None
    changing: list[str] = []
    """Tensors that no optimizer trains and that have changed all the same. They are never frozen again."""
    weights_sha256: str
    conditions: dict[str, str | int]
    emptied: bool = False
    """A search has removed the payloads. The manifest stays for the metrics that it leads to."""

    def stored_format(self) -> int:
        return 1 if self.frozen is None else 2

    @property
    def model_file_bytes(self) -> int:
        return self.model.size + (self.frozen.size if self.frozen else 0)


@dataclass(frozen=True)
class Checkpoint:
    """A manifest and its payloads. In a light one, as steps keep, a payload that is not small is empty."""

    manifest: Manifest
    model: bytes
    optimizer: bytes

    def light(self) -> "Checkpoint":
        payloads = (data if len(data) <= SMALL_PAYLOAD_BYTES else b"" for data in (self.model, self.optimizer))
        return Checkpoint(self.manifest, *payloads)

    def stream(self, run: RunFolder, part: str) -> Iterator[bytes]:
        """Yield a payload's bytes, from the store if they are not here."""
        if data := self.model if part == "model" else self.optimizer:
            return iter([data])
        digest = self.manifest.model if part == "model" else self.manifest.optimizer
        return digest.stream(run.store, payload_key(run, self.manifest.id, part), f"its {part} file")


def new_id(generation: int, position: Position) -> str:
    validated = f"v{position.validated}" if position.validated else ""
    return f"g{generation}-b{position.batch}{validated}-{secrets.token_hex(4)}"


def parse_id(checkpoint_id: str) -> tuple[Position, int]:
    """Return the position and the generation."""
    match = re.fullmatch(CHECKPOINT_ID, checkpoint_id)
    if match is None:
        raise ValueError(f"{checkpoint_id!r} is not a checkpoint id")
    generation, batch, validated = (int(group or 0) for group in match.groups())
    return Position(batch, validated), generation


def payload_key(run: RunFolder, checkpoint_id: str, part: str) -> str:
    return f"{run.prefix}payloads/{checkpoint_id}.{part}"


def stored_ids(run: RunFolder) -> list[str]:
    """Every checkpoint that has a manifest, newest first, whether or not it counts."""
    return newest_first(run.names("checkpoints"))


def newest_first(names: Iterable[str]) -> list[str]:
    return sorted((name for name in names if re.fullmatch(CHECKPOINT_ID, name)), key=parse_id, reverse=True)


def lineage(ids: list[str], transition: Transition) -> list[str]:
    """Select the ids that the transition's generation wrote or inherited."""
    inherited = set(transition.inherited)
    return [name for name in ids if name in inherited or parse_id(name)[1] == transition.generation]


def counted_ids(run: RunFolder, transition: Transition) -> list[str]:
    return lineage(stored_ids(run), transition)


def commit(run: RunFolder, checkpoint: Checkpoint) -> None:
    name = checkpoint.manifest.id
    try:
        run.store.write(payload_key(run, name, "model"), checkpoint.model)
        run.store.write(payload_key(run, name, "optimizer"), checkpoint.optimizer)
        run.write(f"checkpoints/{name}", checkpoint.manifest)
    except UnavailableError:
        with contextlib.suppress(UnavailableError):  # on a full disk, give the space back
            delete(run, name)
        raise


def delete(run: RunFolder, checkpoint_id: str) -> None:
    for folder in ("checkpoints", "witnesses"):
        run.store.delete(run.key(f"{folder}/{checkpoint_id}"))
    for part in PARTS:
        run.store.delete(payload_key(run, checkpoint_id, part))


def empty(run: RunFolder, manifest: Manifest) -> None:
    run.write(f"checkpoints/{manifest.id}", manifest.model_copy(update={"emptied": True}))
    for part in PARTS:
        run.store.delete(payload_key(run, manifest.id, part))


def load(run: RunFolder, checkpoint_id: str) -> Checkpoint | None:
    """Load a checkpoint with both payloads, or return None if it was pruned. Raises DamagedError if it is damaged."""
    found = load_light(run, checkpoint_id, lambda light: _with_payloads(run, light, sys.maxsize))
    return found[1] if found else None


def load_light(
    run: RunFolder, checkpoint_id: str, read: Callable[[Checkpoint], Read]
) -> tuple[Checkpoint, Read] | None:
    """Like `load`, but leave it to `read` to stream the large payloads. Also returns what that does."""
    manifest = run.read(Manifest, f"checkpoints/{checkpoint_id}")
    if manifest is None:
        return None
    try:
        checkpoint = _with_payloads(run, Checkpoint(manifest, b"", b""), SMALL_PAYLOAD_BYTES)
        return checkpoint, read(checkpoint)
    except DamagedError:
        if run.store.read(run.key(f"checkpoints/{checkpoint_id}")) is None:
            return None
        raise


def _with_payloads(run: RunFolder, checkpoint: Checkpoint, up_to_bytes: int) -> Checkpoint:
    def payload(part: str, digest: Digest) -> bytes:
        if digest.size > up_to_bytes:
            return b""
        return digest.verify(run.store.read(payload_key(run, manifest.id, part)), f"its {part} file")

    manifest = checkpoint.manifest
    model = checkpoint.model or payload("model", manifest.model)
    return Checkpoint(manifest, model, checkpoint.optimizer or payload("optimizer", manifest.optimizer))


def load_newest(
    run: RunFolder, transition: Transition, warn: Callable[[str], None], read: Callable[[Checkpoint], Read]
) -> tuple[Checkpoint, Read] | None:
    """`load_light` the newest intact one. Damaged ones are reported and moved aside, or they would outrank it."""
    while ids := counted_ids(run, transition):
        try:
            if found := load_light(run, ids[0], read):
                if transition.anchor and parse_id(ids[0])[0] < parse_id(transition.anchor)[0]:
                    warn(
                        f"The run's settings were changed at checkpoint {transition.anchor}, which is lost. They now "
                        "apply from an earlier batch, so the weights will differ from an undisturbed run's."
                    )
                return found
        except DamagedError as error:
            fallback = f"checkpoint {ids[1]}" if len(ids) > 1 else "the beginning"
            warn(f"Checkpoint {ids[0]} is damaged ({error}). Training goes on from {fallback}.")
            key = run.key(f"checkpoints/{ids[0]}")
            run.store.write(run.key(f"damaged/{ids[0]}"), run.store.read(key) or b"")
            run.store.delete(key)
    if transition.anchor is not None:
        raise DamagedError(
            f"no whole checkpoint is left, and {transition.anchor} cannot be trained again because other "
            "settings led to it. Restore the store from a copy, or start a new run"
        )
    return None


def manifests(run: RunFolder, transition: Transition) -> Iterator[Manifest]:
    """The readable manifests that count, newest first. Payloads are not checked."""
    seen: set[str] = set()
    pending = counted_ids(run, transition)
    while pending:
        name = pending.pop(0)
        seen.add(name)
        with contextlib.suppress(DamagedError):
            if manifest := run.read(Manifest, f"checkpoints/{name}"):
                yield manifest
            else:  # pruned since the listing, so there is a newer one
                pending = [name for name in counted_ids(run, transition) if name not in seen]


def newest_manifest(run: RunFolder, transition: Transition) -> Manifest | None:
    return next(manifests(run, transition), None)


def frozen_chunks(run: RunFolder) -> set[str]:
    """All that the run's checkpoints refer to, whether or not they count. Raises if a manifest is unreadable."""
    chunks, seen = set[str](), set[str]()
    while names := set(stored_ids(run)) - seen:
        seen |= names
        found = [run.read(Manifest, f"checkpoints/{name}") for name in names]
        chunks.update(*(each.frozen.chunks for each in found if each and each.frozen and not each.emptied))
        if None not in found:  # one that was pruned since the listing has a successor
            break
    return chunks


def prune(run: RunFolder, transition: Transition, newest: Manifest, stored: list[str], keep_best: int) -> list[str]:
    """Of the `stored` ids, newest first, keep the last N positions, the best M and the anchor. Returns those left.

    Call it only after seeing `transition` still in force *after* the last commit. Whoever starts the next
    generation then finds that commit, and does not build on what is pruned here.

    It counts positions, not checkpoints: when duplicate steps both commit the last batch, either one's state
    may be on its way to the evaluation.
    """
    policy = transition.spec.checkpoint
    counted = lineage(stored, transition)
    if not counted or parse_id(counted[0])[0] != newest.standing.position:
        return stored  # a late duplicate, which does not know the best epochs since
    best = newest.standing.best[:keep_best]
    positions = list(dict.fromkeys(parse_id(name)[0] for name in counted))
    wanted = {*positions[: policy.keep_last], *(score.position for score in best)}
    kept = {name for name in counted if parse_id(name)[0] in wanted or name == transition.anchor}
    left = [name for name in stored if name in kept or parse_id(name)[1] > transition.generation]
    for name in stored:
        if name not in left:
            delete(run, name)
    return left


def _orphans(run: RunFolder) -> Iterator[tuple[str, KeyInfo]]:
    """Yield the payloads that have no manifest, each with its checkpoint's id."""
    payloads, committed = run.store.entries(f"{run.prefix}payloads/"), set(stored_ids(run))
    for entry in payloads:
        if (name := entry.key.rpartition("/")[2].partition(".")[0]) not in committed:
            yield name, entry


def sweep(
    run: RunFolder, older_than: float, *, spare: Container[Position] = (), dry_run: bool = False
) -> list[KeyInfo]:
    """Remove and return old payloads that have no manifest. Younger ones may belong to a commit in progress."""

    def is_spared(name: str) -> bool:
        return re.fullmatch(CHECKPOINT_ID, name) is not None and parse_id(name)[0] in spare

    old = [entry for name, entry in _orphans(run) if entry.modified < older_than and not is_spared(name)]
    if not dry_run:
        for entry in old:
            run.store.delete(entry.key)
        run.store.sweep(f"{run.prefix}payloads/", older_than)
    return old


def sweep_completed(run: RunFolder, final: Manifest) -> None:
    """Remove a completed run's unfinished commits of earlier batches, which can no longer count."""
    for name, entry in _orphans(run):
        if re.fullmatch(CHECKPOINT_ID, name) and parse_id(name)[0] < parse_id(final.id)[0]:
            run.store.delete(entry.key)
    run.store.clear(f"{run.prefix}witnesses/")
    for name in set(run.names("galleries")) - {final.weights_sha256}:  # from before the run was extended
        run.store.delete(run.key(f"galleries/{name}"))
