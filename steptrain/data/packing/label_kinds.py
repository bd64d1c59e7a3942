"""Notices labels that are not classes: quantities, and sets of tags."""

import re
from collections import Counter

from steptrain.data.source import MULTI_LABEL_ADVICE

# Not 007, which is a code.
_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]*)([.,][0-9]+)?([eE][-+]?[0-9]+)?")
_TAG_SEPARATOR = re.compile(r"[,;|+/&]")
_TAG_PADDING = " []{}()'\""
_FEW_CLASSES = 10
_MANY_CLASSES = 20
_LENGTHS_OF_NAMES = 3


def describe_labels(counts: Counter[str], *, are_folder_names: bool) -> list[str]:
    """Return a warning if the training labels, given with their counts, do not look like classes."""
    if _are_quantities(counts):
        low, *_, high = sorted(counts, key=_value)
        return [
            f"The labels look like a quantity: {counts.total():,} samples have {len(counts):,} different numbers from "
            f"{low} to {high}, and each became a class. To predict a quantity (regression), write a Recipe that reads "
            "the data through `files`. If the classes are in another column, set data.label_column."
        ]
    if not are_folder_names and (example := _set_of_tags(sorted(counts))):
        return [
            f'The labels look like sets of tags, such as "{example}", and each of the {len(counts):,} combinations '
            f"became a class. {MULTI_LABEL_ADVICE}."
        ]
    return []


def _value(label: str) -> float:
    return float(label.replace(",", "."))


def _are_quantities(counts: Counter[str]) -> bool:
    if len(counts) <= _FEW_CLASSES or not all(map(_NUMBER.fullmatch, counts)):
        return False
    values = sorted(map(_value, counts))
    if not all(value.is_integer() for value in values):
        return True
    if 2 * len(counts) > counts.total():
        return True
    # Classes are numbered from 0 or 1 with few gaps. Other codes at least recur about equally often.
    are_numbered = values[0] in (0, 1) and values[-1] < 1.25 * len(values)
    return not are_numbered and len(counts) > _MANY_CLASSES and max(counts.values()) > 3 * min(counts.values())


def _set_of_tags(labels: list[str]) -> str | None:
    """Return a label that combines tags, if the labels are such combinations and not just names of several words."""
    is_separated = any(map(_TAG_SEPARATOR.search, labels))
    parts = {label: _TAG_SEPARATOR.split(label) if is_separated else label.split() for label in labels}
    tags = {label: {part.strip(_TAG_PADDING) for part in parts[label]} - {""} for label in labels}
    alone = {tag for own in tags.values() if len(own) == 1 for tag in own}
    combined = [label for label in labels if len(tags[label]) > 1]
    of_other_labels = [label for label in combined if tags[label] <= alone]
    if of_other_labels and 10 * len(of_other_labels) >= len(labels):
        return of_other_labels[0]
    # Names reuse their parts too, but vary little in length: "red/car" and "blue/bus", or "low" and "very low".
    vary = len({len(own) for own in tags.values()}) > (1 if is_separated else _LENGTHS_OF_NAMES)
    return combined[0] if combined and vary and len(set[str]().union(*tags.values())) < len(labels) else None
