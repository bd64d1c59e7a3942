import os
import subprocess
import sys
from pathlib import Path

import pytest

SKIPPING_TESTS = """
import pytest

@pytest.fixture
def tool(): pytest.skip("needs a tool")
def test_fixture(tool): pass
def test_body(): pytest.skip("needs a tool")
def test_data(): pytest.skip("needs the full data set")
@pytest.mark.gpu
@pytest.mark.skipif(True, reason="needs CUDA")
def test_gpu(): pass
"""


@pytest.mark.parametrize(("ci", "summary"), [("", "\n5 skipped"), ("true", "\n1 failed, 2 skipped, 2 errors")])
def test_in_ci_only_a_gpu_or_the_full_data_may_be_missing(tmp_path, ci, summary):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    (tmp_path / "test_skips.py").write_text(SKIPPING_TESTS)
    (tmp_path / "test_extra.py").write_text("import pytest; pytest.importorskip('an_absent_extra')")
    finished = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--continue-on-collection-errors",
            "-p",
            "tests.support.plugins.no_skips",
        ],
        cwd=tmp_path,
        env=os.environ
        | {"CI": ci, "PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert summary in finished.stdout
