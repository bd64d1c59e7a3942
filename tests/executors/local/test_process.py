"""Which step process a request gets, and how long it is kept. The children here are real."""

import sys

import psutil
import pytest

from steptrain.executors.local.pool import ProcessExecutor
from steptrain.spec import parse_spec
from steptrain.steps.payloads import TrainRequest
from tests.support.desk import is_gone, until
from tests.support.server import SMALL

REQUEST = TrainRequest(num_epochs=1, batch_size=3000, spec=parse_spec(SMALL))


@pytest.fixture
def children(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPTRAIN_STORE", str(tmp_path))
    before = set(psutil.Process().children())
    return lambda: [child.pid for child in set(psutil.Process().children()) - before if not is_gone(child.pid)]


@pytest.mark.real_processes
@pytest.mark.slow
def test_a_process_is_kept_warm_until_it_has_been_idle_too_long(children):
    executor = ProcessExecutor(idle_seconds=2)
    first = executor.run(REQUEST, None, slots=1, stall_seconds=60)
    (pid,) = children()
    assert executor.run(REQUEST, None, slots=1, stall_seconds=60) == first
    assert (first.status, children()) == ("done", [pid])
    until(lambda: not children())


@pytest.mark.slow
def test_a_process_that_has_served_a_project_gives_way_to_a_clean_one(children):
    executor = ProcessExecutor()
    assert "other code" in executor.run(REQUEST, "some-project", slots=1, stall_seconds=60).error.message
    (used,) = children()
    assert executor.run(REQUEST, None, slots=1, stall_seconds=60).status == "done"
    until(lambda: is_gone(used))
    executor.shutdown()
    until(lambda: not children())


@pytest.mark.real_processes
def test_the_child_imports_from_the_parents_path(children, tmp_path, monkeypatch):
    """On Azure the packages are only on the worker's sys.path."""
    (tmp_path / "packages").mkdir()
    (tmp_path / "packages" / "torch.py").write_text("raise SystemExit(7)")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "packages"), *sys.path])
    with pytest.raises(Exception, match="exited with code 7"):
        ProcessExecutor().run(REQUEST, None, slots=1, stall_seconds=60)
