import functools
import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from steptrain.errors import DamagedError
from steptrain.runs.checkpoints import Frozen
from steptrain.spec import parse_spec
from steptrain.system import scratch
from steptrain.training.samples import sources
from steptrain.uploads import cache, frozen
from steptrain.uploads.chunks import chunk_key, store_fetch
from tests.support.rig import CountingStore
from tests.support.shelf import Shelf

SIZE = 2**17


@pytest.fixture
def remote(folder, monkeypatch, tmp_path):
    """A store that counts as remote, on a machine with room for four chunks."""
    monkeypatch.setattr(cache, "MAX_BYTES", 4 * SIZE)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(scratch, "_claim", functools.cache(scratch._claim.__wrapped__))
    monkeypatch.setattr(sources, "_unpacked", {})
    store = CountingStore(folder)
    store.is_remote = True
    return store


@pytest.fixture
def digests(folder):
    return [Shelf(folder).put(bytes([number]) * SIZE) for number in range(7)]


def reads(store, digests, fetch=None):
    """How many of the chunks come from the store. Without `fetch`, for a reader that has just started."""
    before, fetch = store.calls["read"], fetch or store_fetch(store)
    for digest in digests:
        assert fetch(digest) == store.inner.read(chunk_key(digest))
    return store.calls["read"] - before


def kept():
    return sorted(Path(os.environ[cache.FOLDER_SETTING]).rglob("*.chunk"))


def test_a_new_reader_finds_the_chunks_and_the_least_recently_used_go_first(remote, digests):
    assert reads(remote, digests[:4]) == 4
    for file in kept():
        os.utime(file, (0, 0))
    assert reads(remote, digests[:2]) == 0
    assert reads(remote, digests[4:6]) == 2
    assert (len(kept()), reads(remote, [*digests[:2], *digests[4:6]])) == (4, 0)
    assert os.name != "posix" or kept()[0].parent.stat().st_mode & 0o777 == 0o700


def test_epochs_over_more_than_fits_keep_a_part(remote, digests):
    fetch = store_fetch(remote)
    assert [reads(remote, digests, fetch) for _ in range(3)] == [7, 3, 3]


def test_restores_of_more_frozen_weights_than_fit_keep_a_part(remote, digests):
    for digest in digests:
        remote.write(frozen.key_of(digest), remote.read(chunk_key(digest)))
    weights, counts = Frozen(size=7 * SIZE, chunk_bytes=SIZE, chunks=digests, fingerprint=""), []
    for _ in range(2):
        remote.calls.clear()
        assert sum(map(len, frozen.stream(remote, weights))) == weights.size
        counts.append(remote.calls["read"])
    assert counts == [7, 3]


def test_a_half_written_copy_is_fetched_again_and_replaced(remote, digests):
    reads(remote, digests[:1])
    os.truncate(kept()[0], SIZE // 2)
    assert [reads(remote, digests[:1]) for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("trouble", ["a folder store", "a full disk", "a failing write", "open to others"])
def test_chunks_are_fetched_each_time_where_none_can_be_kept(remote, digests, monkeypatch, trouble):
    def half_written(file, data):
        file.touch()
        raise OSError("No space left on device")

    if trouble == "a folder store":
        remote.is_remote = remote.inner.is_remote
    elif trouble == "a full disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    elif trouble == "a failing write":
        monkeypatch.setattr(Path, "write_bytes", half_written)
    else:
        cache._folder().chmod(0o777)
    assert (reads(remote, digests[:1] * 2), kept()) == (2, [])


def test_a_copy_hides_no_loss_from_a_check_of_the_store_or_from_another_store(remote, digests):
    reads(remote, digests[:1])
    remote.delete(chunk_key(digests[0]))
    other = CountingStore(remote.inner)
    other.is_remote = True
    for fetch in (store_fetch(remote, cached=False), store_fetch(other)):
        with pytest.raises(DamagedError, match="missing"):
            fetch(digests[0])


def test_unpacked_uploads_take_their_room_from_the_cache_until_another_run_begins(remote, digests):
    reads(remote, digests[:4])
    reference = Shelf(remote.inner).bundle({"table.bin": b"x" * 3 * SIZE})
    spec = parse_spec({"recipe": "a.py:A", "files": {"table": reference}})
    unpacked = sources.Sources(store_fetch(remote)).path(reference, spec)
    sources.remove_other_uploads(spec)
    assert (unpacked / "table.bin").stat().st_size + sum(file.stat().st_size for file in kept()) <= cache.MAX_BYTES
    sources.remove_other_uploads(parse_spec({}))
    assert not unpacked.exists()
    assert [reads(remote, digests[:4]) for _ in range(2)] == [4, 0]
