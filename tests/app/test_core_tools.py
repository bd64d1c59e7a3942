"""Uploaded code under Core Tools, which a server that answers as its admin route does stands in for."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from steptrain.control.doctor import _check_limits
from steptrain.errors import ForbiddenError, UnavailableError
from steptrain.settings import current_settings
from steptrain.spec import parse_spec
from steptrain.steps.limits import check_allowed
from steptrain.system import core_tools
from tests.support.project_rig import UNCUT, ProcessRig

pytestmark = pytest.mark.slow

OWN_CODE = parse_spec({"model": "net.py:Net", "code": "sha256:" + "0" * 64})


class Admin(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.calls.append(self.path)
        self.send_response(self.server.status)
        self.end_headers()


@pytest.fixture
def host(process_store, monkeypatch):
    core_tools._answers_without_key.cache_clear()
    with HTTPServer(("127.0.0.1", 0), Admin) as server:
        server.calls = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("FUNCTIONS_CORETOOLS_ENVIRONMENT", "true")
        monkeypatch.setenv("WEBSITE_HOSTNAME", f"127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


def test_without_keys_code_is_refused_though_the_setting_allows_it(host):
    host.status = 200
    check_allowed(parse_spec({}), current_settings())
    assert host.calls == []
    with pytest.raises(ForbiddenError, match=r"^model\.name: .* `func start --enableAuth`"):
        check_allowed(OWN_CODE, current_settings())
    assert "--enableAuth" in _check_limits(current_settings()).remedy


def test_a_step_that_was_started_past_the_apps_routes_is_refused_too(host, process_store):
    host.status = 200
    rig = ProcessRig(process_store, "class Mine(Base): pass", UNCUT)
    assert "--enableAuth" in json.dumps(rig.deliver("TrainActivity", rig.plan().train_payload()))


def test_with_keys_code_is_allowed_and_the_host_is_asked_once(host):
    host.status = 401
    for _ in range(2):
        check_allowed(OWN_CODE, current_settings())
    assert host.calls == ["/admin/host/status"]


def test_an_unclear_answer_allows_nothing_and_is_not_remembered(host):
    host.status = 503
    with pytest.raises(UnavailableError, match="answered 503"):
        check_allowed(OWN_CODE, current_settings())
    host.status = 401
    check_allowed(OWN_CODE, current_settings())


def test_no_other_host_is_asked(host, monkeypatch):
    monkeypatch.delenv("FUNCTIONS_CORETOOLS_ENVIRONMENT")
    check_allowed(OWN_CODE, current_settings())
    assert host.calls == []
