"""The figures of docs/performance.md.

python -m benchmarks.speed [--repeats N] [mnist] [photos] [head] [language] [gap]
                           [overheads] [memory] [profile] [exactness] [tricks]
"""

import argparse
import importlib.metadata
import platform
import re
import tempfile
from pathlib import Path

from benchmarks.speed import exactness, frozen_head, language, memory, mnist, overheads, photos, tricks
from benchmarks.speed.race import Track
from steptrain.system.machine import usable_cores

SECTIONS = {
    "mnist": mnist.measure,
    "photos": photos.measure,
    "head": frozen_head.measure,
    "language": language.measure,
    "gap": language.gap,
    "overheads": overheads.measure,
    "memory": memory.measure,
    "profile": mnist.profile,
    "exactness": exactness.measure,
    "tricks": tricks.measure,
}


def machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "lightning"))
    cpu = model[1] if model else platform.processor()
    return f"{usable_cores()} cores of {cpu}, Python {platform.python_version()}, {versions}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Time steptrain beside the scripts that people write by hand.")
    parser.add_argument("sections", nargs="*", metavar="|".join(SECTIONS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"no such section: {', '.join(unknown)}")
    print(machine(), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        track = Track(Path(scratch), options.repeats)
        for name in options.sections or SECTIONS:
            SECTIONS[name](track)


if __name__ == "__main__":
    main()
