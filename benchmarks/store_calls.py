"""The requests that a real host sends to Blob Storage, which bills each one, counted in Azurite's own log.

python -m benchmarks.store_calls
"""

import re
import statistics
import tempfile
import time
from collections import Counter
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.azurite import Azurite
from tests.support.desk import until
from tests.support.server import SMALL, Server

STEPS = 60
SHORT_STEPS = SMALL | {"batches": STEPS, "batch_size": 16, "step": {"batches": 1}}
ENDLESS = {"data": "mnist-sample", "epochs": 100_000, "step": {"epochs": 100_000, "seconds": 3600}}
POLLS = 20

_REQUEST = re.compile(r'"(GET|HEAD|PUT|DELETE) (\S+) HTTP')


def requests_so_far(azurite: Azurite) -> list[str]:
    """Each as its verb and the kind of record, such as "LIST transitions"."""
    found = []
    for verb, address in _REQUEST.findall(azurite.log.read_text()):
        url = urlsplit(address)
        prefix = parse_qs(url.query).get("prefix")
        key = prefix[0] if prefix else unquote(url.path).split("/", 3)[-1]
        kind = re.sub(r"^runs/[^/]+/", "", key).partition("/")[0].removesuffix(".json")
        found.append(f"{'LIST' if prefix else verb} {kind}")
    return found


def report(subject: str, requests: Counter[str], times: float) -> None:
    kinds = ", ".join(f"{count / times:.3g} {kind}" for kind, count in requests.most_common() if count / times > 0.1)
    print(f"{subject}: {requests.total() / times:.1f} ({kinds})", flush=True)


def count_steps(server: Server, azurite: Azurite) -> str:
    """From the tenth step's manifest to that of the tenth from the end. Nothing asks for the run meanwhile."""
    start = len(requests_so_far(azurite))
    server.history(run_id := server.submit(SHORT_STEPS))
    requests = requests_so_far(azurite)[start:]
    commits = [place for place, kind in enumerate(requests) if kind == "PUT checkpoints"][10:-10]
    report("a warm step", Counter(requests[commits[0] : commits[-1]]), len(commits) - 1)
    steps = [event for event in server.json("GET", f"/api/runs/{run_id}/timeline")["events"] if event["kind"] == "step"]
    starts = [datetime.fromisoformat(event["at"]) for event in steps[10:-10]]
    seconds = statistics.median((later - earlier).total_seconds() for earlier, later in pairwise(starts))
    print(f"  from the start of one to the next, with its one batch and its checkpoint: median {seconds:.3f} s")
    return str(run_id)


def count_polls(server: Server, azurite: Azurite, run_id: str, subject: str) -> None:
    """The median poll, since a step that is at work adds calls of its own to a few."""
    polls = []
    for _ in range(POLLS):
        start = len(requests_so_far(azurite))
        server.show(run_id)
        time.sleep(0.02)  # Azurite logs a request after it has answered
        polls.append(requests_so_far(azurite)[start:])
    report(subject, Counter(sorted(polls, key=len)[POLLS // 2]), 1)


def count_minute(azurite: Azurite) -> None:
    """With a line in the log for each short epoch, and once each checkpoint prunes another."""
    start = len(requests_so_far(azurite))
    until(lambda: "DELETE checkpoints" in requests_so_far(azurite)[start:] or time.sleep(1), 300)
    time.sleep(10)  # so that neither end of the minute cuts a commit in two
    start = len(requests_so_far(azurite))
    time.sleep(60)
    report("a minute of training", Counter(requests_so_far(azurite)[start:]), 1)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, Azurite(Path(scratch, "azurite"), logs_requests=True) as azurite:
        settings = {"STEPTRAIN_STORE": "blob:calls", "AzureWebJobsStorage": azurite.connection_string}
        with Server(Path(scratch, "host"), settings) as server:
            count_polls(server, azurite, count_steps(server, azurite), "a poll of a finished run")
            server.await_training(run_id := server.submit(ENDLESS))
            count_minute(azurite)
            count_polls(server, azurite, run_id, "a poll of a running run")


if __name__ == "__main__":
    main()
