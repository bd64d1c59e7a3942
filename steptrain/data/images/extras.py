"""Notices what class folders hold besides the samples: masks, thumbnails, or a second copy of the data."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import groupby

from steptrain.data.images.decoding import has_image_suffix
from steptrain.data.names import Shortlist, split_of, words_of

_COPY = re.compile(r"[-_ ]+(copy|backup|\(\d+\))$", re.I)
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
    return bool(words) and all(word in _EXTRA_WORDS | _CONTAINER_WORDS or split_of(word) for word in words)


def describe_extras(classes: list[str], origins: Iterable[str]) -> list[str]:
    """Return warnings. `classes` are prefixes such as `train/cats/`, and `origins` their files, folder by folder."""
    names = {prefix: prefix.rstrip("/").rpartition("/")[2] for prefix in classes}
    inner: defaultdict[str, set[str]] = defaultdict(set)
    class_of_listing: dict[int, str] = {}
    repeated: Counter[str] = Counter()
    folders: set[str] = set()
    twins = Shortlist()
    for folder, group in groupby(filter(has_image_suffix, origins), lambda origin: origin.rpartition("/")[0] + "/"):
        files = list(group)
        prefix = next(folder[:end] for end in range(len(folder) + 1) if folder[:end] in names)
        below = folder.removeprefix(prefix).split("/")[:-1]
        inner[prefix].update(below)
        if any(map(names_extras, below)):
            folders.add(folder)
        listing = hash(tuple(file.removeprefix(prefix) for file in files))
        if below and class_of_listing.setdefault(listing, names[prefix]) != names[prefix]:
            repeated[prefix] += 1
        for twin in _twins(files):
            twins.add(twin)

    known = set(names.values())
    for prefix, name in names.items():
        # Beside no_mask/, mask/ is a class.
        is_extra = names_extras(name) and not any(set(_words(name)) < set(_words(other)) for other in known)
        holds_the_classes = len((inner[prefix] & known) - {name}) > 1
        is_copy = (original := _COPY.sub("", name)) != name and original in known
        if is_extra or holds_the_classes or is_copy or repeated[prefix] > 1:
            folders.add(prefix)

    advice = "They were read as samples, and labelled by their class folder. If that is wrong, move them away."
    warnings = []
    if folders:
        warnings.append(f"Some folders look like annotations or a second copy: {Shortlist(sorted(folders))}. {advice}")
    if twins:
        warnings.append(f"Some images are named as annotations or copies of others: {twins}. {advice}")
    return warnings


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
