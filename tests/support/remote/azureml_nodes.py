"""The machines behind the Azure ML stand-in. An image is a virtual environment, and a node is a folder."""

import contextlib
import os
import shutil
import signal
import site
import socket
import subprocess
import sysconfig
import threading
import time
import venv
from pathlib import Path

from tests.support.remote import socket_guard


class Nodes:
    """Their Python has our dependencies but not steptrain, and their pip sees only the wheels in `wheels`."""

    def __init__(self, folder):
        self.folder, self.wheels = folder, folder / "wheels"
        self.wheels.mkdir(parents=True)
        self._builds, self._lock = {}, threading.Lock()

    def image(self, name, requirements):
        """Return its folder, or None, and the log of its build, which is made once."""
        with self._lock:
            if name not in self._builds:
                self._builds[name] = self._build(self.folder / f"image{len(self._builds)}", requirements)
            return self._builds[name]

    def run(self, name, job, image, code, is_cancelled):
        """Run the command in a shell for each worker. Return the first bad exit code, or 0, and the logs by path."""
        per_node = job.get("distribution", {}).get("processCountPerInstance", 1)
        size = job["resources"]["instanceCount"] * per_node
        with socket.create_server(("127.0.0.1", 0)) as probe:
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": size}
        processes, logs = [], {}
        for rank in range(size):
            node = self.folder / name / str(rank // per_node)
            if rank % per_node == 0:
                (node / "wd").mkdir(parents=True)
                for path, data in code.items():
                    (node / "wd" / path).write_bytes(data)
            environ, log = self._environ(image, node) | job["environmentVariables"], "std_log.txt"
            if "distribution" in job:
                place = {"RANK": rank, "LOCAL_RANK": rank % per_node, "NODE_RANK": rank // per_node}
                environ |= {key: str(value) for key, value in (meeting | place).items()}
                log = f"std_log_process_{rank}.txt"
            logs[f"user_logs/{log}"] = node / log
            with (node / log).open("wb") as file:
                how = {"cwd": node / "wd", "env": environ, "stdout": file, "stderr": file, "start_new_session": True}
                processes.append(subprocess.Popen(job["command"], shell=True, stdin=subprocess.DEVNULL, **how))
        while None in (codes := [process.poll() for process in processes]) and not any(codes) and not is_cancelled():
            time.sleep(0.05)
        for process in processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return next(filter(None, codes), 0), {path: file.read_bytes() for path, file in logs.items()}

    def _build(self, root, requirements):
        venv.create(root, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": root}))
        shutil.copy(socket_guard.__file__, packages)
        lines = [*site.getsitepackages(), "import socket_guard; socket_guard.for_good()"]
        (packages / "ours.pth").write_text("\n".join(lines))
        if not requirements:
            return root, b""
        (root / "requirements.txt").write_text("\n".join(requirements))
        command = [root / "bin/python", "-m", "pip", "install", "--quiet", "-r", root / "requirements.txt"]
        done = subprocess.run(command, env=self._environ(root, root), capture_output=True, timeout=400)
        return root if done.returncode == 0 else None, done.stdout + done.stderr

    def _environ(self, image, home):
        return {
            "PATH": f"{image / 'bin'}{os.pathsep}{os.defpath}",
            "HOME": str(home),
            "TMPDIR": str(home),
            "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(self.wheels),
        }
