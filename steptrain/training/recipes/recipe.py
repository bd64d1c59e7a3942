"""The class that users extend to say how a run trains. docs/own-code.md is its manual."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

from steptrain.spec import Spec
from steptrain.training.recipes import class_metrics, networks
from steptrain.training.recipes.context import RecipeContext
from steptrain.training.recipes.later import later
from steptrain.training.recipes.logbook import numbers_in
from steptrain.training.recipes.outputs import (
    are_class_labels,
    are_probabilities,
    classification,
    ends_in_sigmoid,
    logits_of,
    outputs_of,
)
from steptrain.training.speed import uncompiled

OPTIMIZERS: dict[str, type[torch.optim.Optimizer]] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
}


class Progress(NamedTuple):
    """How many are finished, so each counts from 0."""

    epoch: int
    batch: int
    batch_in_epoch: int


class Recipe:
    """Builds a run's model, optimizer and data, and computes its loss. What is not overridden follows the spec.

    A step goes on with the last one's objects if their process is still there. Otherwise, and at every resume, the
    recipe is built again and given back what training had changed: in the model, the optimizers and the schedulers,
    and in the attributes that they and the recipe reach. `state_dict` is for anything else.
    """

    args: dict[str, Any]
    """The spec's `recipe.args`."""
    files: dict[str, Path]
    """The spec's `files`, as local paths."""
    device: torch.device
    batches_per_epoch: int
    total_batches: int
    """This and `batches_per_epoch` are set by the time that `build_optimizer` is called."""
    scheduler_interval: ClassVar[Literal["batch", "epoch"] | None] = None
    """How often the scheduler is stepped. If None, that is guessed from the scheduler, with a warning."""

    _recipe_context: RecipeContext

    def build_datasets(self) -> Mapping[str, Any]:
        """`train`, and optionally `validation`, `test`, `validation_NAME` and `test_NAME`. Called first."""
        return self._recipe_context.data.splits()

    def build_model(self) -> nn.Module:
        self._recipe_context.used_sections.add("model")
        return networks.build(self._recipe_context)

    def collate(self, samples: list[Any]) -> Any:
        """Make a batch. Its tensors are then moved to the device."""
        return default_collate(samples)

    def build_optimizer(self, model: nn.Module) -> Any:
        """One optimizer, or a list or dict of them. All are stepped after each batch."""
        self._recipe_context.used_sections.add("optimizer")
        spec = self._recipe_context.spec.optimizer
        options = spec.model_dump(exclude={"name"}, exclude_none=True)
        return uncompiled.optimizer_class(OPTIMIZERS[spec.name])(model.parameters(), **options)

    def build_scheduler(self, optimizer: Any) -> Any:
        """A torch scheduler, or a list or dict of them, stepped once in each `scheduler_interval`.

        ReduceLROnPlateau is stepped after each epoch, with the monitored metric. None means the spec's schedule.
        """
        return None

    def loss(self, model: nn.Module, batch: Any) -> Any:
        """The mean over the batch, or a dict with that under `loss`, whose other numbers are logged."""
        inputs, labels = batch
        output = model(inputs)
        scores = logits_of(output, is_classifier=are_class_labels(labels) or isinstance(output, tuple | list))
        context = self._recipe_context
        if model.training and context.cursor.batch == 0 and (are_probabilities(scores) or ends_in_sigmoid(output)):
            context.warn(
                "The model returns probabilities, which the loss and the metrics take for logits. It learns slowly, "
                "and its predictions may be wrong. Take the last softmax or sigmoid out of the model."
            )
        return nn.functional.cross_entropy(scores, labels)

    def train_batch(self, model: nn.Module, batch: Any, optimizer: Any) -> torch.Tensor | float:
        """Override this to make the whole update yourself, and return the loss. Gradients are zero on entry."""
        loss: torch.Tensor = self._recipe_context.logbook.take_loss(self.loss(model, batch))
        loss.backward()  # type: ignore[no-untyped-call]
        for each in listed(optimizer):
            each.step()
        return loss

    def metrics(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        """Means over a validation or test batch, or torchmetrics objects that it has updated.

        By default `loss`, and for a classifier `accuracy`.
        """
        with outputs_of(model) as outputs:
            loss = self.loss(model, batch)
        means = numbers_in(loss) if isinstance(loss, Mapping) else {"loss": loss}
        if classified := classification(batch, outputs, is_classifier=is_classifier(self)):
            labels, scores = classified
            counted = len(labels) if self._recipe_context.began_in_first_release else (labels >= 0).sum()
            means["accuracy"] = (scores.argmax(1) == labels).sum().double() / counted
        return means

    def state_dict(self) -> Any:
        """More state to checkpoint: tensors, arrays, numbers, text, and lists or dicts of them."""
        return None

    def load_state_dict(self, state: Any) -> None:
        """Take back what `state_dict` gave."""

    def export(self, model: nn.Module, folder: Path) -> None:
        """Write files into `folder` that belong beside the exported model, such as a vocabulary."""

    @later
    def build_sampler(self, dataset: Any) -> Any:
        """A torch sampler or batch sampler for the training data. None means the spec's order."""
        return None

    @later
    def loss_weight(self, batch: Any) -> float | torch.Tensor:
        """What `loss` is a mean over, such as tokens or the sum of class weights. By default, the samples.

        It weighs the micro-batches and workers of a batch, and the batches in a mean loss.
        """
        return len(next(leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)))

    @later
    def on_epoch_start(self, model: nn.Module) -> None:
        """Called once for each epoch, before its order is drawn."""

    @later
    def before_update(self, model: nn.Module) -> None:
        """Called when the whole batch's gradients are in the parameters, before they are clipped and applied."""

    @later
    def after_update(self, model: nn.Module) -> None:
        """Called after each batch's update, without gradients. This is the place for a moving average."""

    @later
    def on_epoch_end(self, model: nn.Module, metrics: dict[str, float]) -> None:
        """Called once for each epoch, after its validation, with those metrics and `train_loss`."""

    @later
    def on_train_end(self, model: nn.Module) -> None:
        """Called once when training has ended, before the last checkpoint and the evaluation."""

    @later
    def scored_model(self, model: nn.Module) -> nn.Module:
        """The model that is validated, evaluated, exported and loaded."""
        return model

    @later
    def collect(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        """Tensors or lists with an entry for each sample of a validation or test batch, for `reduce`."""
        with outputs_of(model) as outputs:
            self.loss(model, batch)
        classified = classification(batch, outputs, is_classifier=is_classifier(self))
        return dict(zip(("labels", "scores"), classified, strict=True)) if classified else {}

    @later
    def reduce(self, collected: Mapping[str, Any]) -> Mapping[str, Any]:
        """Metrics from what was collected over a whole split. By default a classifier's, from `labels` and `scores`."""
        return class_metrics.of(collected)

    @later
    def predict(self, model: nn.Module, paths: list[Path]) -> Iterable[Mapping[str, Any]]:
        """Yield one JSON-ready dict for each prediction, for `steptrain predict`."""
        raise NotImplementedError("only a recipe's own predict can be called")

    # What a recipe can ask and record while it trains.

    @later  # type: ignore[prop-decorator]
    @property
    def progress(self) -> Progress:
        cursor = self._recipe_context.cursor
        return Progress(cursor.epoch, cursor.batch, cursor.batch_in_epoch)

    @later
    def log(self, name: str, value: float | torch.Tensor) -> None:
        """Record a number for the curves. It is averaged like the loss, and committed with it."""
        self._recipe_context.logbook.add_number(name, value)

    @later
    def log_image(self, name: str, image: Any) -> None:
        """Keep a PIL image, an array or a tensor with the run, at this batch."""
        self._recipe_context.logbook.add_image(name, image)

    @later
    def log_file(self, name: str, path: str | Path) -> None:
        """Keep a copy of a file with the run, at this batch."""
        self._recipe_context.logbook.add_file(name, Path(path))

    # Hooks for the adapters of other frameworks. They are not public.

    @classmethod
    def _environment(cls, context: RecipeContext) -> contextlib.AbstractContextManager[None]:
        """Entered before the recipe is built, and left when the work with it is over."""
        return contextlib.nullcontext()

    def _loose_roots(self) -> dict[str, object]:
        """The objects from which the user's loose state is reached, by the names that the log gives them."""
        return {"self": self}

    def _saved_by_first_release(self, path: str) -> bool:
        """Whether that release saved the loose state at this path. Its runs go on saving just that."""
        return False

    def _effective_spec(self) -> Spec:
        """The spec that training follows. Asked after `build_datasets`, whose loaders may set the batch size."""
        return self._recipe_context.spec

    def _scoring_batch_size(self) -> int | None:
        """None leaves the choice to steptrain. Asked after `build_datasets`."""
        return None

    def _allows_channels_last(self) -> bool:
        """A recipe's own state may hold activations or copies of the model, which a step would rebuild differently."""
        return not overrides(self, "state_dict")

    def _gives_closure(self, optimizer: Any) -> bool:
        """True if the optimizer gets a closure even though its `step` can do without."""
        return False

    def _repeats_scoring(self) -> bool:
        """True if, in a new process, it scores a final evaluation's earlier batches again by itself."""
        return False

    def _may_join_batches(self) -> bool:
        """False if a last batch of one sample must stay as it is, even in a model with BatchNorm."""
        return True

    def _may_mistake_means(self) -> bool:
        """False if a metric such as F1 that comes from `metrics` is no reason for a warning."""
        return True

    def _required_metric(self) -> tuple[str, str, str] | None:
        """A metric that validation must report: its name in the spec, the key that asks for it, and its name there."""
        return None

    def _after_validation(self, means: dict[str, float]) -> None:
        """Called at the end of each validation."""


def overrides(recipe: Recipe | type[Recipe], method: str) -> bool:
    kind = recipe if isinstance(recipe, type) else type(recipe)
    return getattr(kind, method) is not getattr(Recipe, method)


def listed(built: Any) -> list[Any]:
    if isinstance(built, Mapping):
        return list(built.values())
    if isinstance(built, list | tuple):
        return list(built)
    return [] if built is None else [built]


def is_classifier(recipe: Recipe) -> bool:
    """True if the model is known to give logits, because it trains with the default loss."""
    return not overrides(recipe, "loss") and not overrides(recipe, "train_batch")
