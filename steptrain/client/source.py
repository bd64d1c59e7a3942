"""A spec as its author gave it, with the folder that its paths start from."""

import functools
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from steptrain.client.connection import Connection, Json
from steptrain.client.determined import is_config, translate
from steptrain.client.upload.paths import anchor
from steptrain.errors import InputError
from steptrain.spec import merge, parse_spec
from steptrain.spec.document import check_document
from steptrain.spec.files import apply_assignments, read_spec_file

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
            document = as_document(spec)
        else:
            parse_spec(spec)  # says what is wrong with anything but None
            document = {}
        check_document(document)
        if is_config(document):
            document, assignments = translate(document, folder, assignments)
        anchored = anchor(apply_assignments(anchor(document, folder), assignments), Path.cwd())
        return cls(apply_assignments(document, assignments), anchored, folder)

    def upload(self, connection: Connection) -> Json:
        """The uploaded form. A bad spec starts no host and makes no folder."""
        spec = parse_spec(self.anchored)
        if not spec.local_paths():
            return self.given
        from steptrain.client.upload.prepare import upload  # most commands need none of what this loads

        return merge(self.anchored, upload(connection, spec, self.folder))

    def upload_as_changes(self, connection: Connection, current: Json) -> Json:
        """The same for changes to the spec of a run, which is `current`."""
        changes = self.anchored
        if not _may_name_paths(changes):
            return self.given
        if current.get("code") and "code" not in changes:  # then an entry is a file of the run's snapshot
            changes = anchor(self.given | {"code": current["code"]}, self.folder)
        spec = parse_spec(merge(current, changes))
        if not spec.local_paths():
            return self.given
        from steptrain.client.upload.prepare import upload

        return merge(changes, upload(connection, spec, self.folder, current.get("code")))


def _may_name_paths(changes: Json) -> bool:
    return not changes.keys().isdisjoint({"model", "recipe", "data", "code", "files"})


def as_document(spec: Mapping[str, object]) -> Json:
    """A copy with text in place of such objects. Anything else that is not JSON is left for validation."""
    document = {key: _paths_as_text(key, value) for key, value in spec.items()}
    for key in ("model", "recipe"):
        section = document.get(key)
        if callable(section):
            document[key] = _entry_for(section, key)
        elif isinstance(section, dict) and callable(section.get("name")):
            document[key] = section | {"name": _entry_for(section["name"], f"{key}.name")}
    return document


def _paths_as_text(key: str, value: object, depth: int = 0) -> object:
    # A path in `args` would mean nothing on the machine that trains, so it is left to be refused.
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
    def refusal(problem: str) -> InputError:
        return InputError(f"{field}: {problem}", field=field)

    if not (inspect.isclass(target) or inspect.isfunction(target)):
        raise refusal(f"give the class itself, with its arguments under `args`, not a {type(target).__name__} object")
    name, module = target.__qualname__, sys.modules.get(target.__module__)
    file = Path(getattr(module, "__file__", None) or "").absolute()
    if file.suffix != ".py" or not file.is_file():
        raise refusal(
            f"{name} is defined in a notebook cell or at a prompt, so it cannot travel with the run. Put it in a "
            f'file, by starting its cell with `%%writefile net.py`, and give "net.py:{target.__name__}"'
        )
    if functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module) is None:
        raise refusal(f"{name} cannot be imported from {file.name}. Define it at the top level of that file")
    if any(file.is_relative_to(sysconfig.get_path(kind)) for kind in ("purelib", "platlib")):
        raise refusal(f"{name} belongs to an installed package. Give a function of your own that returns it")
    if target.__module__ == "__main__" and b"__main__" not in file.read_bytes():
        raise refusal(
            f"training imports {file.name} to get {name}, which would start the run again. "
            'Move the calls to steptrain under `if __name__ == "__main__":`'
        )
    return f"{file}:{name}"
