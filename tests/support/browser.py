"""The Chromium on PATH, kept to loopback, and a tab of the dashboard in it."""

import contextlib
import re
import shutil
from urllib.parse import urlsplit

from playwright.sync_api import sync_playwright

ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_MS = 60_000


def missing_requirement():
    return None if shutil.which("chromium") else "needs Chromium: put `chromium` on PATH"


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=ARGUMENTS)
        with contextlib.closing(browser):
            yield browser


class Tab:
    """A page with a cache and storage of its own, which records its requests and what its console complains of."""

    def __init__(self, browser, host_url, **options):
        self.url = f"{host_url}/api/dashboard"
        self.requests, self.errors = [], []
        self.page = browser.new_page(**{"viewport": {"width": 1280, "height": 800}} | options)
        self.page.set_default_timeout(PATIENCE_MS)
        self.page.on("request", lambda request: self.requests.append(request))
        self.page.on("pageerror", lambda error: self.errors.append(error.stack or error.message))
        self.page.on("console", lambda line: line.type in {"error", "warning"} and self.errors.append(line.text))

    def open(self, fragment="#/"):
        self.page.goto(self.url + fragment)
        return self.drawn(fragment)

    def drawn(self, fragment):
        self.page.locator(f'main[data-drawn="{fragment}"]').wait_for(state="attached")
        return self.page

    def paths(self):
        return [urlsplit(request.url).path for request in self.requests if request.url.startswith("http")]

    def close(self):
        self.page.close()


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def refusals(tab):
    """Chromium logs every answer that is not a success. Takes those lines out, and gives their statuses."""
    found = [
        match for line in tab.errors if (match := re.match(r"Failed to load resource: .* status of (\d+).*", line))
    ]
    tab.errors[:] = [line for line in tab.errors if line not in {match[0] for match in found}]
    return [int(match[1]) for match in found]
