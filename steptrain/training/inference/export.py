"""Writing a trained model in forms that need no steptrain, with a JSON file beside it that says how to feed it."""

import contextlib
import hashlib
import json
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import steptrain
from steptrain.errors import ConflictError, InputError
from steptrain.spec.materials import ModelSpec
from steptrain.system.files import DRAFT_PREFIX, when_not_busy
from steptrain.system.installation import require_extra
from steptrain.training.adapters import adapter_for
from steptrain.training.inference import onnx_export
from steptrain.training.inference.trained import Trained, own_traceback
from steptrain.training.learner import fine_tuning
from steptrain.training.recipes.recipe import overrides
from steptrain.training.samples.preprocessing import Preprocessing


def export(trained: Trained, file: Path, format: str, origin: Mapping[str, Any]) -> list[Path]:
    """Returns the files written: the model, its description, then any others. `file` is absolute."""
    if format == "onnx":
        require_extra("ONNX export", "onnx", {"onnx": "onnx", "onnxscript": "onnxscript"}, field="format")
    description = Path(f"{file.name}.json")
    # Everything is made on the same disk first, so that a failure leaves nothing behind and a rename is enough.
    nearest = next(folder for folder in file.parents if folder.exists())
    try:
        drafting = tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=nearest)
    except OSError as error:
        raise InputError(f"{file} cannot be written: {error.strerror}", field="output") from None
    with drafting as name:
        draft = Path(name)
        signature = _write_model(trained, draft / file.name, format)
        others = sorted({path.relative_to(draft) for path in draft.rglob("*") if path.is_file()} - {Path(file.name)})
        if description in others:
            raise InputError(f"the recipe's export writes {description} itself. Choose another name", field="output")
        hashes = {other.as_posix(): _sha256(draft / other) for other in others}
        facts = {"steptrain": steptrain.__version__, **origin, "format": format, **_describe(trained), **signature}
        text = json.dumps(facts | {"files": hashes}, indent=2, ensure_ascii=False) + "\n"
        (draft / description).write_bytes(text.encode(errors="backslashreplace"))
        _check_free(file.parent, description, hashes)
        for path in (*others, Path(file.name), description):
            _move(draft / path, file.parent / path)
    return [file, *(file.parent / path for path in (description, *others))]


def _write_model(trained: Trained, file: Path, format: str) -> dict[str, Any]:
    """With the recipe's files beside it. Returns what the description has to say of an ONNX graph."""
    signature = {}
    adapter = adapter_for(trained.saved.spec)
    may_export_files = overrides(adapter, "export") if adapter else trained.saved.spec.recipe is not None
    if format == "onnx" or may_export_files:
        with trained.rebuilt() as built:
            if format == "onnx":
                graph = onnx_export.convert(built, trained.saved.preprocessing)
                signature = onnx_export.signature(graph)
            with own_traceback("the recipe's export failed"):
                built.recipe.export(built.model, file.parent)
            if built.has_own_inputs and trained.saved.preprocessing:
                warnings.warn(
                    "The description holds the spec's preprocessing, and not what the recipe adds to it.", stacklevel=1
                )
    if file.exists():
        raise InputError(f"the recipe's export writes {file.name} itself. Choose another name", field="output")
    weights = fine_tuning.plain_names(trained.saved.weights)
    if format == "onnx":
        graph.save(file)
    elif format == "pt":
        with file.open("wb") as sink:
            torch.save(weights, sink)
    else:
        file.write_bytes(safetensors.torch.save(_unshared(weights), metadata={"format": "pt"}))
    return signature


def _unshared(weights: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """A tied weight is copied for each of its names: safetensors cannot share, and a strict load wants them all."""
    seen, tensors = set(), {}
    for name, value in weights.items():
        if not isinstance(value, torch.Tensor) or value.is_sparse:
            raise InputError(
                f"format: safetensors holds only dense tensors, and {name} is none. Use pt", field="format"
            )
        tensors[name] = value.clone() if id(value) in seen else value
        seen.add(id(value))
    return tensors


def _describe(trained: Trained) -> dict[str, Any]:
    spec, preprocessing = trained.saved.spec, trained.saved.preprocessing
    unnamed = spec.recipe is not None and spec.model == ModelSpec()
    return {
        "model": None if unnamed else {"name": spec.model.name, "args": spec.model.args},
        "recipe": spec.recipe and {"name": spec.recipe.name, "args": spec.recipe.args},
        "classes": preprocessing and preprocessing.form.classes,
        "preprocessing": preprocessing and _steps(preprocessing),
    }


def _steps(preprocessing: Preprocessing) -> dict[str, Any]:
    """In the order in which they apply. docs/results.md has the same as code."""
    form = preprocessing.form
    framing = {"crop_share": form.crop_share, "interpolation": form.interpolation} if form.kind == "image" else {}
    return {
        "kind": form.kind,
        "columns": form.columns,
        "shape": form.shape,
        **framing,
        "divide_by": 255 if form.dtype == "uint8" else 1,
        "input_shape": preprocessing.shape,
        "mean": preprocessing.mean or [0.0],
        "std": preprocessing.std or [1.0],
    }


def _check_free(folder: Path, description: Path, hashes: Mapping[str, str]) -> None:
    """The user named only the model's file. Any other is replaced only if this export wrote it, and it is unedited."""
    earlier = _earlier_files(folder / description)
    taken = [description.name] if earlier is None else []
    for name, digest in hashes.items():
        path = folder / name
        if path.is_file():
            free = _sha256(path) in (digest, (earlier or {}).get(name))
        else:
            free = not path.exists() and not any(parent.is_file() for parent in path.parents)
        taken += [] if free else [name]
    if taken:
        raise ConflictError(
            f"the export would overwrite {', '.join(taken)} in {folder}. Move that away, or export to another folder",
            field="output",
        )


def _earlier_files(description: Path) -> dict[str, str] | None:
    """None if something other than a description is in its place."""
    if not description.exists():
        return {}
    with contextlib.suppress(OSError, ValueError, RecursionError):
        match json.loads(description.read_bytes()):
            case {"steptrain": str(), "files": dict(files)}:
                return files
    return None


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    when_not_busy(lambda: source.replace(target))


def _sha256(file: Path) -> str:
    with file.open("rb") as source:
        return hashlib.file_digest(source, "sha256").hexdigest()
