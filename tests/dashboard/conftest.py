"""Each lasts for a module: Playwright keeps an event loop running in the main thread, which other tests need."""

import pytest

from tests.support.server import Server


@pytest.fixture(scope="module")
def browser():
    # Imported here, because the fast tier loads this file and runs without Playwright.
    from playwright.sync_api import expect

    from tests.support import browser as browsers

    if reason := browsers.missing_requirement():
        pytest.skip(reason)
    expect.set_options(timeout=browsers.PATIENCE_MS)
    with browsers.chromium() as running:
        yield running


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # With one slot, all steps share a warm process.
    environ = {"AzureFunctionsJobHost__extensions__durableTask__maxConcurrentActivityFunctions": "1"}
    with Server(tmp_path_factory.mktemp("dashboard"), environ) as running:
        yield running


@pytest.fixture
def tab(browser, server):
    """A test that causes errors in the console takes them out of `errors`."""
    from tests.support.browser import Tab

    opened = Tab(browser, server.url)
    yield opened
    opened.close()
    for run in server.json("GET", "/api/summaries?status=running")["runs"]:
        server.control(run["id"], "cancel")
    assert opened.errors == []
