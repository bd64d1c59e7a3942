"""A recipe's model and data on their device, and the scoring of one batch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from steptrain.errors import InputError
from steptrain.training import seeds
from steptrain.training.cursor import Scoring
from steptrain.training.recipes import assembly
from steptrain.training.recipes.recipe import Recipe, classification, outputs_of, overrides
from steptrain.training.samples.samples import Samples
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
    def __init__(self, recipe: Recipe, layout: Choice | None) -> None:
        self.recipe, self.materials, self.device = recipe, recipe._materials, recipe.device
        self.team = self.materials.team
        self.splits = assembly.build_splits(recipe)
        self.spec = self.materials.spec  # only now, since a Determined trial's loaders have a say in it
        self.materials.on_progress()
        self.model = assembly.build_model(recipe).to(self.device)
        self.materials.on_progress()
        self.ours = type(recipe) is Recipe and self.spec.project is None
        """No code of users' takes part."""
        # A recipe's own state may hold activations or copies of the model, which a step would rebuild differently.
        if self.spec.resources.layout == "plain" or (overrides(recipe, "state_dict") and not self.spec.determined):
            layout = "plain"
        self.layout = Layout(self.model, self.device, self.spec.precision, layout, ours=self.ours)

    def score_round(
        self, samples: Samples, so_far: Scoring, on_classified: Callable[[Classified], None] | None = None
    ) -> Scoring:
        """Evaluate one batch on each worker. Batches and sums are those of one worker, whatever their number."""
        team = self.team
        if team.size == 1:
            return self.score_batch(samples, so_far, on_classified)
        before = Scoring(so_far.batches + team.rank, so_far.samples + team.rank * self._scoring_size)
        after = self.score_batch(samples, before, on_classified) if before.samples < len(samples) else before
        total = Scoring(so_far.batches, so_far.samples, dict(so_far.sums))
        for count, sums in team.exchange([after.samples - before.samples, after.sums]):
            total.batches, total.samples = total.batches + bool(count), total.samples + count
            total.sums |= {name: total.sums.get(name, 0.0) + value for name, value in sums.items()}
        return total

    @property
    def _scoring_size(self) -> int:
        size = _EVALUATION_FACTOR * min(self.spec.batch_size, self.spec.micro_batch_size or self.spec.batch_size)
        return self.materials.evaluation_batch_size or size

    def score_batch(
        self, samples: Samples, so_far: Scoring, on_classified: Callable[[Classified], None] | None = None
    ) -> Scoring:
        """Evaluate the batch that follows `so_far`."""
        indices = torch.arange(so_far.samples, min(so_far.samples + self._scoring_size, len(samples)))
        try:
            batch, outputs, means = self._score(samples, indices, so_far.batches)
        except Exception as error:
            if not self.layout.is_to_blame(error):
                raise
            with self.layout.as_if("plain"):  # for this batch alone, since scoring must not change training
                batch, outputs, means = self._score(samples, indices, so_far.batches)
        if not hasattr(means, "items") or len(means) > _MAX_METRICS:
            raise InputError(f"the recipe's metrics must return a dict of up to {_MAX_METRICS} numbers, by name")
        sums = dict(so_far.sums)
        for name, mean in means.items():
            if isinstance(mean, torch.Tensor) and mean.numel() != 1:
                raise InputError(f"the recipe's metric {name} has shape {list(mean.shape)}. Return its mean")
            sums[str(name)[:100]] = sums.get(str(name)[:100], 0.0) + float(mean) * len(indices)
        if on_classified is not None and (classified := classification(batch, outputs)):
            on_classified(Classified(indices, batch[0], outputs[0], *classified))
            if so_far.batches == 0 and not overrides(self.recipe, "build_datasets"):
                self._warn_of_spare_outputs(outputs[0].shape[1])
        return Scoring(so_far.batches + 1, so_far.samples + len(indices), sums)

    def _score(self, samples: Samples, indices: torch.Tensor, number: int) -> tuple[Any, list[Any], Any]:
        seeds.reseed(self.spec.seed, "evaluate", number)
        batch = samples.fetch(indices, self.device)
        self.model.eval()
        with torch.no_grad(), self.computing(), outputs_of(self.model) as outputs:
            return batch, outputs, self.recipe.metrics(self.model, batch)

    def _warn_of_spare_outputs(self, width: int) -> None:
        preprocessing = self.materials.preprocessing
        if preprocessing is not None and width > len(preprocessing.form.classes):
            self.materials.warnings.append(
                f"The model has {width} outputs, and the data {len(preprocessing.form.classes)} classes. Here a spare "
                "output that wins counts as a mistake; `predict` passes over them."
            )

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Surrounds each call of the recipe that runs the model."""
        dtype = _AUTOCAST.get(self.spec.precision)
        with self.layout.guard(), torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext():
            yield
