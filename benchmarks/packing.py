"""Packing 10,000 and 100,000 small images: does time grow in step with the count, and does memory stay flat?

python -m benchmarks.packing [SMALL LARGE]
"""

import hashlib
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from steptrain.data.options import PackOptions
from steptrain.data.packing.pack import pack

COUNTS = (10_000, 100_000)
CLASSES = 10
REPEATS = 3


def make_images(folder: Path, count: int) -> None:
    random = np.random.default_rng(count)
    for label in range(CLASSES):
        (folder / str(label)).mkdir(parents=True)
    for number in range(count):
        pixels = random.integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(folder / str(number % CLASSES) / f"{number}.png", compress_level=1)


def measure(folder: Path) -> tuple[float, int]:
    """Seconds, and the most memory that the process held at any report of progress or any shard."""
    process, peak_bytes = psutil.Process(), 0

    def look(*_progress: object) -> None:
        nonlocal peak_bytes
        peak_bytes = max(peak_bytes, process.memory_info().rss)

    def put(shard: bytes) -> str:
        look()
        return hashlib.sha256(shard).hexdigest()

    start = time.perf_counter()
    pack(folder, PackOptions(), put, look)
    return time.perf_counter() - start, peak_bytes


def main() -> None:
    medians = []
    # A new process each time, so that none inherits another's memory.
    workers = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as scratch, workers:
        for count in [*map(int, sys.argv[1:])] or COUNTS:
            make_images(folder := Path(scratch, str(count)), count)
            seconds, peaks = zip(*workers.map(measure, [folder] * REPEATS), strict=True)
            medians.append(statistics.median(seconds))
            spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
            print(f"{count:,} images: {medians[-1]:.1f} s ({spread}), peak memory {max(peaks) / 2**20:.0f} MiB")
    print(f"time ratio {medians[-1] / medians[0]:.1f}")


if __name__ == "__main__":
    main()
