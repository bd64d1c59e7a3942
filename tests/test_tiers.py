"""Which tests each tier runs, and the guard that keeps servers out of the fast tier."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

MIXED = """
import pytest

def test_quick(): pass
@pytest.mark.slow
def test_marked(): pass
"""

SLOW_FILE = """
import pytest
open("imported", "w").close()
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error")]

def test_in_slow_file(): pass
"""

SERVERS = """
import contextlib, socket, subprocess, sys
import pytest

LISTEN = "import socket; socket.create_server(('127.0.0.1', 0)).close()"

@pytest.fixture(scope="module")
def of_module(): exec(LISTEN)
@pytest.fixture(scope="session")
def of_session(): subprocess.run([sys.executable, "-c", LISTEN])

def test_listens(): exec(LISTEN)
def test_hides_the_error():
    with contextlib.suppress(Exception): exec(LISTEN)
def test_grandchild_listens():
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {LISTEN!r}])"
    subprocess.run([sys.executable, "-c", child])
def test_runs_node(tmp_path): subprocess.run([tmp_path / "node"])
def test_module_fixture(of_module): pass
def test_session_fixture(of_session): pass

def test_only_binds():
    with socket.socket() as closed: closed.bind(("127.0.0.1", 0))
def test_plain_child(): subprocess.run([sys.executable, "-c", ""], check=True)
@pytest.mark.slow
def test_slow(): exec(LISTEN); subprocess.run([sys.executable, "-c", LISTEN], check=True)
@pytest.mark.end_to_end
def test_end_to_end(): exec(LISTEN)
"""


@pytest.fixture
def run_pytest(tmp_path):
    # The inner pytest is outside this test's own guard, so that its exempt tests can open a socket.
    environ = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environ |= {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def run(files, *arguments):
        for name, text in ({"pytest.ini": "[pytest]"} | files).items():
            (tmp_path / name).write_text(text)
        command = [sys.executable, "-m", "pytest", "-p", "tests.support.plugins.tiers", "-rA", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True)

    return run


def names_with(outcome, finished):
    return set(re.findall(rf"^{outcome} \S+::test_(\w+)", finished.stdout, re.MULTILINE))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], {"quick"}),
        (["--tier=slow"], {"marked", "in_slow_file"}),
        (["--tier=all"], {"quick", "marked", "in_slow_file"}),
        (["-m", "slow"], {"marked", "in_slow_file"}),
        (["test_mixed.py"], {"quick", "marked"}),
    ],
)
def test_a_tier_runs_its_tests_and_imports_a_slow_file_only_to_run_it(run_pytest, tmp_path, arguments, expected):
    finished = run_pytest({"test_mixed.py": MIXED, "test_slow.py": SLOW_FILE}, *arguments)
    assert names_with("PASSED", finished) == expected
    assert (tmp_path / "imported").exists() == ("in_slow_file" in expected)


def test_a_fast_test_that_starts_a_server_fails_and_is_told_how_to_mark_it(run_pytest):
    finished = run_pytest({"test_servers.py": SERVERS}, "--tier=all")
    assert names_with("FAILED", finished) == {"listens", "hides_the_error", "grandchild_listens", "runs_node"}
    assert names_with("ERROR", finished) == {"module_fixture", "session_fixture"}
    assert names_with("PASSED", finished) == {"only_binds", "plain_child", "slow", "end_to_end"}
    details = finished.stdout.partition("short test summary")[0]
    assert details.count("Mark the test with @pytest.mark.slow") == 6


def test_only_one_test_may_be_the_end_to_end_run(run_pytest):
    finished = run_pytest({"test_one.py": SERVERS, "test_two.py": SERVERS})
    assert finished.returncode == pytest.ExitCode.USAGE_ERROR
    assert "only one test may be marked end_to_end" in finished.stderr
