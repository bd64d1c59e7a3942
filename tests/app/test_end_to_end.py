"""The fast tier's one real run: from the command, through the embedded host and a step process, to a result."""

import pytest

from tests.support.desk import QUICK, Desk


@pytest.mark.end_to_end
@pytest.mark.real_processes
def test_the_command_trains_in_several_steps_and_keeps_the_run(tmp_path):
    with Desk(tmp_path) as desk:
        run = desk.json("run", desk.spec(QUICK | {"epochs": 2, "step": {"epochs": 1}}))
        assert run["status"] == "completed"
        assert len(run["steps"]) == 2
        assert run["result"]["accuracy"] > 0.7
        assert desk.json("show", run["id"])["result"] == run["result"]
