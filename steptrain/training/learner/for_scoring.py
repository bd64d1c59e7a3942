"""Calling a recipe's other build methods where nothing trains, since they may make what scoring or exporting needs."""

import torch
from torch import nn

from steptrain.training import seeds
from steptrain.training.learner import epochs, fine_tuning
from steptrain.training.loose.tracker import LooseState
from steptrain.training.recipes.hooks import Hooks
from steptrain.training.recipes.layers import switch_off_gradients
from steptrain.training.recipes.recipe import Recipe, listed, overrides
from steptrain.training.samples.base import Samples, Stream
from steptrain.uploads.bundles import WEIGHTS_FILE


def build_the_rest(
    recipe: Recipe, model: nn.Module, loose: LooseState, train: Samples | None, lengths: list[int]
) -> None:
    """In a Learner's order and with its seeds, so that the loose state finds its objects under the same paths."""
    context, hooks = recipe._recipe_context, Hooks(recipe)
    spec, sampler, schedulers = context.spec, None, []
    optimizers: list[torch.optim.Optimizer] = []
    has_scheduler = overrides(recipe, "build_scheduler") and context.keeps_loose_state
    recipe.batches_per_epoch, recipe.total_batches = lengths
    if context.keeps_loose_state:  # even under no_grad, torch takes other kernels for a frozen weight
        switch_off_gradients(model, spec.model.freeze)
        if spec.model.weights is not None and overrides(recipe, "build_optimizer"):  # it may copy them
            fine_tuning.load_initial_weights(model, context.path(spec.model.weights) / WEIGHTS_FILE, [])
    try:
        if train is not None and not isinstance(train, Stream):
            sampler = epochs.build_sampler(hooks, context, train)[0]
    except Exception as error:
        _warn(recipe, "build_sampler", error)
    method = "build_optimizer"
    try:
        if has_scheduler or overrides(recipe, "build_optimizer"):
            seeds.reseed(spec.seed, "build", 3)
            with context.setting_up(method):
                optimizers = listed(built := recipe.build_optimizer(model))
            if has_scheduler:
                method = "build_scheduler"
                schedulers = listed(recipe.build_scheduler(built))
    except Exception as error:  # it may need a GPU, and most recipes are scored without it
        _warn(recipe, method, error)
    if spec.project is not None and (optimizers or sampler is not None):
        loose.reach_training(optimizers, schedulers, sampler)


def _warn(recipe: Recipe, method: str, error: Exception) -> None:
    recipe._recipe_context.warn(
        f"The model is used without the recipe's {method}, which raised {type(error).__name__}."
    )
