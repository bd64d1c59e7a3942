"""Proving that a resume was exact: the witness that it is compared with, and the run's verdict.

A witness describes the batch after a checkpoint, as the objects that never stopped computed it. Whoever restores the
checkpoint computes the same batch, and any difference shows that the restore was not exact.
"""

import contextlib
from collections.abc import Mapping
from typing import Literal

from steptrain.errors import DamagedError
from steptrain.runs.records import Record, RunFolder

Environment = Mapping[str, str | int]

PORTABLE_ADVICE = "resources.arithmetic: portable gives the same bits on every x86-64 CPU with AVX2."
_MAX_UNSAVED_SHOWN = 3


class Witness(Record):
    """Fingerprints of one batch. A validation batch has only a loss."""

    batch: int
    """Counted from 1. For a validation batch, the training batch before it."""
    validating: bool = False
    splits: dict[str, str] = {}
    """By `SPLIT` for its length, and by `SPLIT.attribute` for the arrays and lists that it holds."""
    inputs: str | None = None
    loss: str | None = None
    update: str | None = None
    iterators: dict[str, str] = {}
    unsaved: list[str] = []
    """What the checkpoint could not keep."""
    environment: dict[str, str | int] = {}


class Exactness(Record):
    status: Literal["unchecked", "verified", "broken"] = "unchecked"
    checks: int = 0
    batch: int | None = None
    cause: str | None = None


def difference(expected: Witness, seen: Witness) -> str | None:
    """What differed first, and what changed beside it. None if the two agree."""
    if (first := _first_difference(expected, seen)) is None:
        return None
    sentences = [first, *(f"{each}." for each in expected.unsaved[:_MAX_UNSAVED_SHOWN])]
    if changed := changes(expected.environment, seen.environment):
        sentences.append(f"Also changed: {', '.join(changed.values())}.")
    if needs_portable(changed, seen.environment):
        sentences.append(PORTABLE_ADVICE)
    return " ".join(sentences)


def changes(earlier: Environment, now: Environment) -> dict[str, str]:
    """A phrase for each key that both have, with another value."""
    return {key: f"{key} from {earlier[key]} to {now[key]}" for key in now if earlier.get(key, now[key]) != now[key]}


def needs_portable(changed: Mapping[str, str], now: Environment) -> bool:
    return (
        bool({"cpu", "cpu_model"} & changed.keys())
        and now.get("device") == "cpu"
        and now.get("arithmetic") != "portable"
    )


def _first_difference(expected: Witness, seen: Witness) -> str | None:
    if differing := changes(expected.splits, seen.splits):
        splits = " and ".join(dict.fromkeys(key.partition(".")[0] for key in differing))
        return (
            f"The data differs: the {splits} split does not hold the same samples as before. A file has changed, or "
            "build_datasets does not give the same result each time."
        )
    lost = [name for name, place in expected.iterators.items() if seen.iterators.get(name) != place]
    restarted = f"{', '.join(lost)} is a generator or iterator, whose position cannot be saved" if lost else None
    # Inputs may hold what the loss never reads, such as a time. So by themselves they prove nothing.
    if (expected.loss, expected.update) == (seen.loss, seen.update):
        return restarted and f"{restarted}, and it has started again."
    if expected.inputs != seen.inputs:
        first, likely = "The batch's inputs differ", "the data has changed, or is drawn in a way that is not seeded"
    elif expected.loss != seen.loss:
        first = f"The {'validation ' if seen.validating else ''}loss differs on the same inputs"
        likely = "the model or the loss uses state or randomness that is not saved, or the arithmetic has changed"
    else:
        first = "The update differs after the same loss"
        likely = "an optimizer, a hook or a buffer depends on state that is not saved, or the arithmetic has changed"
    if expected.iterators:
        likely += f". The position of {', '.join(expected.iterators)} cannot be saved"
    return f"{first}: {restarted or likely}."


def read_witness(run: RunFolder, checkpoint_id: str) -> Witness | None:
    with contextlib.suppress(DamagedError):  # the resume is then unchecked
        return run.read(Witness, f"witnesses/{checkpoint_id}")
    return None


def write_witness(run: RunFolder, checkpoint_id: str, witness: Witness) -> None:
    run.write(f"witnesses/{checkpoint_id}", witness)


def read(run: RunFolder) -> Exactness:
    """The first mismatch has a record of its own, which no later check can overwrite."""
    try:
        counted = run.read(Exactness, "exactness")
    except DamagedError:
        counted = Exactness()
    if counted is None:
        return Exactness()
    try:
        broken = run.read(Exactness, "mismatch")
    except DamagedError:
        broken = Exactness(status="broken", cause="The record of what differed is damaged. See the run's warnings.")
    return broken.model_copy(update={"checks": counted.checks}) if broken else counted


def record(run: RunFolder, batch: int, cause: str | None) -> None:
    """Count one comparison. `cause` is None if it matched."""
    if cause is not None:
        run.create("mismatch", Exactness(status="broken", batch=batch, cause=cause))
    run.write("exactness", Exactness(status="verified", checks=read(run).checks + 1))
