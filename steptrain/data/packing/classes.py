"""One class map for all splits, made from the labels as users wrote them."""

import re
from collections import defaultdict
from dataclasses import dataclass

from steptrain.data.limits import MAX_CLASSES
from steptrain.data.packed import Label
from steptrain.data.problems import Problems, Tally
from steptrain.data.source import Sample
from steptrain.errors import DataError

# Not 007 or +7, which would not come back as they were written. 18 digits always fit into 64 bits.
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_ANY_INTEGER = re.compile(r"([-+]?[0-9]{1,18})(?:\.0+)?")


@dataclass(frozen=True)
class ClassMap:
    classes: list[Label]
    index_of: list[int]
    """For each number that `Labels.number` gave out."""


class Labels:
    """Numbers labels as they come, since the classes are known only when all have been seen."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._first_seen: dict[str, dict[str, str]] = defaultdict(dict)

    def number(self, sample: Sample, split: str) -> int:
        self._first_seen[split].setdefault(sample.label, sample.origin)
        number = self._numbers.setdefault(sample.label, len(self._numbers))
        if number >= MAX_CLASSES:
            raise DataError(
                f"{sample.origin} brings the number of labels over the limit of {MAX_CLASSES:,} classes. "
                "Are these labels, and not ids or measurements?",
                field="data",
            )
        return number

    def class_map(self, problems: Problems, warnings: list[str]) -> ClassMap:
        trained = sorted(self._first_seen["train"])
        are_integers = all(_PLAIN_INTEGER.fullmatch(label) for label in trained)
        if are_integers:
            trained.sort(key=int)
        if len(trained) == 1:
            problems.refuse(f'all training samples have the label "{trained[0]}", and it takes two classes or more')

        spellings = defaultdict(list)
        for label in trained:
            spellings[_essence(label)].append(label)
        if twins := Tally.of(" and ".join(map(_quoted, alike)) for alike in spellings.values() if len(alike) > 1):
            warnings.append(f"Some labels differ only in spelling, and are separate classes: {twins}.")

        indices = {label: index for index, label in enumerate(trained)}
        respelt = Tally()
        for split, origins in self._first_seen.items():
            for label, origin in origins.items():
                if label in indices:
                    continue
                if len(alike := spellings.get(_essence(label), [])) == 1:
                    indices[label] = indices[alike[0]]
                    respelt.add(f'"{label}" as "{alike[0]}"')
                elif trained:
                    problems.refuse(
                        f'{origin}: the class "{label}" is in the {split} data but not in the training data'
                    )
        if respelt:
            warnings.append(f"Some labels were read as the training data spells them: {respelt}.")
        classes: list[Label] = [int(label) if are_integers else label for label in trained]
        return ClassMap(classes, [indices.get(label, -1) for label in self._numbers])


def _essence(label: str) -> str:
    if match := _ANY_INTEGER.fullmatch(label):
        return str(int(match[1]))
    return " ".join(label.casefold().replace("_", " ").split())


def _quoted(label: str) -> str:
    return f'"{label}"'
