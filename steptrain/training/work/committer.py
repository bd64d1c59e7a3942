"""Committing a step's checkpoints: one at a time and in order, while training continues."""

import contextlib
from concurrent.futures import Future, ThreadPoolExecutor

from steptrain.errors import DamagedError, UnavailableError
from steptrain.runs import checkpoints, exactness
from steptrain.runs.checkpoints import (
    Books,
    Checkpoint,
    Digest,
    Frozen,
    Kind,
    LoggedFile,
    Manifest,
    Position,
    Row,
    Standing,
)
from steptrain.runs.exactness import Witness
from steptrain.runs.records import timestamp
from steptrain.steps.attempt import Attempt
from steptrain.training.frozen import ChangeDetector, FrozenTensors
from steptrain.training.loop import Loop
from steptrain.training.speed import spinning
from steptrain.training.state import Capture
from steptrain.uploads import frozen


class Committer:
    """Training waits only while its state is copied. A write that fails is raised by the next call here."""

    def __init__(self, attempt: Attempt, loop: Loop, last: Checkpoint | None) -> None:
        self._attempt, self._context, self._loop = attempt, attempt.context, loop
        self.last = last
        """It is light: without the bytes of large payloads."""
        self._detector = loop.detector = loop.detector or ChangeDetector(loop.learner, last.manifest if last else None)
        self._has_stored_frozen = False
        self.position = last.manifest.standing.position if last else loop.cursor.position
        """The position of the newest checkpoint, written or not."""
        self.began_at = self._context.clock()
        self.seconds = 0.0
        """How long the last commit took in all."""
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._rows_in_writing: list[Row] = []

    @property
    def books(self) -> Books:
        return self.last.manifest.books if self.last else Books()

    def recent_rows(self) -> list[Row]:
        """The rows that no checkpoint holds yet. Those of the last checkpoint may be among them."""
        return [*(self._rows_in_writing if self._writing else []), *self._loop.metrics.rows]

    def at(self, position: Position) -> Checkpoint | None:
        """The last checkpoint that was written, if it holds this position."""
        return self.last if self.last and self.last.manifest.standing.position == position else None

    def busy(self) -> bool:
        if self._writing is not None and self._writing.done():
            self.wait()
        return self._writing is not None

    def wait(self) -> None:
        if self._writing is not None:
            self._writing.result()  # a failure stays, since no later checkpoint would have its metrics
            self._writing = None

    def close(self) -> None:
        self._writer.shutdown()

    def begin(self, kind: Kind, *, cause: str | None = None, note: str | None = None, ends_step: bool = False) -> None:
        self.wait()
        self.began_at, loop = self._context.clock(), self._loop
        # The writer takes it out, or the pool would keep the copy until after `wait` has returned.
        captures, is_last = [loop.capture()], loop.finished
        standing, rows, self.position = loop.metrics.standing(), loop.metrics.rows, loop.cursor.position
        loop.metrics.rows, self._rows_in_writing = [], rows
        logbook = loop.learner.context.logbook
        files, logbook.files = logbook.files, []
        self._context.tick()

        def write() -> None:
            capture = captures.pop()
            with self._context.while_committing(), spinning.taking_a_core():
                self._attempt.look()
                if self._attempt.counts:
                    books = self._books_after(rows, files, standing, ends_step)
                    ending = self._store_frozen(capture.frozen, ends_step, is_last) if capture.frozen else None
                    self._write(capture, ending, standing, books, kind, cause, note)
            self.seconds = self._context.clock() - self.began_at

        self._writing = self._writer.submit(write)

    def add_witness(self, witness: Witness) -> None:
        """Store it for the checkpoint that was begun last, once that is written."""
        commit, position = self._writing, self.position

        def write() -> None:
            if commit is not None:
                commit.result()
            if checkpoint := self.at(position):
                with contextlib.suppress(UnavailableError):  # a resume from it is then unchecked
                    exactness.write_witness(self._attempt.run, checkpoint.manifest.id, witness)

        self._writing = self._writer.submit(write)

    def _books_after(
        self, rows: list[Row], files: list[tuple[LoggedFile, bytes]], standing: Standing, ends_step: bool
    ) -> Books:
        run, books = self._attempt.run, self.books
        steps, start = books.steps, books.step_start
        if ends_step:
            end = (standing.epoch, standing.position.batch)
            steps, start = steps.extended(run, [{"epochs": end[0] - start[0], "batches": end[1] - start[1]}]), end
        for file, data in files:
            run.store.write(checkpoints.file_key(run, file.sha256), data)
            self._context.tick()
        metrics, logged = (
            books.metrics.extended(run, rows),
            books.files.extended(run, [file.model_dump() for file, _ in files]),
        )
        return Books(
            metrics=metrics, steps=steps, files=logged, step_start=start, compute_seconds=self._attempt.compute_seconds
        )

    def _store_frozen(self, tensors: FrozenTensors, ends_step: bool, is_last: bool) -> Frozen:
        """Store them if they are new. A step's last checkpoint lists the old ones, and a run's last reads them."""
        store, tick = self._attempt.run.store, self._context.tick
        ending = tensors.store(store, tick)
        self._has_stored_frozen |= ending != self._detector.stored
        if self._has_stored_frozen or not ends_step:
            return ending
        if lost := frozen.damaged(store, ending, tick) if is_last else frozen.absent(store, ending):
            try:
                tensors.store_again(store, ending, lost, tick)
            except DamagedError as error:  # they have changed since, so the retry restores an earlier checkpoint
                raise UnavailableError(error.message) from None
            self._attempt.warn(frozen.written_again(lost))
        return ending

    def _write(
        self,
        capture: Capture,
        ending: Frozen | None,
        standing: Standing,
        books: Books,
        kind: Kind,
        cause: str | None,
        note: str | None,
    ) -> None:
        attempt, weights_sha256 = self._attempt, capture.weights_sha256(self._attempt.run.store)
        model, optimizer = capture.to_bytes()
        manifest = Manifest(
            id=checkpoints.new_id(attempt.transition.generation, standing.position),
            created_at=timestamp(),
            kind=kind,
            cause=cause,
            note=note,
            standing=standing,
            books=books,
            model=Digest.of(model),
            optimizer=Digest.of(optimizer),
            frozen=ending,
            changing=sorted(self._detector.changing),
            weights_sha256=weights_sha256,
            conditions=self._loop.learner.context.conditions,
        )
        self._context.tick()
        checkpoint = Checkpoint(manifest, model, optimizer)
        checkpoints.commit(attempt.run, checkpoint)
        self._detector.stored, self.last = ending, checkpoint.light()
        attempt.committed(manifest)
        attempt.log("info", f"Checkpoint {manifest.id} ({kind}{f': {cause}' if cause else ''}).")
        self._context.tick()
