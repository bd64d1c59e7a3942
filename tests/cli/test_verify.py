"""`steptrain verify`, as a user runs it."""

import json
import os
import subprocess
import sys

import pytest

import steptrain
from tests.support.project_rig import project_files
from tests.support.shelf import write_tree

# An epoch and a validation far longer than the batches that are tried.
SOURCE = """
    class Mine(Base):
        seen = 0
        def build_datasets(self):
            return {"train": points(100_000, 1), "validation": points(100_000, 2)}
        def shift(self, model):
            self.seen += 1
            return self.seen / 10
    class Streaming(Mine):
        def __init__(self):
            self.noise = (n / 10 for n in itertools.count())
        def shift(self, model):
            return next(self.noise)
    class Clocked(Mine):
        def shift(self, model):
            return random.SystemRandom().random()
    class Failing(Mine):
        def shift(self, model):
            print("about to fail")
            return 1 / 0
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.chdir(write_tree(tmp_path / "project", project_files(SOURCE)))
    return tmp_path


def verify(recipe, *options):
    command = [sys.executable, "-m", "steptrain", "verify", "--set", f"recipe=train.py:{recipe}", *options]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
def test_exact_code_passes_and_leaves_nothing_behind(project):
    done = verify("Mine", "--set", "schedule=cosine")
    assert done.returncode == 0, done.stderr
    assert done.stdout == "Exact: 12 batches gave the same bits uncut and with 3 cuts, each to a new process.\n"
    assert "self.seen" in done.stderr
    assert os.listdir(project / "project") == ["train.py"]  # noqa: PTH208
    assert not list((project / "temporary").glob("steptrain-*"))


@pytest.mark.slow
def test_a_generator_fails_at_the_first_batch_after_a_cut(project):
    done = verify("Streaming", "--batches", "3", "--json")
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["exact"], verdict["batch"], verdict["cuts"]) == (1, False, 3, [2])
    assert "self.noise is a generator" in verdict["cause"]


@pytest.mark.slow
def test_randomness_that_is_not_seeded_is_told_from_lost_state(project):
    verdict = steptrain.Client().verify({"recipe": "train.py:Clocked"}, batches=2)
    assert (verdict["exact"], verdict["batch"]) == (False, 1)
    assert verdict["cause"].startswith("Two runs differ even without a cut")


def test_code_that_fails_shows_its_output_and_traceback(project):
    with pytest.raises(steptrain.SteptrainError, match=r"(?s)ZeroDivisionError in batch 1.*about to fail.*train\.py"):
        steptrain.Client().verify({"recipe": "train.py:Failing"})


@pytest.mark.parametrize(
    ("spec", "batches", "field"), [({}, 1, "batches"), ({"data": f"sha256:{'0' * 64}"}, 5, "data.source")]
)
def test_bad_input_is_named(spec, batches, field):
    with pytest.raises(steptrain.InputError) as refusal:
        steptrain.Client().verify(spec, batches)
    assert refusal.value.field == field
