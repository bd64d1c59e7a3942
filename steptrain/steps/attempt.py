"""One attempt at a step, as the store sees it: it beats, it logs, and it watches for being told to stop."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Self

from steptrain.errors import SteptrainError
from steptrain.runs import budget, catalog, checkpoints, events, heartbeat, lifecycle, logs
from steptrain.runs.checkpoints import Books, Checkpoint, Standing
from steptrain.runs.heartbeat import Heartbeat
from steptrain.runs.journal import Row
from steptrain.runs.lifecycle import Transition
from steptrain.runs.records import RunFolder
from steptrain.steps.context import StepContext
from steptrain.steps.trace import Trace

_MAX_LIVE_ROWS = 200


class Attempt:
    def __init__(
        self,
        context: StepContext,
        run_id: str,
        run: RunFolder,
        generation: Transition,
        kind: events.AttemptKind = "step",
    ) -> None:
        self.context, self.run, self.generation, self.spec = context, run, generation, generation.spec
        self._run_id = run_id
        self.latest: Transition | None = generation
        """The run's state when it was last looked at. None once it is deleted."""
        earlier = heartbeat.read(run)
        newest = checkpoints.newest_manifest(run, generation)
        standing, books = (newest.standing, newest.books) if newest else (Standing(), Books())
        self.step = len(books.steps)
        self.checkpoint = earlier.checkpoint if earlier else None
        """The newest checkpoint that any attempt is known to have committed."""
        self._standing: Callable[[], Standing] = lambda: standing
        self._rows: Callable[[], list[Row]] = list
        self.trace = Trace(kind, earlier)
        self._follows_on = earlier is not None and earlier.generation == generation.generation
        self._seconds_left: float | None = None
        if earlier and not earlier.working and earlier.generation == generation.generation:
            self._seconds_left = earlier.seconds_left  # a short step ends before it has a pace of its own
        self._pace_from: tuple[float, int] | None = None
        self._spent_before = budget.spent_seconds(newest, earlier)
        self._limit_seconds = budget.limit_seconds(self.spec, context.settings)
        if generation.leg is not None and generation.leg.compute_seconds is not None:
            self._limit_seconds = generation.leg.compute_seconds
        self._lines: deque[logs.Line] = deque()
        self._store_lock = threading.RLock()
        self._over = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="heartbeat", daemon=True)

    def __enter__(self) -> Self:
        # Beat, then look: whoever pauses the run and sees no heartbeat knows that this step sees the pause.
        self._beat(working=True)
        if self.look() is not None and self.trace.lost_before is not None:
            with contextlib.suppress(SteptrainError):
                # A host that dies with its step delivers it again, and the orchestrator sees no failure to note.
                unnoted = self._follows_on and not events.retried_since(self.run, self.trace.lost_before)
                events.write(self.run, self.trace.lost_before)
                if unnoted:
                    events.write(self.run, self.trace.redelivery)
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._watcher.join()
        with contextlib.suppress(SteptrainError):
            if self.look() is not None:
                self.flush()
                if event := self.trace.ended(self._standing(), stopped=self._was_stopped):
                    with contextlib.suppress(SteptrainError):
                        events.write(self.run, event)
                self._beat(working=False)
            if self._deleted():  # take back what was written since
                self.run.clear()

    @property
    def _was_stopped(self) -> bool:
        now = self.latest
        arrived = self.in_force or (now is not None and (now.state == "completed" or now.cause == "rung"))
        return self.context.interruption is not None or not arrived

    def _deleted(self) -> bool:
        """Asks three times, since a disk that is being mounted again also looks empty for a moment."""
        if self.look() is not None:
            return False
        record = catalog.find(self.run.store, self._run_id)
        return (record is None or record.nonce != self.run.nonce) and self.look() is None

    @property
    def compute_seconds(self) -> float:
        return self._spent_before + self.context.elapsed_seconds

    @property
    def in_force(self) -> bool:
        return self.latest is not None and self.latest.number == self.generation.number

    @property
    def counts(self) -> bool:
        """Whether a commit would still be built on. After a pause it is, until the next generation begins."""
        now = self.latest
        return now is not None and now.generation == self.generation.generation and now.state != "completed"

    def load_checkpoint(self) -> Checkpoint | None:
        """The checkpoint to go on from. If a newer one is damaged or gone, the run's warnings say so."""
        expected = self.checkpoint
        stored = checkpoints.stored_ids(self.run)
        found = checkpoints.load_newest(self.run, self.generation, self.warn)
        self.checkpoint = found.manifest.id if found else None
        reached = found.manifest.standing.position if found else (0, 0)
        if expected and expected not in stored and checkpoints.parse_id(expected)[0] > reached:
            origin = f"checkpoint {self.checkpoint}" if found else "the beginning"
            self.warn(f"Checkpoint {expected} is missing from the store. Training goes on from {origin}.")
        return found

    def look(self) -> Transition | None:
        with self._store_lock:
            self.latest = lifecycle.current(self.run)
            return self.latest

    def stop_cause(self) -> str | None:
        """Why the work must stop now, if it must. Cheap enough to ask before every batch."""
        if self.in_force and self.compute_seconds >= self._limit_seconds:
            self.end("paused", cause="compute_limit")
        if self.in_force:
            return self.context.interruption
        return (self.latest and self.latest.cause) or "superseded"

    def end(self, state: lifecycle.State, **details: object) -> None:
        with self._store_lock:
            self.flush()
            self.latest = lifecycle.end(self.run, self.generation.generation, state, **details)

    def follow(self, step: int, standing: Callable[[], Standing], rows: Callable[[], list[Row]] = list) -> None:
        """Report this progress, and these metrics that no checkpoint holds yet, from now on."""
        self.step, self._standing, self._rows = step, standing, rows
        self.trace.trains_from(step, standing().position.batch)
        self._pace_from = (self.context.clock(), standing().position.batch)

    def log(self, level: logs.Level, message: str) -> None:
        self._collect_prints()
        self._lines.append(logs.line(level, message))

    def fail(self, text: str, message: str) -> None:
        """Log an error, of which the timeline shows the message."""
        self.log("error", text)
        self.trace.failure = message

    def warn(self, message: str) -> None:
        self.flush()
        logs.warn(self.run, message)

    def flush(self) -> None:
        with self._store_lock:
            self._collect_prints()
            if lines := list(self._lines):
                logs.write(self.run, lines)
                for _ in lines:
                    self._lines.popleft()

    def _collect_prints(self) -> None:
        for printed in self.context.settings.mask(self.context.printed()).split("\n"):
            # Of a progress bar that redraws itself, only the last state is of use.
            if shown := printed.rstrip().rpartition("\r")[2]:
                self._lines.append(logs.line("output", shown))

    def _watch(self) -> None:
        while not self._over.wait(heartbeat.INTERVAL_SECONDS):
            # Training goes on through an outage. If it lasts until the next commit, that reports it.
            with contextlib.suppress(SteptrainError):
                if self.look() is not None:
                    self._beat(working=True)
                    self.flush()

    def _beat(self, *, working: bool) -> None:
        if self.latest is None or self.latest.generation != self.generation.generation:
            return
        standing = self._standing()
        if self._pace_from and standing.batches_total and standing.position.batch > self._pace_from[1]:
            pace = (self.context.clock() - self._pace_from[0]) / (standing.position.batch - self._pace_from[1])
            self._seconds_left = round(pace * (standing.batches_total - standing.position.batch), 1)
        beat = Heartbeat(
            generation=self.generation.generation,
            at=time.time(),
            working=working,
            step=self.step,
            standing=standing,
            checkpoint=self.checkpoint,
            seconds_left=self._seconds_left,
            compute_seconds=self.compute_seconds,
            rows=self._rows()[-_MAX_LIVE_ROWS:] if working else [],
        )
        heartbeat.write(self.run, self.trace.added_to(beat))
