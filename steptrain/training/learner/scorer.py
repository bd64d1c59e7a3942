"""A recipe's model and data on their device, and the scoring of one batch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from steptrain.errors import InputError, UnknownMetricError
from steptrain.training.cursor import Scoring
from steptrain.training.failures import blaming
from steptrain.training.recipes import assembly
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
        self.hooks = Hooks(recipe)
        self.splits = assembly.build_splits(recipe, context)
        self.spec = recipe._effective_spec()
        self.model = assembly.build_model(recipe, context).to(self.device)
        context.sources.on_progress()
        self.built_in = type(recipe) is Recipe and self.spec.project is None
        """True if no code of the user's takes part."""
        if self.spec.resources.layout == "plain" or not recipe._allows_channels_last():
            layout = "plain"
        self.layout = Layout(self.model, self.device, self.spec.precision, layout, built_in=self.built_in)
        self.loose = assembly.reach_loose_state(recipe, context, self.model, self.splits, self.layout)
        size = _EVALUATION_FACTOR * min(self.spec.batch_size, self.spec.micro_batch_size or self.spec.batch_size)
        self.scoring_size = recipe._scoring_batch_size() or size

    def score_round(
        self, samples: Samples, so_far: Scoring, on_classified: Callable[[Classified], None] | None = None
    ) -> Scoring:
        """Evaluate one batch on each worker. Batches and sums are those of one worker, whatever their number."""
        team = self.team
        number, start = so_far.batches + team.rank, so_far.samples + team.rank * self.scoring_size
        own = self._score_batch(samples, number, start, on_classified) if start < len(samples) else Scoring()
        return sum((Scoring(**part) for part in team.exchange(vars(own))), so_far)

    def score_batch(self, samples: Samples, so_far: Scoring) -> Scoring:
        """Evaluate the batch that follows `so_far`, on this worker alone."""
        return so_far + self._score_batch(samples, so_far.batches, so_far.samples, None)

    def check_reported(self, metric: str, field: str, given_as: str | None = None) -> None:
        """Raise unless validation reports the metric. It scores one batch, or as many as it takes to see the metric."""
        samples, scoring = self.splits["validation"], Scoring()
        while self.spec.reported_name(metric, scoring.sums) is None:
            if scoring.samples == len(samples):
                reported = ", ".join(sorted(scoring.sums)) or "nothing"
                message = f"{field}: {given_as or metric} is not reported. The trial reports {reported}"
                raise UnknownMetricError(message, field=field)
            with blaming(f"validation batch {scoring.batches + 1}"):
                scoring = self.score_batch(samples, scoring)
            self.context.sources.on_progress()

    def _score_batch(
        self, samples: Samples, number: int, start: int, on_classified: Callable[[Classified], None] | None
    ) -> Scoring:
        indices = torch.arange(start, min(start + self.scoring_size, len(samples)))
        try:
            batch, outputs, means = self._score(samples, indices, number)
        except Exception as error:
            if not self.layout.is_to_blame(error):
                raise
            with self.layout.as_if("plain"):  # for this batch alone, since scoring must not change training
                batch, outputs, means = self._score(samples, indices, number)
        if not hasattr(means, "items") or len(means) > _MAX_METRICS:
            raise InputError(f"the recipe's metrics must return a dict of up to {_MAX_METRICS} numbers, by name")
        classified = classification(batch, outputs, is_classifier=is_classifier(self.recipe))
        weights, sums = self._weights(batch, len(indices), classified[0] if classified else None), {}
        for name, mean in means.items():
            if isinstance(mean, torch.Tensor) and mean.numel() != 1:
                raise InputError(f"the recipe's metric {name} has shape {list(mean.shape)}. Return its mean")
            weight = weights.get(name, len(indices))
            sums[str(name)[:100]] = float(mean) * weight if weight else 0.0  # a mean over nothing is NaN
        if on_classified is not None and classified:
            labels, scores = classified
            on_classified(Classified(indices, batch[0], scores, labels, scores.argmax(1)))
            if number == 0 and not overrides(self.recipe, "build_datasets"):
                self._warn_of_spare_outputs(scores.shape[1])
        return Scoring(1, len(indices), sums, {name: weights[name] for name in weights if name in sums})

    def _weights(self, batch: Any, samples: int, labels: torch.Tensor | None) -> dict[str, float]:
        """What the batch's loss and accuracy are means over, where that is not its samples."""
        weights: dict[str, float] = {}
        # Negative labels mean "ignore" to torch's losses.
        if labels is not None and not overrides(self.recipe, "metrics"):
            weights["accuracy"] = int((labels >= 0).sum())
            if not self.context.began_in_first_release:  # where this loss may have steered a schedule
                weights["loss"] = weights["accuracy"]
        if self.hooks.defines("loss_weight"):
            weights["loss"] = self.hooks.loss_weight(batch, samples)
        return {name: weight for name, weight in weights.items() if weight != samples}

    def _score(self, samples: Samples, indices: torch.Tensor, number: int) -> tuple[Any, list[Any], Any]:
        self.loose.generators.reseed(self.spec.seed, "evaluate", number)
        batch = samples.fetch(indices, self.device)
        self.model.eval()
        with torch.no_grad():
            if (model := self.hooks.scored_model(self.model)) is not self.model:
                model.eval()
            with self.computing(), outputs_of(model) as outputs:
                return batch, outputs, self.recipe.metrics(model, batch)

    def _warn_of_spare_outputs(self, width: int) -> None:
        preprocessing = self.context.data.preprocessing
        if preprocessing is not None and width > len(preprocessing.form.classes):
            self.context.warn(
                f"The model has {width} outputs, and the data {len(preprocessing.form.classes)} classes. Here a spare "
                "output that wins counts as a mistake; `predict` ignores them."
            )

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Wrap each call of the recipe that runs the model in this: it applies the layout and the precision."""
        dtype = _AUTOCAST.get(self.spec.precision)
        with self.layout.guard(), torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext():
            yield
