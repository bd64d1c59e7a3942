"""A spec as its author gave it, with the folder that its paths start from."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from steptrain.client.connection import Connection, Json
from steptrain.client.determined.translation import is_config, translate
from steptrain.client.upload.objects import as_document
from steptrain.client.upload.paths import anchor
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
