"""Trials that repeat one setting with another seed or fold. Their mean compares settings, and their best does not."""

import json
import re
import statistics
from collections import defaultdict
from typing import Any

from steptrain.runs.records import Record
from steptrain.search.board import Trial
from steptrain.spec.changes import differences, leaves
from steptrain.spec.space import SearchSpec

# The last part of a key. `folds`, `n_fold` and `k_fold` say how many there are, so they are settings.
_REPEATING = re.compile(
    r"(?:\w+_)?seed|random_state|(?:(?:cv|val|valid|validation|test)_)?fold(?:_?(?:id|idx|index|no|number))?",
    re.IGNORECASE,
)


class Setting(Record):
    hyperparameters: dict[str, Any]
    """By dotted key, those that differ between settings."""
    trials: int
    """The trials that completed with a metric. The figures are over these. Identical ones count once."""
    left_out: int
    """The trials that were stopped, failed, or have not ended."""
    mean: float
    std: float | None
    """The sample standard deviation. None for a single trial."""
    min: float
    max: float


class Repeats(Record):
    over: list[str]
    """The keys that repeat a setting."""
    settings: list[Setting]
    """The best mean first. A setting with no completed trial is not listed."""


def of(search: SearchSpec, trials: list[Trial]) -> Repeats | None:
    """None unless the trials differ in a seed or a fold."""
    varying = list(differences(*(trial.hyperparameters for trial in trials)))
    if not (over := [key for key in varying if _REPEATING.fullmatch(key.rpartition(".")[2])]):
        return None
    groups = defaultdict[str, list[Trial]](list)
    # A random searcher may draw one point twice. That is the same training again, and says nothing of the spread.
    for trial in {(json.dumps(each.hyperparameters), each.metric): each for each in trials}.values():
        values = dict(leaves(trial.hyperparameters))
        groups[json.dumps({key: values.get(key) for key in varying if key not in over})].append(trial)
    settings = filter(None, (_setting(json.loads(key), group) for key, group in groups.items()))
    return Repeats(over=over, settings=sorted(settings, key=lambda setting: search.sign * setting.mean))


def _setting(hyperparameters: dict[str, Any], trials: list[Trial]) -> Setting | None:
    if not (values := [trial.metric for trial in trials if trial.state == "completed" and trial.metric is not None]):
        return None
    return Setting(
        hyperparameters=hyperparameters,
        trials=len(values),
        left_out=len(trials) - len(values),
        mean=statistics.mean(values),
        std=statistics.stdev(values) if len(values) > 1 else None,
        min=min(values),
        max=max(values),
    )


def warning(repeats: Repeats) -> str:
    over = " and ".join(repeats.over)
    luck = f"The trials differ in {over}, and the result is that of the luckiest one, so it is likely too good."
    if any(setting.trials > 1 for setting in repeats.settings):
        return f"{luck} Go by each setting's mean and spread."
    return f"{luck} No setting was completed twice: for a mean and spread, use the grid searcher."
