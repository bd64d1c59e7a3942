"""Keeps the user's settings and the network out of the tests, and provides the stores."""

import gc
import os
import shutil
import signal
import socket
import tempfile
import uuid
from pathlib import Path

import pytest

from steptrain.executors.local.pool import ProcessExecutor
from steptrain.store import FolderStore, open_store
from tests.support.azurite import Azurite, missing_requirement

pytest_plugins = ["tests.support.plugins.no_skips", "tests.support.plugins.tiers", "tests.support.plugins.processes"]

# Carries the user's data folder to xdist's workers, which start after STEPTRAIN_DATA_DIR has been cleared.
FULL_DATA_DIR = "PYTEST_STEPTRAIN_DATA_DIR"


def pytest_addoption(parser):
    parser.addoption("--harsh", metavar="SETTING", help="put every host in its harsh mode, as with seed=1,lost=0")


def pytest_configure(config):
    # xdist would put the files with the fewest tests last. They are the dearest, and would leave a worker idle.
    config.option.loadscopereorder = False
    # A shell's background job ignores Ctrl-C, and so would every command that a test sends it to.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)
    if data_dir := os.environ.get("STEPTRAIN_DATA_DIR"):
        environment.setenv(FULL_DATA_DIR, str(Path(data_dir).expanduser().resolve()))
    for name in list(os.environ):
        if name.upper().startswith(
            ("STEPTRAIN_", "AZUREWEBJOBS", "AZUREFUNCTIONSJOBHOST", "MLFLOW_TRACKING_", "MLFLOW_EXPERIMENT_")
        ):
            environment.delenv(name)
    if config.option.harsh:
        environment.setenv("STEPTRAIN_HARSH", config.option.harsh)

    cache = tempfile.TemporaryDirectory(prefix="steptrain-test-cache-", ignore_cleanup_errors=True)
    config.add_cleanup(cache.cleanup)
    environment.setenv("STEPTRAIN_CACHE_DIR", cache.name)

    # Bound but not listening: connections are refused, and nothing else can take the port.
    closed = socket.socket()
    config.add_cleanup(closed.close)
    closed.bind(("127.0.0.1", 0))
    environment.setenv("STEPTRAIN_DATA_MIRROR", f"http://127.0.0.1:{closed.getsockname()[1]}")

    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    environment.setenv("no_proxy", ",".join(filter(None, [direct, "127.0.0.1", "localhost"])))


def pytest_runtest_setup():
    """No test finds the chunks that another has fetched."""
    shutil.rmtree(os.environ["STEPTRAIN_CACHE_DIR"], ignore_errors=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # importing makes no garbage
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    """Shared by all tests. One that stops Azurite takes `own_azurite` instead."""
    with _azurite_or_skip(tmp_path_factory) as running:
        yield running


@pytest.fixture
def own_azurite(tmp_path_factory):
    with _azurite_or_skip(tmp_path_factory) as running:
        yield running


@pytest.fixture
def blob_settings(azurite):
    """The environment variables that name a container which no other test uses."""
    return {"STEPTRAIN_STORE": f"blob:t{uuid.uuid4().hex}", "AzureWebJobsStorage": azurite.connection_string}


@pytest.fixture(params=["folder", pytest.param("blob", marks=pytest.mark.slow)])
def store_settings(request, tmp_path):
    """The environment variables that name an empty store, once of each kind."""
    if request.param == "blob":
        return request.getfixturevalue("blob_settings")
    return {"STEPTRAIN_STORE": str(tmp_path / "store")}


@pytest.fixture
def store(store_settings):
    return open_store(store_settings)


@pytest.fixture
def folder(tmp_path):
    return FolderStore(tmp_path / "store")


@pytest.fixture(scope="session")
def full_mnist_dir():
    """A value for STEPTRAIN_DATA_DIR under which all of MNIST is found."""
    folder = os.environ.get(FULL_DATA_DIR)
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the full data set: set STEPTRAIN_DATA_DIR to a folder that holds MNIST")
    return Path(folder)


def _azurite_or_skip(tmp_path_factory):
    if reason := missing_requirement():
        pytest.skip(reason)
    return Azurite(tmp_path_factory.mktemp("azurite"))


@pytest.fixture
def process_store(tmp_path, monkeypatch):
    """A store that real step processes use too, with uploaded code allowed."""
    monkeypatch.setenv("STEPTRAIN_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("STEPTRAIN_ALLOW_CODE", "1")
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    return FolderStore(tmp_path / "store")


@pytest.fixture(autouse=True)
def frozen_heap():
    """Each step of a project collects garbage, which is slow among all that pytest and the libraries hold."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def warm():
    """An executor that keeps its step processes."""
    executor = ProcessExecutor()
    yield executor
    executor.shutdown()
