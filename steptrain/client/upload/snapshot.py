"""Finding the project that holds a spec's own code, and choosing which of its files are uploaded."""

import ast
import difflib
import heapq
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rich.filesize import decimal

from steptrain.client.upload.exclusions import (
    IGNORE_FILES,
    Ignores,
    is_always_excluded,
    is_bulk,
    is_secret,
    relative_name,
)
from steptrain.client.upload.paths import absolute, existing, reading, shown
from steptrain.embedded.home import Home
from steptrain.errors import InputError, TooLargeError
from steptrain.spec import Spec
from steptrain.spec.document import field_error
from steptrain.spec.materials import split_entry
from steptrain.uploads.bundles import CODE_LIMITS, is_safe_path

_NAMED_FILES = 5


@dataclass(frozen=True)
class LocalProject:
    folder: Path
    entry_files: list[Path]
    names: dict[str, str]
    """For each field that names own code, its name inside the snapshot."""


def find_project(spec: Spec, default: Path) -> LocalProject:
    """Find the project folder: `code`, else `default`, else the entry files' folder if they are outside that."""
    named = existing("code", absolute(spec.code, default), spec_folder=default) if spec.code else None
    if named is not None and not named.is_dir():
        raise field_error("code", f"{shown(named)} is a file. Give the project's folder")
    entries: dict[str, tuple[Path, str]] = {}
    for key, name in spec.entries.items():
        path, attribute = split_entry(name) or ("", "")
        file = existing(key, absolute(path, named or default), spec_folder=None if named else default)
        _check_source(key, file, attribute)
        entries[key] = file.parent.resolve() / file.name, attribute
    files = [file for file, _ in entries.values()]
    folder = (named or default).resolve()
    if outside := [key for key, (file, _) in entries.items() if not file.is_relative_to(folder)]:
        # Never a common ancestor of two, which could be far more than the user means to upload.
        folder = min((file.parent for file in files), key=lambda parent: len(parent.parts))
        if named or not all(file.is_relative_to(folder) for file in files):
            problem = f"{shown(entries[outside[0]][0])} is outside the project"
            raise field_error(outside[0], f"{problem}. Set `code` to a folder that holds all of your code")
    names = {key: f"{file.relative_to(folder).as_posix()}:{name}" for key, (file, name) in entries.items()}
    return LocalProject(folder, files, names)


def _check_source(key: str, file: Path, attribute: str) -> None:
    with reading(key):
        source = file.read_bytes()
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, os.fspath(file))
    except (SyntaxError, ValueError) as error:
        where = f" line {line}" if (line := getattr(error, "lineno", None)) else ""
        text = f"\n    {text.strip()}" if (text := getattr(error, "text", None)) else ""
        problem = "save it as UTF-8" if b"\0" in source else getattr(error, "msg", error)
        raise field_error(key, f"{shown(file)}{where}: {problem}{text}") from None
    name, code = attribute.partition(".")[0], ast.unparse(tree)
    # The name is surely missing only if it appears nowhere, and the file cannot define names dynamically.
    if not re.search(rf"\b{name}\b|import \*|def __getattr__|\b(?:globals|setattr|exec)\(", code):
        defined = [node.name for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
        hint = f" It defines {', '.join(defined[:10])}." if defined else ""
        if near := difflib.get_close_matches(name, defined, n=1, cutoff=0.5):
            hint = f" Did you mean {near[0]}?"
        raise field_error(key, f"{shown(file)} has no {name}.{hint}")


@dataclass(frozen=True)
class CodeSnapshot:
    files: dict[str, Path]
    left_out: list[str]
    """The paths that are sent in other uploads."""
    notice: str | None
    """One line about the files that were left out by default."""


def take_snapshot(project: Path, entries: Iterable[Path], elsewhere: Iterable[Path]) -> CodeSnapshot:
    """List the project. `entries` must be in it, and `elsewhere` are the paths that are sent in other uploads."""
    project = project.resolve()
    left_out = {path for path in map(Path.resolve, elsewhere) if path.is_relative_to(project)}
    walk = _Walk(project, frozenset(left_out), frozenset(_data_folders(project)), _own_folders())
    files: dict[str, Path] = {}
    sizes: dict[str, int] = {}
    for path in walk.files(project, Ignores.above(project), ()):
        name = path.relative_to(project).as_posix()
        if not is_safe_path(name):
            warnings.warn(f"{name!r} is left out of the code, because of the characters in its name", stacklevel=1)
            continue
        files[name], sizes[name] = path, path.stat().st_size
        if len(files) > CODE_LIMITS.files:
            break
    _check_limits(project, sizes)
    for entry in entries:
        if entry.relative_to(project).as_posix() not in files:
            raise InputError(
                f"code: {shown(entry)} would not be uploaded. A .gitignore or .steptrainignore names it, or it lies "
                "in a dot folder, a virtual environment or a cache. Move it, or include it with a `!` line in "
                ".steptrainignore",
                field="code",
            )
    return CodeSnapshot(files, [path.relative_to(project).as_posix() for path in left_out], _notice(walk))


def _data_folders(project: Path) -> set[Path]:
    folders = {Path(os.environ.get("STEPTRAIN_DATA_DIR") or "data").expanduser().resolve(), project / "data"}
    return {folder for folder in folders if project in folder.parents}


def _own_folders() -> frozenset[Path]:
    home = Home.from_environment()
    return frozenset({home.path, Path(os.environ.get("STEPTRAIN_STORE") or home.store).expanduser().resolve()})


@dataclass(frozen=True)
class _Walk:
    project: Path
    elsewhere: frozenset[Path]
    """Sent in other uploads, so only their Python files are included."""
    data_folders: frozenset[Path]
    """By default only their Python files are included, since `data` is also a usual name for a package."""
    excluded: frozenset[Path]
    skipped: Counter[str] = field(default_factory=Counter)
    """Counts of the files that a `!` line could include, by their top-level file or folder."""
    secrets: list[str] = field(default_factory=list)

    def files(self, folder: Path, ignores: Ignores, above: tuple[Path, ...]) -> Iterator[Path]:
        real_folder = folder.resolve()
        if real_folder in above:  # a link back up
            return
        ignores, is_elsewhere = ignores.entering(folder), _within(real_folder, self.elsewhere)
        with os.scandir(folder) as children:
            found = sorted((child.name, child.is_dir(), child.is_symlink()) for child in children)
        for name, is_folder, is_link in found:
            is_code = is_folder or name.endswith(".py")
            path = folder / name
            if (is_elsewhere and not is_code) or ignores.ignores(path, is_folder=is_folder):
                continue
            # A junction on Windows is a folder that leads elsewhere without being a link.
            real = path.resolve() if is_link or is_folder else real_folder / name
            if real in self.excluded or (not is_code and _within(real, self.elsewhere)):
                continue
            if is_always_excluded(path):
                if is_secret(path):
                    self.secrets.append(relative_name(path, self.project, is_folder))
                continue
            if self._is_optional(path, real, is_code) and not ignores.reincludes(path, is_folder=is_folder):
                if name not in IGNORE_FILES:
                    top, *below = path.relative_to(self.project).parts
                    self.skipped[f"{top}/" if is_folder or below else top] += 1
                continue
            if real != real_folder / name and not self._may_follow(path, real):
                continue
            if is_folder:
                yield from self.files(path, ignores, (*above, real_folder))
            elif path.is_file():
                yield path

    def _is_optional(self, path: Path, real: Path, is_code: bool) -> bool:
        """True if only a `!` line includes this path. A link is judged by its target."""
        names = [path.name]
        if real != path and real.is_relative_to(self.project):
            names += real.relative_to(self.project).parts
        if any(name.startswith(".") for name in names):
            return True
        return not is_code and (_within(real, self.data_folders) or _within(path, self.data_folders) or is_bulk(real))

    def _may_follow(self, link: Path, real: Path) -> bool:
        if not real.is_relative_to(self.project):
            if not _within(link, self.elsewhere | self.data_folders):
                warnings.warn(f"{shown(link)} is left out of the code: it links to outside the project", stacklevel=1)
            return False
        way = [path for path in (real, *real.parents) if self.project in path.parents]
        return not any(path in self.excluded or is_always_excluded(path) for path in way)


def _within(path: Path, places: Iterable[Path]) -> bool:
    return any(path.is_relative_to(place) for place in places)


def _notice(walk: _Walk) -> str | None:
    parts = []
    if walk.skipped:
        names = [
            f"{count:,} in {name}" if name.endswith("/") and not name.startswith(".") else name
            for name, count in walk.skipped.most_common()
        ]
        parts.append(f"data, media and dot files ({first_few(names)}), which a `!` line in .steptrainignore includes")
    if walk.secrets:
        parts.append(f"what may be secret ({first_few(walk.secrets)})")
    return f"Left out of the code: {'; '.join(parts)}." if parts else None


def first_few(names: list[str]) -> str:
    """Join the first few names, and say how many more there are."""
    listed, more = ", ".join(names[:_NAMED_FILES]), len(names) - _NAMED_FILES
    return f"{listed} and {more:,} more" if more > 0 else listed


def _check_limits(project: Path, sizes: dict[str, int]) -> None:
    try:
        CODE_LIMITS.check(len(sizes), sum(sizes.values()))
    except TooLargeError as error:
        if len(sizes) > CODE_LIMITS.files:
            counts = Counter(name.partition("/")[0] + "/" if "/" in name else "./" for name in sizes)
            most = [f"{name} ({count:,} files)" for name, count in counts.most_common(_NAMED_FILES)]
        else:
            largest = heapq.nlargest(_NAMED_FILES, sizes, key=sizes.__getitem__)
            most = [f"{name} ({decimal(sizes[name])})" for name in largest]
        raise TooLargeError(
            f"code: the project folder {project} cannot be uploaded: {error.message}. The largest: {', '.join(most)}. "
            "List what is not code in .steptrainignore, name it under `files`, or set `code` to a smaller folder",
            field="code",
        ) from None
