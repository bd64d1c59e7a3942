"""What a classifier's evaluation found: scores by class, and a gallery of samples and mistakes."""

import heapq
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from pydantic import Field

from steptrain.runs.records import Record, RunFolder

Label = int | str
Pairs = list[tuple[int, int, int]]
"""(true class, predicted class, samples), by class index. Pairs that never occur are left out."""

# A result is an orchestration message. Above this size, only the evaluation record has the classes.
_MAX_RESULT_BYTES = 12_000

_MAX_CLASSES_NAMED = 10

SAMPLES = 20
MISTAKES = 20
_GOLDEN_RATIO_32 = 0x9E3779B9


class ClassScore(Record):
    label: Label
    precision: float | None
    recall: float | None
    samples: int


class Report(Record):
    split: str
    per_class: list[ClassScore]
    confusions: Pairs

    @classmethod
    def of(cls, split: str, pairs: Pairs, classes: list[Label] | None) -> "Report | None":
        """Score each class, or return None if there is none. Without `classes`, the labels are the indices."""
        pairs = [pair for pair in pairs if pair[0] >= 0]  # negative labels mean "ignore" to torch's losses
        if not pairs:
            return None
        count = max(max(true, predicted) for true, predicted, _ in pairs) + 1
        labels = classes if classes and len(classes) >= count else list[Label](range(count))
        hits, truths, guesses = ([0] * len(labels) for _ in range(3))
        for true, predicted, samples in pairs:
            truths[true] += samples
            guesses[predicted] += samples
            hits[true] += samples if true == predicted else 0
        per_class = [
            ClassScore(
                label=label,
                precision=round(hit / guessed, 6) if guessed else None,
                recall=round(hit / true, 6) if true else None,
                samples=true,
            )
            for label, hit, true, guessed in zip(labels, hits, truths, guesses, strict=True)
        ]
        return cls(split=split, per_class=per_class, confusions=pairs)

    def for_result(self) -> dict[str, object]:
        """`per_class` and `confusion_matrix`, if they are small."""
        size = len(self.per_class)
        per_class = self.model_dump_json(include={"per_class"}).encode("ascii", "backslashreplace")
        if 3 * size**2 + len(per_class) > _MAX_RESULT_BYTES:
            return {}
        matrix = [[0] * size for _ in range(size)]
        for true, predicted, samples in self.confusions:
            matrix[true][predicted] = samples
        return {"per_class": self.per_class, "confusion_matrix": matrix}


def never_predicted(per_class: list[ClassScore]) -> str | None:
    """A warning, if some class of the evaluated data was never predicted."""
    if not (labels := [str(score.label) for score in per_class if score.samples and score.precision is None]):
        return None
    shown = ", ".join(labels[:_MAX_CLASSES_NAMED]) + (", and more" if len(labels) > _MAX_CLASSES_NAMED else "")
    return f"The model never predicts class {shown}. For a rare class, try data.balance, and monitor f1."


class Pick(NamedTuple):
    place: int
    """The sample's index in its split."""
    label: int
    predicted: int
    confidence: float


class Gallery(Record):
    """Samples to look at. The choice does not depend on order or batching, so parts of a split can be merged."""

    samples: list[Pick] = []
    mistakes: list[Pick] = []
    images: dict[int, str] = {}
    """PNG files in base64, by place."""

    @classmethod
    def of(cls, picks: Iterable[Pick], images: dict[int, str]) -> "Gallery":
        spread = sorted(set(picks), key=lambda pick: _shuffle_key(pick.place))
        wrong = (pick for pick in spread if pick.label != pick.predicted)
        mistakes = heapq.nsmallest(MISTAKES, wrong, key=lambda pick: (-pick.confidence, pick.place))
        # The classes take turns, so none gets a second sample before all have one.
        seen, turns = Counter[int](), []
        for pick in spread:
            turns.append(seen[pick.label])
            seen[pick.label] += 1
        samples = sorted(spread[n] for n in sorted(range(len(spread)), key=turns.__getitem__)[:SAMPLES])
        places = sorted({pick.place for pick in [*samples, *mistakes]} & images.keys())
        return cls(samples=samples, mistakes=mistakes, images={place: images[place] for place in places})

    @property
    def picks(self) -> list[Pick]:
        return [*self.samples, *self.mistakes]

    def merged(self, other: "Gallery") -> "Gallery":
        return Gallery.of([*self.picks, *other.picks], self.images | other.images)


class Sample(Record):
    index: int
    label: Label
    predicted: Label
    confidence: float = Field(ge=0, le=1, description="The probability that the model gave to its prediction.")
    image: str | None = Field(description="A small PNG as a data URL, or null where the input is no image.")


class GalleryView(Record):
    split: str | None = Field(description="Null where the run has no evaluation by class.")
    samples: list[Sample]
    mistakes: list[Sample] = Field(description="The most confident first.")


def read_report(run: RunFolder, weights_sha256: str) -> Report | None:
    return run.read(Report, f"evaluations/{weights_sha256}")


def gallery_view(run: RunFolder, weights_sha256: str, report: Report) -> GalleryView:
    """Show the stored gallery. It is empty if an earlier release evaluated the run."""
    gallery = run.read_intact(Gallery, f"galleries/{weights_sha256}") or Gallery()
    names = {index: score.label for index, score in enumerate(report.per_class)}

    def shown(pick: Pick) -> Sample:
        image = gallery.images.get(pick.place)
        return Sample(
            index=pick.place,
            label=names.get(pick.label, pick.label),
            predicted=names.get(pick.predicted, pick.predicted),
            confidence=round(pick.confidence, 6),
            image=image and f"data:image/png;base64,{image}",
        )

    by_class = sorted(gallery.samples, key=lambda pick: pick.label)
    return GalleryView(split=report.split, samples=[*map(shown, by_class)], mistakes=[*map(shown, gallery.mistakes)])


def _shuffle_key(place: int) -> int:
    """Fibonacci hashing: the lowest keys are spread evenly over a split of any length."""
    return (place + 1) * _GOLDEN_RATIO_32 & 0xFFFFFFFF
