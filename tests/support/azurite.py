"""Azurite's Blob service as a child process on loopback."""

import base64
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

ENTRY_POINT = Path(__file__).parents[1] / "node_modules/azurite/dist/src/blob/main.js"
ACCOUNT = "steptraintest"
KEY = base64.b64encode(b"a key that guards nothing").decode()
_WAIT_SECONDS = 90


def missing_requirement():
    """Say what to install before Azurite can start, or return None."""
    if shutil.which("node") and ENTRY_POINT.exists():
        return None
    return "needs Azurite: install Node.js 20 or later, then run `npm install --prefix tests`"


class Azurite:
    """Keeps its port and its folder, so it can be taken away and brought back.

    Azurite saves its index every five seconds and on stop(). So unlike Azure, it can lose the last few
    seconds of writes to kill().
    """

    def __init__(self, folder, *, logs_requests=False):
        self.folder = Path(folder)
        self.log = self.folder / "azurite.log"
        self._options = [] if logs_requests else ["--silent"]
        self.port = 0
        self._process = None

    @property
    def connection_string(self):
        return connection_string(self.port)

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        command = [shutil.which("node"), ENTRY_POINT, "--location", self.folder, *self._options]
        command += ["--blobHost", "127.0.0.1", "--blobPort", str(self.port)]
        command += ["--disableTelemetry", "--skipApiVersionCheck"]
        with self.log.open("wb") as output:
            self._process = subprocess.Popen(
                command,
                env=os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        deadline = time.monotonic() + _WAIT_SECONDS
        while not (listening := re.search(r"listens on \S+:(\d+)\s", self.log.read_text())):
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"Azurite did not start:\n{self.log.read_text()}")
            time.sleep(0.05)
        self.port = int(listening[1])
        return self

    def stop(self):
        if self._process:
            self._process.terminate()
            try:
                self._process.wait(_WAIT_SECONDS)
            finally:
                self.kill()

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.kill()


def connection_string(port):
    return f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint=http://127.0.0.1:{port}/{ACCOUNT}"
