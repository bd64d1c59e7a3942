"""Scoring a model on the test data, and with that completing its run."""

import contextlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from steptrain.errors import DamagedError, UnavailableError
from steptrain.runs import checkpoints
from steptrain.runs.records import Record
from steptrain.runs.scores import Gallery, Pairs, Report, never_predicted
from steptrain.spec import Spec
from steptrain.steps import generations
from steptrain.steps.attempt import Attempt
from steptrain.steps.payloads import EvaluateRequest, EvaluateResult
from steptrain.training import codec, conditions, state
from steptrain.training.cursor import Cursor, Scoring
from steptrain.training.failures import blaming
from steptrain.training.learner.for_scoring import build_the_rest
from steptrain.training.learner.scorer import Classified, Scorer
from steptrain.training.metrics import finite_or_none
from steptrain.training.runtime import Runtime
from steptrain.training.work import thumbnails
from steptrain.training.work.warm import Warm


class PartialEvaluation(Record):
    """An evaluation that was cut short. The sums are in float.hex(), which is exact and can say NaN."""

    subject: str
    batches: int
    samples: int
    sums: dict[str, str]
    more: str | None = None
    """The rest of the Scoring, encoded as state is, in base64."""
    confusions: Pairs
    gallery: Gallery = Gallery()
    carried: list[str] = []
    """By worker, what users' code carries from one batch to the next, encoded like `more`."""


class Evaluation:
    def __init__(self, scorer: Scorer, weights_sha256: str) -> None:
        self._scorer, self._weights_sha256, self.context = scorer, weights_sha256, scorer.context
        self._splits = self._scorer.splits_named("test") or self._scorer.splits_named("validation")
        self.split = next(iter(self._splits), None)
        """The one that the accuracy and the scores by class are of."""
        self.scoring, self._confusion, self.gallery = Scoring(), Counter[tuple[int, int]](), Gallery()

    @classmethod
    def restored(cls, runtime: Runtime, spec: Spec, model: state.SavedModel, carried: Sequence[str] = ()) -> Self:
        """`carried` is a partial evaluation's. With another number of workers, all take the leader's."""
        context = runtime.recipe_context(spec, model, Cursor())
        scorer = Scorer(runtime.open_recipe(context), context, model.layout)
        build_the_rest(scorer.recipe, scorer.model, scorer.loose, scorer.splits["train"], model.lengths)
        if _may_carry_state(scorer):
            scorer.loose.mark_built()
        if carried:
            loose, buffers = codec.decode_text(carried[scorer.team.rank if len(carried) == scorer.team.size else 0])
            model = replace(model, loose=loose, loose_buffers=buffers)
        model.load_for_scoring(scorer.recipe, scorer.model, scorer.loose)
        conditions.reassert(context.conditions)
        return cls(scorer, state.weights_sha256(model.weights))

    @property
    def finished(self) -> bool:
        return len(self.scoring.finished) == len(self._splits)

    def advance(self) -> None:
        done = len(self.scoring.finished)
        with blaming(f"{self._splits[done]} batch {self.scoring.batches + 1}"):
            self.scoring = self._scorer.score_round(self._splits, self.scoring, None if done else self._count)

    def gather(self) -> None:
        """All workers call this, and the leader then holds the confusions and pictures of all."""
        team = self._scorer.team
        if team.size == 1:
            return
        messages = team.exchange([self._pairs, self.gallery.model_dump_json()])
        if team.rank > 0:
            self._confusion.clear()
            return
        for pairs, gallery in messages[1:]:
            self._confusion.update({(true, predicted): samples for true, predicted, samples in pairs})
            self.gallery = self.gallery.merged(Gallery.model_validate_json(gallery))

    def gather_carried(self) -> list[str]:
        """All workers call this when the evaluation is cut, so that an RNN's hidden state outlasts the process."""
        scorer = self._scorer
        if not _may_carry_state(scorer):
            return []
        carried = [scorer.loose.capture().for_model, dict(scorer.model.named_buffers())]
        return scorer.team.exchange(codec.encode_text(carried))

    def _count(self, batch: Classified) -> None:
        assert self.split is not None
        self._confusion.update(zip(batch.labels.tolist(), batch.predictions.tolist(), strict=True))
        with contextlib.suppress(Exception):  # a recipe's tensors may be of any kind, and no picture is worth a result
            self.gallery = thumbnails.extended(self.gallery, batch, self._scorer.splits[self.split])

    def to_partial(self, subject: str, carried: list[str]) -> PartialEvaluation:
        scoring = self.scoring
        sums = {name: total.hex() for name, total in scoring.sums.items()}
        return PartialEvaluation(
            subject=subject,
            batches=scoring.batches,
            samples=scoring.samples,
            sums=sums,
            more=codec.encode_text([scoring.weights, scoring.collected, scoring.tallies, scoring.finished]),
            confusions=self._pairs,
            gallery=self.gallery,
            carried=carried,
        )

    def continue_from(self, partial: PartialEvaluation) -> None:
        sums = {name: float.fromhex(total) for name, total in partial.sums.items()}
        more = codec.decode_text(partial.more) if partial.more else []
        self.scoring, self.gallery = Scoring(partial.batches, partial.samples, sums, *more), partial.gallery
        self._confusion = Counter({(true, predicted): samples for true, predicted, samples in partial.confusions})

    def report(self) -> Report | None:
        preprocessing = self.context.data.preprocessing
        return Report.of(self.split or "", self._pairs, preprocessing.form.classes if preprocessing else None)

    def result(self) -> EvaluateResult:
        metrics = {split: finite_or_none(means) for split, means in self.scoring.finished.items()}
        means, report = metrics.get(self.split or "", {}), self.report()
        return EvaluateResult(
            status="done",
            accuracy=means.get("accuracy"),
            loss=means.get("loss"),
            metrics=metrics,
            weights_sha256=self._weights_sha256,
        ).model_copy(update=report.for_result() if report else {})

    @property
    def _pairs(self) -> Pairs:
        return sorted((*pair, samples) for pair, samples in self._confusion.items())


def evaluate_run(warm: Warm, attempt: Attempt, request: EvaluateRequest) -> EvaluateResult:
    """Continue the run's evaluation for as long as a step may last."""
    context, team, run = warm.runtime.step, warm.runtime.team, attempt.run
    subject, partial = f"{attempt.transition.generation}/{request.model_state.sha256}", None
    with contextlib.suppress(DamagedError):
        if (stored := run.read(PartialEvaluation, "tally")) and stored.subject == subject:
            partial = stored
    evaluation = _begin(warm, attempt, request, partial.carried if partial else [])
    if partial is not None:
        evaluation.continue_from(partial)
    scoring = evaluation.scoring
    team.order("begin", batches=scoring.batches, samples=scoring.samples, finished=scoring.finished)
    begun, deadline = evaluation.scoring.batches, context.clock() + (attempt.spec.step.seconds or math.inf)
    while not evaluation.finished:
        out_of_time = evaluation.scoring.batches > begun and (context.clock() >= deadline or context.seconds_left <= 0)
        if attempt.stop_cause() or out_of_time:
            break
        team.order("advance")
        evaluation.advance()
        context.tick()
    team.order("gather")
    evaluation.gather()
    if not evaluation.finished:
        team.order("cut")
        run.write("tally", evaluation.to_partial(subject, evaluation.gather_carried()))
        return EvaluateResult(status="continue", evaluated_batches=evaluation.scoring.batches)
    return _complete(attempt, evaluation)


def _begin(warm: Warm, attempt: Attempt, request: EvaluateRequest, carried: list[str]) -> Evaluation:
    team, last = warm.runtime.team, warm.last_step
    if last and last.leads_to(attempt) and last.result.model_state == request.model_state and warm.has_finished:
        team.order("go on")
        return Evaluation(warm.trained(), last.checkpoint.manifest.weights_sha256)
    warm.start_clean()
    try:
        model = state.SavedModel.decode(request.model_state.fetch(attempt.run.store, "the final model"))
    except DamagedError as error:  # the retry goes through a step, which falls back and trains it again
        raise UnavailableError(error.message) from error
    team.order("evaluate", spec=conditions.for_followers(attempt.spec, model.conditions), carried=carried)
    return Evaluation.restored(warm.runtime, attempt.spec, model, carried)


def _complete(attempt: Attempt, evaluation: Evaluation) -> EvaluateResult:
    scored = evaluation.result()
    newest = checkpoints.newest_manifest(attempt.run, attempt.transition)
    if newest is None or newest.weights_sha256 != scored.weights_sha256:
        raise UnavailableError("the model that was evaluated is not the run's newest checkpoint")
    metrics = scored.metrics or {}
    for warning in evaluation.context.new_warnings():
        attempt.warn(warning)
    if evaluation.split == "validation":
        attempt.warn("There is no test data, so the result is measured on the validation data.")
    for split, means in metrics.items():
        shown = ", ".join(f"{name} {value:.4f}" for name, value in means.items() if value is not None)
        attempt.log("info", f"{split.capitalize()}: {shown}.")
    if report := evaluation.report():
        if scored.per_class is None and (unseen := never_predicted(report.per_class)):
            attempt.warn(unseen)  # where the result holds the classes, the run's view says it
        attempt.run.write(f"evaluations/{newest.weights_sha256}", report)
        with contextlib.suppress(UnavailableError):
            attempt.run.write(f"galleries/{newest.weights_sha256}", evaluation.gallery)
    details = {"per_class": scored.per_class, "confusion_matrix": scored.confusion_matrix}
    attempt.end("completed", result=generations.result_of(attempt.spec, newest, metrics).model_copy(update=details))
    if attempt.current is not None and attempt.current.state == "completed":
        with contextlib.suppress(UnavailableError):
            checkpoints.sweep_completed(attempt.run, newest)
    return EvaluateResult(status="done")


def _may_carry_state(scorer: Scorer) -> bool:
    is_tracked = scorer.spec.project is not None and scorer.context.keeps_loose_state
    return is_tracked and not scorer.recipe._repeats_scoring()
