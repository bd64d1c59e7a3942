import os
from urllib.parse import urlsplit

import pytest
import requests

from steptrain.host import lifecycle
from steptrain.host.http.listener import is_loopback, url_of
from tests.host.driver import KEY, MANAGEMENT

WITH_KEY = {"x-functions-key": KEY}


@pytest.fixture
def exposed(launch, monkeypatch):
    """A host that takes its address for a public one, so that no test opens a port to the network."""
    monkeypatch.setattr(lifecycle, "is_loopback", lambda listener: False)
    return launch()


@pytest.mark.slow
@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.test"},
        {"Host": "127.0.0.1.example.test"},
        {"Host": "localhost@example.test"},
        {"Host": "example.test", "Origin": "http://example.test"},
        {"Origin": "https://example.test"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_a_foreign_page_cannot_start_anything(app, headers):
    for path in ("/api/jobs/job", f"{MANAGEMENT}/orchestrators/Script"):
        assert app.request("POST", path, json={"steps": []}, headers=headers).status_code == 403
    assert app.manage("GET", "instances").json() == []


@pytest.mark.slow
def test_the_hosts_own_pages_and_tunnels_to_it_are_served(app):
    for headers in (
        {"Origin": app.url, "Sec-Fetch-Site": "same-origin"},
        {"Host": "localhost:1"},
        {"Host": "[::1]"},
    ):
        assert app.request("GET", "/api/echo/a", headers=headers).ok


@pytest.mark.slow
def test_another_page_may_link_to_an_anonymous_function_and_to_nothing_else(app):
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert app.request("GET", "/api/echo/literal", headers=link).text == "literal"
    for path, headers in (
        ("/api/echo/a", link),
        (f"{MANAGEMENT}/instances", link),
        ("/api/echo/literal", link | {"Sec-Fetch-Dest": "iframe"}),
        ("/api/echo/literal", link | {"Host": "example.test"}),
    ):
        assert app.request("GET", path, headers=headers).status_code == 403


@pytest.mark.slow
def test_on_loopback_links_carry_no_key(app):
    assert "code=" not in app.request("POST", "/api/jobs/job", json={"steps": []}).text


@pytest.mark.slow
def test_the_admin_routes_need_the_key_even_on_loopback(app):
    assert app.request("GET", "/admin/host/status").status_code == 401
    assert app.request("POST", "/admin/host/stop", headers={"x-functions-key": "wrong"}).status_code == 401
    assert not app.host.stop_requested.is_set()
    status = app.request("GET", "/admin/host/status", headers=WITH_KEY).json()
    assert status == {"state": "Running", "busy": False, "pid": os.getpid()}
    assert app.request("POST", "/admin/host/stop", headers=WITH_KEY).status_code == 202
    assert app.host.stop_requested.is_set()


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/api/echo/a", f"{MANAGEMENT}/instances", f"{MANAGEMENT.upper()}/instances"])
def test_off_loopback_the_key_is_needed(exposed, path):
    for params in ({}, {"code": ""}, {"code": KEY[:-1]}, {"code": "é"}):
        assert exposed.request("GET", path, params=params).status_code == 401
    assert exposed.request("GET", path, params={"code": KEY}).ok
    assert exposed.request("GET", path, headers=WITH_KEY | {"Host": "trainer.test"}).ok


@pytest.mark.slow
def test_off_loopback_an_anonymous_function_needs_no_key(exposed):
    assert exposed.request("GET", "/api/echo/literal").ok


@pytest.mark.slow
def test_off_loopback_the_sdks_client_works_and_its_links_carry_the_key(exposed):
    links = exposed.request("POST", "/api/jobs/job", json={"steps": []}, headers=WITH_KEY).json()
    assert requests.get(links["statusQueryGetUri"]).json()["instanceId"] == "job"


@pytest.mark.slow
def test_the_clients_own_port_is_no_way_in(exposed):
    rpc_url = exposed.request("POST", "/api/jobs/job/rpc", headers=WITH_KEY).json()
    assert requests.get(f"{rpc_url}instances").ok
    for path in ("/instances", "/durabletask/instances", f"{MANAGEMENT}/instances"):
        assert requests.get(f"http://{urlsplit(rpc_url).netloc}{path}").status_code == 404


@pytest.mark.parametrize(
    ("address", "loopback", "url"),
    [
        ("127.0.0.1", True, "http://127.0.0.1:80"),
        ("::1", True, "http://[::1]:80"),
        ("0.0.0.0", False, "http://127.0.0.1:80"),
        ("::", False, "http://[::1]:80"),
    ],
)
def test_a_wildcard_bind_is_public_and_reached_through_loopback(address, loopback, url):
    class Listener:
        def getsockname(self):
            return address, 80

    assert (is_loopback(Listener()), url_of(Listener())) == (loopback, url)
