"""Writing a trained model as safetensors, pt or ONNX, with a JSON file beside it that says how to feed it."""

import contextlib
import hashlib
import io
import json
import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.utils import _pytree as pytree

import steptrain
from steptrain.errors import ConflictError, InputError, SteptrainError
from steptrain.system.files import DRAFT_PREFIX, when_not_busy
from steptrain.system.installation import require_extra
from steptrain.training.adapters import may_export_files
from steptrain.training.inference.trained import Rebuilt, Trained, own_traceback
from steptrain.training.recipes.layers import plain_names
from steptrain.training.recipes.recipe import overrides
from steptrain.training.samples.base import CPU
from steptrain.training.samples.preprocessing import Preprocessing

# The tracer takes a size of 0 or 1 for a constant. This one is also unlike most sizes that are not the batch's.
_EXAMPLE_SAMPLES = 5
_MAX_REASON = 600

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def export(trained: Trained, file: Path, format: str, origin: Mapping[str, Any]) -> list[Path]:
    """Returns the files written: the model, its description, then any others. `file` is absolute."""
    if format == "onnx":
        require_extra("ONNX export", "onnx", {"onnx": "onnx", "onnxscript": "onnxscript"}, field="format")
    description = Path(f"{file.name}.json")
    with _draft_for(file.parent) as draft:
        signature = _write_model(trained, draft / file.name, format)
        others = [path for path in _files_in(draft) if path != Path(file.name)]
        if description in others:
            raise InputError(f"the recipe's export writes {description} itself. Choose another name", field="output")
        hashes = {other.as_posix(): _sha256(draft / other) for other in others}
        facts = {"steptrain": steptrain.__version__, **origin, "format": format, **_describe(trained), **signature}
        text = json.dumps(facts | {"files": hashes}, indent=2, ensure_ascii=False) + "\n"
        (draft / description).write_bytes(text.encode(errors="backslashreplace"))
        _check_free(file.parent, hashes, description)
        for path in (*others, Path(file.name), description):
            _move(draft / path, file.parent / path)
    return [file, *(file.parent / path for path in (description, *others))]


def export_folder(trained: Trained, folder: Path) -> list[Path]:
    """Write only what the recipe's `export` does, and return those files. `folder` is absolute."""
    remedy = f"For the weights, name a file, such as {folder / 'model.safetensors'}"
    refusal = InputError(
        f"a folder gets what the recipe's export writes, and this run has none. {remedy}", field="output"
    )
    if not may_export_files(trained.saved.spec):
        raise refusal
    with _draft_for(folder) as draft:
        with trained.rebuilt() as built:
            if not overrides(built.recipe, "export"):
                raise refusal
            with own_traceback("the recipe's export failed"):
                built.recipe.export(built.model, draft)
        if not (files := _files_in(draft)):
            raise InputError(f"the recipe's export wrote no file into the folder that it was given. {remedy}")
        _check_free(folder, {path.as_posix(): _sha256(draft / path) for path in files})
        for path in files:
            _move(draft / path, folder / path)
    return [folder / path for path in files]


@contextlib.contextmanager
def _draft_for(folder: Path) -> Iterator[Path]:
    """A hidden folder on the same disk, so that a failure leaves nothing behind and a rename is enough."""
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    try:
        drafting = tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=nearest)
    except OSError as error:
        raise InputError(f"nothing can be written in {folder}: {error.strerror}", field="output") from None
    with drafting as name:
        yield Path(name)


def _files_in(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def _write_model(trained: Trained, file: Path, format: str) -> dict[str, Any]:
    """With the recipe's files beside it. Returns what the description has to say of an ONNX graph."""
    signature, weights = {}, trained.saved.weights
    if format == "onnx" or may_export_files(trained.saved.spec):
        with trained.rebuilt() as built:
            weights = built.weights
            if format == "onnx":
                graph = _trace(built, trained.saved.preprocessing)
                signature = _signature(graph)
            with own_traceback("the recipe's export failed"):
                built.recipe.export(built.model, file.parent)
            if built.has_own_inputs and trained.saved.preprocessing:
                warnings.warn(
                    "The description holds the spec's preprocessing, and not what the recipe adds to it.", stacklevel=1
                )
    if file.exists():
        raise InputError(f"the recipe's export writes {file.name} itself. Choose another name", field="output")
    weights = plain_names(weights)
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
        tensors[name] = value.clone() if (storage := value.untyped_storage().data_ptr()) in seen else value
        seen.add(storage)
        tensors[name] = tensors[name].contiguous()
    return tensors


def _describe(trained: Trained) -> dict[str, Any]:
    spec, preprocessing = trained.saved.spec, trained.saved.preprocessing
    unnamed = spec.recipe is not None and spec.model.is_default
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


def _check_free(folder: Path, hashes: Mapping[str, str], description: Path | None = None) -> None:
    """A file that the user did not name is replaced only if it is the same, or as `description` says it was written."""
    earlier = _earlier_files(folder / description) if description else {}
    taken = [str(description)] if earlier is None else []
    for name, digest in hashes.items():
        path = folder / name
        if path.is_file():
            free = _sha256(path) in (digest, (earlier or {}).get(name))
        else:
            free = not path.exists() and not path.is_symlink() and not any(parent.is_file() for parent in path.parents)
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


class _Called(BaseException):
    """Ends the recipe's code at its call of the model, past any `except Exception` of its own."""


def _trace(built: Rebuilt, preprocessing: Preprocessing | None) -> torch.onnx.ONNXProgram:
    """Trace the model into an ONNX graph that takes batches of any size."""
    with own_traceback("no example input could be made for ONNX"):
        args, kwargs = _example(built, preprocessing)
        with torch.no_grad():
            output = built.model(*args, **kwargs)
    inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    shapes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    batch = torch.export.Dim("batch")
    for tensor in inputs:
        if _EXAMPLE_SAMPLES in tensor.shape:
            shapes[tensor] = {tensor.shape.index(_EXAMPLE_SAMPLES): batch}
    try:
        with _quietly():
            graph = torch.onnx.export(
                built.model,
                args,
                kwargs=kwargs,
                dynamo=True,
                dynamic_shapes=shapes.dynamic_shapes(built.model, args, kwargs),  # type: ignore[no-untyped-call]
                input_names=["input"] if len(inputs) == 1 else None,
                output_names=["output"] if isinstance(output, torch.Tensor) else None,
                verbose=False,
            )
    except Exception as error:
        cause = error.__cause__ or error  # the exporter's own message is a page of advice to its developers
        raise _refusal(f"{type(cause).__name__}: {str(cause).strip().splitlines()[0][:_MAX_REASON]}") from error
    assert graph is not None
    if len(shapes) and all(isinstance(size, int) for value in _signature(graph)["inputs"] for size in value["shape"]):
        raise _refusal("its forward method depends on the size of the batch")
    return graph


def _signature(graph: torch.onnx.ONNXProgram) -> dict[str, Any]:
    def describe(value: Any) -> dict[str, Any]:
        shape = [size if isinstance(size, int) else str(size) for size in value.shape or ()]
        return {"name": value.name, "dtype": value.dtype and value.dtype.numpy().name, "shape": shape}

    return {
        "inputs": [*map(describe, graph.model.graph.inputs)],
        "outputs": [*map(describe, graph.model.graph.outputs)],
    }


def _example(built: Rebuilt, preprocessing: Preprocessing | None) -> Arguments:
    """What the recipe passes to the model when it scores a batch."""
    batch: Any
    if preprocessing is None or built.has_own_inputs:
        samples = built.training_samples()
        batch = samples.fetch(torch.arange(_EXAMPLE_SAMPLES) % len(samples), CPU)
    else:
        batch = torch.zeros(_EXAMPLE_SAMPLES, *preprocessing.shape), torch.zeros(_EXAMPLE_SAMPLES, dtype=torch.int64)
    calls: list[Arguments] = []

    def intercept(_model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append((args, kwargs))
        raise _Called

    if not isinstance(built.model, torch.jit.ScriptModule):  # which takes no hooks
        hook = built.model.register_forward_pre_hook(intercept, with_kwargs=True, prepend=True)
        with hook, contextlib.suppress(_Called), torch.no_grad():
            built.recipe.metrics(built.model, batch)
    example: Arguments = calls[0] if calls else ((batch[0] if isinstance(batch, tuple | list) else batch,), {})
    # The tracer would take a tensor that is passed twice for one input.
    copied: Arguments = pytree.tree_map_only(torch.Tensor, torch.clone, example)
    return copied


def _refusal(reason: str) -> SteptrainError:
    return SteptrainError(f"the model cannot be exported to ONNX ({reason}). Export it as safetensors or pt")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter prints, logs and warns about its own workings, and on failure prints the graph so far."""
    disabled, sink = logging.root.manager.disable, io.StringIO()
    logging.disable()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(sink),
            contextlib.redirect_stderr(sink),
        ):
            yield
    finally:
        logging.disable(disabled)
