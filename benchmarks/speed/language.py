"""LoRA on DistilGPT2 and full fine-tuning of MiniLM, beside Hugging Face's Trainer. Both must be in its cache."""

import dataclasses
import shutil

from benchmarks.speed.race import ROOT, Contender, Track, print_table, script, spread, steptrain_run
from tests.support.azurite import Azurite

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Each checkpoints every 20 batches and validates after each epoch. Trainer keeps no best checkpoint either.
# An epoch here has only a few batches, so steps of three epochs would double the checkpoints.
SETTINGS = ("checkpoint.every_batches=20", "checkpoint.keep_best=0", "step.epochs=null")
RUNS = {
    "lora": (80, ["micro_batch_size=null", "batches=80"]),
    "tickets": (180, ["epochs=30"]),
}
STEP_BATCHES = 20
# The example's file fills this many batches, so a batch has the same rows as the one that many before it.
FILE_BATCHES = 8
CLOCKED = """
import time

class Clocked(Lora):
    def collate(self, rows):
        self.note("fetch")
        return super().collate(rows)

    def after_update(self, model):
        self.note("update")

    def note(self, what):
        with open({log!r}, "a") as log:
            print(what, time.time(), file=log)
"""


def ours(spec, *settings: str, environ: dict[str, str] = OFFLINE) -> Contender:
    return dataclasses.replace(steptrain_run("`steptrain run`", *settings, spec=spec), environ=environ)


def gap_seconds(track: Track) -> list[tuple[float, float]]:
    """Where one step ends and the next begins: the time without training, and the time that the batch ahead loses.

    That batch lies between two pauses, and shares the cores with the checkpoint's writer.
    """
    desk, log = track.desk(), track.scratch / "batches.log"
    log.write_text("")
    project = shutil.copytree(ROOT / "examples" / "lora", desk / "lora")
    with (project / "train.py").open("a") as source:
        source.write(CLOCKED.format(log=str(log)))
    (project / "train.jsonl").write_text((project / "train.jsonl").read_text() * 20)  # so that no epoch ends
    settings = ["recipe.name=lora/train.py:Clocked", "micro_batch_size=null"]
    settings += ["batches=122", f"step.batches={STEP_BATCHES}"]
    with Azurite(desk / "azurite") as azurite:
        blob = {"STEPTRAIN_STORE": "blob:bench", "AzureWebJobsStorage": azurite.connection_string}
        track.finish(track.launch(ours(project / "lora.yaml", *settings, environ=OFFLINE | blob), desk))
    notes = [line.split() for line in log.read_text().splitlines()]
    pauses = [float(notes[n + 1][1]) - float(at) for n, (what, at) in enumerate(notes[:-1]) if what == "update"]
    lengths = [float(at) - float(notes[n - 1][1]) for n, (what, at) in enumerate(notes) if what == "update"]
    # The first checkpoint, which also stores the frozen weights, comes first.
    ends = range(STEP_BATCHES, len(pauses) - 1, STEP_BATCHES)
    return [(pauses[end - 1] + pauses[end], lengths[end] - lengths[end - FILE_BATCHES]) for end in ends]


def measure(track: Track) -> None:
    for name, (batches, settings) in RUNS.items():
        trainer = script("Hugging Face's Trainer", "with_trainer", name, batches, environ=OFFLINE)
        run = ours(ROOT / "examples" / name / f"{name}.yaml", *settings, *SETTINGS)
        print_table(f"`{name}`, {batches} batches", track.race([trainer, run]))


def gap(track: Track) -> None:
    (first, _), *later = gap_seconds(track)
    gaps, losses = (spread(each, 2) for each in zip(*later, strict=True))
    print(f"\nGap between two warm steps of `lora` on Azurite: {gaps} s; after the first, {first:.2f} s")
    print(f"The batch ahead takes {losses} s longer than usual")
