"""A spec as the user gave it, as a file or a dict, with the folder that its paths are relative to."""

import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from steptrain.client.connection import Connection, Json, Transfer
from steptrain.client.determined import is_config, translate
from steptrain.client.upload.paths import anchor
from steptrain.spec import Spec, merge, parse_spec
from steptrain.spec.files import apply_assignments, read_spec_file
from steptrain.spec.validation import check_document, field_error

GivenSpec = Mapping[str, Any] | str | os.PathLike[str] | None


@dataclass(frozen=True)
class SpecSource:
    given: Json
    anchored: Json
    """The same with absolute paths. A host that starts in this process changes the working folder."""
    folder: Path

    @classmethod
    def of(cls, spec: GivenSpec, assignments: Iterable[str] = ()) -> Self:
        """Paths in a file are relative to its folder, and all others to the working folder."""
        folder, assignments = Path.cwd(), list(assignments)
        if isinstance(spec, str | os.PathLike):
            document = read_spec_file(spec)
            folder = Path(os.path.normpath(Path(spec).expanduser().absolute().parent))
        elif isinstance(spec, Mapping):
            document = _as_document(spec)
        else:
            parse_spec(spec)  # raises for anything but None
            document = {}
        check_document(document)
        if is_config(document):
            document, assignments = translate(document, folder, assignments)
        anchored = anchor(apply_assignments(anchor(document, folder), assignments), Path.cwd())
        return cls(apply_assignments(document, assignments), anchored, folder)

    def upload(self, connection: Connection) -> Json:
        """Upload what the spec names, and return it with references. An invalid spec starts no host."""
        return self.upload_through(Transfer(connection))

    def upload_through(self, transfer: Transfer) -> Json:
        return self._upload(transfer, self.anchored, parse_spec(self.anchored), None)

    def upload_as_changes(self, connection: Connection, current: Json) -> Json:
        """Like `upload`, for changes to a run whose spec is `current`."""
        changes = self.anchored
        if changes.keys().isdisjoint({"model", "recipe", "data", "code", "files"}):
            return self.given
        if current.get("code") and "code" not in changes:  # then an entry is a file of the run's snapshot
            changes = anchor(self.given | {"code": current["code"]}, self.folder)
        return self._upload(Transfer(connection), changes, parse_spec(merge(current, changes)), current.get("code"))

    def _upload(self, transfer: Transfer, document: Json, spec: Spec, earlier_code: str | None) -> Json:
        if not spec.local_paths():
            return self.given
        from steptrain.client.upload.prepare import upload  # most commands need none of what this imports

        return merge(document, upload(transfer, spec, self.folder, earlier_code))


def _as_document(spec: Mapping[str, object]) -> Json:
    """Copy a spec, with text in place of paths, classes and functions. Validation rejects any other object."""
    document = {key: _paths_as_text(key, value) for key, value in spec.items()}
    for key in ("model", "recipe"):
        section = document.get(key)
        if callable(section):
            document[key] = _entry_for(section, key)
        elif isinstance(section, dict) and callable(section.get("name")):
            document[key] = section | {"name": _entry_for(section["name"], f"{key}.name")}
    return document


def _paths_as_text(key: str, value: object, depth: int = 0) -> object:
    # A path in `args` would mean nothing on the machine that trains, so validation rejects it.
    if key == "args":
        return value
    if isinstance(value, os.PathLike):
        return str(Path(value).expanduser().absolute())
    if depth < 2 and isinstance(value, Mapping):
        return {name: _paths_as_text(name, item, depth + 1) for name, item in value.items()}
    if depth < 2 and isinstance(value, list | tuple):
        return [_paths_as_text(key, item, depth + 1) for item in value]
    return value


def _entry_for(target: object, field: str) -> str:
    invalid = functools.partial(field_error, field)
    if not (inspect.isclass(target) or inspect.isfunction(target)):
        raise invalid(f"give the class itself, with its arguments under `args`, not a {type(target).__name__} object")
    name, module = target.__qualname__, sys.modules.get(target.__module__)
    file = Path(getattr(module, "__file__", None) or "").absolute()
    if file.suffix != ".py" or not file.is_file():
        raise invalid(
            f"{name} is defined in a notebook cell or at a prompt, so it cannot be uploaded. Put it in a "
            f'file, by starting its cell with `%%writefile net.py`, and give "net.py:{target.__name__}"'
        )
    if functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module) is None:
        raise invalid(f"{name} cannot be imported from {file.name}. Define it at the top level of that file")
    if any(file.is_relative_to(sysconfig.get_path(kind)) for kind in ("purelib", "platlib")):
        raise invalid(f"{name} belongs to an installed package. Give a function of your own that returns it")
    if target.__module__ == "__main__" and b"__main__" not in file.read_bytes():
        raise invalid(
            f"training imports {file.name} to get {name}, which would start the run again. "
            'Move the calls to steptrain under `if __name__ == "__main__":`'
        )
    return f"{file}:{name}"
