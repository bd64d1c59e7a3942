import dataclasses
import hashlib
import struct
import tempfile

import pytest

from steptrain.data.builtin import download, loading
from steptrain.data.builtin.catalog import FILE_NAMES, PUBLISHED


@pytest.fixture(autouse=True)
def _new_process(monkeypatch):
    """No host has been reached yet, and an offline machine is not waited for."""
    monkeypatch.setattr(download, "_reached", set())
    monkeypatch.setattr(loading, "OFFLINE_DELAYS_SECONDS", (0, 0))


@pytest.fixture
def small(monkeypatch, tmp_path):
    """Shrink the published data sets to two images a split. Gives {data set: {file name: bytes}}."""
    files = {}
    for name, pixel in [("mnist", 1), ("fashion-mnist", 7)]:
        contents = []
        for value in (pixel, pixel + 1):
            contents.append(struct.pack(">4I", 0x803, 2, 28, 28) + bytes([value]) * (2 * 28 * 28))
            contents.append(struct.pack(">2I", 0x801, 2) + bytes([0, value]))
        sha256 = tuple(hashlib.sha256(content).hexdigest() for content in contents)
        monkeypatch.setitem(PUBLISHED, name, dataclasses.replace(PUBLISHED[name], sha256=sha256, mirrors=()))
        files[name] = dict(zip(FILE_NAMES, contents, strict=True))
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    return files
