"""All that the loop trains with: a Scorer's model and data, and the optimizers, schedules and batching."""

import torch
from torch import nn

from steptrain.errors import InputError
from steptrain.spec import Spec
from steptrain.spec.changes import trains_alike
from steptrain.spec.monitor import TRAIN_LOSS
from steptrain.training import fingerprints, seeds
from steptrain.training.conditions import FEATURE_CHOICES, Conditions
from steptrain.training.cursor import Scoring
from steptrain.training.failures import DivergedError
from steptrain.training.features.choice import Candidate
from steptrain.training.features.cut import NotKept
from steptrain.training.features.kept import Features, forget_last_set
from steptrain.training.learner import fine_tuning
from steptrain.training.learner.epochs import Lengths, epochs_of
from steptrain.training.learner.optimizers import Optimizers
from steptrain.training.learner.replica import LayoutAbandoned, Replica, check_replicable
from steptrain.training.learner.schedules import Schedules
from steptrain.training.learner.scorer import Scorer
from steptrain.training.learner.undo import Undo
from steptrain.training.learner.whole_split import is_torchmetric
from steptrain.training.recipes import guards, memory
from steptrain.training.recipes.context import RecipeContext
from steptrain.training.recipes.recipe import Recipe, overrides
from steptrain.training.samples.base import Stream
from steptrain.training.samples.preprocessing import Preprocessed
from steptrain.training.speed import shortcuts
from steptrain.training.speed.layout import Choice
from steptrain.uploads.bundles import WEIGHTS_FILE

Loss = torch.Tensor | float
"""A tensor only while a GPU may still be computing it."""


class Learner(Scorer):
    def __init__(
        self, recipe: Recipe, context: RecipeContext, layout: Choice | None, lengths: Lengths | None, *, fresh: bool
    ) -> None:
        """`fresh` means that no checkpoint will be loaded."""
        super().__init__(recipe, context, layout)
        spec = self.spec
        self.recipe_makes_update = overrides(recipe, "train_batch")
        if self.recipe_makes_update and (spec.clip_norm or spec.micro_batch_size or spec.precision == "fp16"):
            raise InputError(
                "clip_norm, micro_batch_size and precision: fp16 act on the update, which this recipe's train_batch "
                "makes itself. Do it there, or define loss instead"
            )
        self.new_head: str | None = None
        # A recipe may copy the model as it builds the optimizer, and the copy must be the same in every step.
        may_copy = context.keeps_loose_state and overrides(recipe, "build_optimizer")
        if spec.model.weights is not None and (fresh or may_copy):
            file = context.path(spec.model.weights) / WEIGHTS_FILE
            head = fine_tuning.load_initial_weights(self.model, file, context.warnings)
            self.new_head = head if fresh else None
        self._frozen_norms = fine_tuning.freeze(self.model, spec.model.freeze)
        if spec.resources.processes > 1:
            check_replicable(self)

        self.epochs = epochs_of(self)
        self.batches_per_epoch, self.total_batches = self.epochs.batches_per_epoch, self.epochs.total_batches
        if lengths is not None and context.keeps_loose_state and lengths.holds_for(spec):
            self.batches_per_epoch, self.total_batches = lengths.batches_per_epoch, lengths.total_batches
        recipe.batches_per_epoch, recipe.total_batches = self.batches_per_epoch, self.total_batches

        seeds.reseed(spec.seed, "build", 3)
        with context.setting_up("build_optimizer"):
            self.optimizers = Optimizers(recipe, self.model)
        memory.check_fits(self.model, context, self.optimizers.all)
        if self.optimizers.need_closure and spec.precision == "fp16" and not self.recipe_makes_update:
            raise InputError("precision: an optimizer that takes a closure cannot scale its loss. Use bf16 or fp32")
        self._norms_left_in_eval = [] if context.began_in_first_release else fine_tuning.norms_in_eval(self.model)
        self.schedules = Schedules(recipe, context, self.optimizers)
        self.replica = Replica(self, self.optimizers)
        self.scaler = torch.GradScaler(self.device.type, enabled=spec.precision == "fp16")
        self.undo = Undo(self.model, opaque=overrides(recipe, "state_dict") or bool(self.optimizers.outside))
        self._gradients_were_left = False
        self.optimizers.before_each_step(self.undo.mark_irreversible)
        self.tables = guards.tables(recipe)
        guards.warn_of_unused(recipe, context)
        self._data_tables = self._fingerprint_tables()
        self.features: Features | None = None
        self.features_note: str | None = None
        """For the log: whether the frozen layers' outputs are kept, or why not."""
        self._track_loose_state()
        if fresh:
            self._check_metrics()

    @property
    def trained_parameters(self) -> list[torch.Tensor]:
        return [*self.model.parameters(), *self.optimizers.outside]

    @property
    def clipped_parameters(self) -> list[torch.Tensor]:
        """Not those of no optimizer: their gradients are never zeroed, and no checkpoint holds them."""
        if self.context.began_in_first_release:
            return self.trained_parameters
        stepped = {id(parameter) for group in self.optimizers.groups for parameter in group["params"]}
        return [parameter for parameter in self.trained_parameters if id(parameter) in stepped]

    def enter_train_mode(self) -> None:
        shortcuts.train(self.network)
        for norm in self._frozen_norms:
            norm.eval()
        for norm, parameters in self._norms_left_in_eval:
            if not any(parameter.requires_grad for parameter in parameters):
                norm.eval()

    def choose_features(self, saved_spec: Spec | None) -> None:
        """Train on the frozen layers' outputs, if they can be kept. Call it once the checkpoint is loaded."""
        conditions, features = self.context.conditions, None
        self.network, self.fed_splits, self.features_note = self.model, self.splits, None
        chosen: Conditions = {}
        if self.spec.model.freeze:
            try:
                self.network, features, self.features_note = self._keep_features(saved_spec)
                self.fed_splits = self.splits | features.splits()
                chosen = {"features": "kept", "features_key": features.run_key}
            except NotKept as reason:
                self.features_note = f"The frozen layers are computed in every batch, and no features kept: {reason}."
                chosen = {"features": "not kept"}
        if features is None:  # this run may need the memory
            forget_last_set()
        for name in FEATURE_CHOICES:
            conditions.pop(name, None)
        conditions |= chosen
        self.features, self.epochs.samples = features, self.fed_splits["train"]

    def _keep_features(self, saved_spec: Spec | None) -> tuple[nn.Module, Features, str]:
        context = self.context
        if context.began_in_first_release:
            raise NotKept("the run began in a release that kept none")
        if type(self.recipe) is not Recipe or self.spec.project is not None:
            raise NotKept("your own code may change the samples or the layers between epochs")
        splits = {name: self.splits[name] for name in ("train", *self.splits_named("validation"))}
        kept = Candidate(context, self.model, splits, self.layout, self.computing, self.enter_train_mode).keep()
        if saved_spec and context.conditions.get("features") != "kept":
            # A follower's spec has the leader's thread count filled in, and both must choose alike.
            resources = saved_spec.resources.model_copy(update={"threads": self.spec.resources.threads})
            if trains_alike(saved_spec.model_copy(update={"resources": resources}), self.spec):
                raise NotKept("the run began without them")
        return kept

    def check_own_update(self) -> None:
        """Call after the recipe's train_batch. Warns if it adds up gradients over batches, which are zeroed between."""
        if not self.undo.is_irreversible:
            self._gradients_were_left |= self.optimizers.have_gradients
        elif self._gradients_were_left:
            self.context.warn(
                "The recipe's train_batch left gradients for a later batch's update, and they were dropped: gradients "
                "are zero on entry. To accumulate, define loss, and set batch_size to the whole and micro_batch_size."
            )

    def fall_back_to_plain_layout(self, error: Exception) -> bool:
        """If channels-last made a batch fail, undo the batch and switch the layout off. False if that is not done."""
        failed_elsewhere = isinstance(error, LayoutAbandoned)
        if not (failed_elsewhere or self.layout.is_to_blame(error)):
            return False
        if self.undo.restore() is None:
            error.add_note("This may come from the channels-last layout. Resume with resources.layout: plain.")
            return False
        if not failed_elsewhere:
            self.team.exchange()  # which makes the other workers give the batch up too
        self.layout.abandon()
        if self.features is not None:  # their bits depend on the layout
            self.choose_features(None)
        return True

    def split_fingerprints(self) -> dict[str, str]:
        """Of the splits as they were built. A table that training has changed is a cache, and may have begun empty."""
        changed = self.loose.last_capture.changed_ids
        return {name: mark for name, (table, mark) in self._data_tables.items() if id(table) not in changed}

    def check_weights(self) -> None:
        trained = [parameter.detach() for parameter in self.model.parameters() if parameter.requires_grad]
        # A sum is much quicker, but may also overflow.
        if not all(weight.sum().isfinite() or weight.isfinite().all() for weight in trained):
            raise DivergedError("the weights are not finite", self.context.cursor.batch)

    def _fingerprint_tables(self) -> dict[str, tuple[object, str]]:
        """The spec's own data is named by its hash, so it cannot change."""
        marks: dict[str, tuple[object, str]] = {}
        for name, samples in self.splits.items():
            marks |= {name: (None, str(len(samples)))} | fingerprints.of_tables(samples, name, Preprocessed)
        return marks

    def _track_loose_state(self) -> None:
        if self.spec.project is None:
            return
        loose = self.loose
        loose.reach_training(self.optimizers.all, self.schedules.schedulers, self.epochs.sampler)
        if self.context.keeps_loose_state:
            loose.mark_built()
        else:
            loose.mark_built(self.recipe._saved_by_first_release)

    def _check_metrics(self) -> None:
        """Fail now, and not after all the training."""
        with seeds.fixed(), torch.no_grad():
            self.hooks.scored_model(self.model)
        if required := self.recipe._required_metric():
            self.check_reported(*required)
        # Not for any recipe: one of the first release may have state that an extra batch would change.
        has_hooks = self.hooks.defines("collect") or self.hooks.defines("reduce")
        holds_metrics = any(
            isinstance(each, nn.Module) and any(map(is_torchmetric, each.modules()))
            for each in vars(self.recipe).values()
        )
        if has_hooks or holds_metrics:
            self.try_whole_split_metrics()
        monitor, is_streamed = self.spec.monitor, isinstance(self.splits["train"], Stream)
        if (has_hooks or holds_metrics or is_streamed) and monitor and monitor.metric != TRAIN_LOSS:
            self.check_reported(monitor.metric, "monitor.metric")
        if not self.recipe_makes_update or overrides(self.recipe, "loss") or overrides(self.recipe, "metrics"):
            return
        for name in self.splits.keys() - {"train"}:
            try:
                self.score_batch(self.splits[name], Scoring())
            except (TypeError, ValueError, RuntimeError, IndexError) as error:
                raise InputError(
                    f"the {name} data cannot be scored with the default, cross-entropy on (inputs, labels): {error}. "
                    "Give the recipe a metrics method"
                ) from error


def as_loss(loss: object, method: str) -> Loss:
    if isinstance(loss, torch.Tensor) and loss.numel() == 1:
        return float(loss.item()) if loss.is_cpu else loss.detach().to(torch.float64, copy=True)
    if isinstance(loss, int | float):
        return float(loss)
    shown = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
    raise InputError(f"the recipe's {method} must return the batch's mean loss, as one number: not {shown}")
