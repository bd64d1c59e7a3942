import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.server import Server


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """Shared, so that torch is imported once. A test that kills it or needs settings starts its own."""
    with Server(tmp_path_factory.mktemp("shared")) as running:
        yield running


@pytest.fixture
def one_core():
    """For a run with the default threads. Two would wait for each other while another test has a core."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    yield
    os.sched_setaffinity(0, cores)


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 8 MB. It is mounted in a namespace of its own, so it goes with the test."""
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=8m tmpfs "$0" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path / "disk"]
    if not shutil.which("unshare"):
        pytest.skip("needs Linux's unshare, from util-linux")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs unprivileged user namespaces, to mount a small disk")
        yield Path(f"/proc/{holder.pid}/root{tmp_path}/disk")
