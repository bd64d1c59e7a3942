"""One attempt at a step: its context, its heartbeat, log and timeline event, and watching for a pause or a cancel."""

import contextlib
import math
import platform
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

import steptrain
from steptrain.errors import SteptrainError, UnavailableError
from steptrain.runs import catalog, checkpoints, exactness, heartbeat, lifecycle, logs
from steptrain.runs.checkpoints import Books, Checkpoint, Manifest, Read, Row, Standing
from steptrain.runs.heartbeat import Committed, Heartbeat
from steptrain.runs.lifecycle import Transition
from steptrain.runs.logs import AttemptKind, Event
from steptrain.runs.records import RunFolder, timestamp, together
from steptrain.settings import Settings
from steptrain.steps import limits
from steptrain.steps.handover import Chores, Handover
from steptrain.steps.output import Output, shown_lines
from steptrain.steps.payloads import RunRef

# The share of functionTimeout that is kept for the last batch, the commit and the reply.
_TIMEOUT_RESERVE = 0.2

_MAX_LIVE_ROWS = 200

# Each call to the store is billed. So the heartbeat waits for every second look, and a busy log for every fourth.
_BEAT_SECONDS = 1.5 * heartbeat.INTERVAL_SECONDS
_FLUSH_SECONDS = 3.5 * heartbeat.INTERVAL_SECONDS
_SWEEP_SECONDS = 600
# How long a step can last where functionTimeout sets no bound.
_LONGEST_STEP_SECONDS = 24 * 3600


@dataclass
class StepContext:
    settings: Settings
    clock: Callable[[], float] = time.monotonic
    waited_seconds: float = 0.0
    """How long the activity had been running when the work began."""
    project: str | None = None
    """The users' code that this process is meant for."""
    output: Output = field(default_factory=Output)
    """What that code prints."""
    interruption: str | None = None
    """Set from a signal handler or another thread: why the process must stop at the next batch boundary."""
    spoilt: bool = False
    """The process has lost the other workers, and cannot be reused."""
    missing_kernel: str | None = None
    """Set when the work is repeated because torch has no deterministic kernel for an operation: says which."""
    ticks: int = 0
    committing: bool = False
    set_up: tuple[str, float] | None = None
    """What is being built just now, and the seconds that it may take in place of limits.stall_seconds."""
    handover: Handover | None = None
    """From this process's last attempt, and later from this one."""
    started: float = field(init=False)

    def __post_init__(self) -> None:
        self.started = self.clock()

    def open_run(self, ref: RunRef) -> tuple[RunFolder, Transition | None]:
        """The run and its newest transition. After a handover that may be out of date, until an attempt is entered."""
        run, last, self.handover = RunFolder(self.settings.store, ref.nonce), self.handover, None
        if last is not None and (last.run, last.transition.generation) == (run, ref.generation):
            self.handover = last.confirmed()
        return (self.handover.run, self.handover.transition) if self.handover else (run, lifecycle.current(run))

    def tick(self) -> None:
        """Report progress. Without a tick for limits.stall_seconds, the process is killed."""
        self.ticks += 1

    @contextlib.contextmanager
    def setting_up(self, seconds: float, what: str) -> Iterator[None]:
        self.set_up = what, seconds
        self.tick()
        try:
            yield
        finally:
            self.set_up = None
            self.tick()

    @contextlib.contextmanager
    def while_committing(self) -> Iterator[None]:
        """A large checkpoint may take longer than a pause's grace, and the process is not killed for that."""
        self.committing = True
        try:
            yield
        finally:
            self.committing = False

    @property
    def elapsed_seconds(self) -> float:
        return self.clock() - self.started

    @property
    def seconds_left(self) -> float:
        """The time left until the work must stop, to end safely within functionTimeout."""
        timeout = self.settings.function_timeout_seconds or math.inf
        return timeout * (1 - _TIMEOUT_RESERVE) - self.waited_seconds - self.elapsed_seconds


def clear_if_deleted(run: RunFolder, run_id: str) -> None:
    """Remove what was written after a delete. Check three times: a disk that is being remounted looks empty too."""
    if lifecycle.current(run) is None and not catalog.owns_id(run, run_id) and lifecycle.current(run) is None:
        run.clear()


class Trace:
    """An attempt's timeline event. The heartbeat carries it, so that the next attempt can record one that died."""

    def __init__(self, kind: AttemptKind, earlier: Heartbeat | None) -> None:
        # First, so that it is dated before the attempt.
        self.redelivery = logs.new_event("retry", "The host delivered the step again.")
        self._event = logs.new_event(kind)
        self.id = self._event.id
        self.lost_before = earlier.attempt.lost(earlier.at) if earlier and earlier.working and earlier.attempt else None
        self._furthest, self._repeated = (earlier.furthest_batch, earlier.repeated_batches) if earlier else (0, 0)
        self._environment = earlier.environment if earlier else {}
        self.breakpoint: str | None = None
        self.failure: str | None = None

    def trains_from(self, step: int, batch: int) -> None:
        self._event = self._event.model_copy(update={"step": step, "from_batch": batch})

    def resumed(self, *, exactly: bool) -> None:
        self._event = self._event.model_copy(update={"exactness": "verified" if exactly else "broken"})

    def runs_under(self, conditions: Mapping[str, str | int]) -> None:
        software = {"python": platform.python_version(), "steptrain": steptrain.__version__}
        self._environment = {**conditions, **software, "system": f"{platform.system()} {platform.machine()}"}

    def heartbeat_fields(self, standing: Standing) -> dict[str, Any]:
        event = self._at(standing)
        return {
            "attempt": event,
            "furthest_batch": max(self._furthest, event.to_batch or 0),
            "repeated_batches": self._repeated + event.repeated_batches,
            "environment": self._environment,
        }

    def ended(self, standing: Standing, *, stopped: bool) -> Event | None:
        """Return the final event, or None for a step that found nothing to train."""
        event, failure = self._at(standing), self.failure and logs.brief(self.failure)
        if event.kind == "step" and event.from_batch is None and failure is None:
            return None
        outcome = "failed" if failure is not None else "stopped" if stopped else "finished"
        return event.model_copy(update={"until": timestamp(), "outcome": outcome, "message": failure})

    def _at(self, standing: Standing) -> Event:
        event = self._event.model_copy(update={"outcome": "running", "breakpoint": self.breakpoint})
        if event.from_batch is None:
            return event
        batch = standing.position.batch
        repeated = max(0, min(batch, self._furthest) - event.from_batch)
        return event.model_copy(update={"to_batch": batch, "repeated_batches": repeated})


class Attempt:
    def __init__(
        self, context: StepContext, run_id: str, run: RunFolder, transition: Transition, kind: AttemptKind = "step"
    ) -> None:
        self.context, self.run, self.transition, self.spec = context, run, transition, transition.spec
        self.run_id = run_id
        self.keep_best = self.spec.checkpoint.keep_best
        """An adapter may raise it."""
        self.current: Transition | None = transition
        """The newest transition seen, while `transition` is the one that began this attempt. None after a delete."""
        handover, context.handover = context.handover, None
        earlier = handover.last_beat if handover else heartbeat.read(run)
        self.newest = newest = handover.newest if handover else checkpoints.newest_manifest(run, transition)
        """The manifest that the attempt builds on: the newest when it began, and then its own last."""
        self.exactness = handover.exactness if handover else exactness.read(run)
        self._chores = handover.chores if handover else Chores()
        self._stored_ids = handover.stored_ids if handover else None
        """The run's checkpoints, while no other attempt is known to be at work."""
        self._must_prune = False
        standing, books = (newest.standing, newest.books) if newest else (Standing(), Books())
        self.step = len(books.steps)
        self.checkpoint = earlier.checkpoint if earlier else None
        """The newest checkpoint that any attempt is known to have committed."""
        self._standing: Callable[[], Standing] = lambda: standing
        self._rows: Callable[[], list[Row]] = list
        self.trace, self._earlier_beat = Trace(kind, earlier), earlier
        self._follows_on = earlier is not None and earlier.generation == transition.generation
        # A short step ends before it has a pace of its own.
        self._seconds_left = earlier.seconds_left if earlier and self._follows_on and not earlier.working else None
        self._pace_from: tuple[float, int] | None = None
        self._spent_before = limits.spent_seconds(newest, earlier)
        self._limit_seconds = limits.limit_seconds(self.spec, context.settings)
        if transition.leg is not None and transition.leg.compute_seconds is not None:
            self._limit_seconds = transition.leg.compute_seconds
        self._in_force_seconds = 0.0
        """How long the attempt had lasted when it last saw that it was in force."""
        self._late = False
        """It was frozen or overtaken while the run ended, so its time since then is not the run's."""
        self._lines: deque[logs.Line] = deque()
        self._lines_lock = threading.Lock()
        self._muted = False
        self.held_back: list[str] = []
        """The lines that were printed after `stop_reporting`."""
        self._looked_at = self._beat_at = self._flushed_at = -math.inf
        self._store_lock = threading.RLock()
        self._over = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="heartbeat", daemon=True)

    def __enter__(self) -> Self:
        # Write the heartbeat first: whoever pauses the run and sees none knows that this step will see the pause.
        self._beat(working=True)
        current = self.look()
        if current is not None and current.generation != self.transition.generation:
            self._withdraw_beat()
        if current is not None and self.trace.lost_before is not None:
            with contextlib.suppress(SteptrainError):
                # A host that dies with its step delivers it again, and the orchestrator sees no failure to note.
                unnoted = self._follows_on and not logs.retried_since(self.run, self.trace.lost_before)
                logs.write_event(self.run, self.trace.lost_before)
                if unnoted:
                    logs.write_event(self.run, self.trace.redelivery)
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._watcher.join()
        with contextlib.suppress(SteptrainError):
            # A resume waits for a step with a live heartbeat, so no other generation has begun since a recent look.
            is_sure = self.in_force and self.context.clock() - self._looked_at < heartbeat.INTERVAL_SECONDS
            last_beat = None
            if (current := self.current if is_sure else self.look()) is not None:
                arrived = self.in_force or current.state == "completed" or current.cause == "rung"
                stopped = self.context.interruption is not None or not arrived
                together(self.flush, lambda: self._record_end(stopped))
                last_beat = self._beat(working=False)
            if (current := self.look()) is None:
                clear_if_deleted(self.run, self.run_id)
            elif self.in_force and last_beat is not None and self.newest is not None:
                known = self.newest, self.exactness, self._chores
                self.context.handover = Handover(self.run, current, last_beat, *known)

    @property
    def compute_seconds(self) -> float:
        return self._spent_before + (self._in_force_seconds if self._late else self.context.elapsed_seconds)

    @property
    def in_force(self) -> bool:
        return self.current is not None and self.current.number == self.transition.number

    @property
    def counts(self) -> bool:
        """Whether a commit would still be built on. After a pause it is, until the next generation begins."""
        current = self.current
        return current is not None and current.generation == self.transition.generation and current.state != "completed"

    def load_checkpoint(self, read: Callable[[Checkpoint], Read]) -> tuple[Checkpoint, Read] | None:
        """Load the checkpoint to continue from. If a newer one is damaged or gone, the run's warnings say so."""
        expected, self._stored_ids = self.checkpoint, None
        stored = checkpoints.stored_ids(self.run)
        found = checkpoints.load_newest(self.run, self.transition, self.warn, read)
        self.newest = newest = found[0].manifest if found else None
        self.checkpoint, reached = (newest.id, newest.standing.position) if newest else (None, (0, 0))
        if expected and expected not in stored and checkpoints.parse_id(expected)[0] > reached:
            origin = f"checkpoint {self.checkpoint}" if found else "the beginning"
            self.warn(f"Checkpoint {expected} is missing from the store. Training goes on from {origin}.")
        return found

    def committed(self, manifest: Manifest) -> None:
        """Note a commit. The next look that finds the attempt in force prunes the checkpoints before it."""
        with self._store_lock:
            self.newest, self.checkpoint, self.trace.breakpoint = manifest, manifest.id, manifest.cause
            self._must_prune = True
            if self._stored_ids is not None:
                self._stored_ids = checkpoints.newest_first([*self._stored_ids, manifest.id])

    def look(self) -> Transition | None:
        with self._store_lock:
            now, seconds, current = self.context.clock(), self.context.elapsed_seconds, lifecycle.current(self.run)
            if current is not None and current.number == self.transition.number:
                self._in_force_seconds = seconds
            elif current is not None and self.in_force:
                self._late = self._is_late_for(current)
            self.current, self._looked_at = current, now
            if self._must_prune and self.in_force:
                self._prune()
            return current

    def check_in(self) -> None:
        """Look for a pause, and write the heartbeat and the log if they are due. A thread calls this regularly."""
        self._collect_prints()
        now, seconds = self.context.clock(), self.context.elapsed_seconds
        beats = now - self._beat_at >= _BEAT_SECONDS
        flushes = bool(self._lines) and now - self._flushed_at >= _FLUSH_SECONDS
        if not (beats or flushes) and self.in_force and not lifecycle.has_successor(self.run, self.transition):
            self._in_force_seconds = seconds
        elif self.look() is not None:
            if beats:
                self._beat(working=True)
                self._beat_at = now
            if flushes:
                self.flush()
                self._flushed_at = now

    def stop_cause(self) -> str | None:
        """Return why the work must stop now, or None. Cheap enough to ask before every batch."""
        if self.in_force and self.compute_seconds >= self._limit_seconds:
            self.end("paused", cause="compute_limit")
        if self.in_force:
            return self.context.interruption
        return (self.current and self.current.cause) or "superseded"

    def end(self, state: lifecycle.State, **details: object) -> None:
        with self._store_lock:
            self.flush()
            self.look()  # another attempt may have ended the run already
            self.current = lifecycle.end(self.run, self.transition.generation, state, **details)

    def follow(
        self, step: int, from_batch: int, standing: Callable[[], Standing], rows: Callable[[], list[Row]]
    ) -> None:
        """Report this progress, and these metrics that no checkpoint holds yet, from now on."""
        self.step, self._standing, self._rows = step, standing, rows
        self.trace.trains_from(step, from_batch)
        self._pace_from = (self.context.clock(), standing().position.batch)

    def log(self, level: logs.Level, message: str) -> None:
        self._collect_prints()
        self._lines.append(logs.line(level, message))

    def log_output(self, lines: list[str]) -> None:
        self._lines.extend(logs.line("output", line) for line in lines)

    def first_mentions(self, subjects: list[str]) -> list[str]:
        """Those that no attempt has asked about yet, for what the log is to say only once."""
        new = logs.first_mentions(self.run, [subject for subject in subjects if subject not in self._chores.mentioned])
        self._chores.mentioned.update(subjects)
        return new

    def stop_reporting(self) -> None:
        """What the code does from now on is neither logged nor counted."""
        with self._store_lock:
            for _ in range(2):  # the second call gives a line that has not been ended
                self._collect_prints()
            standing, rows = self._standing(), self._rows()
            self._standing, self._rows, self._muted = lambda: standing, lambda: rows, True

    def fail(self, text: str, message: str) -> None:
        """Log `text` as an error, and show `message` on the timeline."""
        self.log("error", text)
        self.trace.failure = message

    def warn(self, message: str) -> None:
        if message not in self._chores.warned:
            self.flush()
            logs.warn(self.run, message)
            self._chores.warned.add(message)

    def flush(self) -> None:
        with self._store_lock:
            self._collect_prints()
            for lines in logs.batches(list(self._lines)):
                logs.write(self.run, lines)
                for _ in lines:
                    self._lines.popleft()
            with self._lines_lock:
                if not self._lines:
                    self.context.output.mark_logged()

    def _prune(self) -> None:
        assert self.newest is not None
        self._must_prune, now, swept_at = False, self.context.clock(), self._chores.swept_at
        with contextlib.suppress(UnavailableError):  # the next commit tries again
            stored = self._stored_ids or checkpoints.stored_ids(self.run)
            left = checkpoints.prune(self.run, self.transition, self.newest, stored, self.keep_best)
            self._stored_ids = self._stored_ids and left
            if self.newest.kind == "step" and (swept_at is None or now - swept_at >= _SWEEP_SECONDS):
                longest = self.context.settings.function_timeout_seconds or _LONGEST_STEP_SECONDS
                checkpoints.sweep(self.run, time.time() - longest)
                self._chores.swept_at = now

    def _record_end(self, stopped: bool) -> None:
        if event := self.trace.ended(self._standing(), stopped=stopped):
            with contextlib.suppress(SteptrainError):
                logs.write_event(self.run, event)

    def _is_late_for(self, end: Transition) -> bool:
        """Asked when the attempt first sees an end that it did not bring about."""
        if (
            end.state == "completed"
            or time.time() - datetime.fromisoformat(end.at).timestamp() > heartbeat.GRACE_SECONDS
        ):
            return True
        beat = heartbeat.read(self.run)
        return beat is not None and beat.attempt is not None and beat.attempt.id != self.trace.id

    def _collect_prints(self) -> None:
        with self._lines_lock:
            printed = self.context.settings.mask(self.context.output.drain())
            (self.held_back.extend if self._muted else self.log_output)(shown_lines(printed))

    def _watch(self) -> None:
        while not self._over.wait(heartbeat.INTERVAL_SECONDS):
            # Training goes on through an outage. If it lasts until the next commit, that reports it.
            with contextlib.suppress(SteptrainError):
                self.check_in()

    def _withdraw_beat(self) -> None:
        """A call of an old generation does no work, and must not look like an attempt that died."""
        beat = heartbeat.read(self.run)
        if self._earlier_beat and beat and beat.attempt and beat.attempt.id == self.trace.id:
            heartbeat.write(self.run, self._earlier_beat)

    def _beat(self, *, working: bool) -> Heartbeat | None:
        if self._late or self.current is None or self.current.generation != self.transition.generation:
            return None
        standing = self._standing()
        if self._pace_from and standing.batches_total and standing.position.batch > self._pace_from[1]:
            pace = (self.context.clock() - self._pace_from[0]) / (standing.position.batch - self._pace_from[1])
            self._seconds_left = round(pace * (standing.batches_total - standing.position.batch), 1)
        beat = Heartbeat(
            generation=self.transition.generation,
            working=working,
            step=self.step,
            standing=standing,
            checkpoint=self.checkpoint,
            seconds_left=self._seconds_left,
            compute_seconds=self.compute_seconds,
            rows=self._rows()[-_MAX_LIVE_ROWS:] if working else [],
            committed=Committed.of(self.newest, self.exactness) if self.in_force else None,
            **self.trace.heartbeat_fields(standing),
        )
        heartbeat.write(self.run, beat)
        return beat
