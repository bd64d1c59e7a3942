"""A step's data-parallel workers: joining them in torch's default process group, and the messages between them.

The first worker is the leader: it alone decides, and writes the store.

A worker may fail at any line, and must then join the collective that the others wait in. So there are only two
kinds, and every worker always knows which comes next: the reduction of gradients while the workers train batch after
batch, and otherwise an exchange of JSON. They switch to reductions after an order, and back by a vote in a reduction.
"""

import contextlib
import json
import os
import struct
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import distributed

from steptrain.errors import SettingError, UnavailableError
from steptrain.spec.schema import ResourcesSpec
from steptrain.steps.attempt import StepContext
from steptrain.steps.output import shown_lines
from steptrain.steps.payloads import StepResult
from steptrain.training import codec
from steptrain.training.failures import FailedElsewhere

# limits.stall_seconds is what ends a step that hangs, so torch's own limit must not come first.
_TIMEOUT = timedelta(days=1)
_LOOPBACK = {"linux": "lo", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo0")
# Most messages fit, and then cost one collective and not two.
_FIRST_BYTES = 1024
_LENGTH = struct.Struct("<Q")
_PRINT_SECONDS = 1.0


class Place(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    """The workers on this node."""

    @property
    def gpu(self) -> torch.device:
        """Workers share one only where `device: auto` finds too few."""
        return torch.device("cuda", self.local_rank % torch.cuda.device_count())


def place() -> Place:
    """A process that has joined no group is the only worker."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return Place()
    return _on_its_node(distributed.get_rank(), distributed.get_world_size())


def join_from_environment(resources: ResourcesSpec) -> int:
    """Join the group that torchrun's variables describe, if it has more than one worker. Returns this one's rank."""
    size = _number("WORLD_SIZE", 1)
    if size != resources.processes:
        raise SettingError(f"WORLD_SIZE is {size}, and the spec's resources ask for {resources.processes} workers")
    if size > 1 and not distributed.is_initialized():
        if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
            raise SettingError(f"{missing[0]} is not set, so the {size} workers cannot find each other")
        here = _on_its_node(_number("RANK", 0), size, size // (resources.nodes or 1))
        os.environ.update(LOCAL_RANK=str(here.local_rank), LOCAL_WORLD_SIZE=str(here.local_size))
        # Too few GPUs are reported by the step, which can tell the run.
        _join("nccl" if resources.device != "cpu" and _has_own_gpu(here) else "gloo", here)
    return place().rank


def join_on_this_machine(meeting_file: str) -> None:
    """The workers find each other through a file, and listen on loopback alone. They may serve any spec."""
    os.environ.update(GLOO_SOCKET_IFNAME=_LOOPBACK, NCCL_SOCKET_IFNAME=_LOOPBACK)
    here = _on_its_node(_number("RANK", 0), _number("WORLD_SIZE", 1))
    store = distributed.FileStore(meeting_file, here.size)  # type: ignore[attr-defined]
    store.set_timeout(_TIMEOUT)
    _join("cpu:gloo,cuda:nccl" if _has_own_gpu(here) else "gloo", here, store)


def _join(backend: str, here: Place, store: Any = None) -> None:
    """Without a store, torch finds the others through MASTER_ADDR and MASTER_PORT."""
    try:
        distributed.init_process_group(backend, timeout=_TIMEOUT, world_size=here.size, rank=here.rank, store=store)
    except RuntimeError as error:
        raise UnavailableError(f"worker {here.rank} could not join the others: {error}") from error


def _on_its_node(rank: int, size: int, per_node: int | None = None) -> Place:
    if size == 1:
        return Place()
    local_size = _number("LOCAL_WORLD_SIZE", per_node or size)
    return Place(rank, size, _number("LOCAL_RANK", rank % local_size), local_size)


def _has_own_gpu(here: Place) -> bool:
    return distributed.is_nccl_available() and torch.cuda.device_count() >= here.local_size


def _number(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise SettingError(f"{name} must be a whole number, not {text!r}", field=name)
    return int(text) if text else default


class WorkerLostError(UnavailableError):
    """The process group is broken, and cannot be used again."""


class WorkFinished(BaseException):
    """Raised in a follower, wherever it is, when the work is over. Only the result is still to come."""


class Team:
    """With one worker, nothing here costs anything."""

    def __init__(self, step: StepContext | None = None) -> None:
        self.begin(step)

    def begin(self, step: StepContext | None) -> None:
        """Begin an activity. Without a step's context, the team is this process alone."""
        self.place = place() if step else Place()
        self.rank, self.size = self.place.rank, self.place.size
        self.awaiting_order = True
        """Whether the followers wait for an order before their next batch."""
        self.leader_needs_sync: Callable[[], bool] = bool
        self.leave_reductions: Callable[[], None] | None = None
        """Set while a reduction comes next. It takes part in that one, only to vote for an exchange."""
        self.lost: WorkerLostError | None = None
        self._step, self._over = step, self.size == 1
        self._printed = ""
        """What a follower has yet to send to the leader."""
        self._printed_at = time.monotonic()

    def needs_sync(self) -> bool:
        """True if the workers should sync after this batch."""
        if self.rank == 0:
            return self.leader_needs_sync()
        assert self._step is not None
        if time.monotonic() > self._printed_at + _PRINT_SECONDS:
            self._note_printed(self._step)
        return bool(self._printed or self._step.interruption)

    def order(self, kind: str, **details: Any) -> None:
        if self.size > 1:
            self.exchange({"kind": kind, **details})

    def next_order(self) -> dict[str, Any]:
        order: dict[str, Any] = self.exchange()[0]
        return order

    def exchange(self, value: Any = None) -> list[Any]:
        """Every worker's JSON value, by rank. Raises FailedElsewhere in the leader, and WorkFinished in a follower."""
        return [value] if self.size == 1 else self._exchange({"value": value})

    def exchange_states(self, state: Any) -> list[Any]:
        """Like `exchange`, for a value that may hold tensors."""
        if self.size == 1:
            return [state]
        return [codec.decode_text(each) for each in self.exchange(codec.encode_text(state))]

    def finish(self, failure: tuple[StepResult, str] | None = None) -> None:
        """End the work for all. A follower gives the failure that makes it do so."""
        if not self._over and self.lost is None:
            with contextlib.suppress(WorkFinished):
                self._exchange({"over": True, "failure": failure and [failure[0].to_json(), failure[1]]})

    def share_result(self, result: StepResult | None, kind: type[StepResult]) -> StepResult:
        """The leader's result, for every worker."""
        with contextlib.suppress(FailedElsewhere):  # the leader's result came first
            self.finish()
        return kind.model_validate_json(self.share(json.dumps(result.to_json()).encode() if result else b""))

    def share(self, data: bytes, source: int = 0) -> bytes:
        """One worker's bytes. Call it only straight after a collective, so that none can have failed since."""
        with self.collective():
            length = torch.tensor([len(data)], device=self._device)
            distributed.broadcast(length, source)
            carrier = self._as_tensor(data if self.rank == source else b"", int(length))
            distributed.broadcast(carrier, source)
            return carrier.cpu().numpy().tobytes()

    @contextlib.contextmanager
    def collective(self) -> Iterator[None]:
        """Wrap every collective in this, to turn a broken connection into WorkerLostError."""
        if self.lost is not None:
            raise self.lost
        try:
            yield
        except RuntimeError as error:
            self.lost = WorkerLostError(f"worker {self.rank} lost its connection to the others: {error}")
            raise self.lost from error

    def _exchange(self, message: dict[str, Any]) -> list[Any]:
        step = self._step
        assert step is not None
        if self.leave_reductions is not None:
            self.leave_reductions()
        if self.rank > 0:
            self._note_printed(step)
            message |= {"printed": self._printed, "interruption": step.interruption}
        messages = [json.loads(data) for data in self._gather(json.dumps(message).encode())]
        self._over = any(each.get("over") for each in messages)
        if self.rank > 0:
            self._printed = ""
            step.output.mark_logged()
            if self._over:
                raise WorkFinished
        for rank, each in enumerate(messages[1:], 1) if self.rank == 0 else ():
            if lines := shown_lines(each["printed"]):
                step.output.add("".join(f"[worker {rank}] {line}\n" for line in lines))
            step.interruption = step.interruption or each["interruption"]
        for rank, each in enumerate(messages):
            if failure := each.get("failure"):
                raise FailedElsewhere(rank, StepResult.model_validate(failure[0]), failure[1])
        return [each.get("value") for each in messages]

    def _gather(self, data: bytes) -> list[bytes]:
        framed = _LENGTH.pack(len(data)) + data
        parts = self._gather_evenly(framed[:_FIRST_BYTES], _FIRST_BYTES)
        ends = [_LENGTH.size + _LENGTH.unpack_from(part)[0] for part in parts]
        if max(ends) > _FIRST_BYTES:
            rests = self._gather_evenly(framed[_FIRST_BYTES:], max(ends) - _FIRST_BYTES)
            parts = [part + rest for part, rest in zip(parts, rests, strict=True)]
        return [part[_LENGTH.size : end] for part, end in zip(parts, ends, strict=True)]

    def _gather_evenly(self, data: bytes, length: int) -> list[bytes]:
        with self.collective():
            own = self._as_tensor(data, length)
            parts = [torch.empty_like(own) for _ in range(self.size)]
            distributed.all_gather(parts, own)
            return [part.cpu().numpy().tobytes() for part in parts]

    def _as_tensor(self, data: bytes, length: int) -> torch.Tensor:
        return torch.from_numpy(np.frombuffer(data.ljust(length), np.uint8).copy()).to(self._device)

    @property
    def _device(self) -> torch.device:
        return self.place.gpu if distributed.get_backend() == "nccl" else torch.device("cpu")

    def _note_printed(self, step: StepContext) -> None:
        self._printed_at = time.monotonic()
        self._printed += step.settings.mask(step.output.drain())
