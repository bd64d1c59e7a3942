"""The weights that come with an architecture. The client fetches them, and uploads them as safetensors."""

import contextlib
import re
import sys

import safetensors.torch
import torch
import torchvision.models

from steptrain.errors import UnavailableError
from steptrain.spec.validation import field_error
from steptrain.training.recipes.networks import timm_with
from steptrain.uploads.bundles import WeightsPreprocessing

# These were trained on inputs from -1 to 1. torchvision converts to that inside the network, but only in a
# network that it has loaded the weights into itself.
_CENTRED_INPUTS = ("googlenet", "inception_v3")


def timm_repository(architecture: str) -> str:
    """The model on Hugging Face that holds timm's default weights for it."""
    config = timm_with(architecture).get_pretrained_cfg(architecture)
    if not (config and config.hf_hub_id):
        raise field_error("model.weights", f"timm has none for {architecture}. Give a file, or null for random ones")
    return str(config.hf_hub_id)


def preprocessing(name: str) -> WeightsPreprocessing:
    """Needs no download."""
    transforms = torchvision.models.get_model_weights(name)["DEFAULT"].transforms()
    side = transforms.crop_size[0]
    return WeightsPreprocessing(
        mean=[0.5] * 3 if name in _CENTRED_INPUTS else transforms.mean,
        std=[0.5] * 3 if name in _CENTRED_INPUTS else transforms.std,
        image_size=(side, side),
        crop_share=min(1.0, side / transforms.resize_size[0]),
        interpolation="bicubic" if transforms.interpolation.value == "bicubic" else "bilinear",
    )


def as_safetensors(name: str) -> bytes:
    weights = torchvision.models.get_model_weights(name)["DEFAULT"]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            state = weights.get_state_dict(check_hash=True, weights_only=True, progress=sys.stderr.isatty())
    except (OSError, RuntimeError, EOFError) as error:
        raise UnavailableError(
            f"model.weights: {weights.url} cannot be fetched or read: {getattr(error, 'reason', error)}. Put that "
            f"file in {torch.hub.get_dir()}/checkpoints, or name a .safetensors file or a model on Hugging Face",
            field="model.weights",
        ) from None
    for key in list(state):  # DenseNet's files date from when a layer could be called "norm.1"
        state[re.sub(r"(?<=\.(?:norm|conv))\.(?=[12]\.)", "", key) if "denselayer" in key else key] = state.pop(key)
    # A network fills in what old files lack, such as BatchNorm's counters.
    with torch.random.fork_rng(devices=[]):
        network = torchvision.models.get_model(name, **({"init_weights": False} if name in _CENTRED_INPUTS else {}))
    fitted = network.state_dict() | state
    return safetensors.torch.save({key: tensor.detach().clone().contiguous() for key, tensor in fitted.items()})
