"""Other frameworks' training code, run as a Recipe. Nothing outside this package knows which adapters exist."""

from steptrain.spec import Spec
from steptrain.spec.materials import split_entry
from steptrain.training.adapters.determined.adapter import TrialRecipe
from steptrain.training.adapters.lightning.adapter import LightningRecipe
from steptrain.training.adapters.lightning.package import package_of
from steptrain.training.adapters.lightning.script import refuse_fit_on_import
from steptrain.training.recipes import project
from steptrain.training.recipes.context import RecipeContext
from steptrain.training.recipes.recipe import Recipe


def adapter_for(context: RecipeContext) -> type[Recipe] | None:
    """The Recipe that wraps the class which the spec names. None if that class is a Recipe itself.

    The project must have been entered.
    """
    if context.spec.determined:  # whose code cannot be imported without the adapter
        return TrialRecipe
    if context.spec.recipe is None:
        return None
    if (folder := project.root(context)) and (entry := split_entry(context.spec.entries["recipe.name"])):
        refuse_fit_on_import(folder / entry[0], entry[1])
    return LightningRecipe if package_of(project.resolve(context, "recipe.name")) else None


def may_export_files(spec: Spec) -> bool:
    """As far as can be told without importing the code."""
    return spec.recipe is not None and spec.determined is None
