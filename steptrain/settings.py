"""The function app's settings, read from the environment."""

import functools
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, quote_plus

from steptrain.errors import SettingError
from steptrain.store import Store, open_store
from steptrain.system import core_tools
from steptrain.system.host_config import read_host_config
from steptrain.system.installation import app_root

ALLOW_CODE = "STEPTRAIN_ALLOW_CODE"
MAX_COMPUTE_HOURS = "STEPTRAIN_MAX_COMPUTE_HOURS"
SECRETS = "STEPTRAIN_SECRETS"
TRACKING_URI = "MLFLOW_TRACKING_URI"
EXPERIMENT_NAME = "MLFLOW_EXPERIMENT_NAME"
# MLflow reads these only from the environment. A value that is set on the host takes precedence.
MLFLOW_DEFAULTS = {
    "MLFLOW_CONFIGURE_LOGGING": "false",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    # A request that timed out may still have been carried out, so the reporter checks before it sends again.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}

_PREFIXES = ("STEPTRAIN_", "AZUREWEBJOBSSTORAGE", "AZUREFUNCTIONSJOBHOST__", TRACKING_URI, EXPERIMENT_NAME)


@dataclass(frozen=True)
class Settings:
    store: Store
    data_dir: Path
    data_mirror: str | None = None
    max_compute_hours: float | None = None
    function_timeout_seconds: float | None = None
    activity_slots: int = 1
    allow_code: bool = False
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The secrets that a spec may ask for. The value is empty where one is listed but not set."""
    tracking_uri: str | None = field(default=None, repr=False)
    """It may hold a password, so no message quotes it."""
    experiment_name: str | None = None
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The raw variables, from which each executor reads its own settings."""

    def is_on(self, name: str) -> bool:
        return _is_on(self.environ.get(name, ""))

    def mask(self, text: str) -> str:
        """Replace secrets by ***, also URL-encoded, and line by line since a log splits a multi-line secret."""
        pieces = {piece.strip() for value in self.secrets.values() for piece in (value, *value.splitlines())}
        pieces |= {quoted for piece in pieces for quoted in (quote(piece), quote(piece, ""), quote_plus(piece))}
        for piece in sorted(pieces, key=len, reverse=True):
            if piece and (len(piece) > 3 or piece in self.secrets.values()):
                text = text.replace(piece, "***")
        return text


def current_settings() -> Settings:
    """Read the settings from the environment. They are cached, with the store's connection, until it changes."""
    return _settings(relevant(os.environ))


def relevant(environ: Mapping[str, str]) -> frozenset[tuple[str, str]]:
    """Return the variables that the settings depend on."""
    names = [name for name in environ if name.upper().startswith((*_PREFIXES, *core_tools.VARIABLES))]
    names += _secret_names(environ)
    return frozenset((name, environ.get(name, "")) for name in names)


def _secret_names(environ: Mapping[str, str]) -> list[str]:
    return environ.get(SECRETS, "").replace(",", " ").split()


@functools.lru_cache(maxsize=1)
def _settings(variables: frozenset[tuple[str, str]]) -> Settings:
    environ = dict(variables)
    host = read_host_config(app_root(), environ)
    return Settings(
        store=open_store(environ),
        data_dir=Path(environ.get("STEPTRAIN_DATA_DIR") or "data").expanduser().absolute(),
        data_mirror=environ.get("STEPTRAIN_DATA_MIRROR") or None,
        max_compute_hours=_hours(environ.get(MAX_COMPUTE_HOURS)),
        function_timeout_seconds=host.function_timeout_seconds,
        activity_slots=host.activity_slots,
        allow_code=_is_on(environ.get(ALLOW_CODE, "")),
        secrets={name: environ[name] for name in _secret_names(environ)},
        tracking_uri=environ.get(TRACKING_URI, "").strip() or None,
        environ=environ,
        experiment_name=environ.get(EXPERIMENT_NAME) or None,
    )


def _is_on(text: str) -> bool:
    return text.strip().lower() in {"1", "true", "yes", "on"}


def _hours(text: str | None) -> float | None:
    if not text:
        return None
    try:
        hours = float(text)
    except ValueError:
        hours = math.nan
    if not 0 < hours < math.inf:
        raise SettingError(f"{MAX_COMPUTE_HOURS} must be a number above 0, not {text!r}", field=MAX_COMPUTE_HOURS)
    return hours
