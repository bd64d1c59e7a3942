"""SIGKILL step processes, the host or both, on both stores at once, and compare every run with an undisturbed one.

python -m benchmarks.chaos [--kills 1000] [--seed 0] [--cold 0.1]
"""

import argparse
import copy
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Self

import psutil

from benchmarks.preloaded import preloaded_python
from steptrain.embedded.home import Address
from steptrain.executors import step_process
from tests.support import chaos
from tests.support.azurite import Azurite
from tests.support.desk import is_gone, until
from tests.support.server import Server

# Each kind of run, with its share of the kills.
KINDS = {
    "built-in": (chaos.BUILT_IN, 0.25),
    "own code": (chaos.OWN_CODE, 0.35),
    "search": (chaos.SEARCH, 0.2),
    "workers": (chaos.WORKERS, 0.2),
}
_PROGRESS_SECONDS = 20
_HOST_MODULES = ["steptrain.cli.app", "steptrain.host", "steptrain.store.blob", "steptrain.executors.dispatch"]
_STEP_MODULES = ["steptrain.training.work.entry", "steptrain.store.blob"]


class Fork(psutil.Process):
    def poll(self) -> int | None:
        return 0 if is_gone(self.pid) else None


class ForkedServer(Server):
    """Its command is a stand-in, so the host's process is known only by the address that it publishes."""

    def start(self) -> Self:
        stale = self.home.address()
        stand_in = subprocess.Popen(
            self.command, cwd=self.home.path.parent, env=os.environ | self.environ, stdout=subprocess.DEVNULL
        )

        def listening() -> Address | None:
            assert stand_in.poll() is None, "the host exited"
            return address if (address := self.home.address()) != stale else None

        address = until(listening)
        self.process, self.pid, self.url = Fork(address.pid), address.pid, address.url
        return self


class Totals:
    """The newest report for each store and kind of run."""

    def __init__(self, kills: int) -> None:
        self.reports: dict[str, chaos.Report] = {}
        self._kills = kills
        self._lock = threading.Lock()
        self._began = self._printed = time.monotonic()

    def update(self, name: str, report: chaos.Report) -> None:
        with self._lock:
            before = self.reports.get(name, chaos.Report())
            self.reports[name] = copy.deepcopy(report)
            for fault in report.lost[len(before.lost) :] + report.differing[len(before.differing) :]:
                print(f"FAULT in {name}: {fault}", flush=True)
            if time.monotonic() > self._printed + _PROGRESS_SECONDS:
                self._printed = time.monotonic()
                print(self.line(), flush=True)

    def line(self) -> str:
        minutes = (time.monotonic() - self._began) / 60
        return f"{minutes:.1f} min, of {self._kills} kills: {describe(list(self.reports.values()))}"


def describe(reports: list[chaos.Report]) -> str:
    kills = sum((report.kills for report in reports), Counter())
    victims = ", ".join(f"{kills[victim]} {victim}" for victim in chaos.VICTIMS)
    return (
        f"{kills.total()} made ({victims}), {sum(each.runs for each in reports)} runs ended, "
        f"{sum(len(each.lost) for each in reports)} lost, {sum(len(each.differing) for each in reports)} differing, "
        f"{sum(each.checks for each in reports)} resumes checked"
    )


def split(total: int, shares: list[float]) -> list[int]:
    """Whole numbers in these proportions, which add up to the total."""
    edges = [round(total * sum(shares[:count]) / sum(shares)) for count in range(len(shares) + 1)]
    return [end - start for start, end in pairwise(edges)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000, help="over both stores")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--cold", type=float, default=0.1, help="the share of processes that start as usual; the rest are forked"
    )
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each new host would compile its modules

    scratch, totals = Path(tempfile.mkdtemp(prefix="chaos-")), Totals(options.kills)
    print(f"Working in {scratch}, which is kept if anything goes wrong. First, the undisturbed runs.", flush=True)
    # On an ordinary host, so that nothing which the forks share can hide a difference.
    with Server(scratch / "undisturbed") as server:
        expected = {kind: chaos.undisturbed(server, spec) for kind, (spec, _) in KINDS.items()}

    step_environ = step_process.environment(os.environ)
    with (
        Azurite(scratch / "azurite") as azurite,
        preloaded_python(scratch / "host-python", _HOST_MODULES, os.environ, options.cold) as host_python,
        preloaded_python(scratch / "step-python", _STEP_MODULES, step_environ, options.cold) as step_python,
    ):
        program = f"import sys; sys.executable = {str(step_python)!r}; from steptrain.cli import main; main()"
        command = (host_python, "-c", program, "serve", "--port", "0")
        blobs = {"STEPTRAIN_STORE": "blob:chaos", "AzureWebJobsStorage": azurite.connection_string}
        stores = {"folder": {"STEPTRAIN_STORE": str(scratch / "store")}, "blob": blobs}

        def wreak_on(store: str, kills: int) -> None:
            counts = split(kills, [share for _, share in KINDS.values()])
            for (kind, (spec, _)), count in zip(KINDS.items(), counts, strict=True):
                name, environ = f"{store}, {kind}", stores[store] | {"TMPDIR": str(scratch)}
                seed = zlib.crc32(f"{options.seed} {name}".encode())
                with ForkedServer(scratch / store, environ, command) as server:
                    chaos.wreak(server, count, seed, spec, expected[kind], partial(totals.update, name))

        with ThreadPoolExecutor(len(stores)) as pool:
            for lane in as_completed(map(partial(pool.submit, wreak_on), stores, split(options.kills, [1, 1]))):
                if error := lane.exception():
                    print(f"FAULT: the kills on one store have stopped: {error!r}", flush=True)
                    raise error

    for name, report in sorted(totals.reports.items()):
        print(f"{name}: {describe([report])}")
    print(totals.line())
    if any(report.lost or report.differing for report in totals.reports.values()):
        sys.exit(1)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
