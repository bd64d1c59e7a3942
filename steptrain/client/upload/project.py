"""Finding the project that a spec's own code lives in, and catching its plainest faults before any upload."""

import ast
import difflib
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from steptrain.client.upload.paths import absolute, existing, reading, shown
from steptrain.errors import InputError
from steptrain.spec import Spec
from steptrain.spec.entry import split_entry


@dataclass(frozen=True)
class Project:
    folder: Path
    entry_files: list[Path]
    names: dict[str, str]
    """For each field that names own code, its name inside the snapshot."""


def find_project(spec: Spec, default: Path) -> Project:
    """The folder is `code`, else `default`, else the entry files' own if they lie outside that."""
    named = existing("code", absolute(spec.code, default), spec_folder=default) if spec.code else None
    if named is not None and not named.is_dir():
        raise InputError(f"code: {shown(named)} is a file. Give the project's folder", field="code")
    entries: dict[str, tuple[Path, str]] = {}
    for field, name in spec.entries.items():
        path, attribute = split_entry(name) or ("", "")
        file = existing(field, absolute(path, named or default), spec_folder=None if named else default)
        _check_source(field, file, attribute)
        entries[field] = file.parent.resolve() / file.name, attribute
    files = [file for file, _ in entries.values()]
    folder = (named or default).resolve()
    if outside := [field for field, (file, _) in entries.items() if not file.is_relative_to(folder)]:
        # Never a common ancestor of two, which could be far more than the user means to upload.
        folder = min((file.parent for file in files), key=lambda parent: len(parent.parts))
        if named or not all(file.is_relative_to(folder) for file in files):
            raise InputError(
                f"{outside[0]}: {shown(entries[outside[0]][0])} is outside the project. "
                "Set `code` to a folder that holds all of your code",
                field=outside[0],
            )
    names = {field: f"{file.relative_to(folder).as_posix()}:{name}" for field, (file, name) in entries.items()}
    return Project(folder, files, names)


def _check_source(field: str, file: Path, attribute: str) -> None:
    with reading(field):
        source = file.read_bytes()
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, os.fspath(file))
    except (SyntaxError, ValueError) as error:
        where = f" line {line}" if (line := getattr(error, "lineno", None)) else ""
        text = f"\n    {text.strip()}" if (text := getattr(error, "text", None)) else ""
        problem = "save it as UTF-8" if b"\0" in source else getattr(error, "msg", error)
        raise InputError(f"{field}: {shown(file)}{where}: {problem}{text}", field=field) from None
    name, code = attribute.partition(".")[0], ast.unparse(tree)
    # Only a name that is nowhere in a file with no way to make one up is sure to be missing.
    if not re.search(rf"\b{name}\b|import \*|def __getattr__|\b(?:globals|setattr|exec)\(", code):
        defined = [node.name for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
        near = difflib.get_close_matches(name, defined, n=1, cutoff=0.5)
        hint = f" Did you mean {near[0]}?" if near else f" It defines {', '.join(defined[:10])}." * bool(defined)
        raise InputError(f"{field}: {shown(file)} has no {name}.{hint}", field=field)
