"""Gets the weights that `model.weights` names: from a file, from Hugging Face or from torchvision."""

import functools
import json
import os
import warnings
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from steptrain.client.upload.paths import PICKLE_SUFFIXES, absolute, existing, hub_id, reading, shown
from steptrain.errors import UnavailableError
from steptrain.spec import Spec
from steptrain.spec.materials import PRETRAINED, TORCHVISION
from steptrain.spec.validation import field_error
from steptrain.uploads.bundles import PREPROCESSING_FILE, WEIGHTS_FILE, Content, WeightsPreprocessing

FIELD = "model.weights"

_weights_error = functools.partial(field_error, FIELD)
_TIMM_CONFIG = "config.json"
# A zip file, as torch.save writes, and a bare pickle, as it once did.
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")


def weights_files(spec: Spec, folder: Path, preprocessing: WeightsPreprocessing | None) -> dict[str, Content]:
    """Return the files to upload: the weights, and their preprocessing if it is known."""
    text = _named(spec)
    content: Content
    if text == PRETRAINED:
        from steptrain.training.inference import pretrained

        content = pretrained.as_safetensors(_torchvision_name(spec))
    elif name := hub_id(text, folder):
        if (file := _from_hub(name, WEIGHTS_FILE)) is None:
            reason = "Weights in other formats are pickles, and are not loaded"
            raise _weights_error(f"{name} has no {WEIGHTS_FILE}. {reason}")
        content = _check_safetensors(file)
    else:
        content = _local_file(text, folder)
    described = {PREPROCESSING_FILE: preprocessing.model_dump_json().encode()} if preprocessing else {}
    return {WEIGHTS_FILE: content, **described}


def preprocessing_of(spec: Spec, folder: Path) -> WeightsPreprocessing | None:
    """Read the preprocessing that local weights expect, without fetching the weights themselves."""
    if FIELD not in spec.local_paths():
        return None
    if (text := _named(spec)) == PRETRAINED:
        name = _torchvision_name(spec)
        from steptrain.training.inference import pretrained

        return pretrained.preprocessing(name)
    if hub_name := hub_id(text, folder):
        return _read_preprocessing(_from_hub(hub_name, _TIMM_CONFIG))
    file = _local_file(text, folder)
    exported = f"{file.name}.json"
    # The folder's own description files apply only to the weights file of the standard name.
    names = [PREPROCESSING_FILE, exported, _TIMM_CONFIG] if file.name == WEIGHTS_FILE else [exported]
    return _read_preprocessing(next(filter(Path.is_file, map(file.with_name, names)), None))


def _named(spec: Spec) -> str:
    """What `model.weights` says. The pretrained weights of timm's models are on Hugging Face."""
    model = spec.model
    if model.weights != PRETRAINED or model.timm_name is None:
        return model.weights or ""
    if "." in model.timm_name:
        return f"hf:{model.name}"
    from steptrain.training.inference import pretrained

    return f"hf:{pretrained.timm_repository(model.timm_name)}"


def _torchvision_name(spec: Spec) -> str:
    if spec.model.name not in TORCHVISION:
        raise _weights_error(
            f"only torchvision's architectures, such as resnet18, and timm/NAME have {PRETRAINED} weights. "
            "Give a .safetensors file or a model on Hugging Face"
        )
    return spec.model.name


def _local_file(text: str, folder: Path) -> Path:
    path = existing(FIELD, absolute(text, folder), [PRETRAINED], spec_folder=folder)
    return _check_safetensors(existing(FIELD, path / WEIGHTS_FILE) if path.is_dir() else path)


def _check_safetensors(file: Path) -> Path:
    with reading(FIELD), file.open("rb") as opened:
        start = opened.read(4)
    try:
        with safe_open(file, "numpy") as tensors:
            if tensors.keys():
                return file
        raise _weights_error(f"{shown(file)} holds no tensors")
    except SafetensorError as error:
        if start not in _PICKLE_STARTS and not file.name.lower().endswith(PICKLE_SUFFIXES):
            raise _weights_error(f"{shown(file)} is not a whole safetensors file: {error}") from None
    old, new = (Path(shown(path)).as_posix() for path in (file, file.with_suffix(".safetensors")))
    raise _weights_error(
        f"{old} is a pickle, which can run code when it is loaded. Convert its state_dict with:\n"
        '  python -c "import torch, safetensors.torch as s; '
        f"s.save_file({{k: v.clone().contiguous() for k, v in torch.load({old!r}, 'cpu').items()}}, {new!r})\""
    )


def _read_preprocessing(file: Path | None) -> WeightsPreprocessing | None:
    if file is None:
        return None
    try:
        with reading(FIELD):
            found = json.loads(file.read_bytes())
        if file.name == PREPROCESSING_FILE:
            return WeightsPreprocessing.model_validate(found)
        if file.name != _TIMM_CONFIG:
            return _from_export(found["preprocessing"])
        timm = found.get("pretrained_cfg", found)  # older releases of timm wrote it at the top level
        if "input_size" not in timm or "mean" not in timm:
            return None
        return WeightsPreprocessing(
            mean=timm["mean"],
            std=timm["std"],
            image_size=timm["input_size"][1:],
            crop_share=min(1.0, timm.get("crop_pct", 1.0)),
            interpolation="bilinear" if timm.get("interpolation") == "bilinear" else "bicubic",
        )
    except (ValueError, LookupError, TypeError, AttributeError):
        warnings.warn(f"{shown(file)} is not used: it does not give a mean, std and image size", stacklevel=1)
        return None


def _from_export(steps: dict[str, Any] | None) -> WeightsPreprocessing | None:
    """Read the description that `steptrain export` writes."""
    if steps is None or steps["kind"] != "image":
        return None
    channels, *size = steps["input_shape"]
    # One number for each channel, since three of them mean that the weights take colour images.
    mean, std = (steps[key] * channels if len(steps[key]) == 1 else steps[key] for key in ("mean", "std"))
    framing = {key: steps[key] for key in ("crop_share", "interpolation")}
    return WeightsPreprocessing.model_validate({"mean": mean, "std": std, "image_size": size, **framing})


def _from_hub(name: str, file: str) -> Path | None:
    """Return the file in Hugging Face's cache, or None if the model has no such file."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # read when the library is imported
    from huggingface_hub import errors, hf_hub_download

    repository, _, revision = name.partition("@")
    try:
        return Path(hf_hub_download(repository, file, revision=revision or None))
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise _weights_error(
            f"{name} is neither a file here nor a model on Hugging Face. If it is private or gated, set HF_TOKEN"
        ) from None
    except Exception as error:  # its releases differ in the HTTP library whose errors they let through
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        raise UnavailableError(
            f"{FIELD}: {file} of {name} is not in the cache, and cannot be fetched from Hugging Face "
            f"({type(error).__name__}). Check the network, or give a .safetensors file",
            field=FIELD,
        ) from None
