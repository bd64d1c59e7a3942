"""`steptrain serve` in a process of its own, spoken to over plain HTTP, and killed at will."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys

import psutil
import requests

from steptrain.embedded.home import Home
from tests.support.desk import is_gone, until
from tests.support.startup.forks import working_pid

SMALL = {
    "data": "mnist-sample",
    "model": {"name": "mlp", "args": {"hidden": 16, "dropout": 0.2}},
    "resources": {"threads": 1, "device": "cpu"},
}
ENDED = {"completed", "failed", "cancelled", "paused"}
MANAGEMENT = "/runtime/webhooks/durabletask"


class Server:
    def __init__(self, folder, environ=None, command=("-m", "steptrain", "serve", "--port", "0")):
        self.home = Home(folder.resolve() / ".steptrain")
        self.environ, self.command = environ or {}, command
        self.process = self.pid = self.url = None
        self._orphans = []
        self._session = requests.Session()
        self._session.trust_env = False
        folder.mkdir(exist_ok=True)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_exception):
        self.kill(steps=True)

    def start(self):
        self.process = subprocess.Popen(
            [sys.executable, "-P", *self.command],
            cwd=self.home.path.parent,
            env=os.environ | self.environ,
            stdout=subprocess.DEVNULL,
        )

        def listening():
            assert self.process.poll() is None, "the host exited"
            address = self.home.address()
            self.pid = working_pid(self.process.pid)
            return address and address.pid == self.pid and address.url

        self.url = until(listening)
        return self

    def step_processes(self):
        found = []
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.pid).children():
                with contextlib.suppress(psutil.NoSuchProcess):
                    if not is_gone(pid := working_pid(child.pid)):
                        found.append(psutil.Process(pid))
        return found

    def kill(self, *, steps):
        """SIGKILL the host, and with `steps` its step processes too."""
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):  # a fork ends a moment before its stand-in
                host = psutil.Process(self.pid)
                host.suspend()  # so that it starts none that is missed here
                self._orphans += self.step_processes()
                host.kill()
        for orphan in self._orphans if steps else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                orphan.kill()
        self.process.wait()

    def call(self, method, path, **options):
        return self._session.request(method, self.url + path, timeout=60, **options)

    def json(self, method, path, body=None, status=200):
        response = self.call(method, path, json=body)
        assert response.status_code == status, response.text
        return response.json() if response.content else None

    def submit(self, spec, run_id=None):
        return self.json("POST", f"/api/runs?id={run_id}" if run_id else "/api/runs", spec, 202)["id"]

    def show(self, run_id):
        return self.json("GET", f"/api/runs/{run_id}")

    def records(self, run_id, kind):
        return self.json("GET", f"/api/runs/{run_id}/{kind}")[kind]

    def log(self, run_id):
        return "\n".join(line["message"] for line in self.records(run_id, "logs"))

    def control(self, run_id, verb, body=None, status=200):
        return self.json("POST", f"/api/runs/{run_id}/{verb}", body, status)

    def orchestration(self, run_id, query=""):
        """It asks again after a 500, which the harsh mode gives now and then."""
        path = f"{MANAGEMENT}/instances/{run_id}{query}"
        return until(lambda: (response := self.call("GET", path)).status_code != 500 and [response])[0].json()

    def await_run(self, run_id, condition, seconds=400):
        return until(lambda: condition(run := self.show(run_id)) and run, seconds)

    def await_training(self, run_id, beyond=0):
        """Wait until a step is at work past that batch."""
        return self.await_run(
            run_id, lambda run: run["progress"]["seconds_left"] is not None and run["progress"]["batches_done"] > beyond
        )

    def await_end(self, run_id, status="completed"):
        run = self.await_run(run_id, lambda run: run["status"] in ENDED)
        assert run["status"] == status, run["error"]
        return run

    def outcome(self, run_id):
        return self.await_end(run_id)["result"], self.records(run_id, "metrics")

    def history(self, run_id):
        """The orchestration's events, once it has ended."""
        until(lambda: self.orchestration(run_id)["runtimeStatus"] not in {"Pending", "Running"}, 800)
        return self.orchestration(run_id, "?showHistory=true&showHistoryOutput=true")["historyEvents"]

    def longest_stored_value(self):
        """In bytes, over every cell of the host's database: each message that it has carried is in one."""
        with contextlib.closing(sqlite3.connect(self.home.database)) as database:
            tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
            rows = [row for table in tables for row in database.execute(f'SELECT * FROM "{table}"')]
        return max(len(json.dumps(cell, default=str)) for row in rows for cell in row)
