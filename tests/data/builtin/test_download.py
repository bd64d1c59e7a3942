import dataclasses
import gzip
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from steptrain.data.builtin import download, loading
from steptrain.data.builtin.catalog import FILE_NAMES, PUBLISHED
from steptrain.data.builtin.loading import load_builtin
from steptrain.errors import DataError, SettingError, UnavailableError
from steptrain.steps.payloads import StepResult

FIRST_FILE = f"mnist/{FILE_NAMES[0]}.gz"
ALL_FILES = [f"mnist/{name}.gz" for name in FILE_NAMES]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path[1:])
        self.server.open.wait(60)
        body = self.server.files.get(self.path[1:])
        fault = self.server.faults.pop(self.path[1:], None)
        if fault == "hang up":
            return
        self.send_response(fault if isinstance(fault, int) else 404 if body is None else 200)
        if fault == "cut":
            self.send_header("Content-Length", str(len(body)))
        if fault in ("cut", "cut with no length"):
            body = body[:20]
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mirror(small):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files = {f"mnist/{name}.gz": gzip.compress(data) for name, data in small["mnist"].items()}
        server.asked, server.open = [], threading.Event()
        server.faults = {}
        server.open.set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def data_dir(tmp_path):
    return tmp_path / "data"


def saved(data_dir):
    files = (path for path in data_dir.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(data_dir).as_posix() for path in files}


@pytest.mark.slow
def test_files_are_downloaded_once_with_progress(mirror, data_dir):
    progress = []
    for _ in range(2):
        dataset = load_builtin("mnist", data_dir, lambda: progress.append(1), mirror=f"{mirror.url}/")
        assert dataset.test.labels.tolist() == [0, 2]
    assert (mirror.asked, saved(data_dir), len(progress)) == (ALL_FILES, set(ALL_FILES), 4)


@pytest.mark.slow
def test_a_second_loader_waits_for_the_first_and_shows_that_it_is_alive(mirror, data_dir):
    # The mirror holds its answers back until one of the two reports progress while it waits for the other.
    mirror.open.clear()
    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(load_builtin, "mnist", data_dir, mirror.open.set, mirror=mirror.url) for _ in "ab"]
        assert [load.result().test.labels.tolist() for load in loads] == [[0, 2]] * 2
    assert mirror.asked == ALL_FILES


@pytest.mark.slow
def test_an_error_from_the_progress_callback_ends_the_download(mirror, data_dir):
    def cancel():
        raise InterruptedError

    with pytest.raises(InterruptedError):
        load_builtin("mnist", data_dir, cancel, mirror=mirror.url)
    assert saved(data_dir) == set()


@pytest.mark.slow
def test_a_failed_mirror_gives_way_to_the_next(mirror, data_dir, monkeypatch):
    mirrors = (f"{mirror.url}/gone", f"{mirror.url}/mnist")
    monkeypatch.setitem(PUBLISHED, "mnist", dataclasses.replace(PUBLISHED["mnist"], mirrors=mirrors))
    load_builtin("mnist", data_dir)
    assert mirror.asked == [f"gone/{FILE_NAMES[0]}.gz", *ALL_FILES]


@pytest.mark.slow
def test_a_folder_that_cannot_be_written_is_replaced_by_a_cache(mirror, data_dir, tmp_path):
    # Permission bits would not stop root.
    data_dir.write_text("not a folder")
    for _ in range(2):
        load_builtin("mnist", data_dir, mirror=mirror.url)
    (cache,) = (tmp_path / "temp").iterdir()
    assert (mirror.asked, saved(cache)) == (ALL_FILES, set(ALL_FILES))


@pytest.mark.slow
def test_the_other_data_set_is_left_alone_by_a_download(mirror, small, data_dir):
    data_dir.mkdir()
    for name, content in small["fashion-mnist"].items():
        (data_dir / name).write_bytes(content)
    assert load_builtin("mnist", data_dir, mirror=mirror.url).test.labels.tolist() == [0, 2]
    assert load_builtin("fashion-mnist", data_dir).test.labels.tolist() == [0, 8]


@pytest.mark.slow
def test_a_damaged_file_is_named_and_never_overwritten(mirror, data_dir):
    damaged = data_dir / FIRST_FILE
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes(b"mine")
    with pytest.raises(DataError) as caught:
        load_builtin("mnist", data_dir, mirror=mirror.url)
    assert f"{damaged} is damaged" in caught.value.message
    assert damaged.read_bytes() == b"mine"


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (None, "answered 404"),
        (b"<html>Sign in to the hotel's network</html>", "SHA-256 is wrong"),
        (gzip.compress(b"wrong length")[:-4] + bytes(4), "damaged gzip"),
        (bytes(5001), "sent more than 5,000 bytes"),
        (gzip.compress(bytes(5001)), "holds more than 5,000 bytes"),
    ],
    ids=["missing", "portal", "damaged", "endless", "bomb"],
)
@pytest.mark.slow
def test_a_bad_download_is_named_and_not_kept(mirror, data_dir, monkeypatch, body, problem):
    monkeypatch.setattr(loading.PublishedFiles, "_max_bytes", 5000)
    mirror.files[FIRST_FILE] = body
    with pytest.raises(DataError, match=f"{mirror.url}/{FIRST_FILE} .*{problem}") as caught:
        load_builtin("mnist", data_dir, mirror=mirror.url)
    assert StepResult.of_error(caught.value).status == "failed"
    assert saved(data_dir) == set()


def test_with_no_network_the_error_says_what_to_do(small, data_dir):
    private_mirror = os.environ["STEPTRAIN_DATA_MIRROR"].replace("//", "//me:hunter2@")
    with pytest.raises(DataError) as caught:
        load_builtin("mnist", data_dir, mirror=private_mirror)
    for hint in (str(data_dir), "refused", "STEPTRAIN_DATA_DIR", "mnist-sample"):
        assert hint in caught.value.message
    assert "hunter2" not in caught.value.message
    assert StepResult.of_error(caught.value).status == "failed"


@pytest.mark.parametrize("fault", [500, 503, 429, 408, "hang up", "cut", "cut with no length"])
@pytest.mark.slow
def test_a_passing_fault_is_a_retry_that_keeps_the_earlier_files(mirror, data_dir, monkeypatch, fault):
    mirrors = (f"{mirror.url}/gone", f"{mirror.url}/mnist")
    monkeypatch.setitem(PUBLISHED, "mnist", dataclasses.replace(PUBLISHED["mnist"], mirrors=mirrors))
    mirror.faults[ALL_FILES[1]] = fault
    with pytest.raises(DataError, match="STEPTRAIN_DATA_DIR") as caught:
        load_builtin("mnist", data_dir)
    assert StepResult.of_error(caught.value).status == "retry"
    assert load_builtin("mnist", data_dir).test.labels.tolist() == [0, 2]
    assert mirror.asked.count(FIRST_FILE) == 1


@pytest.mark.slow
def test_a_mirror_that_was_reached_and_is_now_gone_is_a_retry(mirror, data_dir):
    mirror.faults[FIRST_FILE] = "hang up"
    with pytest.raises(UnavailableError):
        load_builtin("mnist", data_dir, mirror=mirror.url)
    mirror.shutdown()
    mirror.server_close()
    with pytest.raises(UnavailableError, match="refused"):
        load_builtin("mnist", data_dir, mirror=mirror.url)


@pytest.mark.slow
def test_a_network_that_comes_up_within_the_wait_is_used(mirror, data_dir, monkeypatch):
    def no_such_name(*arguments, **options):
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    with monkeypatch.context() as offline:
        offline.setattr(socket, "getaddrinfo", no_such_name)
        assert load_builtin("mnist", data_dir, offline.undo, mirror=mirror.url).test.labels.tolist() == [0, 2]


@pytest.mark.slow
def test_a_silent_mirror_is_given_up(small, data_dir, monkeypatch):
    monkeypatch.setattr(download, "SILENCE_SECONDS", 0.1)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(UnavailableError, match="answer in time"),
    ):
        load_builtin("mnist", data_dir, mirror=f"http://127.0.0.1:{silent.getsockname()[1]}")


@pytest.mark.parametrize("url", ["127.0.0.1", "file:///data", "http://", "http://[::1", "http://127.0.0.1/?a"])
def test_a_malformed_mirror_is_refused(small, data_dir, url):
    with pytest.raises(SettingError, match="STEPTRAIN_DATA_MIRROR"):
        load_builtin("mnist", data_dir, mirror=url)
