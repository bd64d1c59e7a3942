"""What stays out of a code snapshot: always, by default, and by .gitignore and .steptrainignore."""

import contextlib
import fnmatch
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pathspec import GitIgnoreSpec

# Later files win, so .steptrainignore can re-include what git ignores.
IGNORE_FILES = (".gitignore", ".steptrainignore")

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
# Images are missing here, because `is_bulk` asks the packer about them.
_BULK = """
    *.wav *.mp3 *.flac *.ogg *.opus *.m4a *.aac *.aif *.aiff *.wma *.mp4 *.m4v *.mov *.avi *.mkv *.webm *.mpg *.mpeg
    *.wmv *.zip *.tar *.tgz *.gz *.bz2 *.xz *.zst *.7z *.rar *ubyte *.npz *.npy *.csv *.tsv *.tab *.psv *.data *.dat
    *.jsonl *.ndjson *.xls *.xls[xmb] *.ods *.parquet *.arrow *.feather *.h5 *.hdf5 *.mat *.nii *.tfrecord *.tfrecords
"""


def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns.split())), re.IGNORECASE)


_SECRET_NAME, _UNWANTED_NAME, _BULK_NAME = map(_any_of, (_SECRETS, _BY_PRODUCTS + _WEIGHTS, _BULK))

# A virtual environment, a conda environment, a cache and steptrain's home, whatever they are called.
_FOLDER_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "host.lock")
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY")
_SNIFF_BYTES = 4096


def is_always_excluded(path: Path) -> bool:
    """True if this file or folder is left out regardless of the ignore files."""
    if _UNWANTED_NAME.match(path.name) or is_secret(path):
        return True
    with contextlib.suppress(OSError):  # what cannot be read is reported when it is packed
        return path.is_dir() and any((path / mark).exists() for mark in _FOLDER_MARKS)
    return False


def is_secret(path: Path) -> bool:
    if _SECRET_NAME.match(path.name) or _LIKELY_SECRET.fullmatch(path.name):
        return True
    return path.suffix != ".py" and _PRIVATE_KEY.search(_start(path)) is not None


def is_bulk(file: Path) -> bool:
    """True for media and data files. Images and IDX files are also recognized by content, as in the packer."""
    from steptrain.data.idx import starts_as_idx
    from steptrain.data.images.decoding import has_image_suffix, measure  # loads Pillow

    if _BULK_NAME.match(file.name) or has_image_suffix(file.name):
        return True
    start = _start(file)
    return b"\0" in start and (starts_as_idx(start) or measure(str(file)) is not None)


def _start(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_SNIFF_BYTES)
    return b""


@dataclass(frozen=True)
class _Layer:
    folder: Path
    patterns: GitIgnoreSpec
    own_patterns: GitIgnoreSpec
    """The patterns of .steptrainignore alone."""


def relative_name(path: Path, folder: Path, is_folder: bool) -> str:
    """Spell a path as an ignore file does: relative, with a slash after a folder."""
    return path.relative_to(folder).as_posix() + ("/" if is_folder else "")


@dataclass(frozen=True)
class Ignores:
    """The ignore files that apply in a folder, nearest first."""

    layers: tuple[_Layer, ...] = ()

    @classmethod
    def above(cls, project: Path) -> Self:
        """Read the ignore files up to the git repository's root, except any that ignores the whole project."""
        folders = [project, *project.parents]
        root = next((index for index, folder in enumerate(folders) if (folder / ".git").exists()), 0)
        layers = [layer for folder in folders[1 : root + 1] for layer in cls().entering(folder).layers]
        return cls(tuple(layer for layer in layers if not cls((layer,)).ignores(project, is_folder=True)))

    def entering(self, folder: Path) -> Self:
        gits, own = (_patterns(folder / name) for name in IGNORE_FILES)
        if not gits and not own:
            return self
        layer = _Layer(folder, GitIgnoreSpec.from_lines(gits + own), GitIgnoreSpec.from_lines(own))
        return type(self)((layer, *self.layers))

    def ignores(self, path: Path, *, is_folder: bool) -> bool:
        return _first_match([(layer.folder, layer.patterns) for layer in self.layers], path, is_folder) is True

    def reincludes(self, path: Path, *, is_folder: bool) -> bool:
        """True if a `!` line of a .steptrainignore matches. One in .gitignore says nothing about uploads."""
        return _first_match([(layer.folder, layer.own_patterns) for layer in self.layers], path, is_folder) is False


def _first_match(layers: list[tuple[Path, GitIgnoreSpec]], path: Path, is_folder: bool) -> bool | None:
    """True if the nearest matching pattern ignores the path, False if it is a `!` line, and None if none matches."""
    verdicts = (patterns.check_file(relative_name(path, folder, is_folder)).include for folder, patterns in layers)
    return next((verdict for verdict in verdicts if verdict is not None), None)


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
