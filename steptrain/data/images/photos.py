"""Lists image files, labels them by their class and split folders, and decodes a listing on several threads."""

import math
import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from steptrain.data.images import decoding
from steptrain.data.images.decoding import BadImageError, Decoded, Frame, Size, decode
from steptrain.data.images.extras import are_numbered, describe_extras, names_no_class, whole_of
from steptrain.data.names import Shortlist, is_hidden, normal_label, plural, split_of
from steptrain.data.source import DataProblem, RawSample
from steptrain.errors import DataError
from steptrain.system.machine import usable_cores

_MAX_THREADS = 8
# A task has several small images, because handing one to a thread costs as much as decoding it.
_TASK_IMAGES = 32
_TASK_PIXELS = 2**18
# Usual names of the single folder that holds unlabelled images, for loaders that require a class folder.
_NOT_CLASSES = {"all", "data", "images", "img", "imgs", "photos", "unknown", "unlabeled", "unlabelled"}


@dataclass(frozen=True, slots=True)
class Photo:
    file: str
    origin: str
    """How messages name it: `cats/7.jpg`, or `trainmap.txt line 12: "cats/7.jpg"`."""
    label: str = ""
    split: str = "train"
    listed: bool = False
    """Whether the user named it. A file that was merely found may turn out to be something else."""


@dataclass
class Photos:
    """Image files to decode. Unlike a Source, `read` takes the target size, since a JPEG decodes faster when small."""

    listing: Callable[[], Iterable[Photo | DataProblem]]
    """Called once for each pass, so that a folder's files need not be held in memory."""
    warnings: list[str] = field(default_factory=list)
    sizes: Counter[Size] = field(default_factory=Counter)
    """Of the images that have been read."""

    def read(self, frame: Frame) -> Iterator[RawSample | DataProblem]:
        others = Shortlist()
        brightest = 0.0
        guesses: defaultdict[str, Shortlist] = defaultdict(Shortlist)
        for photo, result in _decode_all(iter(self.listing()), frame):
            if isinstance(photo, DataProblem):
                yield photo
            elif isinstance(result, Decoded):
                self.sizes[result.size] += 1
                brightest = max(brightest, result.brightest)
                if result.guess:
                    guesses[result.guess].add(photo.origin)
                yield RawSample(result.values, photo.label, photo.origin, photo.split, photo.file)
            elif isinstance(result, decoding.NotAnImageError) and not photo.listed:
                others.add(photo.origin)
            else:
                yield DataProblem(f"{photo.origin} {result}")
        if others:
            self.warnings.append(f"Passed over {plural(others.count, 'file')} with no image inside: {others}.")
        self.warnings += (f"Some images {guess}: {names}." for guess, names in guesses.items())
        if 0 < brightest < decoding.NEARLY_BLACK:
            factor = 2 ** (16 - math.ceil(brightest).bit_length())
            self.warnings.append(
                f"The brightest pixel is {brightest:,.0f}, where white is 65,535, so most detail is lost, and "
                f"data.normalize cannot bring it back. Multiply the values of every image by {factor}, and save them "
                "as 16-bit PNG or TIFF files. Do the same to the images for `predict`."
            )


_Outcome = tuple[Photo | DataProblem, Decoded | BadImageError | None]


def _decode_all(photos: Iterator[Photo | DataProblem], frame: Frame) -> Iterator[_Outcome]:
    """Yield the results in order, decoding only a few tasks ahead of the caller."""
    threads = min(_MAX_THREADS, usable_cores())
    per_task = max(1, min(_TASK_IMAGES, _TASK_PIXELS // (frame.size[0] * frame.size[1])))
    pending: deque[Future[list[_Outcome]]] = deque()
    pool = ThreadPoolExecutor(threads, "decode")
    try:
        while task := list(islice(photos, per_task)):
            pending.append(pool.submit(list, (_decode_one(photo, frame) for photo in task)))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _decode_one(photo: Photo | DataProblem, frame: Frame) -> _Outcome:
    try:
        return photo, decode(photo.file, frame) if isinstance(photo, Photo) else None
    except BadImageError as error:
        return photo, type(error)(*error.args)  # a copy, since the traceback would keep the pixels alive


class Children(NamedTuple):
    folders: list[str]
    files: list[str]
    """Broken links are among them, so that they get reported."""


def children(folder: Path) -> Children:
    """List a folder's visible entries, sorted. Names take less memory than paths, and there may be a million."""
    try:
        return _children(folder)
    except OSError as error:
        raise DataError(f"{folder} cannot be read ({error.strerror})", field="data") from None


def walk(folder: Path, prefix: str, label: str = "", split: str = "train") -> Iterator[Photo | DataProblem]:
    """Yield every file below `folder`, following links but not cycles. Its origin is `prefix` plus its path."""
    pending = [(folder, prefix, [] if folder.name in {"", ".."} else [folder.parent.resolve()])]
    while pending:
        folder, prefix, above = pending.pop()
        real = folder.resolve()
        if any(ancestor.is_relative_to(real) for ancestor in above):
            continue  # a link back up, to files that are being listed anyway
        try:
            found = _children(folder)
        except OSError as error:
            yield DataProblem(f"{prefix} cannot be read ({error.strerror})")
            continue
        for name in found.files:
            yield Photo(f"{folder}{os.sep}{name}", prefix + name, label, split)
        pending += ((folder / name, f"{prefix}{name}/", [*above, real]) for name in reversed(found.folders))


def holds_images(folder: Path) -> bool:
    """True if there is an image at any depth. An unreadable folder counts, so that reading it reports why."""
    return any(isinstance(found, DataProblem) or decoding.is_image(found.file) for found in walk(folder, ""))


def _children(folder: Path) -> Children:
    folders, files = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_hidden(entry.name):
                continue
            # For a link to itself, Path reports a missing file, whereas the faster DirEntry raises.
            target = Path(entry) if entry.is_symlink() else entry
            if target.is_dir():
                folders.append(entry.name)
            elif target.is_file() or not Path(entry).exists():
                files.append(entry.name)
    return Children(sorted(folders), sorted(files))


def image_folders(folder: Path) -> list[str]:
    return [name for name in children(folder).folders if holds_images(folder / name)]


class ClassFolders(Photos):
    def __init__(self, root: Path, advice: str | None = None) -> None:
        """`advice` is added to the error if the folders give no labels."""
        super().__init__(self._walk_classes)
        self._advice = advice
        self._root = root
        self._classes: list[tuple[Path, str]] = []
        self._problems: list[str] = []

        names = image_folders(root)
        splits = {name: split for name in names if (split := split_of(name))}
        nested = [name for name in splits if len(image_folders(root / name)) > 1]
        # Such names may also be classes: bus/, car/, train/ and test tube/.
        has_several = len(set(splits.values())) > 1
        if len(splits) == len(names) or (has_several and (nested or 2 * len(splits) > len(names))):
            self._add_splits(splits)
        elif nested:
            self._problems.append(
                f"{nested[0]}/ could be a split, or a class like {next(n for n in names if n not in splits)}/. "
                f"If it is a split, give the path of {nested[0]}/ itself; if it is a class, rename it"
            )
        else:
            self._add_classes(root, "train")
        if advice and len(self._classes) == 1 and not splits and names_no_class(names[0]):
            self._problems.append(f"the images in {names[0]}/ have no labels. {advice}")

    def has_classes(self, *, by_name: bool) -> bool:
        """True if there are several. `by_name`: only if their names could be classes, unlike images/ and masks/."""
        names = {folder.name for folder, _ in self._classes}
        wholes = {whole_of(name) for name in names}
        # Unlike images_1/, part_1/ may well be a class.
        if len(wholes) == 1 and (whole := wholes.pop()) and (by_name or re.search("image|img|photo", whole, re.I)):
            return False
        return len(names) > 1 and (not by_name or are_numbered(names) or not all(map(names_no_class, names)))

    def directly_hold(self, files: Iterable[str]) -> bool:
        """True if the files are spread over the class folders themselves, and not over folders in those."""
        parents = {Path(os.path.normpath(file)).parent for file in files}
        return len(parents) > 1 and parents <= {folder for folder, _ in self._classes}

    def overridden_by(self, photos: Photos) -> list[str]:
        """Name the class folders, if there are several and the labels of `photos` group their images otherwise."""
        names = {folder: folder.name for folder, _ in self._classes}
        places = {(p.file.rpartition(os.sep)[0], p.label) for p in photos.listing() if isinstance(p, Photo)}
        pairs = {(names[up], label) for at, label in places for up in (Path(at), *Path(at).parents) if up in names}
        agree = len(pairs) == len({name for name, _ in pairs}) == len({label for _, label in pairs})
        return [] if agree or not self.has_classes(by_name=False) else sorted({f"{name}/" for name in names.values()})

    def read(self, frame: Frame) -> Iterator[RawSample | DataProblem]:
        yield from super().read(frame)
        classes = [self._shown(folder) for folder, _ in self._classes]
        self.warnings += describe_extras(
            self._root, classes, lambda: (photo.origin for photo in self.listing() if isinstance(photo, Photo))
        )

    def _walk_classes(self) -> Iterator[Photo | DataProblem]:
        yield from (DataProblem(message, skippable=False) for message in self._problems)
        for folder, split in self._classes:
            yield from walk(folder, self._shown(folder), normal_label(folder.name) or folder.name, split)

    def _add_splits(self, splits: dict[str, str]) -> None:
        self._note_unused(self._root, list(splits), "in no split")
        seen: dict[str, str] = {}
        for name, split in sorted(splits.items(), key=lambda item: item[1] != "train"):
            folder = self._unwrapped(self._root / name)
            has_classes = bool(image_folders(folder))
            if not has_classes and split == "train":
                advice = "Put them in one folder for each class, or list them in a trainmap.txt"
                self._problems.append(f"the images in {name}/ have no labels. {self._advice or advice}")
            elif not has_classes:
                self.warnings.append(f"{name}/ has no class folders, so its images have no labels and are not used.")
            elif seen.setdefault(split, name) != name:
                self._problems.append(f"{seen[split]}/ and {name}/ are both {split} data. Merge them, or move one away")
            else:
                self._add_classes(folder, split)

    def _unwrapped(self, folder: Path) -> Path:
        """Skip wrapping folders: archives often unpack as train/train/cats."""
        while len(names := image_folders(folder)) == 1:
            name = names[0]
            is_class = any(known.name.casefold() == name.casefold() for known, _ in self._classes)
            if is_class or not (split_of(name) or name.lower() in _NOT_CLASSES):
                break
            self._note_unused(folder, names, "in no class")
            folder /= name
        return folder

    def _add_classes(self, folder: Path, split: str) -> None:
        names = image_folders(folder)
        self._note_unused(folder, names, "in no class")
        self._classes += ((folder / name, split) for name in names)

    def _note_unused(self, folder: Path, used: list[str], where: str) -> None:
        found, prefix = children(folder), self._shown(folder)
        if loose := Shortlist(prefix + name for name in found.files if decoding.is_image(str(folder / name))):
            self.warnings.append(f"Left out {plural(loose.count, 'image')} {where}: {loose}.")
        others = sorted(set(found.folders) - set(used))
        if unused := Shortlist(f"{prefix}{name}/" for name in others):
            reason = f"{where} or without images" if any(holds_images(folder / n) for n in others) else "without images"
            self.warnings.append(f"Left out {plural(unused.count, 'folder')} {reason}: {unused}.")

    def _shown(self, folder: Path) -> str:
        return "".join(f"{part}/" for part in folder.relative_to(self._root).parts)
