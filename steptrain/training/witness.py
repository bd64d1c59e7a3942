"""Taking the fingerprints of one batch, for a witness. runs/exactness.py compares them."""

import torch

from steptrain.runs.exactness import Witness
from steptrain.training import conditions, fingerprints
from steptrain.training.learner.learner import Learner, Loss
from steptrain.training.samples.batches import MicroBatches


class Recorder:
    """It does nothing until it is asked for the next batch, and never changes what is trained."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._wanted = False
        self._inputs: str | None = None
        self._witness: Witness | None = None

    def record_next_batch(self) -> None:
        self._wanted = True

    def take(self) -> Witness | None:
        witness, self._witness = self._witness, None
        return witness

    def before_forward(self, micro_batches: MicroBatches) -> None:
        if self._wanted:
            self._inputs = fingerprints.of_value(micro_batches)

    def after_update(self, loss: Loss) -> None:
        if self._wanted:
            weights = [each for each in self._learner.model.state_dict().values() if isinstance(each, torch.Tensor)]
            update = fingerprints.of_weights([*weights, *self._learner.optimizers.outside])
            self._finish(inputs=self._inputs, loss=float(loss).hex(), update=update)

    def after_validation_batch(self) -> None:
        """Only the loss, since another metric may be a time."""
        if self._wanted:
            self._finish(validating=True, loss=self._learner.context.cursor.validation.sums.get("loss", 0.0).hex())

    def _finish(self, *, validating: bool = False, **found: str | None) -> None:
        learner, self._wanted = self._learner, False
        self._witness = Witness(
            batch=learner.context.cursor.batch,
            validating=validating,
            splits=learner.split_fingerprints(),
            iterators=learner.loose.iterators(),
            unsaved=learner.loose.last_capture.unsaved,
            environment=conditions.environment(learner.context.conditions),
        ).model_copy(update=found)
