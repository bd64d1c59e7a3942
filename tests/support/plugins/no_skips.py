"""A pytest plugin: with CI=true a skip is a failure, so that a missing tool cannot pass for a green run."""

import os

import pytest

FULL_DATA_REASON = "needs the full data set"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if not item.get_closest_marker("gpu") and not hasattr(report, "wasxfail"):
        _fail_if_skipped(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    _fail_if_skipped(report)
    return report


def _fail_if_skipped(report):
    if report.skipped and os.environ.get("CI", "").lower() == "true":
        _, _, reason = report.longrepr
        if FULL_DATA_REASON not in reason:
            report.outcome = "failed"
            report.longrepr = f"{reason} (with CI=true a skip is a failure)"
