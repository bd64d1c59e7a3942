"""Two workers on a Ray cluster: steptrain beside a plain Ray Train script, both as jobs, on all of MNIST.

python -m benchmarks.on_ray [EPOCHS]
"""

import json
import shlex
import statistics
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import requests

from benchmarks.speed.race import ROOT, spread, unpack_mnist
from tests.support.network import loopback_only
from tests.support.remote.ray_cluster import RayCluster
from tests.support.server import ENDED, Server

REPEATS = 3
SAMPLES = 60_000


def await_idle(cluster: RayCluster) -> None:
    while any(job["status"] in {"PENDING", "RUNNING"} for job in cluster.get("/api/jobs/")):
        time.sleep(1)


def plain(cluster: RayCluster, data: Path, epochs: int) -> dict[str, float]:
    """`whole` runs from the submit until the accuracy is known, and `loop` from the first batch to the last commit."""
    answer, began = data / "answer.json", time.perf_counter()
    answer.unlink(missing_ok=True)
    command = shlex.join(["python", "-m", "benchmarks.on_ray.plain", str(data), str(epochs), str(answer)])
    job = {"entrypoint": command, "runtime_env": {"env_vars": {"PYTHONPATH": str(ROOT)}}}
    headers = {"Authorization": f"Bearer {cluster.token}"}
    name = requests.post(f"{cluster.address}/api/jobs/", json=job, headers=headers, timeout=60).json()["submission_id"]
    while not answer.exists():
        assert cluster.get(f"/api/jobs/{name}")["status"] != "FAILED", cluster.get(f"/api/jobs/{name}/logs")["logs"]
        time.sleep(1)
    whole = time.perf_counter() - began
    await_idle(cluster)
    return json.loads(answer.read_text()) | {"whole": whole}


def ours(cluster: RayCluster, server: Server, epochs: int) -> dict[str, float]:
    began = time.perf_counter()
    run_id = server.submit({"epochs": epochs, "resources": {"executor": "ray", "workers": 2}})
    while server.show(run_id)["status"] not in ENDED:
        time.sleep(1)
    whole = time.perf_counter() - began
    accuracy = server.await_end(run_id)["result"]["accuracy"]
    await_idle(cluster)
    lines = [line for line in server.records(run_id, "logs") if line["message"].startswith(("Step ", "Checkpoint "))]
    first, last = (datetime.fromisoformat(line["time"]) for line in (lines[0], lines[-1]))
    return {"accuracy": accuracy, "loop": (last - first).total_seconds(), "whole": whole}


def main() -> None:
    epochs, laps = int(sys.argv[1]) if sys.argv[1:] else 5, {"plain Ray Train": [], "steptrain": []}
    with tempfile.TemporaryDirectory() as scratch, loopback_only(), RayCluster() as cluster:
        data = Path(scratch) / "data"
        unpack_mnist(data / "MNIST" / "raw")
        with Server(Path(scratch) / "host", cluster.settings | {"STEPTRAIN_DATA_DIR": str(data)}) as server:
            for number in range(REPEATS):
                for name in list(laps)[:: (-1) ** number]:
                    laps[name].append(
                        ours(cluster, server, epochs) if name == "steptrain" else plain(cluster, data, epochs)
                    )
                    print(f"  {name}: {laps[name][-1]}", file=sys.stderr, flush=True)
    print("| | Samples a second, training | Seconds, whole job | Accuracy |\n|---|---|---|---|")
    for name, each in laps.items():
        rate = spread((epochs * SAMPLES / lap["loop"] for lap in each), 0)
        accuracy = statistics.mean(lap["accuracy"] for lap in each)
        print(f"| {name} | {rate} | {spread(lap['whole'] for lap in each)} | {accuracy:.2%} |")


if __name__ == "__main__":
    main()
