"""One real MLflow server for all these tests, and a relay in front of it that a test can break."""

import contextlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import requests

from steptrain.settings import MLFLOW_DEFAULTS
from steptrain.store import FolderStore
from steptrain.tracking import reporter
from tests.support.desk import until
from tests.support.network import free_port

QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_DISABLE_AGENT_HINT": "true"}


@pytest.fixture(scope="session")
def mlflow_url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    options = f"--host 127.0.0.1 --port {port} --workers 1 --backend-store-uri sqlite:///mlflow.db".split()

    def answers():
        assert server.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(requests.RequestException):
            return requests.get(f"{url}/health", timeout=5).ok

    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
            patch.delenv(name)
        for name, value in (QUIET | MLFLOW_DEFAULTS).items():
            patch.setenv(name, value)
        environ = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
        command = [sys.executable, "-m", "mlflow", "server", *options]
        server = psutil.Popen(command, cwd=folder, env=environ, stdout=log, stderr=subprocess.STDOUT)
        try:
            until(answers, 200)
            yield url
        finally:
            for process in [*server.children(recursive=True), server] if server.poll() is None else []:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            server.wait()


class Reader:
    """MLflow's own client."""

    def __init__(self, url):
        from mlflow import MlflowClient

        self.client = MlflowClient(url)

    def runs(self, run_id):
        experiments = [experiment.experiment_id for experiment in self.client.search_experiments()]
        return self.client.search_runs(experiments, f"attributes.run_name = '{run_id}'")

    def run(self, run_id):
        (run,) = self.runs(run_id)
        return run

    def ended(self, run_id):
        return until(lambda: next((run for run in self.runs(run_id) if run.info.status != "RUNNING"), None))

    def curves(self, run_id):
        run = self.run(run_id)
        histories = {name: self.client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
        return {name: sorted((point.step, point.value) for point in history) for name, history in histories.items()}


@pytest.fixture(scope="session")
def mlflow(mlflow_url):
    return Reader(mlflow_url)


class Forward(BaseHTTPRequestHandler):
    def do_POST(self):
        relay, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        relay.requests.append((self.path, body))

        def forward():
            headers = {"Content-Type": "application/json"}
            answer = requests.request(self.command, relay.target + self.path, data=body, headers=headers, timeout=60)
            return answer.status_code, answer.content

        if reply := relay.meddle(self.path, body, forward):
            self.send_response(reply[0])
            self.send_header("Content-Length", str(len(reply[1])))
            self.end_headers()
            self.wfile.write(reply[1])

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Relay(ThreadingHTTPServer):
    """`meddle(path, body, forward)` returns the status and the body to answer with, or None to hang up."""

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), Forward)
        self.target, self.requests = target, []
        self.url = f"http://user:hunter2@127.0.0.1:{self.server_port}"
        self.restore()

    def restore(self):
        self.meddle = lambda _path, _body, forward: forward()


@pytest.fixture
def relay(mlflow_url):
    with Relay(mlflow_url) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        yield relay
        relay.shutdown()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A store, whose runs are looked at often, and not for long after the test."""
    monkeypatch.setattr(reporter, "INTERVAL_SECONDS", 0.1)
    monkeypatch.setattr(reporter, "_MAX_INTERVAL_SECONDS", 0.1)
    yield FolderStore(tmp_path / "store")
    monkeypatch.setattr(reporter, "_LINGER_SECONDS", 0)
    until(lambda: not reporter._reporters)
