import http.client
import socket
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from steptrain.host.http import gateway

pytestmark = pytest.mark.slow


def test_a_function_sees_the_whole_request_and_shapes_the_response(app):
    path = "/api/Echo/a%20b/c/d?x=1%262"
    response = app.request("PUT", path, data=b"\x00\xff", headers={"x-sample": "yes"})
    assert (response.status_code, response.headers["X-A"]) == (201, "b")
    assert response.headers["Content-Type"] == "application/json"
    assert response.json() == {
        "method": "PUT",
        "url": app.url + path,
        "header": "yes",
        "params": {"x": "1&2"},
        "route": {"first": "a b", "rest": "c/d"},
        "body": "00ff",
        "function": "echo",
    }


def test_a_literal_route_wins_for_its_own_methods(app):
    assert app.request("GET", "/api/echo/literal/").text == "literal"
    assert app.request("POST", "/api/echo/literal").json()["route"] == {"first": "literal"}


@pytest.mark.parametrize("path", ["/", "/api", "/api/nothing", "/api/jobs/wrong-method"])
def test_an_unknown_route_is_a_404_in_the_apis_error_form(app, path):
    response = app.request("GET", path)
    error = response.json()["error"]
    assert (response.status_code, error["code"], set(error)) == (
        404,
        "not_found",
        {"code", "message", "field"},
    )


def test_an_exception_is_logged_without_keys_and_not_shown_to_the_caller(app, caplog):
    response = app.request("GET", "/api/crash?code=hush")
    assert response.status_code == 500
    assert "private detail" not in response.text
    assert "private detail" in caplog.text
    assert "hush" not in "".join(r.getMessage() for r in caplog.records if r.name.startswith("steptrain"))


def test_an_oversized_body_is_refused_before_any_of_it_is_sent(app):
    with closing(http.client.HTTPConnection(urlsplit(app.url).netloc, timeout=30)) as connection:
        connection.request("POST", "/api/echo/a", headers={"Content-Length": str(100 * 2**20 + 1)})
        assert connection.getresponse().status == 413


def test_a_chunked_body_is_held_to_the_limit(app, monkeypatch):
    monkeypatch.setattr(gateway, "MAX_REQUEST_BYTES", 4)
    assert app.request("POST", "/api/echo/a", data=iter([b"ab", b"cd"])).json()["body"] == b"abcd".hex()
    assert app.request("POST", "/api/echo/a", data=iter([b"ab", b"cde"])).status_code == 413


def test_a_caller_that_asks_first_is_told_to_send_its_body(app):
    head = b"POST /api/echo/a HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1\r\nExpect: 100-continue\r\n\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(app.url).port), timeout=30) as connection:
        connection.sendall(head)
        assert connection.recv(100).startswith(b"HTTP/1.1 100 ")
        connection.sendall(b"x")
        assert connection.recv(100).startswith(b"HTTP/1.1 201 ")


def test_a_malformed_request_is_not_quoted_in_the_log(app, caplog):
    with socket.create_connection(("127.0.0.1", urlsplit(app.url).port), timeout=30) as connection:
        connection.sendall(b"GET /api/crash?code=hush HTTP/9x\r\n\r\n")
        assert b" 400 " in connection.recv(100)
    assert "hush" not in caplog.text
