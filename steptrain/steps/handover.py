"""What an attempt leaves for the next one in its process, which then asks the store for less."""

from dataclasses import dataclass, field, replace

from steptrain.runs import checkpoints, heartbeat
from steptrain.runs.checkpoints import Manifest
from steptrain.runs.exactness import Exactness
from steptrain.runs.heartbeat import Heartbeat
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import RunFolder, seal, together


@dataclass
class Chores:
    """What need not be done again for a run."""

    mentioned: set[str] = field(default_factory=set)
    warned: set[str] = field(default_factory=set)
    swept_at: float | None = None


@dataclass(frozen=True)
class Handover:
    run: RunFolder
    transition: Transition
    """It was still in force when the attempt ended."""
    last_beat: Heartbeat
    newest: Manifest
    exactness: Exactness
    chores: Chores
    stored_ids: list[str] = field(default_factory=list)
    """The run's checkpoints, once `confirmed` has listed them."""

    def confirmed(self) -> "Handover | None":
        """None if another attempt has been at work since, or the run or its newest checkpoint is gone.

        Whether the run has been paused meanwhile is left to the next attempt's first look.
        """
        beat, listed = together(lambda: heartbeat.read(self.run), lambda: self.run.listed("checkpoints"))
        stored = checkpoints.newest_first(listed)
        is_last = beat is not None and (beat.at, beat.attempt) == (self.last_beat.at, self.last_beat.attempt)
        is_newest = checkpoints.lineage(stored, self.transition)[:1] == [self.newest.id]
        if is_last and is_newest and listed[self.newest.id].size == len(seal(self.newest)):
            return replace(self, stored_ids=stored)
        return None
