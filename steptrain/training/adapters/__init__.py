"""Other frameworks' training code, run as a Recipe. Nothing outside this package knows which adapters exist."""

from steptrain.spec import Spec
from steptrain.training.adapters.determined.adapter import TrialRecipe
from steptrain.training.recipes.recipe import Recipe


def adapter_for(spec: Spec) -> type[Recipe] | None:
    """The Recipe that wraps the class which the spec names. None if that class is a Recipe itself."""
    return TrialRecipe if spec.determined else None
