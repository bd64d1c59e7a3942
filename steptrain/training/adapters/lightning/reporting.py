"""Where a module's logged values go: to the run's curves, to the epoch's ledger, and to `callback_metrics`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from steptrain.errors import InputError
from steptrain.training.adapters.lightning.ledger import FROM_LOGGER, Ledger, number_of
from steptrain.training.learner.whole_split import is_torchmetric
from steptrain.training.recipes.recipe import Recipe


class Reporting:
    def __init__(self, recipe: Recipe, module: nn.Module, batch_size_of: Callable[[Any], int]) -> None:
        self._recipe, self._batch_size_of = recipe, batch_size_of
        self.training, self.scoring = Ledger(module), Ledger(module)
        self.is_scoring = False
        self.batch: Any = None
        """The one that is being trained or scored."""
        self.suffix = ""
        """Lightning's, for one of several loaders."""
        self.is_epoch_over = False
        self._latest: dict[str, torch.Tensor] = {}

    @property
    def callback_metrics(self) -> dict[str, torch.Tensor]:
        """As in Lightning, an epoch's values are computed when they are first asked for after its last batch."""
        if self.is_epoch_over:
            for entry, value in self._ledger.values():
                self._latest.update(dict.fromkeys(entry["names"], torch.tensor(value)))
        return self._latest

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """LightningModule.log. The workers' values are always joined."""
        in_training_batch = self.batch is not None and not self.is_scoring
        on_step = in_training_batch if on_step is None else on_step
        on_epoch = not in_training_batch if on_epoch is None else on_epoch
        if not (on_step or on_epoch) or (on_step and self.batch is None):
            raise InputError(f"self.log({name!r}) needs on_epoch here, or within a batch on_step")
        suffix, is_shown = self.suffix if add_dataloader_idx else "", logger is not False
        step_name, epoch_name = (f"{name}_{kind}" if on_step and on_epoch else name for kind in ("step", "epoch"))
        if on_step and in_training_batch:
            latest = value._forward_cache if is_torchmetric(value) else value
            if latest is not None:  # a metric that was given `update`, and not called
                number = number_of(latest, name)
                self._latest.update(dict.fromkeys((name, step_name), torch.tensor(number)))
                if is_shown:
                    self._recipe.log(step_name, number)
        elif not on_epoch:
            self._recipe._recipe_context.warn(f"self.log({name!r}) is left out: scoring keeps only on_epoch values.")
        if on_epoch or is_torchmetric(value):  # which is reset with the epoch in any case
            is_mean = reduce_fx in ("mean", "avg", torch.mean) and not is_torchmetric(value)
            weight = batch_size or (self._batch_size_of(self.batch) if is_mean and self.batch is not None else 1)
            names = list(dict.fromkeys([epoch_name + suffix, name + suffix])) if on_epoch else []
            self._ledger.add(name + suffix, value, names, is_shown=is_shown, reduce_fx=reduce_fx, weight=weight)

    def log_scalar(self, name: str, value: Any) -> None:
        """What the logger is given."""
        value = value.item() if hasattr(value, "item") else value
        if self.batch is not None and not self.is_scoring:
            self._recipe.log(name, value)
        else:
            self._ledger.add(name + FROM_LOGGER, value, [name], is_shown=True, reduce_fx="mean", weight=1)

    def join_training(self) -> None:
        """Call after an epoch's last batch. All workers then see the same values, and so decide alike."""
        latest = {name: float(value) for name, value in self._latest.items()}
        shared = self._recipe._recipe_context.team.exchange([self.training.entries, latest])
        self.training.join(entries for entries, _ in shared)
        self.training.finalize()
        self._latest = {name: torch.tensor(value) for name, value in shared[0][1].items()}
        self.is_epoch_over = True

    def end_training_epoch(self) -> None:
        for entry, value in self.training.values():
            if entry["is_shown"]:
                self._recipe.log(entry["names"][0], value)
        self._close()

    def end_scoring(self) -> dict[str, float]:
        metrics = {name: value for entry, value in self.scoring.values() for name in entry["names"]}
        self._close()
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {"training": self.training.entries, "scoring": self.scoring.entries, "latest": self._latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.training.entries, self.scoring.entries, self._latest = state["training"], state["scoring"], state["latest"]

    @property
    def _ledger(self) -> Ledger:
        return self.scoring if self.is_scoring else self.training

    def _close(self) -> None:
        self._latest = self.callback_metrics
        self._ledger.reset()
        self.is_epoch_over = False
