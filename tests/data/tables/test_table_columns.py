"""Which columns and which files of a table become what."""

import numpy as np
import pytest

from steptrain.data.discovery import open_arrays
from steptrain.data.options import PackOptions
from steptrain.errors import DataError
from tests.support.array_files import Reading, as_read, csv_text, digits, write

IMAGES, LABELS = digits()
PIXELS = IMAGES.reshape(12, -1).tolist()
NAMES = [f"pixel{number}" for number in range(784)]
LABEL_FIRST = [[label, *row] for label, row in zip(LABELS, PIXELS, strict=True)]
LABEL_LAST = [[*row[1:], row[0]] for row in LABEL_FIRST]


def test_kaggles_unlabelled_test_file_is_never_used_for_scoring(tmp_path):
    write(tmp_path / "train.csv", csv_text([["label", *NAMES], *LABEL_FIRST]))
    write(tmp_path / "test.csv", csv_text([NAMES, *PIXELS]))
    write(tmp_path / "sample_submission.csv", "ImageId,Label\n1,0\n")
    reading = Reading(tmp_path)
    assert (reading.split(), len(reading.samples)) == (as_read(IMAGES, LABELS), 12)
    assert (reading.source.kind, reading.samples[0].values.dtype) == ("image", np.uint8)
    assert (reading.source.columns, reading.source.label_column) == (NAMES, "label")
    assert "test.csv has no labels" in reading.warnings


@pytest.mark.parametrize(
    "rows",
    [
        LABEL_FIRST,
        LABEL_LAST,
        [range(785), *LABEL_FIRST],
        [["", *range(785)], *([index, *row] for index, row in enumerate(LABEL_FIRST))],
        [[index + 1, *row] for index, row in enumerate(LABEL_FIRST)],
        [[f"{value:.18e}" for value in row] for row in LABEL_FIRST],
        [["label", *range(1, 785)], *LABEL_FIRST],
    ],
    ids=["first", "last", "pandas-header", "pandas-index", "row-numbers", "savetxt", "numbered"],
)
def test_pixels_without_names_lose_no_row_and_shift_no_column(tmp_path, rows):
    reading = Reading(write(tmp_path / "a.csv", csv_text(rows)))
    assert reading.split() == as_read(IMAGES, LABELS)
    assert "grey images of 28x28" in reading.warnings


def test_files_without_a_header_are_matched_by_position(tmp_path):
    write(tmp_path / "mnist_train.csv", csv_text([["label", *NAMES], *LABEL_FIRST]))
    write(tmp_path / "mnist_val.csv", csv_text(LABEL_FIRST[:3]))
    write(tmp_path / "mnist_test.csv", csv_text(PIXELS))
    reading = Reading(tmp_path)
    assert (reading.split("validation"), reading.split("test")) == (as_read(IMAGES[:3], LABELS[:3]), [])


def test_named_pixels_may_be_in_any_order(tmp_path):
    columns = sorted(zip(["label", *NAMES], *LABEL_FIRST, strict=True))
    assert Reading(write(tmp_path / "a.csv", csv_text(zip(*columns, strict=True)))).split() == as_read(IMAGES, LABELS)


def test_one_bad_pixel_is_a_problem_and_does_not_make_features(tmp_path):
    reading = Reading(write(tmp_path / "a.csv", csv_text([*LABEL_FIRST, [1, 256, *PIXELS[0][1:]]])))
    assert [problem.message for problem in reading.problems] == [
        'a.csv line 13, column 2: "256" is not a pixel value from 0 to 255'
    ]


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)], ids=["planes", "interleaved"])
def test_colour_pixels_are_read_in_either_order(tmp_path, order):
    image = np.add.outer([0, 90, 180], np.add.outer(np.arange(8), np.arange(8)))
    rows = [[name, *image.transpose(order).ravel()] for name in ("cat", "dog")]
    assert Reading(write(tmp_path / "a.csv", csv_text(rows))).split()[0] == (image.tolist(), "cat")


def test_a_square_number_of_named_features_is_no_image(tmp_path):
    reading = Reading(write(tmp_path / "a.csv", "a,b,c,d,label\n1,2,3,4,u\n5,6,7,8,v\n"))
    assert (reading.source.kind, reading.samples[0].values.dtype) == ("features", np.float32)


@pytest.mark.parametrize("wanted", ["B", "b", "2"])
def test_a_stated_label_column_wins(tmp_path, wanted):
    reading = Reading(write(tmp_path / "a.csv", "a,B,label\n1,7,0\n2,8,1\n"), wanted)
    assert (reading.split(), reading.warnings) == ([([1, 0], "7"), ([2, 1], "8")], "")


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("x,y,kind\n1,2,a\n3,4,b\n", "kind"),
        ("a,Outcome,b\n1,0,1\n0,1,0\n", "Outcome"),
        ("a,b,churn\n0.5,1.5,0\n0.7,2.5,1\n0.1,3.5,0\n", "churn"),
        ("x,won,remarks\n0.5,1,checked\n0.7,0,\n0.1,1,\n", "won"),
        ("x,won,remarks\n0.5,1,seen\n0.7,0,seen\n0.1,1,seen\n", "won"),
    ],
)
def test_a_guessed_label_column_is_stated(tmp_path, text, label):
    assert f'column "{label}" was taken as the label' in Reading(write(tmp_path / "a.csv", text)).warnings


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        ("survived,class,age\n0,3,22.5\n1,1,38.5\n1,3,26.5\n", 'column "survived" also looks like labels'),
        ("age,survived,class\n22.5,0,3\n38.5,1,1\n26.5,1,3\n", 'column "survived" also looks like labels'),
        ("fare,class,age\n7.5,3,22.5\n9.5,1,38.5\n", "it is neither first nor last"),
    ],
)
def test_a_usual_name_that_may_be_a_feature_is_stated(tmp_path, text, doubt):
    file = write(tmp_path / "a.csv", text)
    assert Reading(file).warnings == (
        f'a.csv: column "class" was taken as the label, because of its name, though {doubt}. '
        "If that is wrong, set data.label_column."
    )
    assert Reading(file, "class").warnings == ""


def test_a_usual_name_without_a_rival_needs_no_warning(tmp_path):
    blots = [[label, *(value // 128 for value in row)] for label, *row in LABEL_FIRST]
    for text in ("id,label,x,y\n1,a,0.5,1.5\n2,b,0.7,1.5\n3,a,0.1,2.5\n", csv_text([["label", *NAMES], *blots])):
        assert "taken as the label" not in Reading(write(tmp_path / "a.csv", text)).warnings


def test_rows_sorted_by_class_do_not_hide_the_label(tmp_path):
    rows = [[index / 8, index // 5000] for index in range(10_000)]
    assert Reading(write(tmp_path / "a.csv", csv_text(rows))).split() == [([x], str(y)) for x, y in rows]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("0,0.5,1\n1,0.7,0\n0,0.1,0\n", None),
        ("label,x,class\n0,0.5,1\n", None),
        ("a,b\n0.5,0.7\n0.1,0.2\n", None),
        ("a,label\n0.5,1\n", "kind"),
        ("sex,x,won\nf,0.5,1\nm,0.7,0\nf,0.1,1\nm,0.2,1\n", None),
        (csv_text([*row[:-1], index % 2] for index, row in enumerate(PIXELS)), None),
    ],
    ids=["both-ends", "two-names", "none", "misspelt", "text-feature", "only-pixels"],
)
def test_an_unclear_label_column_is_asked_for(tmp_path, text, wanted):
    with pytest.raises(DataError, match=r"et data\.label_column to") as caught:
        Reading(write(tmp_path / "a.csv", text), wanted)
    assert caught.value.field == "data.label_column"


def test_a_quantity_as_target_is_refused_with_the_way_round(tmp_path):
    with pytest.raises(DataError, match=r"Recipe that reads the file through `files`"):
        Reading(write(tmp_path / "a.csv", "x,target\n1,0.5\n2,0.75\n"))


@pytest.mark.parametrize("heading", ["id,", "PassengerId,", "Unnamed: 0,", ",", "index,", ""])
def test_row_numbers_are_dropped_with_a_warning(tmp_path, heading):
    reading = Reading(write(tmp_path / "a.csv", f"{heading}x,store_id,label\n1,0.5,7,a\n2,0.25,7,b\n"))
    assert reading.split() == [([0.5, 7], "a"), ([0.25, 7], "b")]
    assert "only identifies rows" in reading.warnings


def test_a_column_of_text_is_reported_once(tmp_path):
    (problem,) = Reading(write(tmp_path / "a.csv", "x,town,label\n1,Ulm,0\n2,Rome,1\n")).problems
    assert problem.message.startswith('a.csv line 2, column "town"') and not problem.skippable


def test_other_splits_are_matched_by_name(tmp_path):
    write(tmp_path / "Train.csv", "a,b,label\n1,2,u\n3,4,v\n")
    write(tmp_path / "test.tsv", "LABEL\tnote\t B\ta\nv\thi\t6\t5\n")
    reading = Reading(tmp_path)
    assert reading.split("test") == [([5, 6], "v")]
    assert 'not used: column "note"' in reading.warnings
    write(tmp_path / "test.tsv", "a\tlabel\n5\tv\n")
    with pytest.raises(DataError, match='lacks columns that training has: "b"'):
        Reading(tmp_path)


@pytest.mark.parametrize("test", ["a,won,b\n5,,6\n", "a,won,b\n5,?,6\n", "a,b\n5,6\n"])
def test_a_test_table_whose_labels_are_withheld_is_left_out(tmp_path, test):
    write(tmp_path / "train.csv", "a,won,b\n1,0,2\n3,1,4\n")
    write(tmp_path / "test.csv", test)
    reading = Reading(tmp_path, "won" if "won" in test else None)
    assert (reading.split(), reading.split("test")) == ([([1, 2], "0"), ([3, 4], "1")], [])


@pytest.mark.parametrize("names", [("a.csv", "b.csv"), ("X_train.csv", "y_train.csv")])
def test_two_tables_for_one_split_are_not_chosen_between(tmp_path, names):
    for name in names:
        write(tmp_path / name, "a,label\n1,u\n")
    with pytest.raises(DataError, match=" and ".join(names)):
        Reading(tmp_path)


def test_litter_notes_and_plots_beside_a_table_do_not_matter(tmp_path):
    write(tmp_path / "train.csv", "a,label\n1,u\n")
    for name in ("._train.csv", "~$train.xlsx", "README.txt", "plot.png", "figures/loss.png", "test_notes.txt"):
        write(tmp_path / name, "litter")
    assert Reading(tmp_path).split() == [([1], "u")]


@pytest.mark.parametrize(
    "files",
    [
        {"cats/1.jpg": "", "dogs/1.jpg": "", "breeds.csv": "id,label\n1,cat\n"},
        {"1.jpg": "", "trainmap.txt": "1.jpg 0\n"},
        {"1.jpg": "", "train.csv": "file,label\n1.jpg,0\n"},
        {"README.txt": "hello"},
    ],
)
def test_photos_and_map_files_are_left_to_other_readers(tmp_path, files):
    for name, content in files.items():
        write(tmp_path / name, content)
    assert open_arrays(tmp_path, PackOptions()) is None
