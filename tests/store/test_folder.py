import errno
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from steptrain.errors import InputError, UnavailableError
from steptrain.store import FolderStore
from steptrain.system.files import DRAFT_PREFIX

RACER = """
import errno, os, pathlib, sys
from steptrain.store import FolderStore

def refuse(*paths):
    raise OSError(errno.EPERM, "no hard links here")

root, links, name = sys.argv[1:]
if links == "no links":
    os.link = refuse
store = FolderStore(pathlib.Path(root))
print("ready", flush=True)
input()
print(*(number for number in range(60) if store.create(f"race/{number}/winner", name.encode())))
"""


@pytest.fixture
def store(tmp_path):
    return FolderStore(tmp_path / "store")


def names(store):
    return sorted(path.relative_to(store.root).as_posix() for path in store.root.rglob("*"))


@pytest.mark.parametrize("links", ["links", "no links"])
def test_racing_processes_agree_on_one_creator(store, links):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = {n: subprocess.Popen([sys.executable, "-c", RACER, store.root, links, n], **pipes) for n in "abc"}
    for racer in racers.values():
        assert racer.stdout.readline() == "ready\n"
    for racer in racers.values():
        print(file=racer.stdin, flush=True)
    wins = [(int(number), name) for name, racer in racers.items() for number in racer.communicate()[0].split()]
    assert sorted(wins) == [(number, store.read(f"race/{number}/winner").decode()) for number in range(60)]


def test_writes_and_listings_survive_a_concurrent_clear(store):
    done = threading.Event()

    def keep_clearing():
        while not done.is_set():
            store.clear("a/")

    with ThreadPoolExecutor() as pool:
        clearing = pool.submit(keep_clearing)
        try:
            for number in range(200):
                store.write(f"a/b/c/{number}", b"data")
                assert store.create(f"a/b/d/{number}", b"data")
                assert all(entry.size == 4 for entry in store.entries("a/"))
        finally:
            done.set()
        clearing.result()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot sync a folder")
def test_the_bytes_are_synced_before_the_name_and_then_every_new_name(store, monkeypatch):
    synced = []
    target = store.root / "a/b"
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, target.exists())))
    store.write("a/b", b"data")
    order = [(store.root.parent, False), (store.root, False), (target, False), (target.parent, True)]
    assert synced == [(path.stat().st_ino, visible) for path, visible in order]


def test_a_full_disk_is_named_and_leaves_only_the_old_bytes(store, monkeypatch):
    store.write("a", b"old")

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    for put, key in [(store.write, "a"), (store.create, "b")]:
        with pytest.raises(UnavailableError, match="No space left") as caught:
            put(key, b"new")
        assert str(store.root) in caught.value.message
    assert (names(store), store.read("a")) == (["a"], b"old")


def test_a_file_in_place_of_the_folder_is_not_an_empty_store(store):
    store.root.write_text("")
    for call in (lambda: store.read("a"), lambda: store.entries("a/"), lambda: store.write("a", b"")):
        with pytest.raises(UnavailableError, match="STEPTRAIN_STORE"):
            call()


def test_a_key_cannot_also_be_a_prefix(store):
    store.write("a/b", b"")
    for key in ("a", "a/b/c", "a/b/c/d"):
        with pytest.raises(InputError, match="clashes"):
            store.create(key, b"")


def test_stray_files_are_not_keys_but_are_cleared(store):
    store.write("a/b/c", b"")
    for stray in (".DS_Store", "Thumbs.db", "c (copy)", "+c"):
        (store.root / "a/b" / stray).write_text("")
    assert [entry.key for entry in store.entries("a/")] == store.page("a/", 9).keys == ["a/b/c"]
    store.clear("a/")
    assert names(store) == []


def test_deleting_leaves_no_empty_folders(store):
    store.write("a/b/c/d", b"")
    store.write("a/e", b"")
    store.delete("a/b/c/d")
    assert names(store) == ["a", "a/e"]


def test_sweep_removes_only_old_drafts(store):
    store.write("a/b/key", b"")
    old, new = (store.root / "a/b" / f"{DRAFT_PREFIX}{name}" for name in ("old", "new"))
    old.write_text("")
    new.write_text("")
    os.utime(old, (0, 0))
    os.utime(store.root / "a/b/key", (0, 0))
    store.sweep("a/", time.time() - 3600)
    assert names(store) == ["a", "a/b", f"a/b/{new.name}", "a/b/key"]


def test_no_file_is_named_after_a_windows_device(store):
    store.write("aux/con.json", b"1")
    assert names(store) == ["+aux", "+aux/+con.json"]
    assert store.page("aux/", 9).keys == ["aux/con.json"]


def test_a_moved_store_still_works(store, tmp_path):
    store.create("a/b", b"1")
    moved = FolderStore(shutil.move(store.root, tmp_path / "elsewhere"))
    assert moved.read("a/b") == b"1"
