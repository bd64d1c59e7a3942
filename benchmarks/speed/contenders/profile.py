"""Where a batch of our loop spends its time, in milliseconds, and what the plain loop's loader adds to one.

python -m benchmarks.speed.contenders.profile
"""

import json
import os
import statistics
import time
from collections import Counter
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from benchmarks.speed.contenders.plain import mnist
from steptrain.settings import Settings
from steptrain.spec import parse_spec
from steptrain.steps.attempt import StepContext
from steptrain.store import FolderStore
from steptrain.training.loop import Loop
from steptrain.training.runtime import Runtime

# The profiler's own records break up the heap, so it is only ever on for a moment.
WINDOWS, BATCHES = 15, 10
PARTS = {
    "convolution backward": ("convolution_backward",),
    "convolution forward": ("mkldnn_convolution",),
    "pooling": ("max_pool", "fill_"),
    "dense layers": ("addmm", "::mm"),
    "dropout": ("bernoulli",),
    "optimizer": ("Optimizer.step", "_fused_adam"),
}


def profile(network: str) -> dict[str, float]:
    context = StepContext(Settings(FolderStore(Path("unused")), Path(os.environ["STEPTRAIN_DATA_DIR"])))
    loop = Loop(Runtime(context), parse_spec({"model": network}))
    windows = []
    for _ in range(WINDOWS):
        start = time.perf_counter()
        for _ in range(10 * BATCHES):
            loop.advance()
        window = Counter({"whole batch": 100 * (time.perf_counter() - start) / BATCHES})
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            for _ in range(BATCHES):
                loop.advance()
        for event in profiler.key_averages():
            for part in (part for part, names in PARTS.items() if any(name in event.key for name in names)):
                window[part] += event.self_cpu_time_total / 1000 / BATCHES
        windows.append(window)
    return {part: round(statistics.median(each[part] for each in windows), 2) for part in ("whole batch", *PARTS)}


def loader_milliseconds() -> float:
    loader, start = DataLoader(mnist(train=True), batch_size=64, shuffle=True), time.perf_counter()
    return round(1000 / sum(1 for _ in loader) * (time.perf_counter() - start), 2)


if __name__ == "__main__":
    print(json.dumps({name: profile(name) for name in ("cnn", "lenet5", "mlp")} | {"loader": loader_milliseconds()}))
