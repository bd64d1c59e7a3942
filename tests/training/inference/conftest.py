import functools
import importlib.metadata

import pytest

from tests.support.trained_runs import (  # noqa: F401
    desk,
    digits_run,
    letters_run,
    photo_run,
    server,
    train,
    unbroken_letters_run,
)

_installed = functools.cache(importlib.metadata.packages_distributions)


@pytest.fixture(autouse=True)
def installed_packages_read_once(monkeypatch):
    """Each rebuild of a model lists them, which takes a second where all the tests' libraries are installed."""
    monkeypatch.setattr(importlib.metadata, "packages_distributions", _installed)
