"""A pytest plugin that splits the tests into a fast and a slow tier, and keeps servers out of the fast one.

A test is marked `slow` if it starts a server, takes many seconds, or needs more than the `dev` extra: another package,
a tool, or a download. Plain `pytest` runs the fast tier. `pytest PATH` and `pytest -m MARK` run both, and `--tier`
overrides either.
"""

import os
import re
import tempfile
from pathlib import Path

import pytest

from tests.support.startup import server_guard

STARTUP_FOLDER = str(Path(server_guard.__file__).parent)
ADVICE = (
    "Mark the test with @pytest.mark.slow, or its whole file with `pytestmark = pytest.mark.slow`. "
    "It then runs in `make test-all`."
)
_SLOW_FILE = re.compile(r"^pytestmark = \[?\s*pytest\.mark\.slow\b", re.MULTILINE)
_REFUSALS = pytest.StashKey[Path]()


def pytest_addoption(parser):
    parser.addoption(
        "--tier",
        choices=["fast", "slow", "all"],
        help="which tests to run (default: fast, or all if a path or -m is given)",
    )


def pytest_configure(config):
    server_guard.install()
    config.addinivalue_line("markers", "slow: starts a server, takes many seconds, or needs more than the dev extra")
    config.addinivalue_line("markers", "end_to_end: the one test of the fast tier that may start a server")
    if config.option.tier is None:
        config.option.tier = "all" if config.option.file_or_dir or config.option.markexpr else "fast"
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    config.stash[_REFUSALS] = Path(folder.name) / "refused-servers.txt"


def pytest_report_header(config):
    return f"tier: {config.option.tier}"


def pytest_ignore_collect(collection_path, config):
    """The fast tier does not import a file whose first mark is `slow`, so its imports need not be installed."""
    if config.option.tier == "fast" and collection_path.match("test_*.py"):
        return bool(_SLOW_FILE.search(collection_path.read_text(encoding="utf-8"))) or None
    return None


def pytest_collection_modifyitems(config, items):
    exempt = [item.nodeid for item in items if item.get_closest_marker("end_to_end")]
    if len(exempt) > 1:
        raise pytest.UsageError(f"only one test may be marked end_to_end, not {', '.join(exempt)}. {ADVICE}")
    if config.option.tier != "all":
        config.hook.pytest_deselected(items=[item for item in items if _tier(item) != config.option.tier])
        items[:] = [item for item in items if _tier(item) == config.option.tier]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Guard a fast test, together with the fixtures of any scope that are set up for it."""
    with pytest.MonkeyPatch.context() as patch:
        if _tier(item) == "fast" and not item.get_closest_marker("end_to_end"):
            patch.setenv(server_guard.LOG_VARIABLE, str(item.config.stash[_REFUSALS]))
            if STARTUP_FOLDER not in os.environ.get("PYTHONPATH", ""):
                patch.setenv("PYTHONPATH", STARTUP_FOLDER, prepend=os.pathsep)
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Fail on a refused server, even if the test caught the error or it was raised in a child."""
    report = yield
    log = item.config.stash[_REFUSALS]
    if log.exists():
        report.outcome = "failed"
        report.longrepr = f"A test in the fast tier may not start a server:\n{log.read_text(encoding='utf-8')}{ADVICE}"
        log.unlink()
    return report


def _tier(item):
    return "slow" if item.get_closest_marker("slow") else "fast"
