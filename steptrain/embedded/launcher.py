"""A home's host as other processes see it: finding it, starting one, and stopping it."""

import contextlib
import os
import subprocess
import sys
import threading
import time
import warnings
from dataclasses import dataclass, field
from enum import IntEnum, auto
from pathlib import Path
from typing import Any

import requests

from steptrain.embedded.home import Address, Home, HostSettings, host_settings
from steptrain.embedded.serving import Serving, wait_until
from steptrain.errors import NotFoundError, SteptrainError, UnavailableError
from steptrain.system.installation import app_root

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
    """End an idle background host so that another can start. Unlike `stop`, this does not end waiting clients."""

    def idle() -> bool:
        current = find(home)
        return current is None or not current.busy

    # An orchestration outlives its run's last status by a moment, and the next command may come that soon.
    if not host.address.background or not wait_until(idle, 1):
        return False
    _admin("POST", "stop", host.address, host.key)
    return wait_until(lambda: home.address() != host.address or not home.is_locked(), PATIENCE_SECONDS)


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

    if not wait_until(lambda: not home.is_locked() or was_replaced(), PATIENCE_SECONDS):
        process = f"process {address.pid}" if address else "its process"
        raise UnavailableError(f"The host of {home.path} does not stop. End {process}; no run is lost.")
    if address is not None:
        wait_until(lambda: not _is_running(address.pid), 10)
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


def _is_running(pid: int) -> bool:
    import psutil  # only `steptrain stop` needs it

    try:
        # In a container, there may be nobody to reap a finished process.
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class Need(IntEnum):
    """What a call needs from the host."""

    RECORDS = auto()  # to read or mark runs: any host on the same store will do
    TRAINING = auto()  # to train an existing run: the host should have all of the caller's settings
    NEW_RUN = auto()  # the same, and a reason to create a home


class NoHomeError(NotFoundError):
    """No run was ever started here."""


class StoppedError(SteptrainError):
    """Someone stopped the host on purpose, so it must not be restarted automatically."""

    code = "host_stopped"


class Launcher:
    """Connects a client to a home's host, and starts one if none is running.

    With `foreground`, it starts the host inside this process, and the caller must `close` it.
    A command that will train later says so with `least_need`, and gets the right host at its first call.
    """

    def __init__(self, *, foreground: bool = False, least_need: Need = Need.RECORDS) -> None:
        self.home = Home.from_environment()
        self.host: LiveHost | None = None
        self._folder = Path.cwd()
        self._foreground = foreground
        self._least_need = least_need
        self._serving: Serving | None = None

    def connect(self, need: Need) -> LiveHost:
        # Settings are checked again before training, since a notebook's user may have fixed one.
        if self.host is None or (need is not Need.RECORDS and self._serving is None):
            self.host = self._join_or_start(max(need, self._least_need))
        return self.host

    def disconnect(self) -> None:
        self.host = None

    def wait_between_polls(self) -> None:
        """Wait between two polls of a run, since each poll briefly takes a core from training."""
        if self._serving is None:
            time.sleep(0.15)
        else:
            time.sleep(0.02)
            self._serving.stays_busy(0.48)  # returns early once the host's work is done

    def check_not_stopped(self, stop_mark: str) -> None:
        """Raise if the host was stopped since `stop_mark` was read."""
        if not self.home.exists():
            raise StoppedError(f"{self.home.path} was moved or deleted.")
        if self.home.stop_mark() != stop_mark or (self._serving and self._serving.must_stop()):
            raise StoppedError("The host was stopped. Unfinished runs continue when it next starts.")

    def close(self, *, hand_over: bool) -> None:
        """Stop this process's host, if any. With `hand_over`, a background host takes over its live runs."""
        serving, self._serving = self._serving, None
        if serving is None:
            return
        try:
            hand_over = hand_over and not serving.must_stop() and serving.stays_busy(seconds=2)
        finally:
            serving.close()
        if hand_over:
            spawn(self.home, self._settings())

    def _settings(self) -> HostSettings:
        return host_settings(self.home, os.environ, self._folder)

    def _join_or_start(self, need: Need) -> LiveHost:
        home, settings = self.home, self._settings()
        if need is Need.NEW_RUN or os.environ.get("STEPTRAIN_STORE"):  # a store elsewhere may have runs already
            home.create()
        elif not home.exists():
            raise NoHomeError(
                f"There are no runs in {home.path}. Go to the folder where the run was started, or set STEPTRAIN_HOME."
            )
        stop_mark = home.stop_mark()
        child: subprocess.Popen[bytes] | None = None
        may_replace = True
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            if host := find(home):
                same_store = host.address.storage_hash == settings.storage_hash
                if host.address.settings_hash == settings.settings_hash or (need is Need.RECORDS and same_store):
                    return host
                if not (may_replace and retire_if_idle(home, host)):
                    if settings.are_ignored_by(host.address):
                        _warn_of_other_settings(host)
                    return host
                may_replace = False  # or two callers could replace each other's hosts for ever
            elif self._foreground:
                self._serving = self._serving or Serving.claim(home, settings, will_train=need >= Need.TRAINING)
            elif child is not None and child.returncode:
                raise SteptrainError(f"The host did not start: {_last_line(home.log)} (see {home.log})")
            elif (child is None or child.returncode == 0) and not home.is_locked():
                home.create()
                child = spawn(home, settings)
            self.check_not_stopped(stop_mark)
            may_replace = may_replace and child is None
            time.sleep(0.02)
        address = home.address()
        raise SteptrainError(
            f"The host of {home.path}{f' (process {address.pid})' if address else ''} does not answer. "
            f"See {home.log}, or try `steptrain stop`."
        )


def _warn_of_other_settings(host: LiveHost) -> None:
    warnings.warn(
        f"The running host (process {host.address.pid}) was started with other STEPTRAIN_* or storage "
        "settings, or by another installation, and keeps its own. To apply yours, `steptrain stop` it first.",
        stacklevel=2,
    )


def _last_line(log: Path) -> str:
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
    return lines[-1] if lines else "it left no message"
