"""A home: the folder that holds an embedded host's database, store and address, and the settings of that host.

The process that holds the lock is the home's host. A lock is freed when its process dies and is not copied
with the folder, so the address and the key are trusted only while it is held.
"""

import contextlib
import hashlib
import json
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from filelock import BaseFileLock, FileLock, Timeout

import steptrain
from steptrain.errors import SettingError
from steptrain.system.files import when_not_busy, write_private
from steptrain.system.host_config import ACTIVITY_SLOTS, OVERRIDE_PREFIX
from steptrain.system.machine import usable_cores

_MAX_LOG_BYTES = 5 << 20
# Names are compared in upper case, which is how Windows keeps them.
_STORAGE = ("STEPTRAIN_STORE", "AZUREWEBJOBSSTORAGE")
_SETTINGS = ("STEPTRAIN_", "AZUREWEBJOBSSTORAGE", OVERRIDE_PREFIX.upper(), "MLFLOW_TRACKING_", "MLFLOW_EXPERIMENT_NAME")
_CLIENT_ONLY = ("STEPTRAIN_HOST", "STEPTRAIN_KEY")
_ALLOW_CODE = "STEPTRAIN_ALLOW_CODE"
_DATA_DIR = "STEPTRAIN_DATA_DIR"
_AZUREML_CONFIG = "STEPTRAIN_AZUREML_CONFIG"


@dataclass(frozen=True)
class Address:
    """What a host publishes about itself once it listens."""

    url: str
    pid: int
    home: str
    background: bool
    settings_hash: str
    storage_hash: str
    lasting: bool = False
    """The host runs until it is stopped, so links to it stay valid. Other hosts exit when their work is done."""


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.database = path / "host.db"
        self.store = path / "store"
        self.log = path / "host.log"
        self._address = path / "address.json"
        self._key = path / "key"
        self._lock = path / "host.lock"
        self._stop_mark = path / "stopped"

    @classmethod
    def from_environment(cls) -> Self:
        return cls(Path(os.environ.get("STEPTRAIN_HOME") or ".steptrain").expanduser().resolve())

    def exists(self) -> bool:
        """Whether a host was ever started here. STEPTRAIN_HOME may name a folder that is still empty."""
        with self._translating_errors():
            return any(path.exists() for path in (self.database, self.store, self.log))

    def create(self) -> None:
        with self._translating_errors():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            # In a folder that the user also keeps other things in, "*" would hide those from git.
            if not any(self.path.iterdir()):
                (self.path / ".gitignore").write_text("*\n")
            self.log.touch()

    def try_lock(self) -> BaseFileLock | None:
        lock = FileLock(self._lock, thread_local=False)
        with self._translating_errors():
            try:
                lock.acquire(blocking=False)
            except Timeout:
                return None
        return lock

    def is_locked(self) -> bool:
        if not self._lock.exists():
            return False
        lock = self.try_lock()
        if lock is not None:
            lock.release()
        return lock is None

    def publish(self, address: Address, key: str) -> None:
        with self._translating_errors():
            write_private(self._key, key)
            write_private(self._address, json.dumps(asdict(address), indent=2) + "\n")

    def withdraw(self) -> None:
        with contextlib.suppress(OSError):
            when_not_busy(self._address.unlink)

    def address(self) -> Address | None:
        """Return the published address, even of a dead host. Ignore one that came with a copied or moved home."""
        try:
            address = Address(**json.loads(when_not_busy(self._address.read_bytes)))
            return address if self.path.samefile(address.home) else None
        except (OSError, ValueError, TypeError):
            return None

    def key(self) -> str | None:
        try:
            return when_not_busy(self._key.read_bytes).decode().strip()
        except (OSError, ValueError):
            return None

    def stop_mark(self) -> str:
        """Return a value that changes with every `steptrain stop`, so that a client can tell a stop from a crash."""
        try:
            return when_not_busy(self._stop_mark.read_bytes)[:64].hex()
        except OSError:
            return ""

    def mark_stopped(self) -> None:
        with self._translating_errors():
            write_private(self._stop_mark, secrets.token_hex(8))

    def rotate_log(self) -> None:
        with contextlib.suppress(OSError):  # Windows cannot move a log that someone has open
            if self.log.stat().st_size > _MAX_LOG_BYTES:
                self.log.replace(self.log.with_suffix(".log.1"))
                self.log.touch()

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SettingError(
                f"{self.path} cannot be used as steptrain's home: {error.strerror or error}. "
                "Set STEPTRAIN_HOME to a folder that you can write to.",
                field="STEPTRAIN_HOME",
            ) from error


@dataclass(frozen=True)
class HostSettings:
    """A host's environment. The hashes show that a host has other settings, with no secret written to the home."""

    environ: Mapping[str, str] = field(repr=False)
    settings_hash: str
    storage_hash: str
    chosen_hash: str
    """The start of `settings_hash`. It leaves out the default data folder, which follows the working folder."""

    def are_ignored_by(self, host: Address) -> bool:
        """Whether that host lacks something that the user has set."""
        return not host.settings_hash.startswith(self.chosen_hash)


def host_settings(home: Home, environ: Mapping[str, str], folder: Path, *, loopback: bool = True) -> HostSettings:
    """Fill in the defaults, and anchor relative paths at `folder`, since the host has another working folder."""

    def absolute(path: str) -> str:
        return os.path.normpath(folder / Path(path).expanduser())

    result = {name: value for name, value in environ.items() if name not in _CLIENT_ONLY}
    store = result.get("STEPTRAIN_STORE") or str(home.store)
    result["STEPTRAIN_HOME"] = str(home.path)
    result["STEPTRAIN_STORE"] = store if store.startswith("blob:") else absolute(store)
    chosen_data_dir = result.pop(_DATA_DIR, None)
    if config := result.get(_AZUREML_CONFIG, "").strip():
        result[_AZUREML_CONFIG] = absolute(config)
    result.setdefault(_ALLOW_CODE, "1")
    slots = OVERRIDE_PREFIX + ACTIVITY_SLOTS
    if slots.upper() not in map(str.upper, result):
        result[slots] = str(usable_cores())

    def digest(prefixes: tuple[str, ...], *more: str | None) -> str:
        chosen = {name.upper(): value for name, value in result.items() if name.upper().startswith(prefixes)}
        return hashlib.sha256(json.dumps([chosen, *more], sort_keys=True).encode()).hexdigest()

    secret_values = [result.get(name.strip()) for name in result.get("STEPTRAIN_SECRETS", "").split(",")]
    # A host left over from before an upgrade, or from another virtual environment, runs other code.
    others_hash = digest(_SETTINGS, steptrain.__version__, sys.prefix, *secret_values)
    result[_DATA_DIR] = absolute(chosen_data_dir or "data")
    settings_hash = others_hash + digest((_DATA_DIR,))
    if not loopback and _ALLOW_CODE not in environ:  # after the hash, since the user's own settings are the same
        del result[_ALLOW_CODE]
    return HostSettings(result, settings_hash, digest(_STORAGE), settings_hash if chosen_data_dir else others_hash)
