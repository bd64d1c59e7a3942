"""A real Ray cluster of one node, which asks for a token and stays on loopback."""

import contextlib
import os
import secrets
import shutil
import site
import sysconfig
import tempfile
import venv
from pathlib import Path

import psutil
import requests

from tests.support.desk import until
from tests.support.network import free_port

# Without these, Ray connects towards a public address to learn its own, and asks cloud metadata services.
OFFLINE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "GLOO_SOCKET_IFNAME": "lo"}


class RayCluster:
    """Its Python has our dependencies but not steptrain, and its pip sees only the wheels in `wheels`."""

    def __init__(self, cpus=2):
        self.folder = Path(tempfile.mkdtemp(prefix="ray"))  # short, since Ray keeps Unix sockets there
        self.wheels, self.token, self._cpus = self.folder / "wheels", secrets.token_hex(16), cpus
        self.address = f"http://127.0.0.1:{free_port()}"
        self.settings = {"STEPTRAIN_RAY_ADDRESS": self.address, "STEPTRAIN_RAY_TOKEN": self.token}

    def __enter__(self):
        self.wheels.mkdir()
        (self.folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        # Ray copies the whole virtual environment to install a requirement, so it gets one that holds next to nothing.
        root = self.folder / "venv"
        venv.create(root, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": root}))
        (packages / "ours.pth").write_text("\n".join(site.getsitepackages()))
        self.environ = OFFLINE | {
            "PATH": f"{root / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.folder),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(self.wheels),
        }
        command = [root / "bin/python", "-c", "from ray.scripts.scripts import main; main()", "start", "--head"]
        command += ["--block", "--node-ip-address=127.0.0.1", f"--port={free_port()}", "--disable-usage-stats"]
        command += ["--dashboard-host=127.0.0.1", f"--dashboard-port={self.address.rpartition(':')[2]}"]
        command += [f"--dashboard-agent-listen-port={free_port()}", f"--temp-dir={self.folder / 't'}"]
        command += [f"--num-cpus={self._cpus}", "--num-gpus=0", "--object-store-memory=100000000"]
        with (self.folder / "start.log").open("wb") as log:
            self._process = psutil.Popen(command, cwd=self.folder, env=self.environ, stdout=log, stderr=log)
        try:
            until(self._is_up, 180)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_exception):
        for process in [*self.processes(), self._process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def processes(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return self._process.children(recursive=True)
        return []

    def get(self, path):
        return requests.get(self.address + path, headers={"Authorization": f"Bearer {self.token}"}, timeout=30).json()

    def _is_up(self):
        log = (self.folder / "start.log").read_text()
        assert self._process.poll() is None, log
        with contextlib.suppress(requests.RequestException):
            return "Ray runtime started" in log and self.get("/api/v0/nodes")["data"]["result"]["result"]
        return False
