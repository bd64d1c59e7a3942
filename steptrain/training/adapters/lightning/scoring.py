"""Lightning's validation, test and prediction loops."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from steptrain.errors import InputError
from steptrain.training import seeds
from steptrain.training.adapters.lightning.data import BatchAddress, ScoredData
from steptrain.training.adapters.lightning.package import call_step
from steptrain.training.adapters.lightning.trainer import Trainer
from steptrain.training.learner.whole_split import is_torchmetric
from steptrain.training.recipes.context import RecipeContext


class ScoringLoop:
    """One batch at a time, so that a pass can be cut anywhere."""

    def __init__(self, trainer: Trainer, context: RecipeContext) -> None:
        self._trainer, self._context = trainer, context
        self.done = 0
        """The batches of this pass that the module has seen."""
        self.in_training_mode: list[str] = []
        """The parts that it has put in training mode during this pass, as for Monte Carlo dropout."""
        self.has_gradients = False
        """It has switched them on during this pass."""

    def score(self, place: BatchAddress, trained_in_eval: list[str]) -> dict[str, float]:
        """Returns nothing before the last batch, and then the pass's metrics."""
        trainer, (split, number) = self._trainer, place
        # A search tries one batch before it trains, to see that its metric is logged.
        is_trial = self._context.cursor.batch == 0
        trainer.enter("sanity_check" if is_trial else "test" if split.stage == "test" else "validate")
        trainer.reporting.is_scoring = True
        try:
            with (
                _without_syncing(trainer.lightning_module) if split.workers > 1 else contextlib.nullcontext(),
                trainer.autocast(enabled=False),
            ):
                # No checkpoint is made in the final evaluation, so there a new process has to catch up.
                for each in range(self.done if self.done <= number and not is_trial else 0, number + 1):
                    self._score_batch(split, each, trained_in_eval)
                return self._end(split) if is_trial or self.done == len(split.batches) else {}
        finally:
            trainer.enter("train")
            trainer.reporting.is_scoring = False

    def _score_batch(self, split: ScoredData, number: int, trained_in_eval: list[str]) -> None:
        trainer, reporting, stage = self._trainer, self._trainer.reporting, split.stage
        seeds.reseed(self._context.spec.seed, "evaluate", number)  # the loop's seed differs between workers
        parts, has_several = dict(trainer.lightning_module.named_modules()), len(split.loaders or ()) > 1
        if number > 0:
            for name in parts.keys() & self.in_training_mode:
                parts[name].training = True
            torch.set_grad_enabled(self.has_gradients)
        else:
            for name in parts.keys() - trained_in_eval:  # since the hook may leave some as they were
                parts[name].training = True
            trainer.lightning_module.zero_grad()
            getattr(trainer.lightning_module, f"on_{stage}_model_eval")()
            reporting.scoring.reset()
            trainer.call(f"on_{stage}_start")
            trainer.call(f"on_{stage}_epoch_start")
        batch, index, loader = split.load(number, self._context.device)
        reporting.batch = batch = trainer.transferred(batch, loader)
        arguments = (batch, index, loader) if has_several else (batch, index)
        reporting.suffix = f"/dataloader_idx_{loader}" if has_several else ""
        trainer.call(f"on_{stage}_batch_start", *arguments)
        output = trainer.call_step(stage, *arguments)
        trainer.call(f"on_{stage}_batch_end", output, *arguments)
        if has_several and split.ends_loader(number):
            reporting.scoring.finalize(only_metrics=True)
        reporting.batch, reporting.suffix, self.done = None, "", number + 1
        self.in_training_mode = [name for name, part in parts.items() if part.training]
        self.has_gradients = torch.is_grad_enabled()
        self._context.sources.on_progress()

    def _end(self, split: ScoredData) -> dict[str, float]:
        trainer, self.done = self._trainer, 0
        trainer.reporting.scoring.finalize()
        trainer.reporting.is_epoch_over = True
        trainer.call(f"on_{split.stage}_epoch_end")
        metrics = trainer.reporting.end_scoring()
        trainer.call(f"on_{split.stage}_end")
        if trainer.testing:
            trainer.logger.warn_of_lost_files("test")
        return metrics | trainer.reporting.end_scoring()


def predictions(
    trainer: Trainer, loaders: list[Iterable[Any]], *, is_from_files: bool = False
) -> Iterator[dict[str, Any]]:
    module = trainer.lightning_module
    module.on_predict_model_eval()
    trainer.call("on_predict_start")
    trainer.call("on_predict_epoch_start")
    for loader, batches in enumerate(loaders):
        for index, fetched in enumerate(batches):
            batch = trainer.transferred(fetched, loader)
            arguments = (batch, index, loader) if len(loaders) > 1 else (batch, index)
            trainer.call("on_predict_batch_start", *arguments)
            output = call_step(module.predict_step, *arguments)
            trainer.call("on_predict_batch_end", output, *arguments)
            rows = list(_rows(output))
            if is_from_files and len(rows) != len(fetched):
                raise InputError(
                    f"predict_step gives {len(rows)} predictions for {len(fetched)} inputs of shape "
                    f"{list(fetched.shape[1:])}. It gets the array's rows alone, without labels",
                    field="input",
                )
            yield from rows
    trainer.call("on_predict_epoch_end")
    trainer.call("on_predict_end")
    trainer.logger.warn_of_lost_files("predict")


def _rows(output: Any) -> Iterator[dict[str, Any]]:
    """One for each sample, where all that was returned has as many entries. Otherwise one for the batch."""
    if isinstance(output, tuple):
        output = {f"prediction_{place}": each for place, each in enumerate(output)}
    named = output if isinstance(output, Mapping) else {"prediction": output}
    columns = {str(name): each.tolist() if hasattr(each, "tolist") else each for name, each in named.items()}
    if all(isinstance(each, list) for each in columns.values()) and len({*map(len, columns.values())}) == 1:
        yield from (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    elif output is not None:
        yield columns


@contextlib.contextmanager
def _without_syncing(module: nn.Module) -> Iterator[None]:
    """Each worker's torchmetrics objects have seen everything, and must not add the others' to that."""
    metrics: list[Any] = [each for each in module.modules() if is_torchmetric(each) and hasattr(each, "sync")]
    before = [metric.distributed_available_fn for metric in metrics]
    for metric in metrics:
        metric.distributed_available_fn = bool
    try:
        yield
    finally:
        for metric, function in zip(metrics, before, strict=True):
            metric.distributed_available_fn = function
