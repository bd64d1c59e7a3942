import os

import pytest

import steptrain
from steptrain.errors import ForbiddenError
from steptrain.runs.records import sha256
from steptrain.store import FolderStore
from steptrain.uploads.chunks import MAX_CHUNK_BYTES, chunk_key
from tests.support.desk import Desk
from tests.support.server import Server
from tests.support.shelf import NET, backdate, write_tree

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("uploads")) as server:
        yield server


def keyed(server, method, path, content_type="application/octet-stream", **options):
    headers = {"x-functions-key": server.home.key(), "Content-Type": content_type}
    return server.call(method, f"/api/uploads/{path}", headers=headers, **options)


def missing(server, *digests):
    return keyed(server, "POST", "missing", "application/json", json={"chunks": digests}).json()["missing"]


def test_a_chunk_is_missing_until_it_is_put_and_again_when_it_is_damaged(server):
    digest = sha256(data := os.urandom(1000))
    for _ in range(2):
        assert missing(server, digest, digest) == [digest]
        assert keyed(server, "GET", digest).status_code == 404
        assert keyed(server, "PUT", digest, data=data).json() == {"hash": digest, "size": 1000}
        assert missing(server, digest) == []
        assert keyed(server, "GET", digest).content == data
        FolderStore(server.home.store).write(chunk_key(digest), data[::-1])


def test_a_chunk_that_is_not_what_it_claims_is_not_stored(server):
    digest, huge = sha256(b"claimed"), bytes(MAX_CHUNK_BYTES + 1)
    assert keyed(server, "PUT", digest, data=b"other").status_code == 400
    assert keyed(server, "PUT", digest.upper(), data=b"claimed").status_code == 400
    assert keyed(server, "PUT", digest, "text/plain", data=b"claimed").status_code == 415
    assert keyed(server, "PUT", sha256(huge), data=huge).status_code == 413
    assert missing(server, digest, sha256(huge)) == [digest, sha256(huge)]
    assert keyed(server, "POST", "missing", "application/json", json={"chunks": ["../x"]}).status_code == 400


@pytest.mark.parametrize("folder", ["uploads", "Uploads"])
def test_uploads_need_the_key_even_on_loopback(server, folder):
    for method, path in [("PUT", sha256(b"")), ("GET", sha256(b"")), ("POST", "missing")]:
        assert server.call(method, f"/api/{folder}/{path}").status_code == 401
    assert server.call("GET", "/api/runs").status_code == 200


def test_a_client_that_is_given_the_address_finds_the_key_in_its_own_home_only(server, tmp_path):
    spec = {"model": f"{write_tree(tmp_path, {'net.py': NET}) / 'net.py'}:Net"}
    with Desk(tmp_path).seated(), pytest.raises(ForbiddenError, match="file `key` in its home"):
        steptrain.Client(server.url).upload(spec)
    with Desk(server.home.path.parent).seated():
        assert steptrain.Client(server.url).upload(spec)["code"].startswith("sha256:")


def test_a_spec_that_names_a_path_makes_no_run(server):
    assert server.json("POST", "/api/runs?id=local", {"data": "photos"}, 400)["error"]["field"] == "data.source"
    server.json("GET", "/api/runs/local", status=404)


def test_gc_removes_ended_runs_and_their_uploads_and_keeps_paused_ones(server):
    desk = Desk(server.home.path.parent)
    codes = {}
    for run_id, verb in [("ended", "cancel"), ("paused", "pause")]:
        write_tree(desk.folder, {"net.py": f"import time\n\ntime.sleep(1)\nNet = {run_id!r}\n"})
        with desk.seated():
            codes[run_id] = steptrain.Client().start({"model": "net.py:Net"}, run_id).spec["code"][7:]
        server.control(run_id, verb)
    assert desk.json("gc")["runs"] == []
    backdate(server.home.store, days=2)

    foreseen = desk.json("gc", "--older-than", "0", "--dry-run")
    assert foreseen["runs"] == ["ended"] and server.show("ended")
    said, _ = desk.type("gc", "--older-than", "0")
    assert f"Removed 1 run, {foreseen['chunks']} uploaded chunks" in said and "run ended" in said
    assert [run["id"] for run in server.json("GET", "/api/runs")["runs"]] == ["paused"]
    assert missing(server, *codes.values()) == [codes["ended"]]


@pytest.mark.parametrize("body", [{"older_than_days": -1}, {"cursor": "nonsense"}, {"cursor": "runs.nonsense"}])
def test_gc_refuses_a_bad_request(server, body):
    server.json("POST", "/api/gc", body, 400)
