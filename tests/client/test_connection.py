import functools
import socket
import traceback

import pytest
import requests
import tenacity

import steptrain
from steptrain.client import connection
from steptrain.client.remote import Remote, check_url, choose_remote, save_login
from tests.support.scripted_host import HANG_UP, SILENCE, ScriptedHost, run_object

pytestmark = pytest.mark.usefixtures("desk")

KEY = "very-secret"
NO_RUNS = (200, {"runs": [], "next": None})


@pytest.mark.parametrize(
    ("answer", "kind", "message"),
    [
        ((401, b""), steptrain.ForbiddenError, "refused the key"),
        ((200, b"<html>Welcome</html>"), steptrain.SteptrainError, "not answer like a steptrain host"),
        ((200, {"hello": 1}), steptrain.SteptrainError, "not answer like a steptrain host"),
        ((404, b""), steptrain.SteptrainError, "not answer like a steptrain host"),
        ((503, b""), steptrain.UnavailableError, "HTTP 503"),
        ((409, {"error": {"code": "conflict", "message": "taken"}}), steptrain.ConflictError, "taken"),
        ((418, {"error": {"code": "from_the_future", "message": "tea"}}), steptrain.SteptrainError, "tea"),
        (HANG_UP, steptrain.UnavailableError, "cannot be reached"),
    ],
)
@pytest.mark.slow
def test_each_bad_answer_is_named_and_the_key_is_not(answer, kind, message):
    with ScriptedHost(answer) as host:
        client = steptrain.Client(host.url, KEY)
        with pytest.raises(kind, match=message) as failure:
            client.list()
    assert host.requests[0].headers["x-functions-key"] == KEY
    assert KEY not in "".join([*traceback.format_exception(failure.value), repr(client), host.requests[0].path])


def test_a_host_that_is_down_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(steptrain.UnavailableError, match=address):
            steptrain.Client(address).list()


@pytest.mark.slow
def test_a_redirect_is_not_followed():
    with (
        ScriptedHost(NO_RUNS) as other,
        ScriptedHost((307, b"", ("Location", f"{other.url}/api/runs"))) as host,
        pytest.raises(steptrain.SteptrainError, match="redirects"),
    ):
        steptrain.Client(host.url, KEY).list()
    assert not other.requests


@pytest.mark.slow
def test_loopback_is_never_reached_through_a_proxy(monkeypatch):
    with ScriptedHost(NO_RUNS) as proxy, ScriptedHost(NO_RUNS) as host:
        monkeypatch.setenv("http_proxy", proxy.url)
        for name in "no_proxy", "NO_PROXY":
            monkeypatch.delenv(name, raising=False)
        steptrain.Client(host.url).list()
    assert host.requests and not proxy.requests


@pytest.fixture
def hurried(monkeypatch):
    """Retries follow at once, and a timeout comes after half a second. Gives the timeouts that were asked for."""
    asked, request = [], requests.Session.request

    def impatient(session, *arguments, timeout, **options):
        asked.append(timeout[1])
        return request(session, *arguments, timeout=(timeout[0], 0.5), **options)

    monkeypatch.setattr(requests.Session, "request", impatient)
    monkeypatch.setattr(connection, "Retrying", functools.partial(tenacity.Retrying, sleep=lambda _seconds: None))
    return asked


def start(client):
    return client.start()


def fork(client):
    return steptrain.Run(client._connection, run_object()).fork()


@pytest.mark.parametrize("begin", [start, fork])
@pytest.mark.parametrize("cold", [[HANG_UP], [SILENCE, (503, b""), *[HANG_UP] * 4, (502, b"")]])
@pytest.mark.slow
def test_a_start_waits_for_a_cold_host_and_is_repeated_with_the_same_id(hurried, begin, cold):
    with ScriptedHost(*cold, (202, run_object(existed=True))) as host:  # made by a call whose answer was lost
        run = begin(steptrain.Client(host.url))
    assert (run.status, run.existed) == ("running", False)
    posted = [request.path for request in host.requests if request.command == "POST"]
    assert posted == [posted[0]] * (len(cold) + 1)
    assert "?id=" in posted[0]
    assert min(hurried) >= 120


@pytest.mark.parametrize(
    ("begin", "answers"),
    [
        (start, [(503, b"")]),
        (fork, [(504, b"")]),
        (start, [HANG_UP]),
        (start, [(503, {"error": {"code": "unavailable", "message": "The store is away."}})]),
        (start, [(202, {"id": "r1"}), (503, b"")]),
    ],
)
@pytest.mark.slow
def test_a_start_that_is_given_up_names_its_id(hurried, monkeypatch, begin, answers):
    monkeypatch.setattr(connection, "OUTAGE_LIMIT_SECONDS", 0.05)
    with ScriptedHost(*answers) as host, pytest.raises(steptrain.UnavailableError) as failure:
        begin(steptrain.Client(host.url))
    assert f"Run {host.requests[0].path.partition('?id=')[2]} may have started" in failure.value.message


@pytest.mark.slow
def test_waiting_rides_out_an_outage():
    answers = (200, run_object()), (503, b""), HANG_UP, (200, run_object(status="completed"))
    with ScriptedHost(*answers) as host:
        assert steptrain.Client(host.url).get("r1").wait().status == "completed"


@pytest.mark.slow
def test_waiting_gives_up_on_an_outage_that_lasts(monkeypatch):
    monkeypatch.setattr("steptrain.client.connection.OUTAGE_LIMIT_SECONDS", 0.1)
    with ScriptedHost((200, run_object()), (503, b"")) as host, pytest.raises(steptrain.UnavailableError):
        steptrain.Client(host.url).get("r1").wait()


def test_the_argument_beats_the_environment_which_beats_the_login(monkeypatch):
    assert choose_remote(None, None) is None
    save_login(Remote("https://saved.invalid", "saved"))
    assert choose_remote(None, None) == Remote("https://saved.invalid", "saved")
    monkeypatch.setenv("STEPTRAIN_HOST", "set.invalid")
    monkeypatch.setenv("STEPTRAIN_KEY", "set")
    assert choose_remote(None, None) == Remote("https://set.invalid", "set")
    assert choose_remote("given.invalid", "given") == Remote("https://given.invalid", "given")
    assert choose_remote("embedded", None) is None


def test_a_key_goes_only_to_the_host_that_it_came_with(monkeypatch):
    save_login(Remote("https://saved.invalid", "saved"))
    monkeypatch.setenv("STEPTRAIN_HOST", "set.invalid")
    monkeypatch.setenv("STEPTRAIN_KEY", "set")
    assert choose_remote("SAVED.invalid/api/", None).key == "saved"
    assert choose_remote("http://saved.invalid", None).key is None
    assert choose_remote("other.invalid", None).key is None


@pytest.mark.parametrize(
    "url",
    [f"https://a.invalid/?code={KEY}", f"https://me:{KEY}@a.invalid", "ftp://a.invalid", "a:b", "http://"],
)
def test_a_bad_address_is_refused_without_being_repeated(url):
    with pytest.raises(steptrain.InputError) as refusal:
        check_url(url)
    assert KEY not in str(refusal.value)


def test_a_bad_key_is_refused_without_being_repeated():
    with pytest.raises(steptrain.InputError) as refusal:
        steptrain.Client("localhost", f"{KEY}\nmore")
    assert KEY not in str(refusal.value)


def test_nothing_is_created_by_looking_or_by_a_bad_spec(desk):
    client = steptrain.Client()
    assert client.list() == []
    with pytest.raises(steptrain.NotFoundError):
        client.get("r1")
    for spec in {"epochs": 0}, {"seed": float("nan")}, {"name": object()}, [1]:
        with pytest.raises(steptrain.InputError):
            client.start(spec)
    assert not list(desk.folder.iterdir())
