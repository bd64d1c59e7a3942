import pytest

from tests.support.shelf import write_tree

NET = """
import torch


def build():
    from widths import WIDTH

    return torch.nn.Linear(WIDTH, 2)
"""
TABLE = "x,y,label\n" + "".join(f"{row}.5,{row % 3}.25,{'ab'[row % 2]}\n" for row in range(40))
SPEC = "model: net.py:build\ndata: rows.csv\nepochs: 1\nresources: {threads: 1}"


@pytest.mark.slow
def test_a_run_that_failed_on_a_bug_is_resumed_with_the_mended_code(desk):
    write_tree(desk.folder / "exp", {"net.py": NET, "rows.csv": TABLE, "spec.yaml": SPEC})
    _, said = desk.type("run", "exp/spec.yaml", "--id", "r", code=1)
    assert "2 classes; uploaded" in said and "widths" in said and "steptrain resume r --code" in said
    write_tree(desk.folder / "exp", {"widths.py": "WIDTH = 2"})
    stdout, said = desk.type("resume", "r", "--code", "exp")
    assert "(build-rows) completed" in stdout and "code: 3 files" in said


def test_bad_data_exits_2_and_makes_no_home(desk):
    write_tree(desk.folder, {"rows.csv": TABLE + "1,a\n"})
    assert "line 42" in desk.json("run", "--set", "data=rows.csv", code=2)["error"]["message"]
    assert not desk.home.path.exists()


def test_gc_without_a_home_has_nothing_to_do(desk):
    assert desk.type("gc")[0] == "There is nothing to remove.\n"
    assert not list(desk.folder.iterdir())
