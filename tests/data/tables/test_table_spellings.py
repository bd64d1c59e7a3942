"""However a table is saved, it gives the same samples or says what is wrong with it."""

import gzip

import pytest

from steptrain.data import unpacking
from steptrain.errors import DataError
from tests.support.array_files import Reading, write
from tests.support.photos import Packed

HEADER = "length,mass,label\n"
ROWS = "1.5,1200,café\n-0.25,7,big cat\n3,12500.5,café\n"
CLEAN = HEADER + ROWS
SAMPLES = [([1.5, 1200], "café"), ([-0.25, 7], "big cat"), ([3, 12500.5], "café")]

SPELLINGS = {
    "clean": str,
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "bars": lambda text: text.replace(",", "|"),
    "stated-separator": lambda text: "sep=;\n" + text.replace(",", ";"),
    "decimal-commas": lambda text: text.replace(",", ";").replace(".", ","),
    "quoted-decimal-commas": lambda text: (
        text.replace("1.5", '"1,5"').replace("-0.25", '"-0,25"').replace("12500.5", '"12500,5"')
    ),
    "thousands": lambda text: text.replace("1200", '"1,200"').replace("12500", '"12,500').replace("00.5", '00.5"'),
    "german": lambda text: text.replace(",", ";").replace(".", ",").replace("1200", "1.200").replace("125", "12.5"),
    "french": lambda text: text.replace(",", ";").replace(".", ",").replace("1200", "1\u202f200"),
    "exponents": lambda text: text.replace("1200", "1.2E+03").replace("-0.25", "\u2212.25"),
    "all-quoted": lambda text: "".join('"' + line.replace(",", '","') + '"\n' for line in text.splitlines()),
    "padding": lambda text: text.replace(",", " ,\t").replace("\n", "\u00a0\n"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no-last-line-end": str.rstrip,
    "empty-rows": lambda text: "\n,,\n" + text.replace("\n", "\n\n , ,\n"),
    "empty-columns": lambda text: "".join(f",{line},,\n" for line in text.splitlines()),
    "title": lambda text: "Measurements of 2024,,\nBy Ann\n\n" + text,
    "comments": lambda text: "# made by hand, twice, sadly\n" + text.replace("cat\n", "cat\n# checked\n"),
    "decomposed-accents": lambda text: text.replace("é", "e\u0301", 1),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "cp1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("text", [CLEAN, ROWS], ids=["header", "no-header"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_ordinary_file_gives_the_samples_of_a_clean_one(tmp_path, spelling, text):
    assert Reading(write(tmp_path / "a.csv", SPELLINGS[spelling](text))).split() == SAMPLES


@pytest.mark.parametrize(
    "text",
    [
        "# " + CLEAN,
        CLEAN.replace("-0.25", HEADER + "-0.25"),
        '"length\n(cm)",mass,label\n' + ROWS,
        '"length\n(cm)","mass\n(g)",label\n' + ROWS,
        "Exported,2024,12\n" + CLEAN,
        "400,410,label\n" + ROWS,
        "0,1,2\n" + ROWS,
        "0,1,kind\n" + ROWS.replace("3,", "3.0,"),
    ],
    ids=[
        "savetxt",
        "repeated",
        "two-lines",
        "three-lines",
        "numbers-in-title",
        "numbers-as-names",
        "pandas",
        "pandas-and-name",
    ],
)
def test_an_unusual_header_is_not_a_sample(tmp_path, text):
    assert Reading(write(tmp_path / "a.csv", text)).split() == SAMPLES


def test_cells_may_be_separated_by_spaces(tmp_path):
    reading = Reading(write(tmp_path / "a.txt", "  1.5   2.0 a\n 10.5  -1.0 b\n"))
    assert reading.split() == [([1.5, 2], "a"), ([10.5, -1], "b")]


def test_a_first_row_that_may_be_a_header_is_kept_with_a_warning(tmp_path):
    reading = Reading(write(tmp_path / "a.csv", "400,410,kind\n" + ROWS * 2))
    assert len(reading.samples) == 7 and "line 1 was read as a sample" in reading.warnings


def test_labels_among_text_are_kept_as_written(tmp_path):
    labels = [label for _, label in Reading(write(tmp_path / "a.csv", "x,label\n1,1E5\n2,1F5\n3,AA\n")).split()]
    assert labels == ["1E5", "1F5", "AA"]


def test_a_skipped_title_is_named(tmp_path):
    assert 'line 1 ("Report")' in Reading(write(tmp_path / "a.csv", "Report\n" + CLEAN)).warnings


def test_whole_labels_are_plain_decimal_and_exact(tmp_path):
    text = "x,label\n1,3.0\n2,3\n3,3.000e+00\n4,-1\n5,12345678901234567\n"
    labels = [label for _, label in Reading(write(tmp_path / "a.csv", text)).split()]
    assert labels == ["3", "3", "3", "-1", "12345678901234567"]


def test_padded_labels_stay_as_written_and_never_merge_in_silence(tmp_path):
    packed = Packed(write(tmp_path / "a.csv", "x,label\n1,007\n2,010\n3,7\n4,7.0\n5,007.0\n6,+10\n"))
    assert (packed.form.classes, packed.totals) == (["+10", "007", "010", "7"], [1, 2, 1, 2])
    assert 'separate classes: "+10" and "010"' in packed.warnings and '"007" and "7"' in packed.warnings


def test_truth_values_are_features_and_labels(tmp_path):
    text = "x,label\nTrue,True\nFALSE,False\n"
    assert Reading(write(tmp_path / "a.csv", text)).split() == [([1], "True"), ([0], "False")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2,,café", 'column "mass": the cell has no value'),
        ("2,NaN,café", 'column "mass": "NaN" stands for a missing value'),
        ("#N/A,2,café", 'column "length": "#N/A" stands for a missing value'),
        ("2,inf,café", '"inf" is not a number'),
        ("2,1e39,café", '"1e39" is too large'),
        ("2,1_000,café", '"1_000" is not a number'),
        ("2,7 kg,café", '"7 kg" is not a number'),
        ("2,7,", 'column "label": the cell has no label'),
        ("2,7,NA", "stands for a missing label"),
        ("2,7", "the table has 3 columns, but this row 2"),
        ("2,7,8,café", "the table has 3 columns, but this row 4"),
        ('2,7,"café', "a quotation mark is never closed"),
    ],
)
@pytest.mark.parametrize("above", [0, 2])
def test_a_broken_row_is_named_and_the_rest_is_read(tmp_path, row, message, above):
    rows = ROWS.splitlines()
    rows.insert(above, row)
    reading = Reading(write(tmp_path / "a.csv", HEADER + "\n" + "\n".join(rows)))
    (problem,) = reading.problems
    assert problem.message.startswith(f"a.csv line {above + 3}") and message in problem.message
    assert problem.skippable and len(reading.samples) == 3


@pytest.mark.parametrize("row", ["2,,café", "2,oops,café", "?,?,café", "2,7", "2,7,8,café", "0,oops,y"])
def test_a_broken_first_row_is_neither_header_nor_title(tmp_path, row):
    reading = Reading(write(tmp_path / "a.csv", f"{row}\n{ROWS}1,2,y\n"))
    assert [problem.message[:12] for problem in reading.problems] == ["a.csv line 1"]


@pytest.mark.parametrize(
    "text", ['x,label\n"1,234",a\n987,b\n', "x;label\n1.234;a\n987;b\n", "x;label\n1,234;a\n1,5;b\n1.5;b\n"]
)
def test_a_number_that_can_be_read_two_ways_is_not_guessed(tmp_path, text):
    (problem,) = Reading(write(tmp_path / "a.csv", text)).problems
    assert "line 2" in problem.message and "may mean" in problem.message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label,x\n1,1\n2,2\n1,3\nl,4\n", "is text, while the other labels are numbers"),
        ("label,x\n1,1\n2,2\n1,3\n1.5,4\n", "is not a whole number"),
        ("label,x\na,1\nb,2\na,3\nTotal,6\n", "a row of totals"),
        ("id,x,label\n1,1,0\n2,2,1\n3,3,1\nTotal,6,2\n", "a row of totals"),
    ],
)
def test_an_odd_label_does_not_become_a_class(tmp_path, text, message):
    (problem,) = Reading(write(tmp_path / "a.csv", text)).problems
    assert "line 5" in problem.message and message in problem.message


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "\n,,\n", "is empty"),
        ("a.csv", HEADER, "has no rows"),
        ("a.csv", "<!DOCTYPE html><p>Sign in", "web page"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.csv", b"PK\x03\x04", "Save it as CSV"),
        ("a.xlsx", b"PK\x03\x04", "Save it as CSV"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-6], "cut short"),
        ("a.csv", "x,y,label\n1,5,2,5,a\n2,5,3,5,b\n", "line 1: the header has 3 names, but most rows have 5"),
        ("a.csv", "x,x,label\n1,2,a\n", 'more than one column named "x"'),
    ],
    ids=range(10),
)
def test_a_file_that_is_no_table_says_why(tmp_path, name, content, message):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        Reading(write(tmp_path / name, content))


def test_a_gzip_bomb_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "ALWAYS_ALLOWED_BYTES", 100_000)
    with pytest.raises(DataError, match="unpacks to more than"):
        Reading(write(tmp_path / "a.csv.gz", gzip.compress(b"1,a\n" * 10**6)))
