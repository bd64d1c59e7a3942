"""The environment that an embedded host runs in."""

import hashlib
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import steptrain
from steptrain.embedded.home import Home
from steptrain.system.host_config import ACTIVITY_SLOTS, OVERRIDE_PREFIX
from steptrain.system.machine import usable_cores

# Names are compared in upper case, which is how Windows keeps them.
_STORAGE = ("STEPTRAIN_STORE", "AZUREWEBJOBSSTORAGE")
_SETTINGS = ("STEPTRAIN_", "AZUREWEBJOBSSTORAGE", OVERRIDE_PREFIX.upper(), "MLFLOW_TRACKING_", "MLFLOW_EXPERIMENT_NAME")
_CLIENT_ONLY = ("STEPTRAIN_HOST", "STEPTRAIN_KEY")
_ALLOW_CODE = "STEPTRAIN_ALLOW_CODE"
_AZUREML_CONFIG = "STEPTRAIN_AZUREML_CONFIG"


@dataclass(frozen=True)
class HostSettings:
    """The hashes let a caller see that a host has other settings, with no secret written to the home."""

    environ: Mapping[str, str] = field(repr=False)
    settings_hash: str
    storage_hash: str


def host_settings(home: Home, environ: Mapping[str, str], folder: Path, *, loopback: bool = True) -> HostSettings:
    """Fill in the defaults, and anchor relative paths at `folder`, since the host has another working folder."""

    def absolute(path: str) -> str:
        return os.path.normpath(folder / Path(path).expanduser())

    result = {name: value for name, value in environ.items() if name not in _CLIENT_ONLY}
    store = result.get("STEPTRAIN_STORE") or str(home.store)
    result["STEPTRAIN_HOME"] = str(home.path)
    result["STEPTRAIN_STORE"] = store if store.startswith("blob:") else absolute(store)
    result["STEPTRAIN_DATA_DIR"] = absolute(result.get("STEPTRAIN_DATA_DIR") or "data")
    if config := result.get(_AZUREML_CONFIG, "").strip():
        result[_AZUREML_CONFIG] = absolute(config)
    result.setdefault(_ALLOW_CODE, "1")
    slots = OVERRIDE_PREFIX + ACTIVITY_SLOTS
    if slots.upper() not in map(str.upper, result):
        result[slots] = str(usable_cores())

    def digest(prefixes: tuple[str, ...], *more: str | None) -> str:
        chosen = {name.upper(): value for name, value in result.items() if name.upper().startswith(prefixes)}
        return hashlib.sha256(json.dumps([chosen, *more], sort_keys=True).encode()).hexdigest()

    secrets = [result.get(name.strip()) for name in result.get("STEPTRAIN_SECRETS", "").split(",")]
    # A host left over from before an upgrade, or from another virtual environment, runs other code.
    settings_hash = digest(_SETTINGS, steptrain.__version__, sys.prefix, *secrets)
    if not loopback and _ALLOW_CODE not in environ:  # after the hash, since the user's own settings are the same
        del result[_ALLOW_CODE]
    return HostSettings(result, settings_hash, digest(_STORAGE))
