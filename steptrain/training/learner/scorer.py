"""A recipe's model and data on their device, and the scoring of one batch."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from steptrain.errors import InputError, UnknownMetricError
from steptrain.system.heap import Trimmer
from steptrain.training import codec
from steptrain.training.cursor import Scoring
from steptrain.training.failures import blaming
from steptrain.training.features.kept import FeatureSamples
from steptrain.training.learner import whole_split
from steptrain.training.recipes import assembly, class_metrics
from steptrain.training.recipes.context import RecipeContext
from steptrain.training.recipes.hooks import Hooks
from steptrain.training.recipes.outputs import classification, outputs_of
from steptrain.training.recipes.recipe import Recipe, is_classifier, overrides
from steptrain.training.samples.base import Samples
from steptrain.training.speed.layout import Choice, Layout

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Without gradients, this many training batches fit in the memory of one.
_EVALUATION_FACTOR = 4
_MAX_METRICS = 100
_UNDEFINED = (ValueError, ZeroDivisionError, IndexError)
# Beyond this many samples times classes, only the predictions are kept, and there is no AUC.
_MAX_COLLECTED_SCORES = 10_000_000
_NO_MEAN = re.compile(r"(?<![a-z])(?:f1|auc|auroc|auprc|precision|recall|mcc|kappa|r2)(?![a-z0-9])", re.IGNORECASE)


class Classified(NamedTuple):
    """A batch that a classifier has scored."""

    indices: torch.Tensor
    inputs: Any
    scores: torch.Tensor
    labels: torch.Tensor
    predictions: torch.Tensor


class Scorer:
    def __init__(self, recipe: Recipe, context: RecipeContext, layout: Choice | None) -> None:
        self.recipe, self.context, self.device, self.team = recipe, context, recipe.device, context.team
        self.hooks, self.heap = Hooks(recipe), Trimmer()
        self.splits = assembly.build_splits(recipe, context)
        self.spec = recipe._effective_spec()
        self.model = assembly.build_model(recipe, context).to(self.device)
        self.network, self.fed_splits = self.model, self.splits
        """What training calls, and with what. With kept features: the rest of the model, and those."""
        context.sources.on_progress()
        self.built_in = type(recipe) is Recipe and self.spec.project is None and self.spec.model.timm_name is None
        """True if no code of the user's takes part."""
        if self.spec.resources.layout == "plain" or not recipe._allows_channels_last():
            layout = "plain"
        self.layout = Layout(self.model, self.device, self.spec.precision, layout, built_in=self.built_in)
        self.loose = assembly.reach_loose_state(recipe, context, self.model, self.splits, self.layout)
        size = _EVALUATION_FACTOR * min(self.spec.batch_size, self.spec.micro_batch_size or self.spec.batch_size)
        self._classifies_batches = True
        self._torchmetrics: dict[str, Any] = {}
        self.scoring_size = recipe._scoring_batch_size() or size

    def splits_named(self, kind: str) -> list[str]:
        """The validation or test split, and then the further ones of that kind."""
        return sorted(name for name in self.splits if name.partition("_")[0] == kind)

    def score_round(
        self,
        splits: list[str],
        so_far: Scoring,
        on_classified: Callable[[Classified], None] | None = None,
        *,
        in_training: bool = False,
    ) -> Scoring:
        """Evaluate one batch on each worker, of the first of `splits` that is not finished.

        Batches and sums are those of one worker, whatever their number. Only `in_training` are kept features used.
        """
        team, name = self.team, splits[len(so_far.finished)]
        number, start = so_far.batches + team.rank, so_far.samples + team.rank * self.scoring_size
        samples = (self.fed_splits if in_training else self.splits)[name]
        samples.open()
        own = self._score_batch(samples, number, start, on_classified) if start < len(samples) else Scoring()
        total = sum((Scoring(**part) for part in team.exchange_states(vars(own))), so_far)
        if total.samples < len(samples):
            return total
        # Only the leader is sure to have scored a batch in this process, and so to hold the torchmetrics objects.
        metrics = team.exchange(self._metrics_of(total) if team.rank == 0 else None)[0]
        if on_classified is not None and team.rank == 0 and not self._classifies_batches:
            self._classify_collected(total, on_classified)
        finished = total.finished | {name: metrics}
        if len(finished) < len(splits):
            return Scoring(total.batches, finished=finished)
        return replace(total, collected=[], tallies=[], finished=finished)

    def score_batch(self, samples: Samples, so_far: Scoring) -> Scoring:
        """Evaluate the batch that follows `so_far`, on this worker alone."""
        return so_far + self._score_batch(samples, so_far.batches, so_far.samples, None)

    def check_reported(self, metric: str, field: str, given_as: str | None = None) -> None:
        """Raise unless validation reports the metric. It scores one batch, or as many as it takes to see the metric."""
        scoring, further = Scoring(), metric.partition("/")
        is_further = f"validation_{further[0]}" in self.splits
        samples, name = (
            self.fed_splits[f"validation_{further[0]}" if is_further else "validation"],
            further[2] if is_further else metric,
        )
        reported: list[str] = []
        while self.spec.reported_name(name, reported) is None:
            if scoring.samples == len(samples):
                shown = ", ".join(sorted(reported)) or "nothing"
                source = "recipe" if field == "monitor.metric" else "trial"
                message = f"{field}: {given_as or metric} is not reported. The {source} reports {shown}"
                raise UnknownMetricError(message, field=field)
            with blaming(f"validation batch {scoring.batches + 1}"):
                scoring = self.score_batch(samples, scoring)
                is_last = scoring.samples == len(samples)
                reported = list(self._metrics_of(scoring) if is_last else self._try_metrics_of(scoring))
            self.context.sources.on_progress()

    def try_whole_split_metrics(self) -> None:
        """Score one batch, so that a wrong `collect`, `reduce` or torchmetrics object fails before any training.

        If the metrics are undefined on that batch, the whole split decides.
        """
        for name in (self.splits_named("validation") or self.splits_named("test"))[:1]:
            with blaming(f"the {name} data"), warnings.catch_warnings(action="ignore"):
                scoring = self.score_batch(self.splits[name], Scoring())
                codec.encode({"what the recipe's collect gives": scoring.collected})
                with contextlib.suppress(*_UNDEFINED):
                    self._metrics_of(scoring)
                    return
                while scoring.samples < len(self.splits[name]):
                    scoring = self.score_batch(self.splits[name], scoring)
                    self.context.sources.on_progress()
                self._metrics_of(scoring)

    def _classify_collected(self, whole: Scoring, on_classified: Callable[[Classified], None]) -> None:
        """Only the whole split tells whether single scores are logits or probabilities."""
        if found := class_metrics.labels_and_scores(whole_split.joined(whole.collected)):
            labels, scores = found
            on_classified(Classified(torch.arange(len(labels)), None, scores, labels, scores.argmax(1)))

    def _try_metrics_of(self, part: Scoring) -> dict[str, float]:
        """A metric may well be undefined on a few batches, as AUC is with one class, so that error is no fault."""
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(*_UNDEFINED):
            return self._metrics_of(part) if part.batches == 1 else part.means()
        return part.means()

    def _metrics_of(self, whole: Scoring) -> dict[str, float]:
        metrics = whole.means()
        self.loose.generators.reseed(self.spec.seed, "evaluate")
        with torch.no_grad():
            if whole.collected or self.hooks.defines("reduce"):
                collected = whole_split.joined(whole.collected)
                if "accuracy" in metrics and self.hooks.defines("collect") and not overrides(self.recipe, "metrics"):
                    metrics |= whole_split.numbers(class_metrics.accuracy(collected), "collect")
                reduced = whole_split.numbers(self.hooks.call("reduce", collected), "reduce")
                metrics = metrics | reduced if self.hooks.defines("reduce") else reduced | metrics
            for name, metric in self._torchmetrics.items():
                if states := [tally[name] for tally in whole.tallies if name in tally]:
                    metrics |= whole_split.numbers(whole_split.compute(metric, states), "metrics", name)
        if len(metrics) > _MAX_METRICS:
            raise InputError(f"the recipe's metrics and reduce may give up to {_MAX_METRICS} numbers")
        return dict(sorted(metrics.items()))

    def _score_batch(
        self, samples: Samples, number: int, start: int, on_classified: Callable[[Classified], None] | None
    ) -> Scoring:
        self.heap.between_batches()
        indices = torch.arange(start, min(start + self.scoring_size, len(samples)))
        try:
            batch, outputs, means, collected = self._score(samples, indices, number)
        except Exception as error:
            if not self.layout.is_to_blame(error):
                raise
            with self.layout.as_if("plain"):  # for this batch alone, since scoring must not change training
                batch, outputs, means, collected = self._score(samples, indices, number)
        classified = classification(batch, outputs, is_classifier=is_classifier(self.recipe))
        weights = self._weights(batch, len(indices), classified[0] if classified else None)
        if "loss" in weights and not overrides(self.recipe, "metrics"):  # the others come from the loss's dict
            weights = {name: weights["loss"] for name in means if name != "accuracy"} | weights
        scoring = Scoring(1, len(indices), weights={name: weights[name] for name in weights if name in means})
        for name, mean in means.items():
            if name not in self._torchmetrics:
                self._check_mean(name, mean)
                weight = weights.get(name, len(indices))
                scoring.sums[name] = float(mean) * weight if weight else 0.0  # a mean over nothing is NaN
        if tally := {name: whole_split.take_state(means[name]) for name in self._torchmetrics if name in means}:
            scoring.tallies.append(tally)
            self._reset_torchmetrics()
        if collected is not None:
            scoring.collected.append(part := whole_split.checked(collected, len(indices)))
            if classified and (own := class_metrics.labels_and_scores(part)):  # the model's output may be features
                is_single = part["scores" if "scores" in part else "logits"].numel() == len(indices)
                classified = None if is_single else own
            self._classifies_batches = bool(classified)
        elif classified and self._reports_class_metrics:
            labels, scores = classified
            is_small = scores.shape[1] * len(samples) <= _MAX_COLLECTED_SCORES or self.hooks.defines("reduce")
            kept = {"scores": scores} if is_small else {"predictions": scores.argmax(1)}
            scoring.collected.append(whole_split.on_cpu({"labels": labels} | kept))
        if on_classified is not None and classified:
            labels, scores = classified
            inputs = batch[0] if isinstance(batch, tuple | list) else None
            on_classified(Classified(indices, inputs, scores, labels, scores.argmax(1)))
            if number == 0 and not overrides(self.recipe, "build_datasets"):
                self._warn_of_spare_outputs(scores.shape[1])
        return scoring

    @property
    def _reports_class_metrics(self) -> bool:
        has_own_metrics = overrides(self.recipe, "metrics") and not self.hooks.defines("reduce")
        return not has_own_metrics and not self.context.began_in_first_release

    def _check_mean(self, name: str, mean: Any) -> None:
        if isinstance(mean, torch.Tensor) and mean.numel() != 1:
            raise InputError(f"the recipe's metric {name} has shape {list(mean.shape)}. Return its mean")
        if _NO_MEAN.search(name) and self.recipe._may_mistake_means():
            self.context.warn(
                f"The recipe's metrics returns {name} for each batch, and the mean of those is not the {name} of the "
                "whole split: it changes with the batch size. Use collect and reduce, or a torchmetrics object."
            )

    def _weights(self, batch: Any, samples: int, labels: torch.Tensor | None) -> dict[str, float]:
        """What the batch's loss and accuracy are means over, where that is not its samples."""
        weights: dict[str, float] = {}
        # Negative labels mean "ignore" to torch's losses.
        if labels is not None and not overrides(self.recipe, "metrics") and not self.context.began_in_first_release:
            weights = dict.fromkeys(("accuracy", "loss"), int((labels >= 0).sum()))
        if self.hooks.defines("loss_weight"):
            weights["loss"] = self.hooks.loss_weight(batch, samples)
        return {name: weight for name, weight in weights.items() if weight != samples}

    def _score(
        self, samples: Samples, indices: torch.Tensor, number: int
    ) -> tuple[Any, list[Any], dict[str, Any], Any]:
        """Returns the batch, what the model returned, and what `metrics` and `collect` did."""
        self.loose.generators.reseed(self.spec.seed, "evaluate", number)
        batch, recipe = samples.fetch(indices, self.device), self.recipe
        network = self.network if isinstance(samples, FeatureSamples) else self.model
        network.eval()
        self._reset_torchmetrics()
        with torch.no_grad():
            if (model := self.hooks.scored_model(network)) is not network:
                model.eval()
            with self.computing():
                with outputs_of(model) as outputs:
                    means = recipe.metrics(model, batch) if self._has_batch_metrics else {}
                if not hasattr(means, "items") or len(means) > _MAX_METRICS:
                    raise InputError(
                        f"the recipe's metrics must return a dict of up to {_MAX_METRICS} numbers, by name"
                    )
                means = {str(name)[:100]: mean for name, mean in means.items()}
                found = {name: mean for name, mean in means.items() if whole_split.is_torchmetric(mean)}
                are_new, self._torchmetrics = found.keys() - self._torchmetrics.keys(), self._torchmetrics | found
                if are_new:  # they may hold what training has put there, so begin again, with a reset
                    return self._score(samples, indices, number)
                collected = self.hooks.call("collect", model, batch) if self.hooks.defines("collect") else None
        if collected is None and self.hooks.defines("collect"):
            raise InputError("the recipe's collect must return a dict, not None")
        return batch, outputs, means, collected

    @property
    def _has_batch_metrics(self) -> bool:
        """False for a recipe that has `collect`, makes its own update, and has no loss for the default metrics."""
        has_loss = any(overrides(self.recipe, name) for name in ("loss", "metrics"))
        return has_loss or not (self.hooks.defines("collect") and overrides(self.recipe, "train_batch"))

    def _reset_torchmetrics(self) -> None:
        for metric in self._torchmetrics.values():
            metric.reset()

    def _warn_of_spare_outputs(self, width: int) -> None:
        preprocessing = self.context.data.preprocessing
        if preprocessing is not None and width > len(preprocessing.form.classes):
            self.context.warn(
                f"The model has {width} outputs, and the data {len(preprocessing.form.classes)} classes. Here a spare "
                "output that wins counts as a mistake; `predict` ignores them."
            )

    @contextlib.contextmanager
    def computing(self, *, caching: bool = True) -> Iterator[None]:
        """Wrap each call of the recipe that runs the model in this: it applies the layout and the precision."""
        dtype = _AUTOCAST.get(self.spec.precision)
        casting = torch.autocast(self.device.type, dtype, cache_enabled=caching) if dtype else contextlib.nullcontext()
        with self.layout.guard(), casting:
            yield
