"""What a step process keeps from one activity of a run for the next.

It either goes on with its live objects, or starts as clean as a new process. There is nothing in between.
"""

import gc
from dataclasses import dataclass

from steptrain.runs.checkpoints import Checkpoint
from steptrain.steps.attempt import Attempt
from steptrain.steps.payloads import TrainResult
from steptrain.training.failures import NeedsNewProcessError
from steptrain.training.learner.learner import Learner
from steptrain.training.loop import Loop
from steptrain.training.recipes import imports
from steptrain.training.runtime import Runtime


@dataclass(frozen=True)
class LastStep:
    """What the leader knows of the step that left the live objects."""

    nonce: str
    generation: int
    checkpoint: Checkpoint
    result: TrainResult
    held_back: list[str]
    """What the batch after the checkpoint has printed."""

    def leads_to(self, attempt: Attempt) -> bool:
        """A resume begins a generation, so it always restores, and is checked."""
        newest = attempt.newest and attempt.newest.id
        here = self.nonce, self.generation, self.checkpoint.manifest.id
        return here == (attempt.run.nonce, attempt.transition.generation, newest)


class Warm:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.last_step: LastStep | None = None
        self._loop: Loop | None = None
        self._has_built = False

    @property
    def is_live(self) -> bool:
        return self._loop is not None

    @property
    def has_finished(self) -> bool:
        """True if the live objects are those of the run's final checkpoint, on every worker, with the data as built."""
        if (loop := self._loop) is None or not loop.finished or loop.is_looking_ahead:
            return False
        return not (loop.learner.replica.own_states or loop.learner.loose.last_capture.has_changed_data)

    def keep(self, loop: Loop, last_step: LastStep | None = None) -> None:
        """Not in a run of the first release, whose weights depend on what each step forgot."""
        self._has_built = True
        if not loop.learner.context.began_in_first_release:
            self._loop, self.last_step = loop, last_step

    def take(self) -> Loop:
        """The live objects, to train on. They are kept no longer, since the step may leave them in any state."""
        loop, self._loop, self.last_step = self._live_loop(), None, None
        return loop

    def trained(self) -> Learner:
        """The live objects, to evaluate. Like restored ones, they have the leader's buffers and no gradients."""
        learner = self._live_loop().learner
        learner.replica.copy_buffers()
        learner.optimizers.zero_grad()
        learner.optimizers.undo_toggles()
        return learner

    def drop(self) -> None:
        was_live, self._loop, self.last_step = self.is_live, None, None
        self.runtime.close()
        if was_live:
            gc.collect()

    def start_clean(self) -> None:
        """Call it before anything is loaded or built."""
        had_built, self._has_built = self._has_built, False
        self.drop()
        if had_built and not imports.forget():
            raise NeedsNewProcessError("a library still holds some of the project's code")

    def _live_loop(self) -> Loop:
        if self._loop is None:  # in a follower, whose leader has kept its own
            raise NeedsNewProcessError("a worker has not kept its objects")
        return self._loop
