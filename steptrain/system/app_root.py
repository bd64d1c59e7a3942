"""Where the function app's files are."""

from pathlib import Path

PACKAGE_FOLDER = Path(__file__).resolve().parents[1]


def app_root() -> Path:
    """Return the folder that holds function_app.py: inside the package in a wheel, above it in a checkout."""
    bundled = PACKAGE_FOLDER / "_app"
    return bundled if bundled.is_dir() else PACKAGE_FOLDER.parent
