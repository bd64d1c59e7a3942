from dataclasses import asdict

import pytest

from steptrain.client.upload.prepare import pack_options
from steptrain.data import text
from steptrain.data.inputs import read_inputs
from steptrain.data.names import is_hidden, split_of
from steptrain.errors import DataError, InputError
from steptrain.spec import parse_spec
from tests.support.array_files import write
from tests.support.photos import Packed, fill


def read_text(path, stated=None):
    encoding, warning = text.candidate_encodings(path, path.name, stated)[0]
    return "".join(text.read_lines(path, encoding, path.name)), warning


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_is_read_with_no_warning(tmp_path, encoding):
    path = write(tmp_path / "a.txt", "猫/1.jpg 0\r\nb 1\rc 2\n".encode(encoding))
    assert read_text(path) == ("猫/1.jpg 0\nb 1\nc 2\n", None)


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("猫/1.jpg 0\n狗/2.jpg 1\n", "gbk"),
        ("größe,café\n", "cp1252"),
        ("größe\n", "cp1252"),
        ("кошка/1.jpg 0\nсобака/2.jpg 1\n", "cp1251"),  # noqa: RUF001
        ("ねこ/1.jpg 0\n犬/2.jpg 1\n", "cp932"),
        ("1.5,maçã\n2.5,pão\n" * 10, "cp1252"),
        ("1.5,苹果\n2.5,香蕉\n" * 10, "gbk"),
        ("1.5,żółw\n2.5,koń\n" * 10, "cp1250"),
        ("1,2,cat\n" * 10_000 + "1,2,café\n", "cp1252"),
    ],
    ids=["chinese", "western", "two-accents", "russian", "japanese", "portuguese", "gbk-table", "polish", "at-the-end"],
)
def test_a_legacy_encoding_is_guessed_and_named(tmp_path, content, encoding):
    read, warning = read_text(write(tmp_path / "a.txt", content.encode(encoding)))
    assert read == content
    assert "a.txt is not UTF-8" in warning


@pytest.mark.parametrize(
    "content",
    [bytes(100), b"\xef\xbb\xbfcaf\xe9", b"1,cat\n2,d\0g\n" + b"3,cat\n" * 4],
    ids=["binary", "false-mark", "zero"],
)
def test_what_is_not_text_is_refused_by_name(tmp_path, content):
    with pytest.raises(DataError, match=r"^a\.txt"):
        read_text(write(tmp_path / "a.txt", content))


def test_a_stated_encoding_is_used_with_no_warning(tmp_path):
    path = write(tmp_path / "a.txt", "1,кот\n".encode("koi8-r"))
    assert read_text(path, "koi8-r") == ("1,кот\n", None)
    assert read_text(write(path, "1,кот\n".encode("utf-8-sig")), "koi8-r") == ("1,кот\n", None)


@pytest.mark.parametrize(("content", "stated"), [(bytes(100), None), (b"caf\xe9,1\n", "utf-8"), (b"1,2\n", "utf-16")])
def test_a_failure_names_the_key(tmp_path, content, stated):
    with pytest.raises(DataError, match=r"^a\.txt .* Set data\.encoding") as refusal:
        read_text(write(tmp_path / "a.txt", content), stated)
    assert refusal.value.field == "data.encoding"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("content", ["1,2\n3,4\n", "7" + "🐈" * 20_000 + "\n", "1,é~§¤¦\r" * 9000], ids=range(3))
def test_unicode_is_recognised_however_odd_or_long(tmp_path, encoding, content):
    path = write(tmp_path / "a.txt", ("0,1\n" * 2000 + content).encode(encoding))
    assert read_text(path) == ("0,1\n" * 2000 + content.replace("\r", "\n"), None)


@pytest.mark.parametrize("name", ["klingon", "hex", "", "a\0"])
def test_the_spec_refuses_what_is_not_a_text_encoding(name):
    with pytest.raises(InputError, match="is not a text encoding") as refusal:
        parse_spec({"data": {"source": "a.csv", "encoding": name}})
    assert refusal.value.field == "data.encoding"


def test_the_specs_encoding_reaches_tables_maps_and_inputs(tmp_path):
    def packed(path):
        spec = parse_spec({"data": {"source": str(path), "encoding": "koi8-r"}})
        return Packed(path, **asdict(pack_options(spec, tmp_path, None)))

    table = write(tmp_path / "table/a.csv", "вес,label\n1,кот\n2,пёс\n".encode("koi8-r"))
    form = packed(table).form
    assert (form.columns, form.classes) == (["вес"], ["кот", "пёс"])
    assert [values.tolist() for _, values in read_inputs([table], form, "koi8-r")] == [[1], [2]]
    write(fill(tmp_path / "maps", {"a": 2}) / "labels.csv", "a/0.png,кот\na/1.png,пёс\n".encode("koi8-r"))
    assert packed(tmp_path / "maps").form.classes == ["кот", "пёс"]


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 50)
    with pytest.raises(DataError, match="more than 50 characters"):
        read_text(write(tmp_path / "a.txt", "1," * 30))


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("train", "Train training mnist_train.csv trainX Xtrain train2017 trainmap.txt train-images.gz"),
        ("validation", "val VALID dev validation_set x_val"),
        ("test", "testing t10k-images-idx3-ubyte x_test seg_test"),
        (None, "contest trains oval device train_test.csv cats"),
    ],
)
def test_whole_words_name_a_split(split, names):
    assert {name: split_of(name) for name in names.split()} == dict.fromkeys(names.split(), split)


def test_litter_is_hidden_and_data_is_not():
    assert all(map(is_hidden, [".DS_Store", "._a.jpg", "__MACOSX", "Thumbs.db", "Desktop.ini", "~$a.csv"]))
    assert not any(map(is_hidden, ["a.jpg", "_background_", "thumbs"]))
