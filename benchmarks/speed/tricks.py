"""What each module of steptrain/training/speed gains: a whole run on MNIST, with it and without it."""

import contextlib
import dataclasses
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.race import ROOT, Contender, Track, print_table, steptrain_run


def without(trick: str, run: Contender) -> Contender:
    path = os.pathsep.join([str(Path(__file__).with_name("without")), str(ROOT)])
    return dataclasses.replace(run, name=f"without `{trick}`", environ={"WITHOUT": trick, "PYTHONPATH": path})


@contextlib.contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def measure(track: Track) -> None:
    def race(title: str, settings: list[str], tricks: list[str]) -> None:
        run = steptrain_run("with all", *settings)
        print_table(title, track.race([run, *(without(trick, run) for trick in tricks)]))

    race("`mlp`, five epochs", ["model=mlp"], ["uncompiled", "fusing", "shortcuts"])
    race("`cnn`, one epoch", ["epochs=1"], ["layout", "spinning"])
    race("`mlp`, one epoch on two workers", ["model=mlp", "epochs=1", "resources.workers=2"], ["gloo_threads"])
    with busy_core():
        race("`mlp`, one epoch beside a busy process", ["model=mlp", "epochs=1"], ["spinning"])
