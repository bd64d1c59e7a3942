"""Converts the samples of one or more sources to one form, numbers their labels, and adds them to the spool."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from steptrain.data.images.decoding import Frame, Size, choose_size, measure
from steptrain.data.images.photos import Photo, Photos
from steptrain.data.names import Shortlist, normal_label
from steptrain.data.options import OnProgress, PackOptions
from steptrain.data.packed import SPLITS, Form, Label
from steptrain.data.packing.label_kinds import describe_labels
from steptrain.data.packing.spool import Spool
from steptrain.data.source import DataProblem, Problems, RawSample, Source
from steptrain.errors import DataError

T = TypeVar("T")

_REPORT_EVERY = 64
# docs/own-data.md states the same limits.
MAX_SAMPLE_BYTES = 16 * 2**20
"""After resizing. A sample has to fit into one chunk of an upload."""
MAX_UNPACKED_BYTES = 256 * 2**30
MAX_CLASSES = 10_000
# Not 007 or +7, which would not come back as they were written. 18 digits always fit into 64 bits.
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_ANY_INTEGER = re.compile(r"([-+]?[0-9]{1,18})(?:\.0+)?")


class Intake:
    """The first source decides the form, and later ones are converted to it."""

    def __init__(self, spool: Spool, options: PackOptions, on_progress: OnProgress) -> None:
        self.labels = Labels()
        self.problems = Problems(skip_bad=options.skip_bad)
        self.warnings: list[str] = []
        self.splits: Counter[str] = Counter()
        self._spool = spool
        self._options = options
        self._on_progress = on_progress
        self._frame: Frame | None = None
        self._sizes: Counter[Size] = Counter()
        self._widest: NDArray[Any] | None = None
        """The first sample with the most channels."""
        self._columns: list[str] | None = None
        self._label_column: str | None = None

    def add_main(self, source: Photos | Source, replaced: Collection[str]) -> None:
        """Add all splits but those that other data replaces."""
        dropped = set()
        for sample in self._samples(source, ""):
            if sample.split in replaced:
                dropped.add(sample.split)
            else:
                self._add(sample, sample.split)
        if isinstance(source, Source):
            self._columns, self._label_column = source.columns, source.label_column
        self.warnings += (f"The data's own {split} split is not used: data.{split} is." for split in sorted(dropped))

    def add_split(self, split: str, source: Photos | Source) -> None:
        prefix = f"data.{split}: "
        found: set[str] = set()
        order: list[int] | None = None
        for sample in self._samples(source, prefix):
            if not found and isinstance(source, Source):
                order = self._column_order(source, prefix)
            found.add(sample.split)
            values = sample.values if order is None else sample.values[order]
            self._add(replace(sample, values=values, origin=prefix + sample.origin), split)
        if len(found) > 1:
            self.problems.fatal.add(
                f"{prefix}it has the splits {' and '.join(sorted(found))}. Give the path of only one"
            )
        elif not found:
            self.problems.fatal.add(f"{prefix}it has no labelled samples")

    def form(self, classes: list[Label]) -> Form:
        assert self._widest is not None
        is_image = self._widest.ndim == 3
        return Form(
            kind="image" if is_image else "features",
            shape=list(self._widest.shape),
            dtype="uint8" if self._widest.dtype == np.uint8 else "float32",
            classes=classes,
            crop_share=self._options.crop_share if is_image else 1.0,
            interpolation=self._options.interpolation if is_image else "bilinear",
            columns=self._columns,
            label_column=self._label_column,
        )

    def resize_warnings(self) -> list[str]:
        if self._frame is None:
            unused = self._options.image_size is not None
            return ["The image size is not used, since the samples are features and not images."] if unused else []
        sizes, size = self._sizes, self._frame.size
        resized = sizes.total() - sizes[size]
        if not resized or (self._options.image_size and len(sizes) < 2):
            return []
        by_area = [f"{height}x{width}" for height, width in sorted(sizes, key=lambda size: (math.prod(size), size))]
        found = f"mixed sizes, from {by_area[0]} to" if len(sizes) > 1 else "the large size"
        return [
            f"The images have {found} {by_area[-1]} (height x width). {resized:,} of {sizes.total():,} were "
            f"resized to {size[0]}x{size[1]} and cropped at the centre. Set data.image_size to choose the size."
        ]

    def _samples(self, source: Photos | Source, prefix: str) -> Iterator[RawSample]:
        total: int | None
        if isinstance(source, Photos):
            total, frame = self._survey(source)
            results = source.read(frame)
        else:
            total, results = source.expected_samples, self._fitted(source)
        is_room_checked = False
        for result in self._with_progress("Reading", results, total):
            if isinstance(result, DataProblem):
                self.problems.add(replace(result, message=prefix + result.message))
                continue
            if total and not is_room_checked:
                check_size(result.values.nbytes, total)
                self._spool.check_room(result.values.nbytes * total)
                is_room_checked = True
            yield result
        if isinstance(source, Photos):
            self._sizes += source.sizes
        self.warnings += (prefix + warning for warning in source.warnings)

    def _survey(self, photos: Photos) -> tuple[int, Frame]:
        """Count the files and, if the size is not chosen yet, choose it from their headers."""
        if self._frame or self._options.image_size:
            return sum(1 for _ in photos.listing()), self._frame_for(Counter())
        listing = self._with_progress("Scanning", photos.listing(), None)
        sizes = Counter(measure(photo.file) if isinstance(photo, Photo) else None for photo in listing)
        return sizes.total(), self._frame_for(Counter({size: count for size, count in sizes.items() if size}))

    def _with_progress(self, phase: str, items: Iterable[T], total: int | None) -> Iterator[T]:
        done = 0
        for done, item in enumerate(items, 1):
            if done % _REPORT_EVERY == 1:
                self._on_progress(phase, done, total and max(total, done))
            yield item
        self._on_progress(phase, done, done)

    def _frame_for(self, sizes: Counter[Size]) -> Frame:
        if self._frame is None:
            options = self._options
            size = options.image_size or choose_size(sizes, options.default_image_size)
            check_size(math.prod(size) * (options.channels or 1), 1)
            self._frame = Frame(size, options.channels, options.crop_share, options.interpolation)
        return self._frame

    def _fitted(self, source: Source) -> Iterator[RawSample | DataProblem]:
        for result in source.read():
            if isinstance(result, RawSample) and result.values.ndim == 3:
                size = result.values.shape[1], result.values.shape[2]
                self._sizes[size] += 1
                frame = self._frame or self._frame_for(Counter([size]))
                yield replace(result, values=frame.fit_array(result.values))
            else:
                yield result

    def _column_order(self, source: Source, prefix: str) -> list[int] | None:
        ours, theirs = ([name.casefold() for name in names or []] for names in (self._columns, source.columns))
        if not ours or not theirs or ours == theirs or source.kind != "features":
            return None
        if sorted(ours) != sorted(theirs) or len(set(ours)) < len(ours):
            differing = Shortlist(sorted(set(ours) ^ set(theirs)))
            raise DataError(f"{prefix}its columns are not those of the training data: {differing}", field="data")
        return [theirs.index(name) for name in ours]

    def _add(self, sample: RawSample, split: str) -> None:
        values, widest = sample.values, self._widest
        if widest is not None and (values.shape != widest.shape or values.dtype != widest.dtype):
            grey_and_colour = values.ndim == widest.ndim == 3 and {len(values), len(widest)} == {1, 3}
            if not grey_and_colour or values.dtype != widest.dtype:
                raise DataError(f"{sample.origin} has {_described(values)}, but others have {_described(widest)}")
        if widest is None or len(values) > len(widest):
            widest = self._widest = values
        check_size(widest.nbytes, len(self._spool) + 1)
        self._spool.add(sample, self.labels.number(sample, split), SPLITS.index(split))
        self.splits[split] += 1


def _described(values: NDArray[Any]) -> str:
    return f"{len(values):,} features" if values.ndim == 1 else f"{values.dtype} pixels shaped {list(values.shape)}"


def check_size(sample_bytes: int, samples: int) -> None:
    if sample_bytes > MAX_SAMPLE_BYTES:
        raise DataError(
            f"one sample would take {sample_bytes:,} bytes, and the limit is {MAX_SAMPLE_BYTES // 2**20} MiB. "
            "For images, set a smaller data.image_size",
            field="data",
        )
    if sample_bytes * samples > MAX_UNPACKED_BYTES:
        raise DataError(
            f"{samples:,} samples of {sample_bytes:,} bytes are over the limit of {MAX_UNPACKED_BYTES // 2**30} GiB. "
            "Use fewer samples, or for images a smaller data.image_size",
            field="data",
        )


class Labels:
    """Numbers labels as they come, since the classes are known only when all have been seen."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._first_seen: dict[str, dict[str, str]] = defaultdict(dict)
        self._training_counts: Counter[str] = Counter()
        self._are_folder_names = True

    def number(self, sample: RawSample, split: str) -> int:
        self._first_seen[split].setdefault(sample.label, sample.origin)
        if split == "train":
            if sample.label not in self._training_counts:
                self._are_folder_names &= sample.label in map(normal_label, Path(sample.file or "").parent.parts)
            self._training_counts[sample.label] += 1
        number = self._numbers.setdefault(sample.label, len(self._numbers))
        if number >= MAX_CLASSES:
            raise DataError(
                f"{sample.origin} brings the number of labels over the limit of {MAX_CLASSES:,} classes. "
                "Are these labels, and not ids or measurements? "
                "To predict a quantity or several tags, write a Recipe that reads the data through `files`",
                field="data",
            )
        return number

    def class_map(self, problems: Problems, warnings: list[str]) -> tuple[list[Label], list[int]]:
        """Return the training classes, and the class index of each number that `number` gave out."""
        trained = sorted(self._first_seen["train"])
        are_integers = all(_PLAIN_INTEGER.fullmatch(label) for label in trained)
        if are_integers:
            trained.sort(key=int)
        if len(trained) == 1:
            problems.fatal.add(f'all training samples have the label "{trained[0]}", and it takes two classes or more')

        unlike_classes = describe_labels(self._training_counts, are_folder_names=self._are_folder_names)
        warnings += unlike_classes

        spellings = defaultdict(list)
        for label in trained:
            spellings[_spelling_key(label)].append(label)
        groups = (" and ".join(f'"{label}"' for label in alike) for alike in spellings.values() if len(alike) > 1)
        if similar := Shortlist(groups):
            warnings.append(f"Some labels differ only in spelling, and are separate classes: {similar}.")

        indices = {label: index for index, label in enumerate(trained)}
        respelt = Shortlist()
        for split, origins in self._first_seen.items():
            for label, origin in origins.items():
                if label in indices:
                    continue
                alike = spellings.get(_spelling_key(label), [])
                alike = [other for other in alike if _case_key(other) == _case_key(label)] or alike
                if len(alike) == 1:
                    indices[label] = indices[alike[0]]
                    respelt.add(f'"{label}" as "{alike[0]}"')
                elif trained:
                    problem = f'the class "{label}" is in the {split} data but not in the training data'
                    # Warnings are not shown with an error, and this one is its cause.
                    cause = f". {unlike_classes.pop()}" if unlike_classes else ""
                    problems.fatal.add(f"{origin}: {problem}{cause}")
        if respelt:
            warnings.append(f"Some labels were read as the training data spells them: {respelt}.")
        classes: list[Label] = [int(label) if are_integers else label for label in trained]
        return classes, [indices.get(label, -1) for label in self._numbers]


def _spelling_key(label: str) -> str:
    """Ignore the width of characters and a trailing dot, besides what `_case_key` ignores."""
    return _case_key(unicodedata.normalize("NFKC", label).rstrip(".\u3002 ") or label)


def _case_key(label: str) -> str:
    if match := _ANY_INTEGER.fullmatch(label):
        return str(int(match[1]))
    return " ".join(label.casefold().replace("_", " ").split())
