"""The Functions host's settings that both the app and the embedded host use."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steptrain.errors import SettingError

OVERRIDE_PREFIX = "AzureFunctionsJobHost__"
ACTIVITY_SLOTS = "extensions__durableTask__maxConcurrentActivityFunctions"

_TIME_SPAN = re.compile(r"(?:(\d+)\.)?(\d+):(\d\d):(\d\d(?:\.\d+)?)")


@dataclass(frozen=True)
class HostConfig:
    function_timeout_seconds: float | None
    activity_slots: int
    hub_name: str


def read_host_config(root: Path, environ: Mapping[str, str]) -> HostConfig:
    """Read host.json under `root`, with the AzureFunctionsJobHost__ overrides that Azure honours."""
    try:
        document = json.loads((root / "host.json").read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingError(f"{root / 'host.json'} cannot be read: {error}") from error
    overrides = {name.lower(): value for name, value in environ.items()}

    def setting(path: str, default: str) -> str:
        node: Any = document
        for name in path.split("__"):
            node = node.get(name) if isinstance(node, dict) else None
        return overrides.get((OVERRIDE_PREFIX + path).lower(), default if node is None else str(node))

    slots = setting(ACTIVITY_SLOTS, "10")
    if not slots.isdecimal() or int(slots) < 1:
        raise SettingError(f"maxConcurrentActivityFunctions must be 1 or more, not {slots!r}")
    return HostConfig(
        # Five minutes is the shortest default of any plan.
        function_timeout_seconds=_timeout_seconds(setting("functionTimeout", "00:05:00")),
        activity_slots=int(slots),
        hub_name=setting("extensions__durableTask__hubName", "TestHubName"),
    )


def get_ignoring_case(environ: Mapping[str, str], name: str) -> str:
    """Look a setting up as the Functions host does. Windows turns names to upper case."""
    values = (value for key, value in environ.items() if key.lower() == name.lower())
    return environ.get(name, next(values, "")).strip()


def _timeout_seconds(text: str) -> float | None:
    if text == "-1":
        return None
    match = _TIME_SPAN.fullmatch(text)
    if match is None:
        raise SettingError(f"functionTimeout must be hh:mm:ss, or -1 for none, not {text!r}")
    days, hours, minutes, seconds = (float(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
