import importlib.util
import os
import sys
from pathlib import Path

import pytest

import steptrain
from steptrain.client.connection import Connection
from steptrain.client.source import SpecSource
from steptrain.data.packed import PackedData
from steptrain.errors import InputError, UnavailableError
from steptrain.store import FolderStore
from steptrain.uploads.bundles import Bundle, extract
from steptrain.uploads.chunks import CHUNK_BYTES, read_manifest, store_fetch
from tests.support.photos import fill
from tests.support.server import Server
from tests.support.shelf import NET, read_tree, write_tree

TABLE = "x,y,label\n" + "".join(f"{row}.5,{row % 3}.25,{'ab'[row % 2]}\n" for row in range(40))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("upload")) as server:
        yield server


@pytest.fixture
def client(server, desk):
    return steptrain.Client(server.url, server.home.key())


@pytest.fixture
def fetch(server):
    return store_fetch(FolderStore(server.home.store))


def names_in(reference, fetch):
    return [member.path for member in read_manifest(Bundle, reference, fetch).files]


def imported(file, monkeypatch, name="own_net"):
    found = importlib.util.spec_from_file_location(name, file)
    monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(found))
    found.loader.exec_module(module)
    return module


def test_a_spec_with_nothing_local_comes_back_as_it_is_and_starts_no_host(desk):
    assert steptrain.Client().upload({"model": "mlp", "data": "mnist"}) == {"model": "mlp", "data": "mnist"}
    assert not list(desk.folder.iterdir())


@pytest.mark.slow
def test_paths_in_a_file_start_from_its_folder_and_each_thing_travels_once(client, desk, fetch, tmp_path_factory):
    spec = "recipe: src/net.py:Net\ndata: {source: rows.csv, test: more.csv}\nfiles: [base, input.txt]"
    files = {"src/net.py": NET, "rows.csv": TABLE, "more.csv": TABLE, "base/.hidden": "1", "input.txt": "text"}
    write_tree(desk.folder / "exp", files | {"spec.yaml": spec})
    uploaded = client.upload("exp/spec.yaml")
    assert (uploaded["name"], uploaded["recipe"]["name"]) == ("Net-rows", "src/net.py:Net")
    assert names_in(uploaded["code"], fetch) == ["spec.yaml", "src/net.py"]
    assert read_tree(extract(uploaded["files"]["base"], fetch, tmp_path_factory.mktemp("out"))) == {".hidden": b"1"}
    assert extract(uploaded["files"]["input.txt"], fetch, tmp_path_factory.mktemp("out")).read_text() == "text"
    assert set(read_manifest(PackedData, uploaded["data"]["source"], fetch).splits) == {"train", "test"}
    assert uploaded["data"]["test"] is None
    assert client.upload(uploaded) == uploaded


def test_paths_in_assignments_start_from_the_working_folder(desk):
    write_tree(desk.folder, {"exp/spec.yaml": "model: net.py:Net\ndata: photos"})
    document = SpecSource.of("exp/spec.yaml", ["data.test=more"]).anchored
    assert document["data"] == {"source": str(desk.folder / "exp/photos"), "test": str(desk.folder / "more")}


@pytest.mark.slow
def test_the_project_is_code_or_the_working_folder_or_the_entrys_own(client, desk, fetch, tmp_path_factory):
    write_tree(desk.folder, {"src/net.py": NET, "readme.md": ""})
    far = write_tree(tmp_path_factory.mktemp("far"), {"net.py": NET, "far.py": ""})
    for spec, name, names in [
        ({"model": "src/net.py:Net"}, "src/net.py:Net", ["readme.md", "src/net.py"]),
        ({"model": "src\\net.py:Net", "code": Path("src")}, "net.py:Net", ["net.py"]),
        ({"model": "net.py:Net", "code": "src"}, "net.py:Net", ["net.py"]),
        ({"model": f"{far / 'net.py'}:Net"}, "net.py:Net", ["far.py", "net.py"]),
    ]:
        uploaded = client.upload(spec)
        assert (uploaded["model"]["name"], names_in(uploaded["code"], fetch)) == (name, names)


@pytest.mark.slow
def test_new_code_leaves_out_what_the_first_snapshot_did(client, desk, fetch):
    write_tree(desk.folder, {"net.py": NET, "input.txt": "text"})
    first = client.upload({"recipe": "net.py:Net", "files": "input.txt"})
    write_tree(desk.folder, {"fix.py": ""})
    changes = SpecSource.of({"code": "."}).upload_as_changes(client._connection, first)
    assert names_in(changes["code"], fetch) == ["fix.py", "net.py"]


@pytest.mark.slow
def test_photos_that_a_map_points_to_do_not_travel_as_code(client, desk, fetch, capsys):
    fill(desk.folder, {"images": 2, "new": 1})
    write_tree(desk.folder, {"net.py": NET, "lists/trainmap.txt": "../images/0.png a\n../images/1.png b\n"})
    assert names_in(client.upload({"model": "net.py:Net", "data": "lists"})["code"], fetch) == ["net.py"]
    assert "Left out of the code: data, media and dot files (2 in images/, 1 in new/)" in capsys.readouterr().err


@pytest.mark.slow
def test_a_files_folder_travels_whole_with_a_warning_of_its_secrets(client, desk, fetch):
    names = [".git/config", "sub/token.json", "tokenizer.json"]
    write_tree(desk.folder, {"net.py": NET} | {f"base/{name}": "x" for name in names})
    with pytest.warns(UserWarning, match=r"files\.base: base is uploaded whole.*: \.git, sub/token\.json\. "):
        uploaded = client.upload({"recipe": "net.py:Net", "files": "base"})
    assert names_in(uploaded["files"]["base"], fetch) == names


@pytest.mark.parametrize(
    ("spec", "hint"),
    [
        ("model: net.py:Net", " Did you mean ../net.py?"),
        ("data: rows.csv", " Did you mean ../rows.csv?"),
        ("model: {name: mlp, weights: w.safetensors}", " Did you mean ../w.safetensors?"),
        ("model: absent.py:Net", ""),
    ],
)
def test_a_spec_in_a_subfolder_is_told_where_its_paths_start(desk, spec, hint):
    write_tree(desk.folder, {"net.py": NET, "rows.csv": TABLE, "w.safetensors": "", "configs/run.yaml": spec})
    with pytest.raises(InputError) as caught:
        steptrain.Client().upload("configs/run.yaml")
    assert caught.value.message.endswith(f"Paths in a spec file start from its folder, configs.{hint}")


@pytest.mark.slow
def test_an_upload_that_was_cut_off_sends_only_the_rest(client, desk, monkeypatch):
    write_tree(desk.folder, {"net.py": NET, "big": os.urandom(2 * CHUNK_BYTES + 1)})
    spec, send, sent = {"recipe": "net.py:Net", "files": "big"}, Connection.send, []
    outages = iter([False, True, False, True, True])

    def flaky(connection, call):
        if call.method == "PUT":
            if next(outages, False):
                raise UnavailableError("down")
            sent.append(call.path)
        return send(connection, call)

    monkeypatch.setattr(Connection, "send", flaky)
    monkeypatch.setattr("steptrain.client.connection._OUTAGE_DELAYS_SECONDS", (0,))
    with pytest.raises(UnavailableError):
        client.upload(spec)
    assert len(sent) == 2
    client.upload(spec)
    assert len(sent) == len(set(sent)) > 2


@pytest.mark.slow
def test_a_class_in_a_file_stands_for_its_name(client, desk, monkeypatch):
    module = imported(write_tree(desk.folder, {"own.py": "class Net: pass"}) / "own.py", monkeypatch)
    assert client.upload({"model": {"name": module.Net, "args": {"n": 1}}})["model"]["name"] == "own.py:Net"


def test_an_object_that_cannot_travel_is_refused_with_the_way_round(desk, monkeypatch):
    class Local:
        pass

    cell = type("Net", (), {"__module__": "builtins"})
    script = imported(write_tree(desk.folder, {"own.py": "class Net: pass"}) / "own.py", monkeypatch, "__main__")
    for model, words in [
        (cell, "%%writefile net.py"),
        (Local, "top level"),
        (lambda: None, "top level"),
        (pytest.fixture(), "the class itself"),
        (pytest.approx, "installed package"),
        (script.Net, "if __name__"),
    ]:
        with pytest.raises(InputError, match=words):
            steptrain.Client().upload({"model": model})


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"data": "mnsit"}, "data.source: there is no mnsit. Did you mean mnist?"),
        ({"data": "Row.csv"}, "Did you mean rows.csv?"),
        ({"data": {"source": "rows.csv", "test": "nowhere"}}, "data.test: there is no nowhere"),
        ({"model": "nett.py:Net"}, "Did you mean net.py?"),
        ({"model": "net.py:Nett"}, "net.py has no Nett. Did you mean Net?"),
        ({"model": "broken.py:Net"}, "broken.py line 2: "),
        ({"model": "net.py:Net", "code": "rows.csv"}, "is a file"),
        ({"model": "../net.py:Net", "code": "sub"}, "outside the project"),
        ({"recipe": "net.py:Net", "files": ["a.txt", "b.txt"]}, "\nfiles.b.txt: there is no b.txt"),
        ({"model": "net.py:Net", "data": "ragged.csv"}, "ragged.csv line 42"),
    ],
)
def test_a_local_fault_is_found_before_a_host_is_started(desk, spec, words):
    files = {"net.py": NET, "broken.py": "\nclass Net(:", "rows.csv": TABLE, "ragged.csv": TABLE + "1,a\n", "sub/x": ""}
    write_tree(desk.folder, files)
    with pytest.raises(InputError) as caught:
        steptrain.Client().start(spec)
    assert words in caught.value.message
    assert not desk.home.path.exists()
