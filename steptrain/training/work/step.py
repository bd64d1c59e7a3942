"""A run's step: continue from the newest checkpoint until the first limit, committing on the way."""

import contextlib
import math

from steptrain.runs import checkpoints, lifecycle
from steptrain.runs.checkpoints import Checkpoint, Kind, Standing
from steptrain.runs.lifecycle import Leg
from steptrain.spec import Spec
from steptrain.steps.attempt import Attempt
from steptrain.steps.payloads import MAX_INLINE_BYTES, StepProgress, Target, TrainResult, describe_states
from steptrain.training import conditions
from steptrain.training.loop import Driver, Loop
from steptrain.training.metrics import finite_or_none
from steptrain.training.work import restoring
from steptrain.training.work.committer import Committer
from steptrain.training.work.warm import LastStep, Warm
from steptrain.training.work.witnessing import Witnessing


class Step(Driver):
    def __init__(self, warm: Warm, attempt: Attempt, target: Target) -> None:
        self._warm, self._context, self._team = warm, warm.runtime.step, warm.runtime.team
        self._attempt, self._target = attempt, target
        self._spec, self._leg = attempt.spec, attempt.transition.leg
        self._rung = self._leg.length if self._leg else None
        """In a search's trial: the length at which it stops and reports."""
        self._last_step = self._live_last_step()
        """Set if the step goes on with that one's objects, and restores nothing."""
        self._loop, last, restored_spec = self._take_live(self._last_step) if self._last_step else self._restore()
        self._loop.extra_validation_batch, attempt.keep_best = self._rung, self._loop.spec.checkpoint.keep_best
        self._commits = Committer(attempt, self._loop, last)
        self._witnessing = Witnessing(attempt, self._loop, self._commits, restored_spec)
        if features := self._loop.learner.features:
            features.share_through(attempt.run)
        if self._leg is not None and last is None:
            self._loop.learner.check_reported(self._leg.metric, "search.metric")
        self._start, self._epoch = self._commits.position, last.manifest.standing.epoch if last else 0
        self._deadline = self._context.clock() + (self._spec.step.seconds or math.inf)
        self._stop_cause: str | None = None

    def run(self) -> TrainResult:
        with contextlib.closing(self._loop), contextlib.closing(self._commits):
            if self._last_step is not None or not self._reached_target():
                self._announce()
                self._train()
            return self._finish()

    def _finish(self) -> TrainResult:
        """Train a batch ahead for the last checkpoint's witness, and keep the live objects for what follows.

        A warm step with more to come does so while that checkpoint is written. Any other waits, so if the batch kills
        the process, the retry, which is never warm, still commits all that came before it.
        """
        commits, attempt = self._commits, self._attempt
        standing, is_done = self._loop.metrics.standing(), self._done
        if self._last_step is None or self._stop_cause is not None or is_done:
            commits.wait()
        if self._leg is not None and not self._leg.final and is_done:
            self._report_to_search(self._leg)
        needs_witness = self._has_moved and (commits.busy() or commits.at(standing.position) is not None)
        is_intact = self._loop.finished or (needs_witness and self._witnessing.look_ahead())
        commits.wait()
        result = self._result(standing, is_done)
        if is_intact and (last := commits.at(standing.position)):
            place = attempt.run.nonce, attempt.transition.generation
            self._warm.keep(self._loop, LastStep(*place, last, result, attempt.held_back))
        return result

    def _live_last_step(self) -> LastStep | None:
        """None for a duplicate too, since the live objects are past its target."""
        found, target = self._warm.last_step, self._target
        if found is None or not found.leads_to(self._attempt) or found.result.status == "done":
            return None
        standing = found.checkpoint.manifest.standing
        at_batch = target.batch is not None and standing.position.batch >= target.batch
        return None if at_batch or standing.epoch >= target.epoch else found

    def _take_live(self, last_step: LastStep) -> tuple[Loop, Checkpoint | None, Spec | None]:
        self._team.order("go on")
        self._attempt.checkpoint = last_step.checkpoint.manifest.id
        return self._warm.take(), last_step.checkpoint, None

    def _restore(self) -> tuple[Loop, Checkpoint | None, Spec | None]:
        self._warm.start_clean()
        found = self._attempt.load_checkpoint(lambda each: restoring.read(self._warm.runtime, self._attempt, each))
        last, (model, training) = found or (None, (None, None))
        self._team.order(
            "train",
            spec=conditions.for_followers(self._spec, last.manifest.conditions if last else None),
            nonce=self._attempt.run.nonce,
            checkpoint=last and last.manifest.id,
            extra_validation_batch=self._rung,
        )
        self._context.tick()
        return Loop(self._warm.runtime, self._spec, model, training), last, model.spec if model else None

    def should_stop(self) -> bool:
        if self._reached_target():
            return True
        if not self._team.awaiting_order:  # several workers act only after a vote to sync
            return False
        writing = self._commits.busy()
        self._stop_cause = self._attempt.stop_cause()
        return self._stop_cause is not None or (self._has_worked and self._is_late(writing))

    def commit_if_due(self) -> None:
        if not self._team.awaiting_order:
            return
        if self._loop.cursor.position != self._commits.position:
            if kind := self._loop.checkpoint_due():
                self._commit(kind)
            elif self._period_is_over(self._commits.busy()):
                self._commit("periodic")
        self._team.order("advance")

    def commit_after_failure(self) -> str:
        """Commit the last whole batch, if the failed one can be undone."""
        commits, batch, learner = self._commits, self._loop.cursor.batch, self._loop.learner
        note = learner.undo.restore()
        try:
            has_unshared_logs = learner.team.size > 1 and learner.context.logbook.numbers
            if has_unshared_logs or learner.replica.own_states or learner.loose.capture().changed_ids:
                note = None  # no copy of those is kept
            if note is not None and batch > 0:
                commits.begin("breakpoint", cause="exception", note=note)
            commits.wait()
        except Exception as error:  # the exception that led here matters more
            return f"A breakpoint checkpoint could not be written ({error}): {self._describe_kept()}."
        if note is None:
            return f"The failed batch may have changed the weights, so nothing was saved: {self._describe_kept()}."
        return f"{note} A breakpoint checkpoint holds batch {batch}." if batch else "No batch had been trained."

    def after_batch(self) -> None:
        self._context.tick()
        self._witnessing.after_batch()
        if self._loop.cursor.epoch != self._epoch:
            self._epoch = self._loop.cursor.epoch
            self._log_epoch()

    def _train(self) -> None:
        self._team.leader_needs_sync = self._needs_sync
        if self._last_step is not None:
            self._attempt.log_output(self._last_step.held_back)
            self._loop.go_on(self.commit_after_failure)
            self.after_batch()
        self._loop.run(self)
        if features := self._loop.learner.features:
            features.save()
        if self._stop_cause is None and self._has_moved:
            self._commit("step", ends_step=True)
        elif self._has_moved:  # a signal is followed by a retry of this same step; a pause ends it
            self._commit("breakpoint", cause=self._stop_cause, ends_step=not self._attempt.in_force)

    def _commit(self, kind: Kind, *, cause: str | None = None, ends_step: bool = False) -> None:
        self._team.order("gather")
        self._loop.learner.replica.gather()
        self._commits.begin(kind, cause=cause, ends_step=ends_step)
        self._witnessing.after_commit()
        self._report_warnings()
        self._report_loose_state()

    def _report_warnings(self) -> None:
        for warning in self._loop.learner.context.new_warnings():
            self._attempt.warn(self._context.settings.mask(warning))

    def _report_loose_state(self) -> None:
        learner, attempt = self._loop.learner, self._attempt
        attempt.trace.runs_under(conditions.environment(learner.context.conditions))  # with what was imported late
        for level, sentence in learner.loose.report(attempt.first_mentions):
            if level == "warning":
                attempt.warn(self._context.settings.mask(sentence))
            else:
                attempt.log(level, self._context.settings.mask(sentence))

    @property
    def _has_moved(self) -> bool:
        return self._loop.cursor.position != self._start

    @property
    def _has_worked(self) -> bool:
        """A step may spend all of its time on features, which the next then finds in the store."""
        features = self._loop.learner.features
        return self._has_moved or (features is not None and features.batches_computed > 0)

    @property
    def _done(self) -> bool:
        """True at the run's end or, in a trial, at its rung."""
        return self._loop.finished or (self._rung is not None and self._loop.has_reached(self._rung))

    def _reached_target(self) -> bool:
        cursor, target = self._loop.cursor, self._target
        at_batch = target.batch is not None and cursor.batch >= target.batch and not cursor.validating
        return self._done or cursor.epoch >= target.epoch or at_batch

    def _needs_sync(self) -> bool:
        """True if the leader may want to commit or stop after the batch that is being trained."""
        batch, period = self._loop.cursor.batch + 1, self._loop.spec.checkpoint.every_batches
        if batch == self._target.batch or (period and batch % period == 0):
            return True
        try:
            writing = self._commits.busy()
            return bool(self._attempt.stop_cause()) or self._is_late(writing) or self._period_is_over(writing)
        except Exception:  # it is raised again between the batches, where the recipe is not blamed for it
            return True

    def _is_late(self, writing: bool) -> bool:
        """Leaves time for the last commit, which may have to wait for one that is being written."""
        commits = 3 if writing else 2
        return self._context.clock() >= self._deadline or self._context.seconds_left <= commits * self._commits.seconds

    def _period_is_over(self, writing: bool) -> bool:
        period = self._spec.checkpoint.every_seconds
        return bool(period and self._context.clock() - self._commits.began_at >= period and not writing)

    def _describe_kept(self) -> str:
        last = self._commits.last
        return f"checkpoint {last.manifest.id} is kept" if last else "there is no checkpoint yet"

    def _announce(self) -> None:
        attempt, last, learner = self._attempt, self._commits.last, self._loop.learner
        current = learner.context.conditions
        if last and (change := conditions.describe_change(last.manifest.conditions, current)):
            attempt.warn(change)
        if self._spec.checkpoint.inline_limit_bytes > MAX_INLINE_BYTES:
            attempt.warn(f"checkpoint.inline_limit_bytes acts as {MAX_INLINE_BYTES:,}, the most that fits a message.")
        self._report_warnings()
        note, learner.features_note = learner.features_note, None
        for sentence in attempt.first_mentions([note] if note else []):
            attempt.log("info", sentence)
        if learner.new_head is not None and last is None:
            attempt.log("info", f"The weights are loaded, but for a new head: {learner.new_head}.")
        number = len(self._commits.books.steps) + 1
        attempt.follow(number, self._start.batch, self._loop.metrics.standing, self._commits.recent_rows)
        attempt.trace.runs_under(conditions.environment(current))
        origin = f"checkpoint {last.manifest.id}" if last else "the beginning"
        origin += ", still in memory" if self._last_step else ""
        device, threads = current["device"], current["threads"]
        workers = f"workers: {self._team.size}, " if self._team.size > 1 else ""
        attempt.log("info", f"Step {attempt.step} starts from {origin}, on {device} ({workers}threads: {threads}).")

    def _log_epoch(self) -> None:
        row = self._loop.metrics.rows[-1]
        scores = {"loss": row["loss"]} | {f"validation {k}": v for k, v in (row["validation"] or {}).items()}
        scores |= {f"logged {name}": value for name, value in row.get("logged", {}).items()}
        shown = ", ".join(f"{name} {math.nan if value is None else value:.4f}" for name, value in scores.items())
        total = "" if self._spec.batches else f" of {self._spec.epochs}"
        self._attempt.log("info", f"Epoch {row['epoch']}{total}: {shown}.")

    def _report_to_search(self, leg: Leg) -> None:
        """Store the trial's validation metrics, and pause until the search has decided."""
        cursor = self._loop.cursor
        if self._commits.at(cursor.position) is None:
            return  # the commit was dropped, since this generation is over
        means = finite_or_none(cursor.validation.results())
        name = self._spec.reported_name(leg.metric, means)
        report = lifecycle.RungReport(
            metric=None if name is None else means[name], validation=means, batches=cursor.batch
        )
        lifecycle.write_rung(self._attempt.run, leg.rung, report)
        self._attempt.end("paused", cause="rung")

    def _result(self, standing: Standing, is_done: bool) -> TrainResult:
        progress = StepProgress.of(standing)
        if (last := self._commits.last) is None:
            return TrainResult(status="continue", model_state=None, optimizer_state=None, progress=progress)
        manifest = last.manifest
        model_key, optimizer_key = (
            checkpoints.payload_key(self._attempt.run, manifest.id, part) for part in checkpoints.PARTS
        )
        model, optimizer = describe_states(
            [(last.model, manifest.model, model_key), (last.optimizer, manifest.optimizer, optimizer_key)],
            self._spec,
            manifest.frozen,
        )
        return TrainResult(
            status="done" if is_done else "continue",
            model_state=model,
            optimizer_state=optimizer,
            final_loss=standing.final_loss,
            weights_sha256=manifest.weights_sha256,
            progress=progress,
        )
