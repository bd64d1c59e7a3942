"""Joining the data-parallel workers of a step in torch's default process group, and a worker's place among them."""

import os
import sys
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import distributed

from steptrain.errors import SettingError, UnavailableError
from steptrain.spec.schema import ResourcesSpec

# limits.stall_seconds is what ends a step that hangs, so torch's own limit must not come first.
_TIMEOUT = timedelta(days=1)
_LOOPBACK = {"linux": "lo", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo0")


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
