"""How steptrain is installed: where the function app's files are, and which extras are present."""

import importlib.util
import sys
from pathlib import Path

from steptrain.errors import SettingError

PACKAGE_FOLDER = Path(__file__).resolve().parents[1]


def app_root() -> Path:
    """Return the folder that holds function_app.py: inside the package in a wheel, above it in a checkout."""
    bundled = PACKAGE_FOLDER / "_app"
    return bundled if bundled.is_dir() else PACKAGE_FOLDER.parent


def require_extra(user: str, extra: str, packages: dict[str, str], field: str | None = None) -> None:
    """Raise SettingError unless the extra is installed. `packages` maps each of its modules to the name for pip."""
    if not all(map(importlib.util.find_spec, packages)):
        command = f"{sys.executable} -m pip install {' '.join(packages.values())}"
        raise SettingError(f"{user} needs the {extra} extra: run `{command}`", field=field)
