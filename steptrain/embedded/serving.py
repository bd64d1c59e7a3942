"""Runs a home's host inside this process."""

import atexit
import contextlib
import logging
import os
import secrets
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, NoReturn, Self

from steptrain.embedded.home import Address, Home, HostSettings
from steptrain.system.installation import PACKAGE_FOLDER, app_root

if TYPE_CHECKING:
    from steptrain.host import Host

_log = logging.getLogger(__name__)

# Every account on this machine can reach loopback, and uploaded code runs as the host's owner.
_KEYED_ROUTES = frozenset({"uploads"})


class Terminated(SystemExit):
    """The process was asked to end by a signal other than Ctrl-C."""

    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number
        super().__init__(self.exit_code)


def exit_normally_on_signals() -> None:
    """Turn termination signals into a normal exit, so that running steps commit a checkpoint in the exit hook."""

    def terminate(number: int, _frame: FrameType | None) -> NoReturn:
        raise Terminated(number)

    for name in ("SIGTERM", "SIGHUP", "SIGBREAK"):
        number = getattr(signal, name, None)
        if number is not None and signal.getsignal(number) == signal.SIG_DFL:  # respect nohup
            signal.signal(number, terminate)


@dataclass(frozen=True)
class Serving:
    """A running host. It takes the process over: environment, working folder, import path and logging."""

    _home: Home
    _host: "Host"
    address: Address
    _stop_mark: str

    @classmethod
    def claim(
        cls,
        home: Home,
        settings: HostSettings,
        *,
        background: bool = False,
        lasting: bool = False,
        will_train: bool = False,
        bind: str = "127.0.0.1",
        port: int = 0,
        key: str | None = None,
    ) -> Self | None:
        """Start serving `home`, or return None if its lock is taken."""
        stop_mark = home.stop_mark()
        lock = home.try_lock()
        if lock is None:
            return None
        # Exit hooks run in reverse order, so no successor starts before the app's steps have committed.
        atexit.register(lock.release)
        home.withdraw()
        _take_over_process(home, settings)
        if will_train:
            from steptrain.executors import dispatch

            dispatch.warm_up()

        from steptrain.host import Host  # loads aiohttp and the Azure SDK, which most commands never need

        key = key or secrets.token_urlsafe(32)
        host = Host(app_root(), home.database, key=key, bind=bind, port=port, keyed_routes=_KEYED_ROUTES)
        host.start()
        hashes = settings.settings_hash, settings.storage_hash
        address = Address(host.url, os.getpid(), str(home.path), background, *hashes, lasting)
        home.publish(address, key)
        _log.info("Serving %s at %s as process %d", home.path, host.url, address.pid)
        return cls(home, host, address, stop_mark)

    def must_stop(self) -> bool:
        """Whether a stop was asked for, or the home was moved or deleted."""
        return (
            self._host.stop_requested.is_set()
            or self._home.stop_mark() != self._stop_mark
            or self._home.address() != self.address
        )

    def run(self, idle_limit_seconds: float | None = None) -> None:
        """Block until the host must stop, or has been idle for that long."""
        while not self.must_stop():
            if idle_limit_seconds is not None and self._host.idle_seconds() >= idle_limit_seconds:
                return
            self._host.stop_requested.wait(0.2)

    def stays_busy(self, seconds: float) -> bool:
        """Whether the host is busy for all of `seconds`. An orchestration outlives its run's end by a moment."""
        return not wait_until(lambda: not self._host.busy(), seconds)

    def close(self) -> None:
        if self._home.address() == self.address:
            self._home.withdraw()
        self._host.stop()
        _log.info("Process %d stopped serving", self.address.pid)


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _take_over_process(home: Home, settings: HostSettings) -> None:
    os.environ.update(settings.environ)
    # The user's folder may hold a host.json, which the Durable SDK would parse, or a models/ of its own.
    with contextlib.suppress(FileNotFoundError):
        if Path.cwd() != PACKAGE_FOLDER.parent:
            sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path.cwd()]
    os.chdir(app_root())

    home.rotate_log()
    handler = logging.FileHandler(home.log, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.root.addHandler(handler)
    logging.root.setLevel(logging.INFO)
    for name in ("aiohttp.access", "azure"):  # a line for each request, with URLs that can hold keys
        logging.getLogger(name).setLevel(logging.WARNING)
