"""How long the dashboard's pages take to load, and what a page of the list costs the store.

python -m benchmarks.dashboard [FOLDER]

It trains 1,000 tiny runs, a search and a run of a million batches, which takes about ten minutes. With FOLDER they
are kept there for the next time.
"""

import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

from steptrain.runs import catalog
from steptrain.settings import Settings
from steptrain.store import FolderStore
from steptrain.views import summaries
from tests.support.browser import Tab, chromium
from tests.support.rig import CountingStore, Rig, Tiny
from tests.support.search_rig import SearchRig
from tests.support.server import Server

REPEATS = 5
PAGES = [
    "#/",
    "#/?sort=best&tag=sweep%3D3",
    *(f"#/runs/million{tab}" for tab in ("", "?tab=results", "?tab=checkpoints", "?tab=logs", "?tab=spec")),
    "#/runs/search",
    "#/compare?runs=million,run-1,run-2",
]
SEARCH = {
    "searcher": "adaptive_asha",
    "max_trials": 100,
    "space": {"optimizer.lr": {"type": "log", "minval": -4, "maxval": -1}},
}


class Long(Tiny):
    samples = 8000  # 1,000 batches to an epoch


def fill(store: FolderStore, runs: int) -> None:
    for number in range(runs):
        if catalog.find(store, f"run-{number}") is None:
            changes = {"name": f"group {number // 7}", "seed": number, "tags": {"sweep": str(number % 5)}}
            Rig(store, changes, run_id=f"run-{number}").finish()


def prepare(folder: Path) -> None:
    fill(FolderStore(folder / "100"), 100)
    store = FolderStore(folder / "1000")
    fill(store, 998)
    if catalog.find(store, "search") is None:
        SearchRig(store, {"epochs": 16, "data": {"validation": 0.1}, "search": SEARCH}, run_id="search").finish()
    if catalog.find(store, "million") is None:
        Rig(store, {"epochs": 1000}, Long, run_id="million").finish()


def store_calls(root: Path) -> dict[str, int]:
    """All that the route asks of the store when no run is at work."""
    store = CountingStore(FolderStore(root))
    settings = Settings(store, Path())
    summaries.read_overview(settings)
    store.calls.clear()
    summaries.read_overview(settings)
    return dict(store.calls)


def load_seconds(browser, url: str, page: str) -> float:
    """From the start of navigation, with an empty browser cache, until the page has drawn its data and charts."""
    with contextlib.closing(Tab(browser, url)) as tab:
        milliseconds = tab.open(page).evaluate("performance.getEntriesByName('drawn')[0].startTime")
        assert not tab.errors, tab.errors
        return milliseconds / 1000


def time_pages(scratch: Path, store: Path) -> None:
    FolderStore(store).clear("overview/")
    with Server(scratch / "host", {"STEPTRAIN_STORE": str(store)}) as server, chromium() as browser:
        assert server.show("million")["progress"]["batches_done"] == 1_000_000
        print(f"the list, making the overview of all runs anew: {load_seconds(browser, server.url, '#/'):.2f} s")
        for page in PAGES:
            first, *later = [load_seconds(browser, server.url, page) for _ in range(1 + REPEATS)]
            print(f"{page}: first {first:.2f} s, then median {statistics.median(later):.2f} s, most {max(later):.2f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch).absolute()
        prepare(folder)
        for runs in ("100", "1000"):
            print(f"store calls for a page of the list, with {runs} runs: {store_calls(folder / runs)}")
        time_pages(Path(scratch), folder / "1000")


if __name__ == "__main__":
    main()
