"""Runs and searches on a host in its harsh mode, half of them under random control calls and half left alone.

python -m benchmarks.harsh [--runs 50] [--searches 5] [--lost 0.05] [--seed 0]
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from tests.support import chaos, harsh
from tests.support.server import Server

# Runs with the same spec share one undisturbed run.
_SEEDS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--searches", type=int, default=5)
    parser.add_argument("--lost", type=float, default=0.05, help="the share of activities")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    specs = {f"run-{number}": harsh.RUN | {"seed": number % _SEEDS} for number in range(options.runs)}
    specs |= {f"search-{number}": harsh.SEARCH for number in range(options.searches)}

    scratch = Path(tempfile.mkdtemp(prefix="harsh-"))
    print(f"Working in {scratch}, which is kept if anything goes wrong. First, the undisturbed runs.", flush=True)
    with Server(scratch / "undisturbed") as server:
        outcomes = {text: chaos.undisturbed(server, json.loads(text)) for text in set(map(json.dumps, specs.values()))}
    expected = {run_id: outcomes[json.dumps(spec)] for run_id, spec in specs.items()}
    with Server(scratch / "harsh", harsh.settings(options.seed, options.lost)) as server:
        report = harsh.wreak(server, options.seed, specs, expected, seconds=900)

    print(f"Control calls: {report.calls.total()} {dict(report.calls)}")
    print(f"Faults: {report.faults.total()} {dict(report.faults)}")
    print(f"Restarts after a lost step: {report.restarts}")
    for fault in report.wrong:
        print(f"FAULT: {fault}")
    print(f"{len(specs) - len(dict(report.wrong))} of {len(specs)} ended with their undisturbed outcome")
    if report.wrong:
        sys.exit(1)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
