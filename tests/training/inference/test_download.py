"""A checkpoint's model file comes down in pieces, verified, whatever happens to the checkpoint meanwhile."""

import hashlib

import pytest

from steptrain.client.results import download_model
from steptrain.errors import DamagedError, InputError, NotFoundError
from steptrain.runs import catalog, checkpoints
from steptrain.runs.records import RunFolder
from steptrain.store.folder import FolderStore
from steptrain.views.runs import PIECE_BYTES

pytestmark = pytest.mark.slow


@pytest.fixture
def copy(digits_run, server):
    """A run to do harm to, and its place in the store."""
    run = digits_run.fork().wait(400)
    store = FolderStore(server.home.path / "store")
    return run, RunFolder(store, catalog.get(store, run.id).nonce)


def test_the_pieces_add_up_to_the_file_that_is_described(server, digits_run):
    folder = f"/api/runs/{digits_run.id}/checkpoints"
    latest, best = (server.json("GET", f"{folder}/{name}") for name in ("latest", "best"))
    assert latest["weights_sha256"] == digits_run.result["weights_sha256"]
    assert [(found["epoch"], found["best"]) for found in (latest, best)] == [(2, False), (1, True)]
    assert server.json("GET", f"{folder}/{best['id']}") == best
    pieces = [server.call("GET", f"{folder}/{best['id']}/model?offset={at}").content for at in (0, PIECE_BYTES)]
    assert [*map(len, pieces)] == [PIECE_BYTES, best["model"]["size"] - PIECE_BYTES]
    assert hashlib.sha256(b"".join(pieces)).hexdigest() == best["model"]["sha256"]


def test_a_request_for_what_is_not_there_is_refused(server, digits_run):
    folder, kept = f"/api/runs/{digits_run.id}/checkpoints", digits_run.checkpoints()[0]["id"]
    for path, status, field in [
        ("newest", 404, "checkpoint"),
        ("latest/model", 400, "checkpoint"),
        ("g1-b1-00000000/model", 404, "checkpoint"),
        (f"{kept}/model?offset=-1", 400, "offset"),
        (f"{kept}/model?offset={10**17}", 400, "offset"),
    ]:
        assert server.json("GET", f"{folder}/{path}", status=status)["error"]["field"] == field
    for name in ("", "..", "a b?"):
        with pytest.raises((InputError, NotFoundError), match="checkpoint: "):
            digits_run.load_model(name)


def test_a_checkpoint_that_is_pruned_halfway_is_looked_up_anew(copy, monkeypatch):
    run, folder = copy
    doomed, download = run.checkpoints()[0]["id"], run._connection.download

    def download_then_prune(call):
        piece = download(call)
        checkpoints.delete(folder, doomed)
        folder.store.delete(folder.key("heartbeat"))  # which would show that it was lost, and not pruned
        return piece

    monkeypatch.setattr(run._connection, "download", download_then_prune)
    found, data = download_model(run._connection, run.id, "latest")
    assert found["id"] != doomed
    assert hashlib.sha256(data).hexdigest() == found["model"]["sha256"]


def test_a_damaged_model_file_is_never_exported(copy, tmp_path):
    run, folder = copy
    key = checkpoints.payload_key(folder, run.checkpoints()[0]["id"], "model")
    whole = folder.store.read(key)
    for damaged in (whole[:-1] + bytes([whole[-1] ^ 1]), whole[:1000], b""):
        folder.store.write(key, damaged)
        with pytest.raises(DamagedError, match="Name an earlier one"):
            run.export(tmp_path / "model.pt")
    assert not list(tmp_path.iterdir())
