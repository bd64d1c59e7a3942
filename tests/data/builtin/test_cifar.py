import dataclasses
import hashlib
import io
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from steptrain.data.builtin.catalog import CIFAR_ARCHIVE, CIFAR_BATCH_SHA1, PUBLISHED
from steptrain.data.builtin.loading import builtin_form, load_builtin
from steptrain.errors import DataError
from steptrain.spec.materials import BUILTIN_DATA
from tests.support.array_files import write

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 3, 32, 32), np.uint8)
BATCHES = {
    name: b"".join(bytes([index % 10]) + IMAGES[index].tobytes() for index in (2 * number, 2 * number + 1))
    for number, name in enumerate(CIFAR_BATCH_SHA1)
}


@pytest.fixture
def archive(small, monkeypatch):
    """A made-up archive of two images a batch, whose checksums stand in for the real ones."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as tar:
        folder = tarfile.TarInfo("cifar-10-batches-bin")
        folder.type = tarfile.DIRTYPE
        tar.addfile(folder)
        for name, batch in reversed(BATCHES.items()):
            member = tarfile.TarInfo(f"{folder.name}/{name}")
            member.size = len(batch)
            tar.addfile(member, io.BytesIO(batch))
            monkeypatch.setitem(CIFAR_BATCH_SHA1, name, hashlib.sha1(batch).hexdigest())
    sha256 = (hashlib.sha256(content.getvalue()).hexdigest(),)
    monkeypatch.setitem(PUBLISHED, "cifar10", dataclasses.replace(PUBLISHED["cifar10"], sha256=sha256, mirrors=()))
    return content.getvalue()


@pytest.fixture
def mirror(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "web")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def check(dataset):
    assert np.array_equal(dataset.train.inputs, IMAGES[:10]) and np.array_equal(dataset.test.inputs, IMAGES[10:])
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == (list(range(10)), [0, 1])
    assert dataset.test.inputs.flags.writeable and dataset.classes[3] == "cat"


@pytest.mark.slow
def test_the_archive_is_downloaded_once(archive, mirror, tmp_path):
    served = write(tmp_path / "web" / "cifar10" / CIFAR_ARCHIVE, archive)
    check(load_builtin("cifar10", tmp_path / "data", mirror=mirror))
    served.unlink()
    check(load_builtin("cifar10", tmp_path / "data", mirror=mirror))


@pytest.mark.slow
def test_a_wrong_download_is_not_kept(archive, mirror, tmp_path):
    write(tmp_path / "web" / "cifar10" / CIFAR_ARCHIVE, archive[:-1])
    with pytest.raises(DataError, match="checksum is wrong"):
        load_builtin("cifar10", tmp_path / "data", mirror=mirror)
    assert not list((tmp_path / "data").rglob("*.gz"))


@pytest.mark.parametrize(
    "folder", [".", "cifar-10-batches-bin", "CIFAR10/cifar-10-batches-bin", "cifar-10-binary/cifar-10-batches-bin"]
)
def test_an_unpacked_copy_is_used_if_it_is_sound(archive, tmp_path, folder):
    for name, batch in BATCHES.items():
        write(tmp_path / folder / name, batch)
    check(load_builtin("cifar10", tmp_path))
    write(tmp_path / folder / "test_batch.bin", BATCHES["data_batch_1.bin"])
    with pytest.raises(DataError, match=r"test_batch\.bin is damaged"):
        load_builtin("cifar10", tmp_path)


def test_the_error_says_why_the_pickled_copy_is_no_use(archive, tmp_path):
    write(tmp_path / "cifar-10-batches-py" / "data_batch_1", "a pickle")
    with pytest.raises(DataError, match=f"(?s)cifar-10-batches-py .*never opened.*Put {CIFAR_ARCHIVE}"):
        load_builtin("cifar10", tmp_path)


def test_every_built_in_has_a_form():
    forms = {name: builtin_form(name) for name in BUILTIN_DATA}
    assert (forms["cifar10"].shape, forms["cifar10"].classes[0]) == ([3, 32, 32], "airplane")
    assert (forms["mnist-sample"].shape, forms["mnist-sample"].classes) == ([1, 28, 28], list(range(10)))
