"""What `show` and the summary of `run` say about exactness."""

import pytest

from steptrain.cli import formatting
from steptrain.client import Run
from steptrain.runs import exactness
from steptrain.spec import parse_spec
from tests.support.rig import Rig


@pytest.mark.parametrize(
    ("step", "cause", "shown"),
    [
        ({"epochs": None}, None, "unchecked, since no resume has been compared"),
        ({"batches": 6}, None, "verified at 2 resumes"),
        ({"batches": 6}, "The [red]data differs.", "broken at batch 7. The [red]data differs."),
    ],
)
def test_the_verdict_is_printed(folder, step, cause, shown):
    rig = Rig(folder, {"step": step})
    rig.finish()
    if cause:
        exactness.record(rig.run, 7, cause)
    run = Run(None, rig.view().model_dump(mode="json"))
    for lines in (formatting.summary(run), formatting.details(run)):
        assert [" ".join(line.plain.split()) for line in lines if "exactness" in line.plain] == [f"exactness {shown}"]


def test_a_recipes_run_is_not_shown_with_the_default_model(folder):
    view = Rig(folder).view().model_dump(mode="json")

    def model_rows(spec):
        run = Run(None, view | {"spec": parse_spec(spec).model_dump(mode="json")})
        return [" ".join(words) for line in formatting.details(run) if (words := line.plain.split())[:1] == ["model"]]

    assert model_rows({}) == ["model {name: cnn}"]
    assert model_rows({"recipe": "a.py:A"}) == []
    assert model_rows({"recipe": "a.py:A", "model": {"weights": "w"}}) == ["model {weights: w}"]
    assert model_rows({"recipe": "a.py:A", "model": "mlp"}) == ["model {name: mlp}"]
