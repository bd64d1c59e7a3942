import pytest

from steptrain.control.admission import check_uploaded
from steptrain.errors import InputError
from steptrain.runs.records import sha256
from steptrain.spec import parse_spec
from steptrain.uploads.bundles import Bundle, Member
from steptrain.uploads.chunks import chunk_key
from tests.support.shelf import Shelf

ABSENT = "sha256:" + "0" * 64


def refusal(shelf, **spec):
    with pytest.raises(InputError) as caught:
        check_uploaded(shelf.store, parse_spec(spec))
    return caught.value


def test_an_upload_passes_only_while_it_is_complete(store):
    shelf = Shelf(store)
    spec = {"model": "net.py:Net", "code": shelf.bundle({"net.py": b"code"})}
    check_uploaded(store, parse_spec(spec))
    store.delete(chunk_key(sha256(b"code")))
    assert refusal(shelf, **spec).message.startswith("code: the upload lacks 1 of its chunks")


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"data": "photos"}, "data.source"),
        ({"model": "net.py:Net"}, "model.name"),
        ({"model": {"name": "resnet18", "weights": "pretrained"}}, "model.weights"),
        ({"data": ABSENT}, "data.source"),
    ],
)
def test_a_path_or_an_absent_upload_is_refused_by_its_field(shelf, spec, field):
    assert refusal(shelf, **spec).field == field


def test_an_upload_must_be_of_the_kind_that_its_field_takes(shelf):
    code, single = shelf.bundle({"net.py": b"code"}), shelf.bundle({"net.py": b"code"}, single=True)
    assert "kind" in refusal(shelf, data=code).message
    assert "model.safetensors" in refusal(shelf, model={"weights": code}).message
    assert "folder" in refusal(shelf, model="net.py:Net", code=single).message
    assert "kind" in refusal(shelf, model="net.py:Net", code=f"sha256:{sha256(b'code')}").message
    assert refusal(shelf, model="other.py:Net", code=code).field == "model.name"


@pytest.mark.parametrize(("path", "size", "words"), [("../x", 1, "name"), ("x", 2**30, "100 MiB")])
def test_code_that_could_not_be_unpacked_makes_no_run(shelf, path, size, words):
    code = Bundle(chunks=[], files=[Member(path="net.py", size=0), Member(path=path, size=size)]).put(shelf.put)
    assert words in refusal(shelf, model="net.py:Net", code=code).message
