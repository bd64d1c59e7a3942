"""A file of labels beside the images is used or named, and so is whatever else the folder holds."""

import shutil

import numpy as np
import pytest

from steptrain.errors import DataError
from tests.support.photos import Packed, fill, noise, save

KINDS = ["cat", "dog", "eel"]
COUNT = 6


def write(file, header, row, numbers=range(COUNT)):
    """Write a row for each image. {hot} is its class in three one-hot columns."""
    file.parent.mkdir(parents=True, exist_ok=True)
    rows = (
        row.format(n=n, back=COUNT - n - 1, kind=KINDS[n % 3], odd=n % 2, hot=",".join("100010001"[n % 3 * 3 :][:3]))
        for n in numbers
    )
    file.write_text("\n".join([header, *rows]), encoding="utf-8")


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    for n in range(COUNT):
        save(noise(n), folder / KINDS[n % 3] / f"{n}.png")
    return Packed(folder).fingerprint


@pytest.mark.parametrize(
    ("folders", "name", "header", "row"),
    [
        ("images", "train.csv", "image_id,label,fold", "{n},{kind},{odd}"),
        ("images", "train.csv", ",fold,id,breed", "{back},{odd},{n},{kind}"),
        ("images", "train.csv", "Width,Roi,ClassId,Path", "8,{n},{kind},images/{n}.png"),
        ("images", "train.csv", "id,partition,breed", "{n},{odd},{kind}"),
        ("images", "train.csv", "id_code,grade", "{n},{kind}"),
        ("images", "train.csv", "id,label\ngone,cat", "{n}.0,{kind}"),
        ("images", "train.csv", "image,cat,dog,eel", "{n},{hot}"),
        ("images", "train.txt", "Image Id", "{n}.png {kind}"),
        ("images", "images/labels.csv", "Bild;Art", "{n}.png;{kind}"),
        ("images", "annotations/train.csv", "file,label", "{n}.png,{kind}"),
        ("images masks", "labels.csv", "id,label", "{n},{kind}"),
        ("train test", "labels.csv", "id,breed", "{n},{kind}"),
        ("train", "train/_classes.csv", "filename, cat, dog, eel", "{n}.png, {hot}"),
        ("pets/train", "pets/train/metadata.csv", "file_name,label", "{n}.png,{kind}"),
        ("train/train", "train.csv", "Image,Id", "{n}.png,{kind}"),
    ],
)
def test_a_label_file_is_used_wherever_it_lies(tmp_path, right, folders, name, header, row):
    write(fill(tmp_path, dict.fromkeys(folders.split(), COUNT)) / name, header, row)
    packed = Packed(tmp_path)
    assert packed.fingerprint == right
    assert "title" not in packed.warnings


def test_each_split_folder_may_have_its_own(tmp_path):
    for split in ("train", "valid", "test"):
        write(fill(tmp_path, {split: COUNT}, len(split)) / split / "metadata.csv", "file_name,label", "{n}.png,{kind}")
    assert Packed(tmp_path).counts == {split: [2, 2, 2] for split in ("train", "validation", "test")}


def test_a_first_row_whose_image_is_missing_is_no_header(tmp_path):
    write(fill(tmp_path, {"images": COUNT}) / "trainmap.txt", "rex,dog", "{n},{kind}")
    assert '"rex,dog"' in Packed(tmp_path).warnings


def test_an_unclear_label_column_is_one_error_and_no_other_column_stands_in_for_it(tmp_path, right):
    write(fill(tmp_path, {"images": COUNT}) / "train.csv", "Site,Kind,Path", "{odd},{kind},images/{n}.png")
    write(tmp_path / "test.csv", "Site,Path", "{odd},images/{n}.png")
    write(tmp_path / "sample_submission.csv", "Path,Kind", "images/{n}.png,cat")
    with pytest.raises(DataError, match=r'1 problem:\n.*data.label_column to one of "Site", "Kind", "Path"$'):
        Packed(tmp_path)
    packed = Packed(tmp_path, label_column="kind")
    assert packed.fingerprint == right
    assert "test.csv has no labels" in packed.warnings
    assert "Not used: sample_submission.csv" in packed.warnings


@pytest.mark.parametrize(("header", "row"), [("id,a,b,c", "{n},{odd},1,0"), ("id,label", "{n},{kind}\n{n},x")])
def test_several_labels_for_an_image_are_called_multi_label(tmp_path, header, row):
    write(fill(tmp_path, {"images": COUNT}) / "trainmap.txt", header, row)
    with pytest.raises(DataError, match=r"multi-label.*Recipe"):
        Packed(tmp_path)


def test_numbers_are_labels_in_any_spelling_and_a_missing_one_is_no_class(tmp_path):
    (fill(tmp_path, {"images": 3}) / "train.csv").write_text("0.png,0.00e+00\n1.png,1.0E+01\n2.png,NaN\n")
    with pytest.raises(DataError, match=r'line 3: "2\.png" has "NaN" for a label'):
        Packed(tmp_path)
    assert Packed(tmp_path, skip_bad=True).form.classes == [0, 10]


def test_a_bad_cell_among_one_hot_labels_spoils_only_its_row(tmp_path):
    write(fill(tmp_path, {"images": 13}) / "train.csv", "id,cat,dog,eel\n12,yes?,0,0", "{n},{hot}", range(12))
    packed = Packed(tmp_path, skip_bad=True)
    assert packed.totals == [4, 4, 4]
    assert 'line 2: "12" has no label' in packed.warnings


def test_a_column_of_splits_is_named(tmp_path):
    (fill(tmp_path, {"images": 2}) / "data.csv").write_text("file,label,part\n0.png,a,train\n1.png,b,test\n")
    assert 'the column "part" is not used' in Packed(tmp_path).warnings


def test_a_table_of_measurements_stays_a_table_and_names_the_images(tmp_path):
    write(fill(tmp_path, {"images": COUNT}) / "train.csv", "image_id,label,a,b", "{n},{kind},0.{n},1.{n}")
    packed = Packed(tmp_path)
    assert packed.form.columns == ["a", "b"]
    assert "Left out 6 images" in packed.warnings


@pytest.mark.parametrize(
    ("inside", "name", "row"),
    [
        ("train", "train/metadata.csv", "{kind}/{n}.png,{odd}"),
        ("train", "test.csv", "train/{kind}/{n}.png,{odd}"),
        ("images", "meta/train.csv", "{kind}/{n}.png,{odd}"),
        (".", "labels.csv", "{kind}/{n}.png,{odd}"),
    ],
)
def test_class_folders_come_first_unless_a_column_is_asked_for(tmp_path, right, inside, name, row):
    for n in range(COUNT):
        save(noise(n), tmp_path / inside / KINDS[n % 3] / f"{n}.png")
    write(tmp_path / name, "file,label", row)
    packed = Packed(tmp_path)
    assert packed.fingerprint == right
    assert name in packed.warnings
    if name != "test.csv":
        assert Packed(tmp_path, label_column="label").form.classes == [0, 1]


@pytest.mark.parametrize(
    ("folder", "name"), [("train", "train/metadata.jsonl"), ("images", "labels.json"), (".", "imagelabels.mat")]
)
def test_labels_in_a_format_that_is_not_read_are_named(tmp_path, folder, name):
    (fill(tmp_path, {folder: 2}) / name).write_text("{}")
    with pytest.raises(DataError, match=f"No labels were read from {name}"):
        Packed(tmp_path)


@pytest.mark.parametrize(
    ("folders", "named"),
    [
        (["images", "annotations"], "annotations/"),
        (["a", "b", "a/masks"], "a/masks/"),
        (["a", "b", "pets/a", "pets/b"], "pets/"),
        (["a", "b", "a - Copy"], "a - Copy/"),
        (["thumb/s1", "thumb/s2", "fist/s1", "fist/s2"], None),
        ([f"{digit}/{writer}" for digit in "123" for writer in "123"], None),
        (["a/images", "a/masks", "b"], "a/masks/"),
        (["mask", "no_mask"], None),
        (["mask", "nomask"], None),
        (["label_0", "label_1"], None),
        (["label_0", "label_1", "unlabeled"], None),
        (["thumb", "fist", "palm"], None),
        (["thumb/images", "fist/images"], None),
        (["left/thumb", "left/palm", "right/fist"], None),
        (["face", "face_mask", "face/2023"], None),
    ],
)
def test_folders_that_hold_no_samples_are_noticed(tmp_path, folders, named):
    warnings = Packed(fill(tmp_path, dict.fromkeys(folders, 1))).warnings
    assert f"a second copy: {named}." in warnings if named else "second copy" not in warnings


@pytest.mark.parametrize(("first", "is_copy"), [(0, True), (10, False)])
def test_a_folder_is_a_copy_only_if_its_files_are_named_after_the_samples(tmp_path, first, is_copy):
    for n in range(COUNT):
        save(noise(n), tmp_path / KINDS[n % 3] / f"img_{n}.png")
        save(noise(n + COUNT), tmp_path / "thumbs" / f"{first + n}_thumb.png")
    assert ("a second copy: thumbs/." in Packed(tmp_path).warnings) == is_copy


@pytest.mark.parametrize(
    ("folders", "name"),
    [("label_0 label_1", "metadata.csv"), ("label_0 label_1", "labels.csv"), ("augmented original", "metadata.csv")],
)
def test_notes_do_not_replace_class_folders_with_generic_names(tmp_path, folders, name):
    rows = "\n".join(f"{folder}/{{n}}.png,{{kind}}" for folder in folders.split())
    write(fill(tmp_path, dict.fromkeys(folders.split(), COUNT)) / name, "file,photographer", rows)
    packed = Packed(tmp_path)
    assert packed.form.classes == folders.split()
    assert f"Not used: {name}" in packed.warnings


@pytest.mark.parametrize(
    ("name", "labels", "warns"),
    [("labels.csv", ("{kind}", "{kind}"), True), ("train.csv", ("{kind}", "x"), True), ("train.csv", "01", False)],
)
def test_a_map_that_overrides_folders_says_so(tmp_path, name, labels, warns):
    rows = "augmented/{{n}}.png,{}\noriginal/{{n}}.png,{}".format(*labels)
    write(fill(tmp_path, {"augmented": COUNT, "original": COUNT}) / name, "file,label", rows)
    assert (
        f"{name}, and not from the names of the folders augmented/, original/" in Packed(tmp_path).warnings
    ) == warns


@pytest.mark.parametrize(
    ("labels", "other"),
    [
        (("labels.csv", "file,label", "images/{n}.png,{kind}"), ("runs/test.csv", "file,pred", "images/{n}.png,{odd}")),
        (("train.csv", "id,label,fold", "{n},{kind},0"), ("runs/val.csv", "file,pred", "images/{n}.png,{odd}")),
        (("trainmap.txt", "", "images/{n}.png {kind}"), ("test.csv", "id,width,label", "{n},8,{odd}")),
        (("labels_submission.csv", "id,label", "{n},{kind}"), ("runs/1.csv", "file,pred", "images/{n}.png,{odd}")),
    ],
)
def test_predictions_are_neither_a_split_nor_the_labels(tmp_path, right, labels, other):
    fill(tmp_path, {"images": COUNT})
    for name, header, row in (labels, other):
        write(tmp_path / name, header, row)
    packed = Packed(tmp_path)
    assert packed.fingerprint == right
    assert f"Not used: {other[0]}" in packed.warnings


def test_a_submission_gives_the_labels_only_if_nothing_else_could(tmp_path, right):
    write(fill(tmp_path, {"test": COUNT}) / "my_submission.csv", "file,label", "test/{n}.png,{kind}")
    assert Packed(tmp_path).fingerprint == right
    with pytest.raises(DataError, match="train/ have no labels"):
        Packed(fill(tmp_path, {"train": 2}, COUNT))


def test_a_class_that_repeats_anothers_files_is_noticed(tmp_path):
    shutil.copytree(fill(tmp_path, {"new/a": 1, "new/b": 1}) / "new", tmp_path / "old")
    assert "a second copy: old/." in Packed(tmp_path).warnings


def test_names_of_class_folders_are_never_sets_of_tags(tmp_path):
    assert "tags" not in Packed(fill(tmp_path, dict.fromkeys(["apple", "pie", "apple pie"], 1))).warnings


@pytest.mark.parametrize(
    ("folder", "suffix"),
    [("HAM_images_part_{}", ""), ("part{}", ".png"), ("images_00{}/images", ".png"), ("data/batch_{}", "")],
)
def test_the_images_of_a_map_may_be_spread_over_parts(tmp_path, right, folder, suffix):
    for n in range(COUNT):
        save(noise(n), tmp_path / folder.format(int(n > 0)) / f"{n}.png")
    write(tmp_path / "metadata.csv", "lesion_id,image_id,dx,sex", "L{odd},{n}" + suffix + ",{kind},f")
    with pytest.raises(DataError, match=r'Set data.label_column to one of .*"dx"'):
        Packed(tmp_path)
    assert Packed(tmp_path, label_column="dx").fingerprint == right
    save(noise(9), tmp_path / folder.format(0) / "1.png")
    with pytest.raises(DataError, match=r"could be \S+0\S*/1.png or \S+1\S*/1.png"):
        Packed(tmp_path, label_column="dx")


def test_parts_are_classes_beside_notes_that_give_their_paths(tmp_path):
    rows = "part_1/{n}.png,{kind}\npart_2/{n}.png,{kind}"
    write(fill(tmp_path, {"part_1": COUNT, "part_2": COUNT}) / "notes.csv", "file,photographer", rows)
    assert Packed(tmp_path).form.classes == ["part_1", "part_2"]


def test_a_label_column_that_nothing_uses_is_an_error(tmp_path):
    folders = fill(tmp_path / "folders", dict.fromkeys(KINDS, 1))
    with pytest.raises(DataError, match=r'with the column "dx".*remove data.label_column'):
        Packed(folders, label_column="dx")
    write(fill(tmp_path / "maps", {"images": COUNT}, 9) / "all.csv", "file,dx", "images/{n}.png,{kind}")
    assert Packed(tmp_path / "maps", label_column="dx", test=folders).counts["test"] == [1, 1, 1]
    assert Packed(folders, label_column="dx", test=tmp_path / "maps").counts["test"] == [2, 2, 2]
    np.save(tmp_path / "x.npy", np.eye(2))
    np.save(tmp_path / "y.npy", np.arange(2))
    assert Packed(tmp_path / "x.npy", label_column="y").form.classes == [0, 1]
    np.savez(tmp_path / "both.npz", x=np.eye(2), dx=np.arange(2))
    assert Packed(tmp_path / "both.npz", label_column="dx").form.classes == [0, 1]
    with pytest.raises(DataError, match=r"remove data\.label_column"):
        Packed(tmp_path / "x.npy", label_column="dx")


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("images.txt", "", "{n} PATH"),
        ("images.csv", "id,file,fold", "{back},PATH,{odd}"),
        ("TrainImages.txt", "", "PATH"),
        ("list.csv", "image_id,partition", "PATH,{odd}"),
        ("list_eval_partition.txt", "", "PATH {odd}"),
        ("sets.txt", "", "PATH {odd}SPLIT"),
    ],
)
def test_a_file_that_only_lists_numbers_or_splits_the_images_gives_no_labels(tmp_path, right, name, header, row):
    for layout, path in [("classes", "{kind}/{n}.png"), ("flat", "{n}.png"), ("deep", "{kind}/{odd}/{n}.png")]:
        for n in range(COUNT):
            save(noise(n), tmp_path / layout / "images" / path.format(n=n, kind=KINDS[n % 3], odd=n % 2))
        write(file := tmp_path / layout / name, header, row.replace("PATH", path))
        file.write_text(file.read_text().replace("0SPLIT", "train").replace("1SPLIT", "test"))
    packed = Packed(tmp_path / "classes")
    assert packed.fingerprint == right
    assert f"Not used: {name}" in packed.warnings
    for layout in ("flat", "deep"):
        with pytest.raises(DataError, match=f"{name} has no labels"):
            Packed(tmp_path / layout)
    if name != "TrainImages.txt":
        write(tmp_path / "flat" / "wide.csv", "file,cat,dog,eel" + ",width" * 6, "{n}.png,{hot}" + ",8" * 6)
        assert Packed(tmp_path / "flat").fingerprint == right


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [("gallery.txt", "", "{n}.png {n}"), ("trainmap.txt", "", "{n} ./{n}.png"), ("a.csv", "label,file", "{n},{n}.png")],
)
def test_a_map_may_have_one_image_for_each_class(tmp_path, name, header, row):
    write(fill(tmp_path, {"images": COUNT}) / name, header, row)
    assert Packed(tmp_path).form.classes == [*range(COUNT)]


@pytest.mark.parametrize(("images", "labels"), [("train/images", "train/labels"), ("images/train", "labels")])
def test_a_folder_with_a_label_file_for_each_image_is_named(tmp_path, images, labels):
    write(fill(tmp_path, {images: 2}) / labels / "0.txt", "", "0 .5 .5 .2 .2", [0])
    with pytest.raises(DataError, match=f"No labels were read from {labels}/.*Recipe"):
        Packed(tmp_path)


def test_the_advice_for_rival_maps_leads_to_the_data(tmp_path):
    for name in ("family_train.txt", "variant_train.txt", "variant_test.txt"):
        write(fill(tmp_path, {"images": COUNT}) / name, "", "{n} {kind}")
    with pytest.raises(DataError, match="give one as the data"):
        Packed(tmp_path)
    train = tmp_path / "variant_train.txt"
    assert "Not used: variant_test.txt. To use one, give it as data.validation or data.test" in Packed(train).warnings
    packed = Packed(train, test=tmp_path / "variant_test.txt")
    assert packed.counts["test"] == [2, 2, 2]
    assert "Not used" not in packed.warnings


def test_a_mask_beside_its_image_is_noticed(tmp_path):
    save(noise(9), fill(tmp_path, {"a": 2, "b": 2}) / "a" / "1_mask.png")
    assert "copies of others: a/1_mask.png." in Packed(tmp_path).warnings
