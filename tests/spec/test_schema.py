import re
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from steptrain.errors import InputError
from steptrain.spec import Spec, merge, parse_spec
from steptrain.spec.materials import split_entry


def test_the_manuals_defaults_are_the_defaults():
    page = (Path(__file__).parents[2] / "docs" / "spec.md").read_text(encoding="utf-8")
    assert parse_spec(YAML(typ="safe").load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])) == Spec()


@pytest.mark.parametrize(
    "document",
    [
        {"schedule": "onecycle", "monitor": "val_accuracy", "early_stopping": True, "epochs": 1e3, "step": None},
        {"recipe": "a.py:R", "files": ["x/y.txt"], "requirements": "six", "secrets": "KEY"},
        {"model": {"name": "resnet18", "freeze": "backbone"}, "data": {"augment": "flip", "image_size": 32}},
    ],
)
def test_a_spec_written_out_in_full_reads_back_the_same(document):
    spec = parse_spec(document)
    assert parse_spec(spec.to_json()) == spec


def test_with_a_recipe_there_is_no_data_unless_it_is_named():
    sources = [None, {"loader_workers": 2}, "mnist"]
    assert [parse_spec({"recipe": "a.py:R", "data": data}).data.source for data in sources] == [None, None, "mnist"]


@pytest.mark.parametrize(
    ("metric", "sign"), [("loss", 1), ("mae", 1), ("accuracy", -1), ("top5_acc", -1), ("top1_error", 1), ("mape", 1)]
)
def test_the_direction_of_a_metric_follows_from_its_name(metric, sign):
    assert parse_spec({"recipe": "a.py:R", "monitor": metric}).monitor.sign == sign


@pytest.mark.parametrize(
    ("document", "field"),
    [
        ({"model": "net.py"}, "model.name"),
        ({"recipe": "__main__:Mine"}, "recipe.name"),
        ({"files": ["a.txt"]}, "files"),
        ({"recipe": "a.py:R", "files": ["a/x", "b/x"]}, "files"),
        ({"requirements": ["-r requirements.txt"]}, "requirements"),
        ({"data": {"source": None}}, "data.source"),
        ({"data": {"validation": 10}}, "data.validation"),
        ({"data": {"test": 0.1}}, "data.test"),
        ({"data": {"source": "x", "test": 0.5, "validation": 0.5}}, "data.test"),
        ({"schedule": {"name": "cosine", "gamma": 0.5}}, "schedule.gamma"),
        ({"optimizer": {"name": "sgd", "nesterov": True}}, "optimizer.nesterov"),
    ],
)
def test_keys_that_contradict_each_other_are_refused_by_name(document, field):
    with pytest.raises(InputError) as refusal:
        parse_spec(document)
    assert refusal.value.field == field


def test_changes_merge_into_short_forms():
    merged = merge({"model": "mlp", "epochs": 2}, {"model": {"args": {"hidden": 4}}})
    assert merged == {"model": {"name": "mlp", "args": {"hidden": 4}}, "epochs": 2}


def test_an_entry_splits_at_its_last_colon():
    assert split_entry(r"D:\work\net.py:Net") == (r"D:\work\net.py", "Net")
