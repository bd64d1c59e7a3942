"""A step's part in proving resumes: check the restored checkpoint's witness, and give each new checkpoint one."""

import contextlib

from steptrain.errors import SteptrainError, UnavailableError
from steptrain.runs import catalog, exactness, logs
from steptrain.runs.exactness import Witness
from steptrain.runs.records import RunFolder
from steptrain.spec import Spec
from steptrain.spec.changes import trains_alike
from steptrain.steps.attempt import Attempt
from steptrain.training.loop import Loop
from steptrain.training.work.committer import Committer


class Witnessing:
    def __init__(self, attempt: Attempt, loop: Loop, commits: Committer, saved_spec: Spec | None) -> None:
        """`saved_spec` is the restored checkpoint's. A run that was changed on purpose is not compared."""
        self._attempt, self._loop, self._commits = attempt, loop, commits
        self._expected: Witness | None = None
        if commits.last is not None and saved_spec is not None and trains_alike(saved_spec, loop.spec):
            self._expected = exactness.read_witness(attempt.run, commits.last.manifest.id)
        if self._expected is not None:
            loop.recorder.record_next_batch()

    def after_commit(self) -> None:
        self._loop.recorder.record_next_batch()

    def after_batch(self) -> None:
        if (witness := self._loop.recorder.take()) is None:
            return
        expected, self._expected = self._expected, None
        if expected is None:
            self._commits.add_witness(witness)
        else:
            self._record(witness.batch, exactness.difference(expected, witness))

    def look_ahead(self) -> bool:
        """Train one batch past the step's last checkpoint, for its witness. False if that has spoilt the loop."""
        team = self._loop.learner.team
        if self._loop.starts_with_hook:  # which must happen only once
            return True
        self._attempt.stop_reporting()
        team.leader_needs_sync = lambda: True
        try:
            team.order("look ahead")
            self._loop.is_looking_ahead = True
            self._loop.advance()
        except Exception:  # the next step meets it again, and reports it
            self._attempt.context.spoilt |= self._loop.learner.device.type == "cuda"
            return False
        self.after_batch()
        return True

    def _record(self, batch: int, cause: str | None) -> None:
        attempt = self._attempt
        attempt.trace.resumed(exactly=cause is None)
        if cause is None:
            with contextlib.suppress(UnavailableError):  # only a mismatch is worth a retry
                self._write(batch, None)
            return
        self._write(batch, attempt.context.settings.mask(cause))

    def _write(self, batch: int, cause: str | None) -> None:
        """To the run and, for a trial, to its search. Only the first mismatch gets a warning."""
        attempt, store = self._attempt, self._attempt.run.store
        if attempt.look() is None:
            return
        folders = {attempt.run: "This run"}
        with contextlib.suppress(SteptrainError):
            trial = catalog.find(store, attempt.run_id) if attempt.transition.leg else None
            if search := trial and trial.search and catalog.find(store, trial.search):
                folders[RunFolder(store, search.nonce)] = f"Trial {attempt.run_id}"
        for folder, subject in folders.items():
            if cause is not None and exactness.read(folder).status != "broken":
                attempt.flush()
                logs.warn(folder, f"{subject} did not resume exactly at batch {batch}, and continues. {cause}")
            exactness.record(folder, batch, cause)
        attempt.exactness = exactness.read(attempt.run)
