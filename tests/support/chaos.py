"""Kills step processes, the host, or both, at seeded random moments, and compares each run with an undisturbed one."""

import contextlib
import json
import random
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import psutil

import steptrain
from steptrain.spec import merge
from tests.support.desk import until
from tests.support.server import ENDED, SMALL

VICTIMS = ("step", "host", "both")
# Commits take a large share of a run's time, so that many kills land in one.
CUTS = {"step": {"batches": 150}, "checkpoint": {"every_batches": 20, "keep_last": 1}}

# Ends the test of a spec that always fails, which might never reach its number of kills.
_MOST_LOST = 5
_SCHEDULE = {"name": "cosine", "warmup_epochs": 1}
BUILT_IN = SMALL | {
    "epochs": 12,
    "batch_size": 32,
    "data": {"source": "mnist-sample", "validation": 0.1},
    "schedule": _SCHEDULE,
}
OWN_CODE = {
    "recipe": f"{Path(__file__).parent / 'chaos_project' / 'train.py'}:Loose",
    "code": str(Path(__file__).parent / "chaos_project"),
    "epochs": 24,
    "batch_size": 32,
    "data": {"validation": 0.1},
    "schedule": _SCHEDULE,
    "resources": SMALL["resources"],
}
WORKERS = merge(OWN_CODE, {"epochs": 12, "resources": {"workers": 2}})
SEARCH = BUILT_IN | {
    "epochs": 4,
    "search": {
        "searcher": "adaptive_asha",
        "divisor": 2,
        "max_trials": 6,
        "max_concurrent_trials": 3,
        "space": {"optimizer.lr": {"type": "log", "minval": -4, "maxval": -2}},
    },
}


@dataclass
class Report:
    kills: Counter = field(default_factory=Counter)
    runs: int = 0
    checks: int = 0
    """Resumes that were compared with a witness."""
    lost: list = field(default_factory=list)
    """For each run that failed or got stuck: its id, and why."""
    differing: list = field(default_factory=list)
    """For each run that completed with another outcome: its id, and the parts that differ."""


def undisturbed(server, spec):
    """The outcome of the spec with no kill, and none of the cuts."""
    return outcome(server, server.await_end(server.submit(_uploaded(server, spec))))


def wreak(server, kills, seed, spec=BUILT_IN, expected=None, on_progress=lambda _report: None):
    """Run the spec again and again until that many kills are made.

    One kill in six comes at any time, a step's start-up included. The rest come once the run has trained further.
    """
    chance, report = random.Random(seed), Report()
    expected = expected or undisturbed(server, spec)
    cut = _uploaded(server, spec) | CUTS
    while report.kills.total() < kills and len(report.lost) < _MOST_LOST:
        run_id = server.submit(cut)
        try:
            while report.kills.total() < kills and _await_moment(server, run_id, chance):
                victim = VICTIMS[(report.kills.total() + seed) % len(VICTIMS)]
                report.kills[victim] += _kill(server, victim, chance)
                on_progress(report)
            run = server.await_end(run_id)
            found = outcome(server, run)
        except AssertionError as error:
            report.lost.append((run_id, str(error)))
        else:
            report.checks += run["exactness"]["checks"]
            if parts := [part for part in expected | found if found.get(part) != expected.get(part)]:
                report.differing.append((run_id, parts))
        report.runs += 1
        on_progress(report)
    return report


def _uploaded(server, spec):
    return steptrain.Client(server.url, server.home.key()).upload(spec)


def outcome(server, run):
    """All that must not depend on kills. Of a search, that is its winner, its leaderboard and every trial."""
    parts = {key: run.get(key) for key in ("result", "warnings", "trials")}
    parts["broken"] = run["exactness"]["status"] == "broken"
    for run_id in [trial["id"] for trial in run.get("trials") or [run]]:
        parts[f"metrics of {run_id}"] = server.records(run_id, "metrics")
        parts[f"weights of {run_id}"] = server.records(run_id, "checkpoints")[0]["weights_sha256"]
    return json.loads(json.dumps(parts).replace(run["id"], "run"))


def _await_moment(server, run_id, chance):
    """Wait for the moment of the next kill. False if the run has ended."""
    if chance.random() < 1 / 6:
        time.sleep(chance.uniform(0, 4))
    else:
        done = server.show(run_id)["progress"]["batches_done"]

        def has_moved_on():
            run = server.show(run_id)
            return run["progress"]["batches_done"] > done or run["status"] in ENDED

        until(has_moved_on, 200, interval_seconds=0.25)
        time.sleep(chance.uniform(0, 0.35))
    return server.show(run_id)["status"] not in ENDED


def _kill(server, victim, chance):
    """Return whether anything was killed. Of a step's several workers, one is killed."""
    if victim != "step":
        server.kill(steps=victim == "both")
        server.start()
        return True
    steps, killed = server.step_processes(), False
    with contextlib.suppress(psutil.NoSuchProcess):
        if workers := [process for process in steps if "RANK" in process.environ()]:
            steps = [chance.choice(workers)]
    for process in steps:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
            killed = True
    return killed
