import os
import shutil
import subprocess
import sys
import unicodedata

import pytest

from steptrain.errors import DataError
from tests.support.photos import Packed, fill, noise, save

ROWS = [("my photos/a 1.png", "big cat"), ("my photos/b.png", "dog"), ("café/c,d.png", "dog"), ("e.png", "big cat")]


@pytest.fixture
def photos(tmp_path):
    for seed, (path, _) in enumerate(ROWS):
        save(noise(seed), tmp_path / "photos" / path)
    return tmp_path / "photos"


@pytest.fixture
def clean(photos):
    packed = read(photos, lines("{path} {label}\n"))
    assert (packed.form.classes, packed.totals) == (["big cat", "dog"], [2, 2])
    (photos / "trainmap.txt").unlink()
    return packed.fingerprint


def lines(pattern, change=str):
    return "".join(pattern.format(n=n, path=change(path), label=label) for n, (path, label) in enumerate(ROWS))


def read(folder, text, encoding="utf-8", name="trainmap.txt", **options):
    (folder / name).write_bytes(text.encode(encoding))
    return Packed(folder, **options)


@pytest.mark.parametrize(
    "text",
    [
        lines("{path}\t{label}\r\n") + "\r\n",
        lines("  {path}   {label}  \r"),
        lines("{path},{label}\n\n"),
        lines('"{path}","{label}"\n'),
        lines('"{path}" "{label}"\n'),
        lines("{path};{label};;\n;;;\n"),
        lines("{label}\t{path}\n"),
        lines("{label} {path}\n"),
        lines("./{path}\xa0{label}\n"),
        lines("{path} {label}\n", str.upper),
        lines("{path} {label}\n", lambda path: path.replace("/", "\\")),
        lines("{path} {label}\n", lambda path: unicodedata.normalize("NFD", path)),
        lines("photos/{path} {label}\n"),
        lines("C:\\Users\\me\\pets\\{path} {label}\n"),
        lines("{path}\t{label}\n").replace("big cat", "big\xa0 cat", 1),
        "```\n" + lines("{path} {label}\n") + "```\n",
        "path label\n" + lines("{path} {label}\n"),
        "My pets, 2024\n\nFile\tClass\n" + lines("{path}\t{label}\n"),
        ",path,label\n" + lines('{n},"{path}",{label}\n'),
        "# e.png dog\n" + lines("{path} {label}\n# checked\n"),
    ],
)
def test_ordinary_ways_of_writing_a_map_give_one_data_set(photos, clean, text):
    assert read(photos, text).fingerprint == clean


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252", "mac_roman", "cp850"])
def test_encodings_give_one_data_set(photos, clean, encoding):
    assert read(photos, lines("{path} {label}\n"), encoding).fingerprint == clean


@pytest.mark.parametrize("name", ["TrainMap.TXT", "train_map.txt", "train.txt", "train.csv", "trainmap.txt.txt"])
def test_maps_are_found_under_their_usual_names(photos, clean, name):
    assert read(photos, lines("{path},{label}\n"), name=name).fingerprint == clean


def test_a_map_can_be_given_itself_or_lie_above_its_photos(photos, clean):
    assert read(photos.parent, lines("{path} {label}\n")).fingerprint == clean
    assert Packed(photos.parent / "trainmap.txt").fingerprint == clean


def test_paths_with_spaces_take_integer_labels(tmp_path):
    save(noise(0), tmp_path / "my photos" / "a 1.jpg")
    save(noise(1), tmp_path / "my photos" / "a 2.jpg")
    for text in [
        "my photos/a 1.jpg 3\r\nmy photos/a 2.jpg\t10\r\n\r\n",
        "my photos/a 1.jpg,3.0\nmy photos/a 2.jpg,10.0",
    ]:
        assert read(tmp_path, text).form.classes == [3, 10]


@pytest.mark.parametrize(("name", "legacy"), [("猫", "gbk"), ("貓", "gbk"), ("ねこ", "cp932"), ("кот", "cp1251")])
def test_a_legacy_encoding_is_settled_by_the_files(tmp_path, name, legacy):
    save(noise(0), tmp_path / name / "1.jpg")
    save(noise(1), tmp_path / "dog" / "1.jpg")
    found = [read(tmp_path, f"{name}\\1.jpg 0\ndog\\1.jpg 1\n", code) for code in ("utf-8", "utf-8-sig", legacy)]
    assert len({packed.fingerprint for packed in found}) == 1
    assert "is not UTF-8" in found[2].warnings


def test_maps_give_the_same_data_as_class_folders(tmp_path):
    folders = fill(tmp_path / "folders", {"train/0": 1, "train/1": 1, "val/1": 1, "test/0": 1})
    maps = shutil.copytree(folders, tmp_path / "maps")
    (maps / "valmap.txt").write_text("val/1/0.png 1")
    (maps / "testmap.txt").write_text("test/0/0.png 0")
    assert read(maps, "train/1/0.png 1\ntrain/0/0.png 0").manifest == Packed(folders).manifest


def test_all_bad_lines_are_reported_at_once_and_can_be_skipped(photos, clean):
    for name in "fgh":
        save(noise(ord(name)), photos / f"{name}.png")
    text = "gone.png dog\n" + lines("{path} {label}\n") + "f.png\ng.png 3 4\nrubbish\nh.png dog\nh.png cat\n"
    (photos / "testmap.txt").write_text("lost.png dog\n")
    expected = [
        'trainmap.txt line 1: "gone.png" is not in',
        'trainmap.txt line 6: "f.png" has no label',
        'trainmap.txt line 7: "3 4" is more than one label',
        'trainmap.txt line 8: "rubbish"',
        'trainmap.txt line 9: "h.png" has the label "dog", but trainmap.txt line 10',
        'testmap.txt line 1: "lost.png"',
    ]
    with pytest.raises(DataError) as refusal:
        read(photos, text)
    skipped = read(photos, text, skip_bad=True)
    assert skipped.fingerprint == clean
    for message in expected:
        assert message in refusal.value.message
        assert message in skipped.warnings


def test_a_long_list_of_problems_is_cut_and_counted(photos):
    with pytest.raises(DataError, match=r"(?s)500 problems.*and 450 more") as refusal:
        read(photos, lines("{path} {label}\n") + "gone.png dog\n" * 500)
    assert refusal.value.message.count("\n") < 60


def test_a_title_unlisted_photos_and_an_unlabelled_map_are_told(photos, clean):
    save(noise(9), photos / "new.png")
    (photos / "testmap.txt").write_text("new.png\n")
    packed = read(photos, "My pets\n" + lines("{path} {label}\n"))
    assert packed.fingerprint == clean
    assert all(part in packed.warnings for part in ('"My pets"', "label: new.png", "testmap.txt has no labels"))


def test_the_label_column_can_be_named(photos, clean):
    text = "file\tkind\tlabel\n" + lines("{path}\t{label}\t{n}\n")
    assert read(photos, text, label_column="kind").fingerprint == clean
    with pytest.raises(DataError, match='no header with the column "breed"'):
        read(photos, text, label_column="breed")


def test_paths_that_fit_two_folders_are_refused(tmp_path):
    with pytest.raises(DataError, match="fit both a/ and b/"):
        read(fill(tmp_path, {"a": 2, "b": 2}), "0.png x\n1.png y\n")


def test_a_list_of_labels_is_used_unless_there_are_class_folders(tmp_path):
    fill(tmp_path, {"images": 2})
    assert read(tmp_path, "id,label\n0.png,x\n1.png,y\n", name="labels.csv").form.classes == ["x", "y"]
    assert "Not used: labels.csv" in Packed(fill(tmp_path, {"more": 1}, 9)).warnings


def test_accented_paths_are_found_under_the_c_locale(photos, clean):
    read(photos, lines("{path} {label}\n"))
    environ = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "steptrain", "data", "inspect", str(photos)]
    assert clean in subprocess.run(command, env=environ, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("trainmap.txt", "0,1\n1,0\n2,1\n"),
        ("trainmap.txt", "images/0 1\nimages/1 0\nimages/2 1\n"),
        ("trainmap.txt", "label,size,image_id\n1,2,0\n0,2,1\n1,2,2\n"),
        ("train.csv", "id,label\n0,1\n1,0\n2,1\n"),
        ("labels.csv", "id,breed\n0,1\n1,0\n2,1\n"),
    ],
)
def test_ids_without_a_suffix_find_their_images(tmp_path, name, text):
    by_path = read(fill(tmp_path / "paths", {"images": 3}), "0.png 1\n1.png 0\n2.png 1\n")
    assert read(fill(tmp_path / "ids", {"images": 3}), text, name=name).fingerprint == by_path.fingerprint


def test_an_id_with_no_image_or_with_two_is_reported_and_a_label_is_never_taken_for_one(tmp_path):
    save(noise(9), fill(tmp_path, {"images": 4}) / "images/3.jpg")
    with pytest.raises(DataError, match="2 problems") as refusal:
        read(tmp_path, "99,2\n0,1\n1,0\n3,1\n")
    assert 'line 1: no image in images/ has the id "99"' in refusal.value.message
    assert 'line 4: "3" could be 3.jpg or 3.png' in refusal.value.message
    with pytest.raises(DataError, match=r'names no file that exists \(see line 2, "71,0"\).*An id such as 7'):
        read(tmp_path, "70,1\n71,0\n")
