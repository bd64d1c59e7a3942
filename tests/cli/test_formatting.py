"""What `show` and the summary of `run` say about exactness."""

import pytest

from steptrain.cli import formatting
from steptrain.client import Run
from steptrain.runs import exactness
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
