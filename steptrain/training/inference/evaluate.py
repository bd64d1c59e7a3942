"""Scoring a checkpoint in the caller's own process, on the run's data or on new data. Nothing is stored."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from steptrain.errors import InputError
from steptrain.runs.scores import Report
from steptrain.spec import Spec
from steptrain.spec.validation import field_error, suggestion
from steptrain.training.cursor import Scoring
from steptrain.training.inference.labelled import read_labelled
from steptrain.training.inference.trained import Trained, own_traceback
from steptrain.training.learner.for_scoring import build_the_rest
from steptrain.training.learner.scorer import Classified, Scorer
from steptrain.training.metrics import finite_or_none
from steptrain.training.recipes import guards
from steptrain.training.samples.base import dataset_of
from steptrain.training.state import SavedModel

OnProgress = Callable[[str, int, int], None]
"""Takes the split, how many of its samples are scored, and their total."""

_RENUMBERED = "Its numbers would not mean what they did in training."


def evaluate(
    trained: Trained, data: Path | None, files: Mapping[str, Path], on_progress: OnProgress = lambda *_: None
) -> dict[str, Any]:
    """Score `data` as the test split, or else all validation and test splits. All paths are absolute."""
    saved, sources = trained.saved, replace(trained.sources, local_files=tuple(files.values()))
    spec, samples = _with_files(saved.spec, files), None
    with contextlib.ExitStack() as cleanup:
        if data is not None:
            if saved.preprocessing is None:
                raise field_error("data", f"this run's recipe reads its own data. {_files_hint(spec)}")
            samples = cleanup.enter_context(read_labelled(data, saved.preprocessing.form, spec.data))
            # Only a recipe can have a use for the other splits, which may take a download.
            replaced = ("test",) if spec.recipe else ("train", "validation", "test")
            sources = replace(sources, replaced_splits=dict.fromkeys(replaced, samples))
        recipe, context = cleanup.enter_context(trained.opened(spec, sources))
        with own_traceback("the model could not be scored"):
            scorer = Scorer(recipe, context, saved.layout)
            context.warnings.clear()  # the run has shown these
            build_the_rest(recipe, scorer.model, scorer.loose, scorer.splits["train"], saved.lengths)
            _check_numbering(scorer, saved, has_new_files=bool(files))
            saved.load_for_scoring(recipe, scorer.model, scorer.loose)
            groups = [scorer.splits_named(kind) for kind in (("test",) if data else ("test", "validation"))]
            result = _score(scorer, [group for group in groups if group], saved, on_progress)
        if samples is not None and not samples.was_read:
            raise field_error(
                "data", f"the recipe's build_datasets does not test on the spec's data. {_files_hint(spec)}"
            )
    for warning in context.warnings:
        warnings.warn(warning, stacklevel=1)
    return result


def _with_files(spec: Spec, files: Mapping[str, Path]) -> Spec:
    """A name that the run never had is refused, since the recipe would pass over it and score the old data."""
    for name in files:
        if name not in spec.files:
            hint = suggestion(name, list(spec.files)) if spec.files else "It has no files. Use --data PATH"
            raise field_error(f"files.{name}", f"the run has no file of that name. {hint}")
    return spec.model_copy(update={"files": spec.files | {name: str(path) for name, path in files.items()}})


def _files_hint(spec: Spec) -> str:
    if not spec.files:
        return "It takes no files either, so use load_model in Python"
    return f"Use --set files.NAME=PATH, where NAME is one of {', '.join(spec.files)}"


def _check_numbering(scorer: Scorer, saved: SavedModel, *, has_new_files: bool) -> None:
    """Refuse new files from which the recipe numbers its classes or words afresh."""
    tables, lengths = (
        guards.tables(scorer.recipe),
        {len(scorer.splits[name]) for name in scorer.splits.keys() - {"train"}},
    )
    if not has_new_files:
        for warning in guards.changed_tables(saved.tables, tables):
            scorer.context.warn(warning)
        return
    for name in sorted(name for name in tables if saved.tables.get(name, tables[name]) != tables[name]):
        table, changed = getattr(scorer.recipe, name), f"recipe's self.{name} changes with the new files"
        if len(set(table)) == len(table) and len(table) not in lengths:  # else it may just hold the samples
            raise InputError(f"the {changed}. {_RENUMBERED} Build it from the training files alone", field="files")
        scorer.context.warn(f"The {changed}. If it numbers classes or words, these scores are wrong.")
    # What torchvision's ImageFolder and its like found in their own folder.
    found = {name: getattr(dataset_of(samples), "class_to_idx", None) for name, samples in scorer.splits.items()}
    for name, own in found.items():
        if isinstance(own, dict) and isinstance(found["train"], dict) and not own.items() <= found["train"].items():
            raise InputError(
                f"the recipe's {name} data has another class_to_idx than its training data. {_RENUMBERED} Give it "
                "the same class folders",
                field="files",
            )


def _score(scorer: Scorer, groups: list[list[str]], saved: SavedModel, on_progress: OnProgress) -> dict[str, Any]:
    """The accuracy and the scores by class are of the first split. Each group is scored as the run scores it."""
    if not groups:
        raise InputError("there is nothing to score: the recipe's build_datasets gives no test or validation data")
    main, confusion = groups[0][0], Counter[tuple[int, int]]()

    def count(batch: Classified) -> None:
        confusion.update(zip(batch.labels.tolist(), batch.predictions.tolist(), strict=True))

    metrics: dict[str, Any] = {split: None for splits in groups for split in splits}
    for splits in reversed(groups):  # the test comes last, as in a run
        scoring = Scoring()
        while len(scoring.finished) < len(splits):
            split = splits[len(scoring.finished)]
            scorer.splits[split].open()
            on_progress(split, scoring.samples, len(scorer.splits[split]))
            scoring = scorer.score_round(splits, scoring, count if split == main else None)
        metrics |= {split: finite_or_none(means) for split, means in scoring.finished.items()}
    pairs = sorted((*pair, samples) for pair, samples in confusion.items())
    report = Report.of(main, pairs, saved.preprocessing.form.classes if saved.preprocessing else None)
    return {
        "split": main,
        "samples": scorer.splits[main].sample_count,
        "accuracy": saved.spec.accuracy(metrics[main]),
        "loss": metrics[main].get("loss"),
        "metrics": metrics,
        "per_class": report and [score.model_dump() for score in report.per_class],
        "confusion_matrix": report and report.for_result().get("confusion_matrix"),
    }
