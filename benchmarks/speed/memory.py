"""A step's peak memory, by the size of its checkpoint and by its classes, and the bytes of a LoRA checkpoint."""

import contextlib
import json
import time
from pathlib import Path

import numpy as np
import psutil
from safetensors import safe_open

from benchmarks.speed.race import ROOT, Track, script, steptrain_run
from steptrain.executors import step_process

# With Adam, either makes a checkpoint of 600 MB.
LAYERS = {"two wide layers": [6700] * 2, "twelve layers": [2100] * 12}
CLASSES = (100, 10_000)


def measure(track: Track) -> None:
    by_checkpoint(track)
    by_classes(track)
    lora_bytes(track)


def by_checkpoint(track: Track) -> None:
    empty = two_steps(track, [1])[0]["peak"]
    print(f"\n| Peak memory over an empty step's {empty / 1e6:.0f} MB | Checkpoint | First step | Restored step |")
    print("|---|---|---|---|")
    for name, hidden in LAYERS.items():
        steps = two_steps(track, hidden)
        ratios = " | ".join(f"{(step['peak'] - empty) / step['checkpoint']:.2f}x" for step in steps)
        print(f"| `mlp`, {name} | {steps[0]['checkpoint'] / 1e6:.0f} MB | {ratios} |", flush=True)


def two_steps(track: Track, hidden: list[int]) -> list[dict[str, int]]:
    """Each has a new process, and trains while two of its three checkpoints are written."""
    spec = {
        "model": {"name": "mlp", "args": {"hidden": hidden}},
        "data": "mnist-sample",
        "checkpoint": {"every_batches": 2, "keep_last": 1},
    }
    desk, environ = track.desk(), step_process.environment({})
    steps = [script("", "step_memory", json.dumps(spec), last_batch, environ=environ) for last_batch in (6, 12)]
    return [track.finish(track.launch(step, desk)) for step in steps]


def by_classes(track: Track) -> None:
    print("\n| Classes, of 30,000 training and 30,000 test samples | The step process's peak memory |\n|---|---|")
    for classes in CLASSES:
        desk, labels = track.desk(), np.arange(30_000) % classes
        inputs = np.random.default_rng(0).normal(size=(len(labels), 16)).astype("float32")
        np.savez(desk / "points.npz", x_train=inputs, y_train=labels, x_test=inputs, y_test=labels)
        process = track.launch(steptrain_run("", "model=mlp", "data=points.npz", "epochs=1"), desk)
        parent, peak = psutil.Process(process.pid), 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                for child in parent.children(recursive=True):
                    status = Path(f"/proc/{child.pid}/status").read_text()
                    peak = max(peak, 1024 * int(status.split("VmHWM:")[1].split()[0]))
            time.sleep(0.05)
        track.finish(process)
        print(f"| {classes:,} | {peak / 1e6:,.0f} MB |", flush=True)


def lora_bytes(track: Track) -> None:
    desk, settings = track.desk(), ["batches=6", "checkpoint.every_batches=2", "checkpoint.keep_last=3"]
    track.finish(track.launch(steptrain_run("", *settings, spec=ROOT / "examples" / "lora" / "lora.yaml"), desk))
    store = desk / ".steptrain" / "store"
    newest = max(store.glob("runs/*/payloads/*.optimizer"), key=lambda file: file.stat().st_mtime)
    with safe_open(newest, "numpy") as file:
        moments = sum(file.get_tensor(name).nbytes for name in file.keys() if "exp_avg" in name)  # noqa: SIM118
    trained = 1.5 * moments  # the adapter, and Adam's two moments of it
    written = sum(file.stat().st_size for file in store.glob(f"runs/*/*/{newest.stem}.*"))
    once = sum(file.stat().st_size for file in store.glob("frozen/*"))
    print(
        f"\nLoRA on distilgpt2: a checkpoint writes {written / 1e6:.2f} MB, {written / trained:.2f}x the trained "
        f"state. All three share {once / 1e6:.0f} MB of frozen weights."
    )
