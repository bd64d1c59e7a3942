"""Finds the project that holds a spec's own code, and chooses which of its files are uploaded."""

import ast
import contextlib
import difflib
import fnmatch
import heapq
import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec
from rich.filesize import decimal

from steptrain.client.upload.paths import absolute, existing, reading, shown
from steptrain.data.names import Shortlist
from steptrain.embedded.home import Home
from steptrain.errors import InputError, TooLargeError
from steptrain.spec import Spec
from steptrain.spec.materials import split_entry
from steptrain.spec.validation import field_error
from steptrain.system.files import file_start
from steptrain.uploads.bundles import CODE_LIMITS, Content, is_safe_path

_NAMED_FILES = 5
# Later files win, so .steptrainignore can re-include what git ignores.
_IGNORE_FILES = (".gitignore", ".steptrainignore")

_SECRETS = """
    .env* *.env *.pem *.key *.pfx *.p12 *.p8 *.ppk *.jks *.keystore *.kdbx *.publishsettings *.tfstate*
    id_rsa* id_dsa* id_ecdsa* id_ed25519* .ssh .gnupg .aws .azure .azureml .kube .docker .config .kaggle
    local.settings.json .netrc _netrc .pypirc .npmrc .pgpass .git-credentials .*_history login.json kaggle.json
    client_secret*.json secrets.json secrets.toml secrets.yaml secrets.yml
    .huggingface .secrets .vault-token .s3cfg .boto
"""
# Python source and a tokenizer's files have such names too.
_LIKELY_SECRET = re.compile(r"(?!.*\.py$)(credentials\..*|token(?!i[sz]er).*\.json|.*\.env\..*)", re.IGNORECASE)
_BY_PRODUCTS = """
    .git .hg .svn .idea .vscode .steptrain .cache .*_cache .hypothesis .tox .nox .ipynb_checkpoints __pycache__
    node_modules .python_packages __blobstorage__ __queuestorage__ __azurite_db_* __macosx
    *.pyc *.log nohup.out .ds_store ._* thumbs.db desktop.ini *:zone.identifier
"""
_WEIGHTS = "*.safetensors *.pt *.pth *.pth.tar *.ckpt *.onnx *.onnx.data *.gguf pytorch_model*.bin"
# Images are missing here, because `_is_bulk` asks the packer about them.
_BULK = """
    *.wav *.mp3 *.flac *.ogg *.opus *.m4a *.aac *.aif *.aiff *.wma *.mp4 *.m4v *.mov *.avi *.mkv *.webm *.mpg *.mpeg
    *.wmv *.zip *.tar *.tgz *.gz *.bz2 *.xz *.zst *.7z *.rar *ubyte *.npz *.npy *.csv *.tsv *.tab *.psv *.data *.dat
    *.jsonl *.ndjson *.xls *.xls[xmb] *.ods *.parquet *.arrow *.feather *.h5 *.hdf5 *.mat *.nii *.tfrecord *.tfrecords
"""


_SECRET_NAME, _UNWANTED_NAME, _BULK_NAME = (
    re.compile("|".join(map(fnmatch.translate, patterns.split())), re.IGNORECASE)
    for patterns in (_SECRETS, _BY_PRODUCTS + _WEIGHTS, _BULK)
)
# A virtual environment, a conda environment, a cache and steptrain's home, whatever they are called.
_FOLDER_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "host.lock")
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY")
_SNIFF_BYTES = 4096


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
class LocalBundle:
    """Files that are checked, and ready to be uploaded together."""

    files: Mapping[str, Content]
    single: bool = False
    left_out: Sequence[str] = ()
    """The paths that are sent in other uploads."""
    notice: str | None = None
    """One line about the files that were left out by default."""


def take_snapshot(project: Path, entries: Iterable[Path], elsewhere: Iterable[Path]) -> LocalBundle:
    """List the project. `entries` must be in it, and `elsewhere` are the paths that are sent in other uploads."""
    project = project.resolve()
    left_out = {path for path in map(Path.resolve, elsewhere) if path.is_relative_to(project)}
    walk = _Walk(project, left_out)
    files: dict[str, Path] = {}
    sizes: dict[str, int] = {}
    for path in walk.files(project, _ignores_above(project), ()):
        name = path.relative_to(project).as_posix()
        if not is_safe_path(name):
            cause = "its name is not UTF-8, or has a backslash, a drive letter or a control character"
            warnings.warn(f"{name!r} is left out of the code: {cause}. Rename it to include it", stacklevel=1)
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
    return LocalBundle(files, False, [path.relative_to(project).as_posix() for path in left_out], walk.notice())


class _Walk:
    def __init__(self, project: Path, elsewhere: set[Path]) -> None:
        home = Home.from_environment()
        data_dir = Path(os.environ.get("STEPTRAIN_DATA_DIR") or "data").expanduser().resolve()
        self.project = project
        self.elsewhere = elsewhere
        """Sent in other uploads, so only their Python files are included."""
        self.data_folders = {folder for folder in (data_dir, project / "data") if project in folder.parents}
        """By default only their Python files are included, since `data` is also a usual name for a package."""
        self.excluded = {home.path, Path(os.environ.get("STEPTRAIN_STORE") or home.store).expanduser().resolve()}
        self.skipped: Counter[str] = Counter()
        """Counts of the files that a `!` line could include, by their top-level file or folder."""
        self.secrets = Shortlist()

    def files(self, folder: Path, ignores: list["_Ignores"], above: tuple[Path, ...]) -> Iterator[Path]:
        real_folder = folder.resolve()
        if real_folder in above:  # a link back up
            return
        ignores, is_elsewhere = [_Ignores(folder), *ignores], _within(real_folder, self.elsewhere)
        with os.scandir(folder) as children:
            found = sorted((child.name, child.is_dir(), child.is_symlink()) for child in children)
        for name, is_folder, is_link in found:
            is_code = is_folder or name.endswith(".py")
            path = folder / name
            if (is_elsewhere and not is_code) or _nearest_verdict(ignores, path, is_folder):
                continue
            # A junction on Windows is a folder that leads elsewhere without being a link.
            real = path.resolve() if is_link or is_folder else real_folder / name
            if real in self.excluded or (not is_code and _within(real, self.elsewhere)):
                continue
            if _is_always_excluded(path):
                if is_secret(path):
                    self.secrets.add(_relative_name(path, self.project, is_folder))
                continue
            # A `!` line in .gitignore says nothing about uploads.
            is_wanted = _nearest_verdict(ignores, path, is_folder, with_git=False) is False
            if not is_wanted and self._is_optional(path, real, is_code):
                if name not in _IGNORE_FILES:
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
        return not is_code and (_within(real, self.data_folders) or _within(path, self.data_folders) or _is_bulk(real))

    def _may_follow(self, link: Path, real: Path) -> bool:
        if not real.is_relative_to(self.project):
            if not _within(link, self.elsewhere | self.data_folders):
                warnings.warn(f"{shown(link)} is left out of the code: it links to outside the project", stacklevel=1)
            return False
        way = [path for path in (real, *real.parents) if self.project in path.parents]
        return not any(path in self.excluded or _is_always_excluded(path) for path in way)

    def notice(self) -> str | None:
        skipped = Shortlist(
            f"{count:,} in {name}" if name.endswith("/") and not name.startswith(".") else name
            for name, count in self.skipped.most_common()
        )
        parts = []
        if skipped:
            parts.append(f"data, media and dot files ({skipped}), which a `!` line in .steptrainignore includes")
        if self.secrets:
            parts.append(f"what may be secret ({self.secrets})")
        return f"Left out of the code: {'; '.join(parts)}." if parts else None


def _within(path: Path, places: Iterable[Path]) -> bool:
    return any(path.is_relative_to(place) for place in places)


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


def _is_always_excluded(path: Path) -> bool:
    """True if this file or folder is left out regardless of the ignore files."""
    if _UNWANTED_NAME.match(path.name) or is_secret(path):
        return True
    with contextlib.suppress(OSError):  # what cannot be read is reported when it is packed
        return path.is_dir() and any((path / mark).exists() for mark in _FOLDER_MARKS)
    return False


def is_secret(path: Path) -> bool:
    if _SECRET_NAME.match(path.name) or _LIKELY_SECRET.fullmatch(path.name):
        return True
    return path.suffix != ".py" and _PRIVATE_KEY.search(file_start(path, _SNIFF_BYTES)) is not None


def _is_bulk(file: Path) -> bool:
    """True for media and data files. Images and IDX files are also recognized by content, as in the packer."""
    from steptrain.data.idx import starts_as_idx
    from steptrain.data.images.decoding import has_image_suffix, measure  # loads Pillow

    if _BULK_NAME.match(file.name) or has_image_suffix(file.name):
        return True
    start = file_start(file, _SNIFF_BYTES)
    return b"\0" in start and (starts_as_idx(start) or measure(str(file)) is not None)


class _Ignores:
    """The ignore files of one folder."""

    def __init__(self, folder: Path) -> None:
        gits, own = (_patterns(folder / name) for name in _IGNORE_FILES)
        self._folder = folder
        self._all, self._own = GitIgnoreSpec.from_lines(gits + own), GitIgnoreSpec.from_lines(own)

    def verdict(self, path: Path, is_folder: bool, *, with_git: bool = True) -> bool | None:
        """True if the path is ignored, False if a `!` line includes it, and None if no pattern matches."""
        patterns = self._all if with_git else self._own
        return patterns.check_file(_relative_name(path, self._folder, is_folder)).include


def _ignores_above(project: Path) -> list[_Ignores]:
    """Read the ignore files up to the git repository's root, except any that ignores the whole project."""
    folders = [project, *project.parents]
    root = next((index for index, folder in enumerate(folders) if (folder / ".git").exists()), 0)
    return [ignores for ignores in map(_Ignores, folders[1 : root + 1]) if not ignores.verdict(project, True)]


def _nearest_verdict(ignores: list[_Ignores], path: Path, is_folder: bool, *, with_git: bool = True) -> bool | None:
    verdicts = (each.verdict(path, is_folder, with_git=with_git) for each in ignores)
    return next((verdict for verdict in verdicts if verdict is not None), None)


def _relative_name(path: Path, folder: Path, is_folder: bool) -> str:
    """Spell a path as an ignore file does: relative, with a slash after a folder."""
    return path.relative_to(folder).as_posix() + ("/" if is_folder else "")


def _patterns(file: Path) -> list[str]:
    if not file.is_file():
        return []
    data = file.read_bytes()
    valid = []
    # PowerShell's `>` writes UTF-16.
    for line in data.decode(json.detect_encoding(data), "replace").splitlines():
        with contextlib.suppress(ValueError, re.error):  # git skips a malformed pattern too
            GitIgnoreSpec.from_lines([line])
            valid.append(line)
    return valid
