"""Which spec trained a checkpoint, and what changed when a run went on from it."""

import math

from steptrain.runs import checkpoints, lifecycle, logs
from steptrain.runs.checkpoints import Position, Standing
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import RunFolder
from steptrain.spec import Spec
from steptrain.spec.changes import describe_changes


def start_of(transition: Transition) -> Position:
    """Where the transition's generation began."""
    return checkpoints.parse_id(transition.inherited[0])[0] if transition.inherited else Position(0, 0)


def spec_of_newest(transition: Transition, newest: Position) -> Spec:
    """The spec that trained a run's newest checkpoint."""
    return transition.earlier_spec if transition.earlier_spec and newest <= start_of(transition) else transition.spec


def spec_of(run: RunFolder, newest: Transition, checkpoint_id: str) -> Spec:
    """The spec that trained any of a run's checkpoints. A fork's copies are of generation 0."""
    generation, transition = checkpoints.parse_id(checkpoint_id)[1], newest
    for number in range(newest.number - 1, 0, -1):
        if transition.generation <= max(1, generation):
            break
        transition = run.read_intact(Transition, lifecycle.name_of(number)) or transition
    return transition.spec if transition.generation <= generation else transition.earlier_spec or transition.spec


def describe(old: Spec, new: Spec, batch: int) -> str | None:
    changes = describe_changes(old, new)
    return f"Changed after batch {batch:,}: {changes}." if changes else None


def log_changes(run: RunFolder, old: Spec, new: Spec, batch: int) -> None:
    if sentence := describe(old, new, batch):
        logs.write(run, [logs.line("info", sentence)])


def batches_total(old: Spec, new: Spec, standing: Standing) -> int | None:
    """Estimate a run's length under `new` from its standing under `old`. Its next step knows the exact figure."""
    total, done = standing.batches_total, standing.position.batch
    if total is None or (old.length, old.batches, old.batch_size) == (new.length, new.batches, new.batch_size):
        return total
    if new.batches:
        return new.batches
    if not old.batches:
        left = total - done + (new.epochs - old.epochs) * total / old.epochs
    elif standing.epoch:
        left = new.epochs * done / (standing.epoch + standing.mid_epoch / 2) - done
    else:
        return None
    return done + max(0, math.ceil(left * old.batch_size / new.batch_size))
