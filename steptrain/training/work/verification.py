"""One process's part of `steptrain verify`: a few batches, each with its witness. client/verification.py compares."""

import contextlib

from steptrain.runs.exactness import Witness
from steptrain.steps.payloads import Rehearsal, VerifyRequest
from steptrain.training.conditions import outside_a_run
from steptrain.training.loop import Loop
from steptrain.training.runtime import Runtime
from steptrain.training.work import standalone


def rehearse(runtime: Runtime, request: VerifyRequest) -> Rehearsal:
    return standalone.without_a_log(runtime.step, Rehearsal, lambda: _rehearse(runtime, request))


def _rehearse(runtime: Runtime, request: VerifyRequest) -> Rehearsal:
    context = runtime.step
    spec = outside_a_run(request.read_spec(context.settings.store))
    loop = Loop(runtime, spec, *standalone.load_states(context, request.model_state, request.optimizer_state))
    learner, witnesses = loop.learner, list[Witness]()
    skipped = _skipped_batches(loop, request.epoch_batches)

    def trained(batch: int) -> int:
        return batch - skipped if batch >= request.epoch_batches else batch

    with contextlib.closing(loop):
        while not loop.finished and (trained(loop.cursor.batch) < request.last_batch or loop.cursor.validating):
            standalone.tick(context)
            _skip_ahead(loop, request.epoch_batches, skipped)
            loop.recorder.record_next_batch()
            loop.advance()
            witnesses += filter(None, [loop.recorder.take()])
    model, optimizer = standalone.store_states(context, loop.capture(), spec)
    # Only now is it known which of the data's tables are caches, and what cannot be saved.
    known: dict[str, object] = {"splits": learner.split_fingerprints(), "unsaved": learner.loose.last_capture.unsaved}
    report = [*learner.loose.report(), *(("warning", warning) for warning in learner.context.warnings)]
    report += [("info", learner.features_note)] if learner.features_note else []
    return Rehearsal(
        status="done" if loop.finished else "continue",
        model_state=model,
        optimizer_state=optimizer,
        witnesses=[witness.model_copy(update=known | {"batch": trained(witness.batch)}) for witness in witnesses],
        notes=[context.settings.mask(text) for level, text in report if level == "info"],
        warnings=[context.settings.mask(text) for level, text in report if level == "warning"],
    )


def _skipped_batches(loop: Loop, epoch_batches: int) -> int:
    """Zero if the run would be over before its first epoch is, or its order has to be drawn or read."""
    per_epoch = loop.learner.batches_per_epoch
    if not loop.learner.epochs.is_derived:
        return 0
    return max(0, per_epoch - epoch_batches) if per_epoch <= loop.learner.total_batches else 0


def _skip_ahead(loop: Loop, epoch_batches: int, skipped: int) -> None:
    """Leave out the middle of the first epoch, and of each validation, so that their ends come soon."""
    cursor, learner = loop.cursor, loop.learner
    if cursor.validating:
        if cursor.validation.batches == 1 and not cursor.validation.finished:
            last_batch_start = len(learner.splits["validation"]) - learner.scoring_size
            cursor.validation.samples = max(cursor.validation.samples, last_batch_start)
    elif skipped and cursor.batch == epoch_batches - 1:
        # The batches count as done, so that a new process finds the run as long as the first did.
        cursor.batch, cursor.offset = cursor.batch + skipped, cursor.offset + skipped * learner.epochs.batching.size
        cursor.batch_in_epoch += skipped
        loop.close()
