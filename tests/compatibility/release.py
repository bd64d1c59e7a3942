"""The release's own code, as the judge of what a run must give.

The bits of a run depend on the CPU and on PyTorch's build, so no hash can be written down. The release is taken from
git's history instead, and runs here beside today's code.
"""

import compileall
import io
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

from tests.support.server import Server

RELEASE = "f2b9d2c"
ROOT = Path(__file__).resolve().parents[2]


def unpack(folder):
    if not shutil.which("git"):
        pytest.skip(f"needs git, to take the release {RELEASE} from the history")
    archive = subprocess.run(["git", "archive", "--format=zip", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the release {RELEASE} in git's history: use a clone, and `git fetch --unshallow`")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    compileall.compile_dir(folder / "steptrain", quiet=1)
    return folder.resolve()


class Version(Server):
    """The host and the command line of the source tree in `code`."""

    def __init__(self, code, folder, environ=None):
        path = os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")]))
        super().__init__(folder, {"PYTHONPATH": path} | (environ or {}))
        self.code = code

    def start(self):
        super().start()
        # A host works from the folder of its app. If it ran the installed code, every comparison would pass.
        if Path(psutil.Process(self.pid).cwd()) != self.code:
            self.kill(steps=True)
            pytest.fail(f"the host does not run the code in {self.code}")
        return self

    def run(self, spec_file, run_id, *settings):
        """Start a run as a user would, so that this version also packs its data and uploads its code."""
        command = [sys.executable, "-P", "-m", "steptrain", "run", spec_file.name, "--id", run_id, "--detach"]
        command += [f"--set={setting}" for setting in settings]
        environ = os.environ | self.environ | {"STEPTRAIN_HOST": self.url, "STEPTRAIN_KEY": self.home.key()}
        done = subprocess.run(command, cwd=spec_file.parent, env=environ, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr

    def numbers(self, run_id):
        """All that the arithmetic of a run decides, once it has completed."""
        run = self.await_end(run_id)
        numbers = {"result": run["result"], "metrics": self.records(run_id, "metrics")}
        if run["spec"]["search"]:
            numbers["trials"] = [trial | self.trial_numbers(trial["id"]) for trial in run["trials"]]
        return numbers

    def trial_numbers(self, trial_id):
        newest = self.records(trial_id, "checkpoints")[0]
        return {"weights_sha256": newest["weights_sha256"], "metrics": self.records(trial_id, "metrics")}


def as_then(now, then):
    """`now` without the keys that were added since `then`, so that the two can be compared with ==."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: as_then(value, then[key]) for key, value in now.items() if key in then}
    if isinstance(now, list) and isinstance(then, list):
        return [*map(as_then, now, then), *now[len(then) :]]
    return now
