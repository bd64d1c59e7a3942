"""The real app on the embedded host inside the test's process, where a test can reach its store and its task hub."""

import contextlib
import threading

import pytest
import requests

from orchestrators import watchdog
from steptrain.executors import dispatch
from steptrain.host import Host
from steptrain.steps.payloads import StepResult
from steptrain.system.installation import app_root

KEY = "a-key-for-tests"


class Hosted:
    def __init__(self, database):
        self.host = Host(app_root(), database, key=KEY)
        self._session = requests.Session()
        self._session.trust_env = False

    def __enter__(self):
        self.host.start()
        return self

    def __exit__(self, *_exception):
        self.host.stop()

    def call(self, method, path, body=None):
        return self._session.request(method, f"{self.host.url}/api/{path}", json=body, timeout=60)

    def json(self, method, path, body=None):
        response = self.call(method, path, body)
        assert response.ok, response.text
        return response.json()

    def manage(self, method, path, body=None):
        url = f"{self.host.url}/runtime/webhooks/durabletask/{path}"
        return self._session.request(method, url, json=body, timeout=60)

    def orchestrations(self):
        found = self.manage("GET", "instances").json()
        return {each["instanceId"]: each["runtimeStatus"] for each in found if each["name"] != watchdog.NAME}

    def watchdogs(self):
        """By the end of their ids."""
        found = [each for each in self.manage("GET", "instances").json() if each["name"] == watchdog.NAME]
        return {each["instanceId"].rpartition(".")[2]: each["runtimeStatus"] for each in found}


@contextlib.contextmanager
def without_training(store):
    """Have hosts use this store, and their steps wait instead of starting torch."""
    over = threading.Event()

    def wait(*_arguments, **_options):
        over.wait()
        return StepResult(status="stopped", result={"status": "deleted"})

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPTRAIN_STORE", str(store.root))
        patch.setenv("STEPTRAIN_ALLOW_CODE", "1")
        patch.setattr(dispatch._executor, "run", wait)
        try:
            yield
        finally:
            over.set()
