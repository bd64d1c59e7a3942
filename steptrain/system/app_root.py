"""Where the function app's files are."""

from pathlib import Path


def app_root() -> Path:
    """The folder that holds function_app.py: inside the package in a wheel, above it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    bundled = package / "_app"
    return bundled if bundled.is_dir() else package.parent
