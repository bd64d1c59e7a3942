"""A run's step: go on from the newest checkpoint until the first limit, committing on the way."""

import contextlib
import math
from typing import Any

from steptrain.runs import checkpoints, rungs
from steptrain.runs.checkpoints import Kind
from steptrain.runs.lifecycle import Leg
from steptrain.steps.attempt import Attempt
from steptrain.steps.payloads import MAX_INLINE_BYTES, StepProgress, Target, TrainResult, describe_states
from steptrain.training import conditions, state
from steptrain.training.failures import blaming
from steptrain.training.loop import finite_or_none
from steptrain.training.team import Team
from steptrain.training.work.committer import Committer


class Step:
    def __init__(self, attempt: Attempt, team: Team, open_recipe: state.OpenRecipe) -> None:
        self._attempt, self._job, self._spec = attempt, attempt.job, attempt.spec
        self._team, self._leg = team, attempt.generation.leg
        last = attempt.load_checkpoint()
        team.order(
            "train",
            spec=conditions.for_followers(self._spec, last.manifest.conditions if last else None),
            nonce=attempt.run.nonce,
            checkpoint=last and last.manifest.id,
            rung=self._leg and self._leg.length,
        )
        self._job.tick()
        model = state.SavedModel.decode(last.model) if last else None
        self._loop, self._conditions = state.restore_loop(
            open_recipe, self._spec, model, last.optimizer if last else None
        )
        self._commits = Committer(attempt, self._loop, self._conditions, last)
        if self._leg is not None:
            self._loop.rung = self._leg.length
            if last is None:
                self._loop.learner.check_reported(self._leg.metric, "search.metric")

    def run(self, target: Target) -> TrainResult:
        if not self._reached(target):
            self._announce()
            with contextlib.closing(self._loop), contextlib.closing(self._commits):
                self._train(target)
                self._commits.wait()
        if self._leg is not None and not self._leg.final and self._arrived:
            self._report(self._leg)
        return self._result()

    @property
    def _arrived(self) -> bool:
        """At the run's end or, in a trial, at its rung."""
        rung = self._loop.rung
        return self._loop.finished or (rung is not None and self._loop.has_reached(rung))

    def _report(self, leg: Leg) -> None:
        """Tell the search how the trial stands, and wait for its decision."""
        attempt, last = self._attempt, self._commits.last
        if last is None or last.manifest.standing.position != self._loop.cursor.position:
            return  # the commit was dropped, since this generation is over
        means = finite_or_none(self._loop.cursor.validation.means())
        name = self._spec.reported_name(leg.metric, means)
        report = rungs.Report(
            metric=None if name is None else means[name], validation=means, batches=self._loop.cursor.batch
        )
        rungs.write(attempt.run, leg.rung, report)
        attempt.end("paused", cause="rung")

    def _train(self, target: Target) -> None:
        loop, job, cursor, commits = self._loop, self._job, self._loop.cursor, self._commits
        start = cursor.position
        deadline = job.clock() + (self._spec.step.seconds or math.inf)
        self._team.leader_wants_a_word = lambda: self._has_news(target, deadline)
        while not self._reached(target):
            if self._team.convened:  # which one worker always is
                moved, writing = cursor.position != start, commits.busy()
                if cause := self._attempt.stop_cause():
                    if moved:  # a signal is followed by a retry of this same step; a pause ends it
                        self._commit("breakpoint", cause=cause, ends_step=not self._attempt.in_force)
                    return
                if moved and self._is_late(deadline, writing):
                    break
                if kind := self._checkpoint_due(writing):
                    self._commit(kind)
                self._team.order("advance")
            epoch = cursor.epoch
            with blaming(cursor.next_place, self._breakpoint_on_exception):
                loop.advance()
            job.tick()
            if cursor.epoch != epoch:
                self._log_epoch()
        self._commit("step", ends_step=True)
        for warning in loop.loose_state.warnings():
            self._attempt.warn(warning)

    def _commit(self, kind: Kind, **details: Any) -> None:
        warnings = self._loop.learner.materials.warnings
        known = len(warnings)
        self._team.order("gather")
        self._loop.gather()
        self._commits.begin(kind, **details)
        for warning in warnings[known:]:
            self._attempt.warn(warning)

    def _has_news(self, target: Target, deadline: float) -> bool:
        """Whether there may be more to do after the present batch than to begin the next. Asked as it ends."""
        batch, period = self._loop.cursor.batch + 1, self._spec.checkpoint.every_batches
        if batch == target.batch or (period and batch % period == 0):
            return True
        try:
            writing = self._commits.busy()
            return bool(self._attempt.stop_cause()) or self._is_late(deadline, writing) or self._is_time(writing)
        except Exception:  # it comes again between the batches, where it is not taken for the recipe's
            return True

    def _is_late(self, deadline: float, writing: bool) -> bool:
        """The last commit may have to wait for one that is being written."""
        return self._job.clock() >= deadline or self._job.seconds_left <= (2 + writing) * self._commits.seconds

    def _is_time(self, writing: bool) -> bool:
        period = self._spec.checkpoint.every_seconds
        return bool(period and self._job.clock() - self._commits.began_at >= period and not writing)

    def _reached(self, target: Target) -> bool:
        cursor = self._loop.cursor
        at_batch = target.batch is not None and cursor.batch >= target.batch and not cursor.validating
        return self._arrived or cursor.epoch >= target.epoch or at_batch

    def _checkpoint_due(self, writing: bool) -> Kind | None:
        cursor, policy = self._loop.cursor, self._spec.checkpoint
        if cursor.position == self._commits.position:
            return None
        if any(at == cursor.position for *_, at in cursor.watch.best[: policy.keep_best]):
            return "best"
        by_batches = policy.every_batches and cursor.batch % policy.every_batches == 0 and not cursor.validating
        return "periodic" if by_batches or self._is_time(writing) else None

    def _breakpoint_on_exception(self) -> str:
        """Commit the last whole batch if it can be had, and say what was done."""
        commits, batch = self._commits, self._loop.cursor.batch
        note = self._loop.learner.undo.restore()
        try:
            if note is not None and batch > 0:
                commits.begin("breakpoint", cause="exception", note=note)
            commits.wait()
        except Exception as error:  # the exception that led here matters more
            return f"A breakpoint checkpoint could not be written ({error}): {self._kept()}."
        if note is None:
            return f"The failed batch may have changed the weights, so nothing was saved: {self._kept()}."
        return f"{note} A breakpoint checkpoint holds batch {batch}." if batch else "No batch had been trained."

    def _kept(self) -> str:
        last = self._commits.last
        return f"checkpoint {last.manifest.id} is kept" if last else "there is no checkpoint yet"

    def _announce(self) -> None:
        attempt, last = self._attempt, self._commits.last
        if last and (change := conditions.describe_change(last.manifest.conditions, self._conditions)):
            attempt.warn(change)
        learner = self._loop.learner
        if self._spec.checkpoint.inline_limit_bytes > MAX_INLINE_BYTES:
            attempt.warn(f"checkpoint.inline_limit_bytes acts as {MAX_INLINE_BYTES:,}, the most that fits a message.")
        for warning in learner.materials.warnings:
            attempt.warn(warning)
        if learner.new_head is not None:
            attempt.log("info", f"The weights are loaded, but for a new head: {learner.new_head}.")
        attempt.follow(len(self._commits.books.steps) + 1, self._loop.standing, self._commits.recent_rows)
        attempt.trace.runs_under(self._conditions)
        origin = f"checkpoint {last.manifest.id}" if last else "the beginning"
        device, threads = self._conditions["device"], self._conditions["threads"]
        workers = f"workers: {self._team.size}, " if self._team.size > 1 else ""
        attempt.log("info", f"Step {attempt.step} starts from {origin}, on {device} ({workers}threads: {threads}).")

    def _log_epoch(self) -> None:
        row = self._loop.rows[-1]
        scores = {"loss": row["loss"]} | {f"validation {k}": v for k, v in (row["validation"] or {}).items()}
        shown = ", ".join(f"{name} {math.nan if value is None else value:.4f}" for name, value in scores.items())
        total = "" if self._spec.batches else f" of {self._spec.epochs}"
        self._attempt.log("info", f"Epoch {row['epoch']}{total}: {shown}.")

    def _result(self) -> TrainResult:
        if (last := self._commits.last) is None:
            return TrainResult(status="continue")
        manifest, standing = last.manifest, self._loop.standing()
        model_key, optimizer_key = (
            checkpoints.payload_key(self._attempt.run, manifest.id, part) for part in checkpoints.PARTS
        )
        model, optimizer = describe_states(
            [(last.model, manifest.model, model_key), (last.optimizer, manifest.optimizer, optimizer_key)], self._spec
        )
        return TrainResult(
            status="done" if self._arrived else "continue",
            model_state=model,
            optimizer_state=optimizer,
            final_loss=standing.final_loss,
            weights_sha256=manifest.weights_sha256,
            progress=StepProgress.of(standing),
        )
