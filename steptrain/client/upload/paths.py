"""Resolves the local paths in a spec, and explains those that are wrong."""

import contextlib
import difflib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from steptrain.client.connection import Json
from steptrain.spec import merge
from steptrain.spec.materials import BUILTIN_DATA, PRETRAINED, is_percentage, is_reference, split_entry
from steptrain.spec.validation import field_error

PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".tar")

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?:@[\w./-]+)?", re.ASCII)


def anchor(document: Json, folder: Path) -> Json:
    """Make the paths in an unvalidated spec absolute, so that it means the same from any working folder."""
    document = merge(document, {})  # a copy, with short forms written out

    def rewrite(section: str, key: str, change: Callable[[str], str]) -> None:
        part = document.get(section)
        if isinstance(part, dict) and isinstance(part.get(key), str):
            document[section] = part | {key: change(part[key])}

    def path(value: Any) -> Any:
        return str(absolute(value, folder)) if isinstance(value, str) and value and not is_reference(value) else value

    def entry(name: str) -> str:
        if (parts := split_entry(name)) is None or is_reference(code):
            return name
        file = absolute(parts[0], folder)
        if isinstance(code, str) and not (file.is_relative_to(code) and os.path.lexists(file)):
            file = absolute(parts[0], Path(code))  # as it will be named in the snapshot
        return f"{file}:{parts[1]}"

    if code := path(document.get("code")):
        document["code"] = code
    rewrite("model", "name", entry)
    rewrite("recipe", "name", entry)
    match document.get("recipe"):
        case {"datamodule": {"name": str(name)}}:
            document = merge(document, {"recipe": {"datamodule": {"name": entry(name)}}})
    rewrite("model", "weights", lambda text: _anchor_weights(text, folder))
    rewrite("data", "source", lambda text: text if text in BUILTIN_DATA else path(text))
    for split in ("validation", "test"):
        rewrite("data", split, lambda text: text if is_percentage(text) else path(text))
    match document.get("files"):
        case dict(named):
            document["files"] = {name: path(value) for name, value in named.items()}
        case list(values) | tuple(values):
            document["files"] = [*map(path, values)]
        case str(value):
            document["files"] = path(value)
    return document


def _anchor_weights(text: str, folder: Path) -> str:
    if not text or text == PRETRAINED or is_reference(text):
        return text
    return f"hf:{name}" if (name := hub_id(text, folder)) else str(absolute(text, folder))


def hub_id(text: str, folder: Path) -> str | None:
    """Return the Hugging Face model that `model.weights` names, or None if it could be a mistyped path."""
    if text.startswith("hf:"):
        return text.removeprefix("hf:")
    local = text.lower().endswith((".safetensors", *PICKLE_SUFFIXES)) or os.path.lexists(folder / text.split("/")[0])
    return text if _HUB_ID.fullmatch(text) and not local else None


def absolute(text: str, folder: Path) -> Path:
    """Make a path absolute without resolving links, so that a file keeps the name that the user gave it."""
    path = Path(text)
    with contextlib.suppress(RuntimeError, ValueError):  # no such user: then the tilde is part of a name
        path = path.expanduser()
    if "\\" in text and not os.path.lexists(folder / path):  # written on Windows
        path = Path(str(path).replace("\\", "/"))
    return Path(os.path.normpath(folder.absolute() / path))


def shown(path: Path) -> str:
    """Format a path relative to the working folder, if it is inside that."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def existing(field: str, path: Path, other_names: Iterable[str] = (), *, spec_folder: Path | None = None) -> Path:
    """Return the path, or raise an InputError that suggests a neighbour or one of `other_names`.

    `spec_folder` is where the spec's relative paths start, which may not be where its author thinks.
    """
    with reading(field):
        if path.exists():
            return path
    gap = next((part for part in reversed((path, *path.parents)) if not part.exists()), path)
    choices = {name: name for name in other_names}
    with contextlib.suppress(OSError):
        choices |= {near.name.lower(): shown(near / path.relative_to(gap)) for near in gap.parent.iterdir()}
    near = difflib.get_close_matches(gap.name.lower(), choices, n=1)
    if near and choices[near[0]] != shown(path):
        hint = f" Did you mean {choices[near[0]]}?"
    else:
        hint = f" Give a path, or one of {', '.join(other_names)}." if other_names else ""
    if spec_folder is not None and spec_folder != Path.cwd() and path.is_relative_to(spec_folder):
        meant = Path.cwd() / path.relative_to(spec_folder)
        with contextlib.suppress(OSError, ValueError):  # on Windows, no relative path leads to another drive
            if meant.exists():
                hint = f" Did you mean {Path(os.path.relpath(meant, spec_folder)).as_posix()}?"
        hint = f" Paths in a spec file start from its folder, {shown(spec_folder)}.{hint}"
    raise field_error(field, f"there is no {shown(path)}.{hint}")


@contextlib.contextmanager
def reading(field: str) -> Iterator[None]:
    """Report a file that cannot be read as an error in the field that names it."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        file = shown(Path(os.fsdecode(error.filename)))
        raise field_error(field, f"{file} cannot be read: {error.strerror}") from None
