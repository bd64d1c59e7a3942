import socket
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from azure.core.exceptions import ServiceResponseError
from azure.core.pipeline.transport import RequestsTransport

from steptrain.errors import UnavailableError
from steptrain.runs.records import READERS
from steptrain.store import blob, open_store
from tests.support.azurite import KEY, connection_string

CALLS = {
    "read": lambda store: store.read("a"),
    "write": lambda store: store.write("a", b""),
    "write_large": lambda store: store.write("a", bytes(2**25)),
    "create": lambda store: store.create("a", b""),
    "delete": lambda store: store.delete("a"),
    "entries": lambda store: store.entries("a/"),
    "page": lambda store: store.page("a/", 1),
    "clear": lambda store: store.clear("a/"),
}


@pytest.fixture
def store(blob_settings):
    return open_store(blob_settings)


@pytest.fixture
def port(monkeypatch):
    """A socket that refuses connections until it is told to listen."""
    monkeypatch.setattr(RequestsTransport, "sleep", lambda self, seconds: None)
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


@pytest.fixture
def requests_sent(monkeypatch):
    sent = []
    send = RequestsTransport.send

    def record(self, request, **options):
        sent.append(request.method)
        return send(self, request, **options)

    monkeypatch.setattr(RequestsTransport, "send", record)
    return sent


@pytest.mark.parametrize("call", CALLS)
def test_a_refusing_account_is_named_without_its_signature(port, call):
    address = f"127.0.0.1:{port.getsockname()[1]}"
    account = f"BlobEndpoint=http://{address}/account;SharedAccessSignature=sv=2024-11-04&sig=hunter2"
    with pytest.raises(UnavailableError, match=rf"steptrain at {address}.*refused") as caught:
        CALLS[call](open_store({"AzureWebJobsStorage": account}))
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.slow
def test_a_silent_account_is_waited_for_only_once(port, call, requests_sent, monkeypatch):
    monkeypatch.setattr(blob, "SILENCE_SECONDS", 0.1)
    port.listen()
    with pytest.raises(UnavailableError, match="did not answer in time"):
        CALLS[call](open_store({"AzureWebJobsStorage": connection_string(port.getsockname()[1])}))
    assert len(requests_sent) == 1


@pytest.mark.slow
def test_an_answer_that_is_cut_short_is_not_taken_for_the_blob(port):
    port.listen()
    port.settimeout(60)

    def answer_half():
        # The SDK makes three attempts at a body.
        for _ in range(3):
            with port.accept()[0] as connection:
                connection.recv(2**16)
                head = "HTTP/1.1 206 Partial Content\r\nContent-Length: 8\r\nContent-Range: bytes 0-7/8"
                connection.sendall(f"{head}\r\n\r\nhalf".encode())

    threading.Thread(target=answer_half, daemon=True).start()
    with pytest.raises(UnavailableError, match="connection broke"):
        open_store({"AzureWebJobsStorage": connection_string(port.getsockname()[1])}).read("a")


@pytest.mark.slow
def test_a_wrong_key_is_not_taken_for_an_empty_store(blob_settings):
    blob_settings["AzureWebJobsStorage"] = blob_settings["AzureWebJobsStorage"].replace(KEY, "d3Jvbmc=")
    for call in ("read", "create", "entries"):
        with pytest.raises(UnavailableError, match="answered 403"):
            CALLS[call](open_store(blob_settings))


@pytest.mark.parametrize("size", [10, 1_000_000])
@pytest.mark.slow
def test_a_create_whose_answer_is_lost_still_wins(store, size, monkeypatch):
    store.write("container", b"")
    send, statuses = RequestsTransport.send, []

    def lose_first_answer(self, request, **options):
        response = send(self, request, **options)
        statuses.append(response.status_code)
        if len(statuses) == 1:
            raise ServiceResponseError("connection reset")
        return response

    monkeypatch.setattr(RequestsTransport, "send", lose_first_answer)
    assert store.create("a", bytes(size))
    assert statuses[:2] == [201, 409]
    assert store.read("a") == bytes(size)


@pytest.mark.slow
def test_reading_many_records_at_once_drops_no_connection(store, caplog):
    store.write("a", b"kept")
    with ThreadPoolExecutor(READERS) as pool:
        assert set(pool.map(store.read, ["a"] * 4 * READERS)) == {b"kept"}
    assert "pool is full" not in caplog.text


@pytest.mark.slow
def test_reading_creates_no_container(store):
    store.read("a")
    assert not store.container.exists()


@pytest.mark.slow
def test_blobs_that_are_not_keys_are_not_listed(store):
    store.write("a/b", b"")
    store.container.upload_blob("a/.DS_Store", b"")
    assert [entry.key for entry in store.entries("a/")] == store.page("a/", 1).keys == ["a/b"]


@pytest.mark.slow
def test_a_store_works_again_when_its_account_comes_back(own_azurite):
    store = open_store({"AzureWebJobsStorage": own_azurite.connection_string})
    store.write("a", b"kept")
    own_azurite.stop()
    with pytest.raises(UnavailableError):
        store.read("a")
    own_azurite.start()
    assert store.read("a") == b"kept"
