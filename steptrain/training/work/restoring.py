"""Reading the checkpoint that a step starts from, and writing its frozen chunks again if they are lost."""

import contextlib
import gc

from steptrain.errors import DamagedError, UnavailableError
from steptrain.runs import checkpoints
from steptrain.runs.checkpoints import Checkpoint, Manifest
from steptrain.runs.records import RunFolder
from steptrain.steps.attempt import Attempt
from steptrain.training import state
from steptrain.training.conditions import outside_a_run
from steptrain.training.failures import NeedsNewProcessError
from steptrain.training.frozen import ChangeDetector
from steptrain.training.loop import Loop
from steptrain.training.recipes import imports
from steptrain.training.runtime import Runtime
from steptrain.uploads import frozen


def read(runtime: Runtime, attempt: Attempt, checkpoint: Checkpoint) -> tuple[state.SavedModel, state.SavedTraining]:
    """Older checkpoints share a lost chunk, so falling back to them would lose the whole run."""
    with contextlib.suppress(frozen.LostChunkError):
        return state.read_checkpoint(attempt.run, checkpoint)
    with contextlib.closing(Runtime(runtime.step, default_recipe=runtime.default_recipe)) as alone:
        is_repaired = _repair(alone, attempt, checkpoint.manifest)
    gc.collect()
    if not imports.forget() and is_repaired:
        raise NeedsNewProcessError("a library still holds some of the project's code")
    return state.read_checkpoint(attempt.run, checkpoint)


def read_as_follower(run: RunFolder, checkpoint_id: str) -> tuple[state.SavedModel, state.SavedTraining]:
    found = checkpoints.load_light(run, checkpoint_id, lambda checkpoint: state.read_checkpoint(run, checkpoint))
    if found is None:
        raise UnavailableError(f"checkpoint {checkpoint_id} is gone from the store")
    return found[1]


def _repair(runtime: Runtime, attempt: Attempt, manifest: Manifest) -> bool:
    """Build the model as at the run's start, when what is frozen most likely had the same values."""
    assert manifest.frozen is not None
    store, tick = attempt.run.store, runtime.step.tick
    lost = frozen.damaged(store, manifest.frozen, tick)
    learner = Loop(runtime, outside_a_run(attempt.spec)).learner
    tensors = ChangeDetector(learner, manifest).unchanged([*learner.model.parameters(), *learner.model.buffers()])
    if tensors is None or not lost:
        return False
    try:
        tensors.store_again(store, manifest.frozen, lost, tick)
    except DamagedError:
        return False
    attempt.warn(frozen.written_again(lost))
    return True
