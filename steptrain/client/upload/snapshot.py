"""Choosing the files of a project that travel with a run."""

import ast
import dataclasses
import difflib
import heapq
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from steptrain.client.upload.exclusions import IGNORE_FILES, Ignores, is_bulk, is_secret, never_travels
from steptrain.client.upload.paths import absolute, existing, reading, shown
from steptrain.embedded.home import Home
from steptrain.errors import InputError, TooLargeError
from steptrain.spec import Spec
from steptrain.spec.materials import split_entry
from steptrain.uploads.bundles import CODE_LIMITS, is_safe_path

_NAMED_FILES = 5


@dataclass(frozen=True)
class Snapshot:
    files: dict[str, Path]
    left_out: list[str]
    """What travels in other uploads."""
    notice: str | None
    """One line about what stays behind though the user never said so."""


def take_snapshot(project: Path, entries: Iterable[Path], elsewhere: Iterable[Path]) -> Snapshot:
    """List the project. `entries` must be in it, and `elsewhere` are the paths that travel in other uploads."""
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
                "in a dot folder, a virtual environment or a cache. Move it, or take it back with a `!` line in "
                ".steptrainignore",
                field="code",
            )
    return Snapshot(files, [path.relative_to(project).as_posix() for path in left_out], _notice(walk))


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
    """Of these only Python files are taken."""
    data_folders: frozenset[Path]
    """Of these too, unless others are taken back. `data` is also a usual name for a package."""
    barred: frozenset[Path]
    passed_over: Counter[str] = dataclasses.field(default_factory=Counter)
    """How many files a `!` line could take back, by their name or folder at the top of the project."""
    secrets: list[str] = dataclasses.field(default_factory=list)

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
            if real in self.barred or (not is_code and _within(real, self.elsewhere)):
                continue
            if never_travels(path):
                if is_secret(path):
                    self.secrets.append(path.relative_to(self.project).as_posix() + "/" * is_folder)
                continue
            if self._is_optional(path, real, is_code) and not ignores.takes_back(path, is_folder=is_folder):
                if name not in IGNORE_FILES:
                    top, *below = path.relative_to(self.project).parts
                    self.passed_over[top + "/" * (is_folder or bool(below))] += 1
                continue
            if real != real_folder / name and not self._may_follow(path, real):
                continue
            if is_folder:
                yield from self.files(path, ignores, (*above, real_folder))
            elif path.is_file():
                yield path

    def _is_optional(self, path: Path, real: Path, is_code: bool) -> bool:
        """Whether it travels only if it is taken back. A link counts as what it leads to."""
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
        return not any(path in self.barred or never_travels(path) for path in way)


def _within(path: Path, places: Iterable[Path]) -> bool:
    return any(path.is_relative_to(place) for place in places)


def _notice(walk: _Walk) -> str | None:
    parts = []
    if walk.passed_over:
        names = [
            f"{count:,} in {name}" if name.endswith("/") and not name.startswith(".") else name
            for name, count in walk.passed_over.most_common()
        ]
        parts.append(f"data, media and dot files ({some_of(names)}), which a `!` line in .steptrainignore takes back")
    if walk.secrets:
        parts.append(f"what may be secret ({some_of(walk.secrets)})")
    return f"Left out of the code: {'; '.join(parts)}." if parts else None


def some_of(names: list[str]) -> str:
    """The first few, and how many more there are."""
    more = len(names) - _NAMED_FILES
    return ", ".join(names[:_NAMED_FILES]) + f" and {more:,} more" * (more > 0)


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
