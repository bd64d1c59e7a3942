"""Notices what class folders hold besides the samples: masks, thumbnails, or a second copy of the data."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from pathlib import Path

from steptrain.data.images.decoding import has_image_suffix
from steptrain.data.names import Shortlist, split_of, words_of
from steptrain.system.files import file_start

_COPY = re.compile(r"[-_ ]+(copy|backup|\(\d+\))$", re.I)
_PART = re.compile(r"(.*(?<![a-z])(?:image|img|photo|part|batch|chunk|shard)s?)(?:[-_ ]*\d+|[-_ ][a-z])", re.I)
_COMPARED_BYTES = 2**20
_EXTRA_WORDS = frozenset(
    {"annotation", "annotated", "mask", "seg", "segmentation", "segmented", "trimap", "gt", "groundtruth", "label"}
    | {"thumb", "thumbnail", "preview", "resized", "augmented", "copy", "backup"}
)
_EXTRA_WORD = re.compile("|".join(sorted(_EXTRA_WORDS)), re.I)
_CONTAINER_WORDS = frozenset(
    {"image", "img", "jpegimage", "jpeg", "jpg", "png", "data", "dataset", "all", "original", "raw", "part", "extra"}
    | {"unlabeled", "unlabelled"}
)


def names_extras(name: str) -> bool:
    """True for the name of a folder such as masks/ or images_backup/."""
    return names_no_class(name) and not _EXTRA_WORDS.isdisjoint(_words(name))


def names_no_class(name: str) -> bool:
    """True if a folder's name says only what kind of file it holds, as images_part_1/ does."""
    words = _words(name)
    return bool(words) and all(word in _EXTRA_WORDS or word in _CONTAINER_WORDS or split_of(word) for word in words)


def are_numbered(names: set[str]) -> bool:
    """True if some of the names differ only by a number, as label_0/ and label_1/ do."""
    numbered = [re.sub(r"\d+", "0", name) for name in names]
    return len(set(numbered)) < len(numbered)


def whole_of(name: str) -> str | None:
    """Return what a folder is one part of: `images_part` for images_part_2/, and None for class_2/."""
    return match[1] if (match := _PART.fullmatch(name)) else None


def describe_extras(root: Path, classes: list[str], origins: Callable[[], Iterable[str]]) -> list[str]:
    """Return warnings. `classes` are prefixes such as `train/cats/`; `origins` lists their files, folder by folder."""
    names = {prefix: prefix.rstrip("/").rpartition("/")[2] for prefix in classes}
    known = set(names.values())
    suspects: defaultdict[str, set[str]] = defaultdict(set)
    inner: defaultdict[str, set[str]] = defaultdict(set)
    class_of_listing: dict[int, str] = {}
    repeated: Counter[str] = Counter()
    twins = Shortlist()
    for folder, group in groupby(filter(has_image_suffix, origins()), lambda origin: origin.rpartition("/")[0] + "/"):
        files = list(group)
        prefix = next(folder[:end] for end in range(len(folder) + 1) if folder[:end] in names)
        below = folder.removeprefix(prefix).split("/")[:-1]
        inner[prefix].update(below)
        for depth, name in enumerate([names[prefix], *below]):
            if names_extras(name) and not any(are_numbered({name, other}) for other in known):
                suspects[prefix + "".join(f"{part}/" for part in below[:depth])].update(map(_stem, files))
                break
        listing = hash(tuple(file.removeprefix(prefix) for file in files))
        # Classes often have subfolders and files of the same names, so the content of one file has to match too.
        if below and (content := file_start(root / files[len(files) // 2], _COMPARED_BYTES)):
            repeated[prefix] += class_of_listing.setdefault(hash((listing, content)), names[prefix]) != names[prefix]
        for twin in _twins(files):
            twins.add(twin)

    folders = _mirrors(suspects, origins()) if suspects else set()
    # In 1/1/, 1/2/, 2/1/ and so on, every class holds the names of others.
    innermost = known - {name for prefix, name in names.items() if (inner[prefix] & known) - {name}}
    for prefix, name in names.items():
        holds_the_classes = len((inner[prefix] & innermost) - {name}) > 1
        is_copy = (original := _COPY.sub("", name)) != name and original in known
        if holds_the_classes or is_copy or repeated[prefix] > 1:
            folders.add(prefix)

    advice = "They were read as samples, and labelled by their class folder. If that is wrong, move them away."
    warnings = []
    if folders:
        warnings.append(f"Some folders look like annotations or a second copy: {Shortlist(sorted(folders))}. {advice}")
    if twins:
        warnings.append(f"Some images are named as annotations or copies of others: {twins}. {advice}")
    return warnings


def _mirrors(suspects: Mapping[str, set[str]], origins: Iterable[str]) -> set[str]:
    """Return the folders, given with their files' stems, whose files are mostly named after the samples beside them."""
    parents = {folder: folder[: folder.rfind("/", 0, -1) + 1] for folder in suspects}
    # For each parent and stem, the folders there that have it. "" stands for the parent itself.
    holders: dict[str, defaultdict[str, set[str]]] = {parent: defaultdict(set) for parent in parents.values()}
    for origin in filter(has_image_suffix, origins):
        parts = origin.split("/")
        for depth, name in enumerate([*parts[:-1], ""]):
            parent = "".join(f"{part}/" for part in parts[:depth])
            if parent in holders and not names_extras(name):
                holders[parent][_stem(origin)].add(name)

    def is_mirror(folder: str) -> bool:
        found = [holders[parents[folder]][stem] for stem in suspects[folder]]
        of_samples = [names for names in found if any(not name or names_no_class(name) for name in names)]
        # Classes often each count from 0, so a stem is evidence only if it tells one class from the others.
        of_one_class = [name for names in found if len(names) == 1 for name in names]
        return 2 * max(len(of_samples), len(of_one_class) if len(set(of_one_class)) > 1 else 0) > len(found)

    return set(filter(is_mirror, suspects))


def _stem(path: str) -> str:
    """Return what img_7.jpg and 7_mask.png have in common."""
    words = words_of(path.rpartition("/")[2].rpartition(".")[0])
    return " ".join(word for word in words if not names_no_class(word))


def _twins(paths: list[str]) -> list[str]:
    """Return the paths that are another one with a word such as `mask` added: 7_mask.png beside 7.png."""
    if not any(map(_EXTRA_WORD.search, (path.rpartition("/")[2] for path in paths))):
        return []  # much faster than splitting each name into words
    words = {path: tuple(words_of(path.rpartition(".")[0])) for path in paths}
    known = set(words.values())

    def is_twin(own: tuple[str, ...]) -> bool:
        return any(own[cut].removesuffix("s") in _EXTRA_WORDS and own[:cut] in known for cut in range(1, len(own)))

    return [path for path in paths if is_twin(words[path])]


def _words(name: str) -> list[str]:
    return [word.removesuffix("s") for word in words_of(name) if not word.isdecimal()]
