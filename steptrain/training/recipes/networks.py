"""Building the model that a spec names: built in, torchvision's, timm's, or the user's own."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from steptrain.errors import InputError
from steptrain.spec.materials import NETWORK_ARGS
from steptrain.spec.validation import field_error, suggestion
from steptrain.system.installation import app_root
from steptrain.training.recipes import layers, memory, project
from steptrain.training.recipes.context import RecipeContext

# What two poolings need.
_MIN_SIDE = 4


def build(context: RecipeContext) -> nn.Module:
    spec = context.spec.model
    if "model.name" in context.spec.entries:
        model: nn.Module = project.resolve(context, "model.name")(**spec.args)
        return model
    if context.data.preprocessing is None:
        raise InputError(f"model: {spec.name} needs the spec's data. Without that, the recipe must have build_model")
    shape, classes = context.data.preprocessing.shape, len(context.data.preprocessing.form.classes)
    if spec.name != "mlp" and (len(shape) != 3 or min(shape[1:]) < _MIN_SIDE):
        raise InputError(
            f"model: {spec.name} takes images of at least {_MIN_SIDE} pixels a side, and the samples have shape "
            f"{shape}. Use model: mlp",
            field="model.name",
        )
    if spec.name in NETWORK_ARGS:
        network = functools.partial(_built_in(spec.name)[0], shape=shape, classes=classes, **spec.network_args())
        if context.saved_preprocessing is None:  # a new model, which may be too large even to build
            with torch.device("meta"):
                outline = network()
            layers.switch_off_gradients(outline, spec.freeze)
            memory.check_fits(outline, context)
        return network()
    if shape[0] != 3:
        raise InputError(f"model: {spec.name} takes grey or RGB images, and these have {shape[0]} channels")
    args = {"num_classes": classes} | spec.args
    if spec.timm_name is None:
        return _checked(_torchvision(spec.name, shape, args), spec.name, shape)
    if spec.weights is None:
        context.warn(f"model: {spec.name} starts from random weights, since model.weights is null.")
    return _checked(timm_with(spec.timm_name).create_model(spec.timm_name, **args), spec.name, shape)


def timm_with(name: str) -> Any:
    """The timm package, once it is known to be installed and to have this model."""
    project.check_requirements(["timm"])
    timm = importlib.import_module("timm")
    if not timm.is_model(name):
        hint = suggestion(name.partition(".")[0], timm.list_models(), "timm.list_models() gives its names.")
        raise field_error("model.name", f"timm {timm.__version__} has no model {name}. {hint}")
    return timm


def _torchvision(name: str, shape: list[int], args: dict[str, Any]) -> nn.Module:
    import torchvision  # a second or two, which other models need not wait for

    if name in {"googlenet", "inception_v3"}:
        args = {"aux_logits": False, "init_weights": True} | args
    if name.startswith("vit_"):
        args = {"image_size": shape[1]} | args
    if "weights" in args or "pretrained" in args:
        raise InputError("model.args: a step downloads nothing. Set model.weights: pretrained", field="model.args")
    model: nn.Module = torchvision.models.get_model(name, **args)
    return model


def _checked(model: nn.Module, name: str, shape: list[int]) -> nn.Module:
    try:
        with torch.no_grad():
            model.eval()(torch.zeros(1, *shape))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(
            f"model: {name} cannot take images of {shape[1]}x{shape[2]} ({error}). Set data.image_size, such as 224",
            field="data.image_size",
        ) from error
    return model.train()


def source_of(name: str) -> bytes | None:
    """A built-in model's file as this process has loaded it. Whoever deploys the app may have edited it."""
    return _built_in(name)[1] if name in NETWORK_ARGS else None


@functools.cache
def _built_in(name: str) -> tuple[Callable[..., nn.Module], bytes]:
    """By path, since `models` may be the name of a user's own package."""
    file = app_root() / "models" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(f"steptrain_{name}", file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Net, file.read_bytes()
