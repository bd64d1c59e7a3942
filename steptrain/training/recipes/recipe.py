"""The class that users extend to say how a run trains. docs/own-code.md is its manual."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import nn
from torch.utils.data import default_collate

from steptrain.spec import Spec
from steptrain.training.recipes import networks
from steptrain.training.recipes.context import RecipeContext
from steptrain.training.speed import uncompiled

OPTIMIZERS: dict[str, type[torch.optim.Optimizer]] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
}


class Recipe:
    """Builds a run's model, optimizer and data, and computes its loss. What is not overridden follows the spec.

    A recipe is built again for every step, and then given back what training had changed: in the model, the optimizers
    and the schedulers, and in the attributes that they and the recipe reach. `state_dict` is for anything else.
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
        """Map-style data sets: `train`, and optionally `validation` and `test`. Called first."""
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

    def loss(self, model: nn.Module, batch: Any) -> torch.Tensor:
        """The mean over the batch."""
        inputs, labels = batch
        return nn.functional.cross_entropy(model(inputs), labels)

    def train_batch(self, model: nn.Module, batch: Any, optimizer: Any) -> torch.Tensor | float:
        """Override this to make the whole update yourself, and return the loss. Gradients are zero on entry."""
        loss = self.loss(model, batch)
        loss.backward()  # type: ignore[no-untyped-call]
        for each in listed(optimizer):
            each.step()
        return loss

    def metrics(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        """Means over a validation or test batch: by default `loss`, and for a classifier `accuracy`."""
        with outputs_of(model) as outputs:
            means = {"loss": self.loss(model, batch)}
        if classified := classification(batch, outputs):
            labels, predictions = classified
            means["accuracy"] = (predictions == labels).double().mean()
        return means

    def state_dict(self) -> Any:
        """More state to checkpoint: tensors, arrays, numbers, text, and lists or dicts of them."""
        return None

    def load_state_dict(self, state: Any) -> None:
        """Take back what `state_dict` gave."""

    def export(self, model: nn.Module, folder: Path) -> None:
        """Write files into `folder` that belong beside the exported model, such as a vocabulary."""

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


@contextlib.contextmanager
def outputs_of(model: nn.Module) -> Iterator[list[Any]]:
    """Collect what the model returns, so that scoring needs no second forward pass."""
    outputs: list[Any] = []
    if isinstance(model, torch.jit.ScriptModule):  # which takes no hooks
        yield outputs
        return
    with model.register_forward_hook(lambda _model, _inputs, output: outputs.append(output)):
        yield outputs


def classification(batch: Any, outputs: list[Any]) -> tuple[torch.Tensor, torch.Tensor] | None:
    """(labels, predictions), if the batch ends in one integer label per sample and the model scored classes."""
    if not (isinstance(batch, tuple | list) and len(batch) > 1 and len(outputs) == 1):
        return None
    labels, scores = batch[-1], outputs[0]
    if not (isinstance(labels, torch.Tensor) and isinstance(scores, torch.Tensor)):
        return None
    fits = scores.ndim == 2 and scores.shape[1] > 1 and labels.shape == scores.shape[:1]
    return (labels, scores.argmax(1)) if fits and labels.dtype == torch.int64 else None
