import json

import pytest

from steptrain.errors import InputError, TooLargeError
from steptrain.spec import parse_spec
from steptrain.spec.files import apply_assignments, read_spec_file

SPEC = {"name": "café", "epochs": 2, "optimizer": {"lr": 0.001}}
YAML = "name: café\nepochs: 2\noptimizer:\n  lr: 1e-3\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="spec.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_spec_file(tmp_path / name)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("text", [YAML, json.dumps(SPEC, indent="\t", ensure_ascii=False)])
def test_a_file_reads_the_same_however_it_was_saved(read, text, newline, encoding):
    assert read(text.replace("\n", newline).encode(encoding)) == SPEC


@pytest.mark.parametrize("text", ["", "\ufeff", " \n", "# nothing yet\n", "---\n", "{}"])
def test_an_empty_file_is_the_empty_spec(read, text):
    assert read(text) == {}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("-.5", -0.5),
        ("010", 10),
        ("10_000", 10000),
        ("0x1F", 31),
        ("no", "no"),
        ("True", True),
        ("2026-01-02", "2026-01-02"),
        ("1:30", "1:30"),
        ("'5'", "5"),
        ("!!str 5", "5"),
        ("~", None),
        ("[1, b]", [1, "b"]),
        ("{a:, b: 1}", {"a": None, "b": 1}),
        (".5e3", 500.0),
        ("off", "off"),
        ("0b11", "0b11"),
        ("2024_", "2024_"),
    ],
)
def test_scalars_follow_yaml_1_2_in_files_and_assignments(read, text, value):
    for document in read(f"x: {text}"), apply_assignments({}, [f"x={text}"]):
        assert document == {"x": value}
        assert type(document["x"]) is type(value)


def test_names_and_tags_stay_as_written(read):
    assert read("name: 007\ntags: {v: 1.10, 2: true}") == {"name": "007", "tags": {"v": "1.10", "2": "true"}}


def test_anchors_and_merge_keys_work(read):
    assert read("a: &a {x: 1, y: 2}\nb: {y: 3, <<: *a}")["b"] == {"x": 1, "y": 3}


def test_merged_keys_keep_their_order_which_a_grid_depends_on(read):
    merged = read("a: &a {x: 1, y: 2}\nb: &b {z: 3, x: 4}\nc: {w: 0, <<: [*a, *b]}")["c"]
    assert list(merged.items()) == [("z", 3), ("x", 1), ("y", 2), ("w", 0)]


def test_an_alias_has_the_type_of_its_anchor(read):
    assert read("seed: &n 007\nname: *n") == {"seed": 7, "name": 7}


def test_a_version_line_changes_no_value(read):
    assert read("%YAML 1.1\n---\nx: [010, no]") == {"x": [10, "no"]}


def test_flow_style_is_yaml_but_not_json(read):
    assert read("{epochs: 2}") == {"epochs": 2}
    with pytest.raises(InputError, match=r"spec\.json: malformed JSON at line 1"):
        read("{epochs: 2}", "spec.json")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epochs: 1\nseed: 0\nepochs: 2", "spec.yaml line 3: epochs is given twice"),
        ('{\n\t"step": {\n\t\t"epochs": 1,\n\t\t"epochs": 2}}', "line 4: step.epochs is given twice"),
        ("epochs: 1\nseed: 1: 2", "spec.yaml line 2: malformed YAML"),
        ("step:\n\tepochs: 1", "line 2: malformed YAML: there is a tab"),
        ('{"epochs": 1,\n "seed" 2}', "malformed JSON at line 2"),
        ("epochs: 1\n---\nepochs: 2", "line 3: a second document"),
        ("x: !!python/object/apply:print [1]", "line 1: the tag .* is not supported"),
        ("x: &x [*x]", r"line 1: \*x refers to no earlier"),
        ("name:\xa0x\nepochs: 1", "Line 1 has a no-break space"),
        ("a: 1\n[a]: 1", "line 2: a key must be text"),
        ("a: &a {x: 1}\nb: {<<: *a, y: 1, y: 2}", "line 2: b.y is given twice"),
        ("x: [a:]", "line 1: a: needs a value"),
        ("- epochs: 1", "found a list"),
        ("epochs=1", "found 'epochs=1'"),
        ("optimizer: {lr: .nan}", "optimizer.lr: must be a finite number"),
        ('{"seed": NaN}', "seed: must be a finite number"),
        ("seed: " + "9" * 5000, "out of range"),
        ("seed: 1\nname: \x07", r"line 2: U\+0007"),
        ("seed: 1\nname: café".encode("cp1252"), "line 2: this is not utf-8"),
        ("x: " + "[" * 100_000, "nested deeper than 32"),
        ("[" * 100_000, "nested deeper than 32"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_is_refused_with_its_place(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_what_is_too_large_is_refused_even_if_aliases_hide_it(read):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 20)]
    long_text = f"a: &a {'x' * 100_000}\nb: [{', '.join(['*a'] * 20)}]"
    for text in "#" * (2**20 + 1), "\n".join(["a0: &a0 x", *levels]), long_text:
        with pytest.raises(TooLargeError):
            read(text)


def test_aliases_cannot_hide_depth(read):
    with pytest.raises(InputError, match="nested deeper than 32"):
        read("\n".join(["a0: &a0 x", *(f"a{n}: &a{n} [*a{n - 1}]" for n in range(1, 2000))]))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"nowhere\.yaml"):
        read_spec_file(tmp_path / "nowhere.yaml")
    with pytest.raises(InputError, match="Did you mean --set epochs=2"):
        read_spec_file("epochs=2")


def test_assignments_reach_into_shorthands_and_the_last_wins():
    spec = parse_spec(apply_assignments({"model": "mlp"}, ["model.args.hidden=64", "epochs=1", "epochs=2"]))
    assert (spec.model.name, spec.model.args["hidden"], spec.epochs) == ("mlp", 64, 2)


@pytest.mark.parametrize(
    ("text", "name"),
    [("123", "123"), ("try #2: lr=[1]", "try #2: lr=[1]"), ("'null'", "null"), ("null", None)],
)
def test_an_assigned_name_is_text(text, name):
    assert apply_assignments({}, [f"name={text}"]) == {"name": name}


def test_an_assigned_tag_may_have_dots_in_its_name():
    assert apply_assignments({}, ["tags.git.dirty=1"]) == {"tags": {"git.dirty": "1"}}


@pytest.mark.parametrize("assignment", ["epochs", "=1", "a..b=1", "epochs=", "x=[1", "x=.inf", "a." * 50 + "a=1"])
def test_a_bad_assignment_is_refused(assignment):
    with pytest.raises(InputError):
        apply_assignments({}, [assignment])
