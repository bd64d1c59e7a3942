"""Connects a client to a home's host, and starts one if none is running."""

import os
import subprocess
import time
import warnings
from enum import IntEnum, auto
from pathlib import Path

from steptrain.embedded import processes
from steptrain.embedded.home import Home
from steptrain.embedded.processes import LiveHost
from steptrain.embedded.serving import Serving
from steptrain.embedded.settings import HostSettings, host_settings
from steptrain.errors import NotFoundError, SteptrainError


class Need(IntEnum):
    """What a call needs from the host."""

    RECORDS = auto()  # to read or mark runs: any host on the same store will do
    TRAINING = auto()  # to train an existing run: the host should have all of the caller's settings
    NEW_RUN = auto()  # the same, and the only reason to create a home


class NoHomeError(NotFoundError):
    """No run was ever started here."""


class StoppedError(SteptrainError):
    """Someone stopped the host on purpose, so it must not be restarted automatically."""

    code = "host_stopped"


class Launcher:
    """With `foreground`, a missing host is run inside this process, and the caller must `close` it.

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
        """Wait between two polls of a run. Each poll briefly takes a core from training."""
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
            raise StoppedError("The host was stopped. Unfinished runs carry on when it next starts.")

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
            processes.spawn(self.home, self._settings())

    def _settings(self) -> HostSettings:
        return host_settings(self.home, os.environ, self._folder)

    def _join_or_start(self, need: Need) -> LiveHost:
        home, settings = self.home, self._settings()
        if need is Need.NEW_RUN:
            home.create()
        elif not home.exists():
            raise NoHomeError(
                f"There are no runs in {home.path}. Go to the folder where the run was started, or set STEPTRAIN_HOME."
            )
        stop_mark = home.stop_mark()
        child: subprocess.Popen[bytes] | None = None
        may_replace = True
        deadline = time.monotonic() + processes.PATIENCE_SECONDS
        while time.monotonic() < deadline:
            if host := processes.find(home):
                if _has_needed_settings(host, settings, need):
                    return host
                if not (may_replace and processes.retire_if_idle(home, host)):
                    _warn_of_other_settings(host)
                    return host
                may_replace = False  # or two callers could replace each other's hosts for ever
            elif self._foreground:
                self._serving = self._serving or Serving.claim(home, settings, will_train=need >= Need.TRAINING)
            elif child is not None and child.returncode:
                raise SteptrainError(f"The host did not start: {_last_line(home.log)} (see {home.log})")
            elif (child is None or child.returncode == 0) and not home.is_locked():
                home.create()
                child = processes.spawn(home, settings)
            self.check_not_stopped(stop_mark)
            may_replace = may_replace and child is None
            time.sleep(0.02)
        address = home.address()
        raise SteptrainError(
            f"The host of {home.path}{f' (process {address.pid})' if address else ''} does not answer. "
            f"See {home.log}, or try `steptrain stop`."
        )


def _has_needed_settings(host: LiveHost, settings: HostSettings, need: Need) -> bool:
    if need is Need.RECORDS:
        return host.address.storage_hash == settings.storage_hash
    return host.address.settings_hash == settings.settings_hash


def _warn_of_other_settings(host: LiveHost) -> None:
    warnings.warn(
        f"The running host (process {host.address.pid}) was started with other STEPTRAIN_* or storage "
        "settings, or by another installation, and keeps its own. To apply yours, `steptrain stop` it first.",
        stacklevel=2,
    )


def _last_line(log: Path) -> str:
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
    return lines[-1] if lines else "it left no message"
