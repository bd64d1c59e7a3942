"""A pytest plugin that has steptrain's processes start as forks (startup/forks.py), and skip fsync.

A fork is not its parent's child, and shares its memory layout with other forks. A test that depends on either, or
that wants real writes to disk, is marked `real_processes`. A host that tests share keeps the setting of the first.
"""

import os
import sys
import tempfile

import pytest

from tests.support.plugins.tiers import STARTUP_FOLDER
from tests.support.startup import forks

_FOLDER = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption("--real-processes", action="store_true", help="treat every test as marked real_processes")


def pytest_configure(config):
    config.addinivalue_line("markers", "real_processes: its processes start anew, and are not forks")
    config.addinivalue_line("markers", "preloaded(*modules): its step processes have imported these already")
    if hasattr(config, "workerinput"):
        config.stash[_FOLDER] = config.workerinput["forks_folder"]
    else:
        folder = tempfile.TemporaryDirectory(prefix="forks-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        config.stash[_FOLDER] = folder.name


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["forks_folder"] = node.config.stash[_FOLDER]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    is_real = item.config.option.real_processes or item.get_closest_marker("real_processes")
    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux" and not is_real:
            patch.setattr(os, "fsync", lambda _descriptor: None)  # only a power cut could tell the difference
            modules = [name for mark in item.iter_markers("preloaded") for name in mark.args]
            patch.setenv(forks.FOLDER_VARIABLE, item.config.stash[_FOLDER])
            patch.setenv(forks.MODULES_VARIABLE, " ".join(modules))
            if STARTUP_FOLDER not in os.environ.get("PYTHONPATH", ""):
                patch.setenv("PYTHONPATH", STARTUP_FOLDER, prepend=os.pathsep)
        return (yield)
