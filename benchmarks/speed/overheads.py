"""What durability costs: between steps, at a checkpoint, after a kill, in memory, and as a run grows."""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil

from benchmarks.speed.race import Contender, Track, median, script, spread, steptrain_run
from steptrain.data.builtin.loading import load_builtin
from steptrain.executors import step_process

# The built-in network, noting the time of each training batch.
CLOCKED = """
import time
from own import Cnn

class Net(Cnn):
    def forward(self, images):
        if self.training:
            with open({log!r}, "a") as log:
                print(time.time(), file=log)
        return super().forward(images)
"""
IMPORT_TORCH = "import os, torch; torch.optim.Adam([torch.zeros(1, requires_grad=True)]); os._exit(0)"


def clocked_desk(track: Track) -> tuple[Path, Path]:
    desk, log = track.desk(), track.scratch / "batches.log"
    log.write_text("")
    (desk / "clocked.py").write_text(CLOCKED.format(log=str(log)))
    return desk, log


def batch_times(log: Path) -> list[float]:
    return [float(line) for line in log.read_text().split("\n")[:-1]]


def await_batches(log: Path, count: int, process: subprocess.Popen[str]) -> list[float]:
    while len(times := batch_times(log)) < count:
        if process.poll() is not None:
            raise SystemExit("the run ended before its batches were seen")
        time.sleep(0.1)
    return times


def kill(process: subprocess.Popen[str]) -> None:
    family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
    for member in family:
        member.suspend()  # so that none sees another die, and saves a checkpoint
    for member in family:
        member.kill()
    process.communicate()


def gap_milliseconds(track: Track) -> float:
    """What a step's end adds: its checkpoint before the batch that it trains ahead, and the engine after that."""
    desk, log = clocked_desk(track)
    run = steptrain_run("", "model=clocked.py:Net", "epochs=1", "step.batches=30")
    track.finish(track.launch(run, desk))
    intervals = [later - earlier for earlier, later in pairwise(batch_times(log)[-938:])]
    ends = [intervals[end - 1] + intervals[end] for end in range(30, len(intervals), 30)]
    return 1000 * (statistics.median(ends) - 2 * statistics.median(intervals))


def restart_seconds(track: Track) -> float:
    desk, log = clocked_desk(track)
    run = steptrain_run("", "model=clocked.py:Net", "checkpoint.every_batches=100")
    run = Contender("", [*run.arguments, "--id", "killed"])
    await_batches(log, 150, process := track.launch(run, desk))
    kill(process)
    seen, start = len(batch_times(log)), time.time()
    process = track.launch(Contender("", ["-m", "steptrain", "resume", "killed"]), desk)
    first = await_batches(log, seen + 1, process)[seen]
    kill(process)
    return first - start


def import_seconds(track: Track) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", IMPORT_TORCH], env=track.environ, check=True)
    return time.perf_counter() - start


def peak_gigabytes(track: Track) -> float:
    """The sum of each process's own peak resident size, so shared pages count twice."""
    process, peaks = track.launch(steptrain_run(""), track.desk()), {}
    parent = psutil.Process(process.pid)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            for member in (parent, *parent.children(recursive=True)):
                status = Path(f"/proc/{member.pid}/status").read_text()
                peaks[member.pid] = 1024 * int(status.split("VmHWM:")[1].split()[0])
        time.sleep(0.05)
    track.finish(process)
    return sum(peaks.values()) / 1e9


def growth(track: Track) -> tuple[float, float]:
    """The time for ten times the data, and for ten times the steps, as multiples."""
    mnist = load_builtin("mnist", track.data)
    by_data = []
    for times in (1, 10):
        inputs, labels = np.tile(mnist.train.inputs, (times, 1, 1, 1)), np.tile(mnist.train.labels, times)
        file = track.scratch / f"x{times}.npz"
        np.savez(file, x_train=inputs, y_train=labels, x_test=mnist.test.inputs, y_test=mnist.test.labels)
        by_data.append(steptrain_run(f"data x{times}", "model=mlp", f"data={file}", "epochs=2"))
    steps = ("model=mlp", "data=mnist-sample", "batch_size=60", "step.batches=1")
    by_steps = [steptrain_run(f"{100 * epochs} steps", *steps, f"epochs={epochs}") for epochs in (1, 10)]
    small_data, large_data, few_steps, many_steps = map(median, track.race(by_data + by_steps).values())
    return large_data / small_data, many_steps / few_steps


def measure(track: Track) -> None:
    rounds = range(track.repeats)
    print(f"\nGap between two warm steps: {spread(gap_milliseconds(track) for _ in rounds)} ms", flush=True)

    stall = script("", "checkpoint_stall", track.repeats, environ=step_process.environment({}))
    print(f"Checkpoint of a ResNet-50 with Adam: {json.dumps(track.finish(track.launch(stall, track.desk())))}")

    restarts, imports = zip(*((restart_seconds(track), import_seconds(track)) for _ in rounds), strict=True)
    ratio = statistics.median(restarts) / statistics.median(imports)
    print(f"Restart: {spread(restarts, 2)} s; torch and an optimizer: {spread(imports, 2)} s; {ratio:.2f}x")
    print(f"Peak memory of the default run: {peak_gigabytes(track):.2f} GB", flush=True)
    print("Ten times the data: {:.1f}x the time. Ten times the steps: {:.1f}x".format(*growth(track)))
