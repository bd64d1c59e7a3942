"""SIGKILL the step process, the host or both, on both stores, and compare every run with an undisturbed one.

python -m benchmarks.chaos [--kills 210] [--seed 0]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.support import chaos
from tests.support.azurite import Azurite
from tests.support.server import Server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=210, help="over both stores")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    sound = True
    with tempfile.TemporaryDirectory() as scratch, Azurite(Path(scratch)) as azurite:
        blobs = {"STEPTRAIN_STORE": "blob:chaos", "AzureWebJobsStorage": azurite.connection_string}
        for number, (store, environ) in enumerate({"folder": {}, "blob": blobs}.items()):
            with Server(Path(scratch) / store, environ) as server:
                report = chaos.wreak(server, options.kills // 2, 2 * options.seed + number)
            print(
                f"{store}: {report.kills.total()} kills {dict(report.kills)} over {report.runs} runs: "
                f"{len(report.lost)} lost, {len(report.differing)} differing or warned, "
                f"{report.checks} resumes checked",
                flush=True,
            )
            for run in report.lost + report.differing:
                sound = False
                print(run)
    sys.exit(not sound)


if __name__ == "__main__":
    main()
