"""Users' own code: making a snapshot importable, as it would be for a script run in the project's folder."""

import contextlib
import functools
import importlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from packaging.requirements import Requirement

from steptrain.errors import InputError, SettingError
from steptrain.spec.materials import split_entry
from steptrain.spec.validation import suggestion
from steptrain.training import seeds
from steptrain.training.recipes import imports
from steptrain.training.recipes.context import RecipeContext

_STAND_IN_NAME = "steptrain_project"


def check_requirements(lines: list[str]) -> None:
    problems, wanted = [], []
    for line in lines:
        requirement = Requirement(line)
        if requirement.marker is not None and not requirement.marker.evaluate():
            continue
        try:
            version = importlib.metadata.version(requirement.name)
        except importlib.metadata.PackageNotFoundError:
            problems.append(f"{line} is not installed")
        else:
            if requirement.specifier.contains(version, prereleases=True):
                continue
            problems.append(f"{line} is needed, and {version} is installed")
        wanted.append(f'"{line}"')
    if problems:
        raise SettingError(
            f"requirements: {'; '.join(problems)}. On the machine that runs this code, run `{sys.executable} -m pip "
            f"install {' '.join(wanted)}`. On Azure, add to DEPLOY_REQUIREMENTS and deploy again. Then resume",
            field="requirements",
        )


def root(context: RecipeContext) -> Path | None:
    spec = context.spec
    return context.path(spec.code) if spec.entries and spec.code else None


@contextlib.contextmanager
def entered(context: RecipeContext) -> Iterator[None]:
    """Work in the project as a new process would: its modules not yet imported, its folder, and no arguments."""
    folder = root(context)
    if folder is None:
        yield
        return
    path, arguments = list(sys.path), list(sys.argv)
    imports.begin(folder)
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(folder))
        stack.enter_context(_repeatable(context, folder))
        sys.path[:0], sys.argv[1:] = _import_path(context, folder), []
        try:
            yield
        finally:
            sys.path[:], sys.argv[:] = path, arguments


@contextlib.contextmanager
def joined(context: RecipeContext, folder: Path, files: dict[str, str | None]) -> Iterator[None]:
    """For a spawned child, which has the step's folder and import path: import the step's modules, by name."""
    with _repeatable(context, folder):
        for name, file in reversed(files.items()):  # a module comes after those that it imports
            with imports.isolated(own=True):
                if file is not None and name.startswith(_STAND_IN_NAME):
                    _import(folder, Path(file))
                else:
                    importlib.import_module(name)
        yield


@contextlib.contextmanager
def _repeatable(context: RecipeContext, folder: Path) -> Iterator[None]:
    seeded = context.keeps_loose_state
    with (
        imports.watched(folder, context.import_listeners, isolating=seeded),
        seeds.derived_entropy() if seeded else contextlib.nullcontext(),
    ):
        yield


def import_own(context: RecipeContext, names: list[str]) -> None:
    """Import those that are modules of the project, as the run had when it made a checkpoint."""
    folder = root(context)
    for name in names:
        if folder is not None and _found_in(folder, name.partition(".")[0]):
            with contextlib.suppress(ImportError):  # the code has changed since
                importlib.import_module(name)


def own_modules(context: RecipeContext) -> dict[str, ModuleType]:
    folder = root(context)
    return imports.modules_in(folder) if folder else {}


@contextlib.contextmanager
def visiting(context: RecipeContext) -> Iterator[None]:
    """Enter the project for a while, in a process that has modules of its own under the same names."""
    folder = root(context)
    if folder is None:
        yield
        return
    added = _import_path(context, folder)
    names = {child.stem for place in added for child in Path(place).iterdir() if child.suffix in ("", ".py")}
    names -= {*sys.stdlib_module_names, *_installed(names), "__main__", "steptrain"}

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}

    theirs = take_out()
    try:
        with entered(context):
            yield
    finally:
        take_out()
        sys.modules.update(theirs)
        # Last on the path, the snapshot hides nothing, and an import inside `forward` still finds its module.
        sys.path += [place for place in added if place not in sys.path]


def resolve(context: RecipeContext, field: str) -> Any:
    """The class or function that `model.name` or `recipe.name` names, in a project that has been entered."""
    folder, entry = root(context), split_entry(context.spec.entries[field])
    assert entry is not None
    path, attribute = entry
    if folder is None or not (file := (folder / path).resolve()).is_relative_to(folder) or not file.is_file():
        raise InputError(f"{field}: the run's code has no file {path}", field=field)
    with imports.isolated(own=True):
        module = _import(folder, file)
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        defined = [name for name, value in vars(module).items() if getattr(value, "__module__", 0) == module.__name__]
        hint = suggestion(attribute, defined) if defined else "It defines no class or function."
        raise InputError(f"{field}: {path} has no {attribute}. {hint}", field=field) from None


def _import_path(context: RecipeContext, folder: Path) -> list[str]:
    """An entry file's own folder comes first, as for a script, and then the root."""
    files = [folder / name.rpartition(":")[0] for name in context.spec.entries.values()]
    places = [*(file.parent for file in files if file.is_file() and ".." not in file.parts), folder]
    return list(dict.fromkeys(map(str, places)))


def _installed(names: set[str]) -> set[str]:
    """Those that are also the names of installed packages. Listing all of these can take a second."""
    places = list({str(each.locate_file("")) for each in importlib.metadata.distributions()})
    return {name for name in names if name.isidentifier() and PathFinder.find_spec(name, places)}


def _found_in(folder: Path, name: str) -> bool:
    try:
        found = importlib.util.find_spec(name)
    except ValueError:
        return False
    places = [found.origin, *(found.submodule_search_locations or [])] if found else []
    return any(place and Path(place).is_absolute() and Path(place).is_relative_to(folder) for place in places)


def _import(folder: Path, file: Path) -> ModuleType:
    parts = file.relative_to(folder).with_suffix("").parts
    if file.suffix == ".py" and all(part.isidentifier() for part in parts) and _found_in(folder, parts[0]):
        return importlib.import_module(".".join(parts))
    # Its name cannot be imported, as with `my-net.py`, or is taken, as with `code.py`.
    name = "_".join((_STAND_IN_NAME, *parts)).replace(".", "_")
    if getattr(sys.modules.get(name), "__file__", None) != str(file):
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
