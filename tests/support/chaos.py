"""Kills the step process, the host, or both, at seeded random moments, until a number of kills is reached."""

import contextlib
import random
import time
from collections import Counter
from dataclasses import dataclass, field

import psutil

from tests.support.server import ENDED, SMALL

# Commits take a large share of this run's time, so that many kills land in one.
SPEC = SMALL | {
    "epochs": 12,
    "batch_size": 32,
    "data": {"source": "mnist-sample", "validation": 0.1},
    "schedule": {"name": "cosine", "warmup_epochs": 1},
}
CUTS = {"step": {"batches": 150}, "checkpoint": {"every_batches": 20, "keep_last": 1}}
VICTIMS = ("step", "host", "both")


@dataclass
class Report:
    kills: Counter = field(default_factory=Counter)
    runs: int = 0
    checks: int = 0
    """Resumes that were compared with a witness."""
    lost: list = field(default_factory=list)
    differing: list = field(default_factory=list)


def wreak(server, kills, seed):
    """One kill in six comes at any time, start-up included; the rest come while a step is at work."""
    chance, report = random.Random(seed), Report()
    expected = server.outcome(server.submit(SPEC))
    while report.kills.total() < kills:
        run_id = server.submit(SPEC | CUTS)
        while report.kills.total() < kills:
            if chance.random() < 1 / 6:
                time.sleep(chance.uniform(0, 4))
            else:
                _await_new_step(server, run_id)
                time.sleep(chance.uniform(0, 0.6))
            if server.show(run_id)["status"] in ENDED:
                break
            victim = VICTIMS[(report.kills.total() + seed) % len(VICTIMS)]
            report.kills[victim] += _kill(server, victim)
        run = server.await_run(run_id, lambda run: run["status"] in ENDED)
        report.runs += 1
        report.checks += run["exactness"]["checks"]
        if run["status"] != "completed":
            report.lost.append(run)
        elif server.outcome(run_id) != expected or run["warnings"] or run["exactness"]["status"] == "broken":
            report.differing.append(run)
    return report


def _await_new_step(server, run_id):
    spent = server.show(run_id)["progress"]["compute_seconds"]
    server.await_run(run_id, lambda run: run["progress"]["compute_seconds"] > spent or run["status"] in ENDED)


def _kill(server, victim):
    if victim != "step":
        server.kill(steps=victim == "both")
        server.start()
        return True
    steps = server.step_processes()
    for process in steps:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return bool(steps)
