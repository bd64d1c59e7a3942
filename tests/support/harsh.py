"""Runs and searches on a host in its harsh mode, some under random control calls and the rest left alone."""

import contextlib
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from steptrain.runs import catalog, lifecycle
from steptrain.runs.records import RunFolder
from steptrain.store import FolderStore
from tests.support import chaos
from tests.support.desk import until
from tests.support.server import MANAGEMENT, SMALL

RUN = SMALL | {"batches": 40, "step": {"batches": 8}}
RATE = {"optimizer.lr": {"type": "log", "minval": -4, "maxval": -2}}
SEARCH = RUN | {"batches": 16, "search": {"searcher": "adaptive_asha", "divisor": 2, "max_trials": 4, "space": RATE}}
CALLS = ("pause", "resume", "suspend", "show", "delete")


def settings(seed, lost=0.05, timeout_seconds=20):
    """A short functionTimeout shortens the silence after which a step counts as lost."""
    return {
        "STEPTRAIN_HARSH": f"seed={seed},lost={lost},delay_seconds=0.5",
        "AzureFunctionsJobHost__functionTimeout": time.strftime("%H:%M:%S", time.gmtime(timeout_seconds)),
    }


@dataclass
class Report:
    calls: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    restarts: int = 0
    """Of runs and searches whose step was found lost."""
    wrong: list = field(default_factory=list)
    """For each that got stuck, refused a call or ended with another outcome: its id, and what was wrong."""


def wreak(server, seed, specs, expected, calls_each=3, seconds=200):
    """Start `specs`, by id. Every second one gets control calls, and no request names the others until they end."""
    report, store = Report(), FolderStore(server.home.store)

    def has_ended(run_id):
        return lifecycle.current(RunFolder(store, catalog.get(store, run_id).nonce)).state != "running"

    def disturb(run_id):
        chance, made = random.Random(f"{seed} {run_id}"), []
        try:
            for verb in chance.choices(CALLS, k=calls_each):
                time.sleep(chance.uniform(0, 2))
                if not has_ended(run_id):
                    _control(server, run_id, specs[run_id], verb, chance)
                    made.append(verb)
        except AssertionError as error:
            report.wrong.append((run_id, f"{verb}: {error}"))
        return made

    def see_through(run_id, is_disturbed):
        server.submit(specs[run_id], run_id)
        return disturb(run_id) if is_disturbed else []

    with ThreadPoolExecutor(len(specs)) as pool:
        for made in pool.map(see_through, specs, [number % 2 for number in range(len(specs))]):
            report.calls.update(made)
    # From the store, since a request for a run would count as watching it.
    with contextlib.suppress(AssertionError):
        until(lambda: all(map(has_ended, specs)), seconds)
    for run_id, is_over in [(run_id, has_ended(run_id)) for run_id in specs]:
        run = server.show(run_id)
        if not is_over or run["status"] != "completed":
            report.wrong.append((run_id, f"{run['status']}: {run['error'] or run['waiting']}"))
        elif (found := chaos.outcome(server, run)) != expected[run_id]:
            report.wrong.append((run_id, [part for part in found if found[part] != expected[run_id].get(part)]))
    log = server.home.log.read_text()
    report.faults.update(re.findall(r"Harsh mode: (.*?):", log))
    report.restarts = log.count("Durable lost a step")
    return report


def _control(server, run_id, spec, verb, chance):
    """Make a call, and whichever others it takes to have the run go on."""

    def call(method, path, *statuses):
        response = server.call(method, path)
        assert response.status_code in statuses, response.text
        return response

    path = f"/api/runs/{run_id}"
    if verb == "show":
        call("GET", path, 200)
    elif verb == "delete":
        call("DELETE", path, 200)
        call("GET", path, 404)
        server.submit(spec, run_id)
    else:
        if verb == "pause":  # 409 once the run is completed
            call("POST", f"{path}/pause", 200, 409)
        elif verb == "suspend" and call("POST", f"{MANAGEMENT}/instances/{run_id}/suspend", 202, 404, 410).ok:
            with contextlib.suppress(AssertionError):  # it may have been replaced first
                until(lambda: server.orchestration(run_id)["runtimeStatus"] not in {"Pending", "Running"}, 10)
        time.sleep(chance.uniform(0, 0.5))
        resumed = call("POST", f"{path}/resume", 200, 409)
        assert not resumed.ok or resumed.json()["status"] != "paused", "resume answered `paused`"
