"""A stand-in for a Ray cluster's Jobs API, on loopback. It runs a job's own code and command, with one worker.

A real cluster takes half a minute to start, and cannot be given the jobs that it had when a home was written.
"""

import io
import json
import os
import shlex
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# As much of Ray Train as a job's driver uses.
RAY_TRAIN = {
    "ray/__init__.py": "",
    "ray/train/__init__.py": """
from types import SimpleNamespace
FailureConfig = RunConfig = ScalingConfig = SimpleNamespace
def get_context():
    return SimpleNamespace(get_world_rank=lambda: 0)
""",
    "ray/train/torch.py": """
class TorchTrainer:
    def __init__(self, work, **options):
        self.fit = work
""",
}


class RayStandIn:
    """`earlier` gives the states of jobs from before. Unless it `runs_jobs`, new ones wait for `run`."""

    def __init__(self, folder, earlier=None, *, runs_jobs=True):
        self.folder, self.states, self.runs_jobs = folder, dict(earlier or {}), runs_jobs
        self.submitted, self.asked_about, self._packages, self._processes = {}, set(), {}, {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.stand_in = self
        self.settings = {"STEPTRAIN_RAY_ADDRESS": f"http://127.0.0.1:{self._server.server_port}"}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_exception):
        self._server.shutdown()
        self._server.server_close()
        for process in self._processes.values():
            process.kill()
            process.wait()

    def run(self, name):
        job, folder = self.submitted[name], self.folder / name
        zipfile.ZipFile(io.BytesIO(self._packages[job["runtime_env"]["working_dir"]])).extractall(folder)
        (folder / "ray" / "train").mkdir(parents=True)
        for path, text in RAY_TRAIN.items():
            (folder / path).write_text(text)
        environ = os.environ | job["runtime_env"]["env_vars"] | {"PYTHONPATH": str(folder)}
        command = [sys.executable, *shlex.split(job["entrypoint"])[1:]]
        self._processes[name] = subprocess.Popen(command, cwd=folder, env=environ)
        return self._processes[name]

    def state(self, name):
        if name not in self._processes:
            return self.states[name]
        return {None: "RUNNING", 0: "SUCCEEDED"}.get(self._processes[name].poll(), "FAILED")

    def answer(self, method, path, body):
        match method, *path.partition("?")[0].strip("/").split("/")[1:]:
            case "GET", "v0", "nodes":
                return 200, {"data": {"result": {"result": [{"state": "ALIVE", "resources_total": {"CPU": 2}}]}}}
            case "PUT", "packages", "gcs", name:
                self._packages[f"gcs://{name}"] = body
                return 200, {}
            case "POST", "jobs":
                job = json.loads(body)
                if (name := job["submission_id"]) in self.states:
                    return 500, {}
                self.submitted[name], self.states[name] = job, "PENDING"
                if self.runs_jobs:
                    self.run(name)
                return 200, {"submission_id": name}
            case "GET", "jobs", name if name in self.states:
                self.asked_about.add(name)
                return 200, {"status": self.state(name)}
            case "GET", "jobs", name, "logs" if name in self.states:
                return 200, {"logs": ""}
        return 404, {}


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        status, document = self.server.stand_in.answer(self.command, self.path, body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    do_GET = do_PUT = do_POST = respond

    def log_message(self, *_arguments):
        pass
