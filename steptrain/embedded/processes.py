"""A home's host as other processes see it: finding it, starting one in the background, stopping it."""

import contextlib
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import requests

from steptrain.embedded.home import Address, Home
from steptrain.embedded.settings import HostSettings
from steptrain.errors import UnavailableError
from steptrain.system.app_root import app_root

# How long a host may take to start or to stop. A stopping host first lets its steps commit a checkpoint.
PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class LiveHost:
    address: Address
    key: str = field(repr=False)
    busy: bool = False


def find(home: Home) -> LiveHost | None:
    """Return the host that serves `home` now. One that is starting or stopping does not count."""
    address, key = home.address(), home.key()
    if address is None or key is None or not home.is_locked():
        return None
    status = _admin("GET", "status", address, key)
    if not isinstance(status, dict) or status.get("pid") != address.pid:
        return None
    return LiveHost(address, key, bool(status.get("busy")))


def spawn(home: Home, settings: HostSettings) -> "subprocess.Popen[bytes]":
    """Start a background host. It outlives this process, and Ctrl-C in this terminal does not reach it."""
    detached: dict[str, Any] = {"start_new_session": True}
    if sys.platform == "win32":
        detached = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
    with home.log.open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "steptrain.embedded", home.stop_mark()],
            cwd=app_root(),  # -m imports from the working folder first, so it must not be the user's
            env=settings.environ,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            **detached,
        )
    # A notebook may live for days, and would keep each finished host as a zombie.
    threading.Thread(target=process.wait, name="steptrain-host-reaper", daemon=True).start()
    return process


def retire_if_idle(home: Home, host: LiveHost) -> bool:
    """End an idle background host to make way for another. Unlike `stop`, this does not end waiting clients."""

    def idle() -> bool:
        current = find(home)
        return current is None or not current.busy

    # An orchestration outlives its run's last status by a moment, and the next command may come that soon.
    if not host.address.background or not _wait_until(idle, 1):
        return False
    _admin("POST", "stop", host.address, host.key)
    return _wait_until(lambda: home.address() != host.address or not home.is_locked(), PATIENCE_SECONDS)


def stop(home: Home) -> bool:
    """Stop the home's host and the clients that watch its runs. Wait for it, and return whether there was a host."""
    if not home.exists():
        return False
    # Hosts watch the mark too, so it also ends one that is not listening yet.
    home.mark_stopped()
    if not home.is_locked():
        return False
    address = home.address()
    if host := find(home):
        _admin("POST", "stop", host.address, host.key)

    def was_replaced() -> bool:
        return address is not None and home.address() not in (None, address)

    if not _wait_until(lambda: not home.is_locked() or was_replaced(), PATIENCE_SECONDS):
        process = f"process {address.pid}" if address else "its process"
        raise UnavailableError(f"The host of {home.path} does not stop. End {process}; no run is lost.")
    if address is not None:
        _wait_until(lambda: not _is_running(address.pid), 10)
    return True


def _admin(method: str, verb: str, address: Address, key: str) -> object:
    with requests.Session() as session, contextlib.suppress(requests.RequestException):
        session.trust_env = False  # no proxy
        return session.request(
            method,
            f"{address.url}/admin/host/{verb}",
            headers={"x-functions-key": key},
            timeout=5,
            allow_redirects=False,
        ).json()
    return None


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _is_running(pid: int) -> bool:
    import psutil  # only `steptrain stop` needs it

    try:
        # In a container, there may be nobody to reap a finished process.
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
