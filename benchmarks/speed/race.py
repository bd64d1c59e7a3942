"""Timing whole processes, in turns, so that a noisy minute slows every contender alike."""

import json
import os
import shutil
import statistics
import struct
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steptrain.data.builtin.loading import load_builtin

ROOT = Path(__file__).parents[2]
# Nothing listens here, so data that is not in the folder is an error and not a download.
_NO_DOWNLOADS = "http://127.0.0.1:9"


@dataclass(frozen=True)
class Contender:
    """A Python process that ends by printing JSON: a run object, or an object with `accuracy` or `loss`."""

    name: str
    arguments: list[str]
    environ: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Lap:
    seconds: float
    result: dict[str, Any]


def script(name: str, module: str, *arguments: object, environ: dict[str, str] | None = None) -> Contender:
    return Contender(name, ["-m", f"benchmarks.speed.contenders.{module}", *map(str, arguments)], environ or {})


def steptrain_run(name: str, *settings: str, spec: Path | None = None) -> Contender:
    given = [word for setting in settings for word in ("--set", setting)]
    return Contender(name, ["-m", "steptrain", "run", *([str(spec)] if spec else []), *given, "--json"])


class Track:
    """Every contender reads the same files, and starts in an empty folder."""

    def __init__(self, scratch: Path, repeats: int) -> None:
        self.scratch, self.repeats = scratch, repeats
        self.data = scratch / "data"
        unpack_mnist(self.data / "MNIST" / "raw")
        dropped = ("STEPTRAIN_", "PYTHONDONTWRITEBYTECODE")
        self.environ = {name: value for name, value in os.environ.items() if not name.startswith(dropped)} | {
            "STEPTRAIN_HOST": "embedded",
            "STEPTRAIN_DATA_DIR": str(self.data),
            "STEPTRAIN_DATA_MIRROR": _NO_DOWNLOADS,
            "PYTHONPATH": str(ROOT),
        }
        warm_up = (
            "import lightning, torchvision, torch._dynamo, function_app, steptrain.training.work.entry, steptrain.cli"
        )
        subprocess.run([sys.executable, "-c", warm_up], env=self.environ, check=True)  # compiles and caches them

    def desk(self) -> Path:
        desk = self.scratch / "desk"
        shutil.rmtree(desk, ignore_errors=True)
        desk.mkdir()
        shutil.copy(Path(__file__).with_name("contenders") / "own.py", desk)
        return desk

    def launch(self, contender: Contender, desk: Path) -> subprocess.Popen[str]:
        with (self.scratch / "stderr").open("w") as stderr:
            return subprocess.Popen(
                [sys.executable, "-P", *contender.arguments],
                cwd=desk,
                env=self.environ | contender.environ,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
            )

    def finish(self, process: subprocess.Popen[str]) -> dict[str, Any]:
        printed = process.communicate()[0]
        if process.returncode:
            raise SystemExit(f"{process.args!r} failed:\n{(self.scratch / 'stderr').read_text()[-3000:]}")
        answer = json.loads(printed)
        return dict(answer.get("result", answer))

    def lap(self, contender: Contender) -> Lap:
        desk = self.desk()
        start = time.perf_counter()
        result = self.finish(self.launch(contender, desk))
        lap = Lap(time.perf_counter() - start, result)
        print(f"  {contender.name}: {lap.seconds:.2f} s, {quality([lap])}", file=sys.stderr, flush=True)
        return lap

    def race(self, contenders: list[Contender]) -> dict[str, list[Lap]]:
        """Every other round is run backwards, so that none always follows the same one."""
        laps: dict[str, list[Lap]] = defaultdict(list)
        for number in range(self.repeats):
            for contender in contenders[:: (-1) ** number]:
                laps[contender.name].append(self.lap(contender))
        return laps


def median(laps: list[Lap]) -> float:
    return statistics.median(lap.seconds for lap in laps)


def quality(laps: list[Lap]) -> str:
    """The mean accuracy or, without one, the mean loss."""
    if all(lap.result.get("accuracy") is not None for lap in laps):
        return f"{statistics.mean(lap.result['accuracy'] for lap in laps):.2%}"
    losses = (lap.result["metrics"]["test"] if "metrics" in lap.result else lap.result for lap in laps)
    return f"loss {statistics.mean(each['loss'] for each in losses):.3f}"


def spread(values: Iterable[float], digits: int = 1) -> str:
    """The median, and the range."""
    ordered = sorted(values)
    return f"{statistics.median(ordered):.{digits}f} ({ordered[0]:.{digits}f} to {ordered[-1]:.{digits}f})"


def print_table(title: str, laps: dict[str, list[Lap]]) -> None:
    """The first contender is the one to beat."""
    baseline = median(next(iter(laps.values())))
    print(f"\n| {title} | Seconds | Speed | Result |\n|---|---|---|---|")
    for name, each in laps.items():
        seconds = spread(lap.seconds for lap in each)
        print(f"| {name} | {seconds} | {baseline / median(each):.2f}x | {quality(each)} |", flush=True)


def unpack_mnist(folder: Path) -> None:
    """In torchvision's layout, which steptrain reads too."""
    dataset = load_builtin("mnist", Path(os.environ.get("STEPTRAIN_DATA_DIR", "data")), mirror=_NO_DOWNLOADS)
    folder.mkdir(parents=True)
    for prefix, split in {"train": dataset.train, "t10k": dataset.test}.items():
        count = len(split.labels)
        images, labels = split.inputs.tobytes(), split.labels.astype("uint8").tobytes()
        (folder / f"{prefix}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, count, 28, 28) + images)
        (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + labels)
