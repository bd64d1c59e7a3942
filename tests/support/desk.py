"""A user's folder and shell, for tests that type real commands."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from steptrain.embedded import launcher
from steptrain.embedded.home import Home

QUICK = {"data": "mnist-sample", "model": "mlp", "epochs": 1, "resources": {"threads": 1}}
# One long step, so that a halt always falls inside it.
ENDLESS = QUICK | {"epochs": 5000, "step": {"epochs": 5000}}
# Fails at once and loads no data: the folder is empty, and the tests' mirror refuses connections.
DOOMED = QUICK | {"data": "mnist"}

posix_only = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


def until(condition, seconds=180, interval_seconds=0.05):
    """A dear condition is polled less often, so that it leaves the cores to the work that it waits for."""
    deadline = time.monotonic() + seconds
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(max(interval_seconds, min(8 * (time.monotonic() - asked), 0.4)))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Desk:
    def __init__(self, folder: Path):
        self.folder = folder.resolve()
        self.home = Home(self.folder / ".steptrain")
        config = str(self.folder / "config")
        self.environ = {"XDG_CONFIG_HOME": config, "APPDATA": config}
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_exception):
        launcher.stop(self.home)
        for process in self._started:
            with process:
                process.kill()

    @contextlib.contextmanager
    def seated(self):
        """Make this process the user's Python."""
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.folder)
            for name, value in self.environ.items():
                patch.setenv(name, value)
            yield self

    def spec(self, document):
        (self.folder / "spec.json").write_text(json.dumps(document))
        return "spec.json"

    def launch(self, *arguments, **environ):
        # With -P this imports just as the installed script does.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "steptrain", *arguments],
            cwd=self.folder,
            env=os.environ | self.environ | environ,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )
        self._started.append(process)
        return process

    def finish(self, process, code=0, stdin=None):
        stdout, stderr = process.communicate(stdin, timeout=120)
        assert process.returncode == code, stderr
        assert "Traceback" not in stderr, stderr
        return stdout, stderr

    def type(self, *arguments, code=0, stdin=None, **environ):
        return self.finish(self.launch(*arguments, **environ), code, stdin)

    def json(self, *arguments, **how):
        return json.loads(self.type(*arguments, "--json", **how)[0])

    def host(self):
        return launcher.find(self.home)

    def await_follower(self, process):
        """Read a command's stderr up to the first line that shows training."""
        for line in process.stderr:
            if "loss " in line:
                return
        pytest.fail("the command ended without showing progress")
