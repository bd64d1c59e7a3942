"""The metric that says which checkpoint, or which trial, is best."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints, field_validator

from steptrain.spec.validation import Count, Section, Text

TRAIN_LOSS = "train_loss"

_HIGHER_IS_BETTER = re.compile(
    r"(?<![a-z])(?:acc|accuracy|auc|auroc|bleu|dice|f1|iou|map|precision|r2|recall|top\d+)(?![a-z])(?!.(?:loss|err))",
    re.IGNORECASE,
)


class Ranking(Section):
    metric: Annotated[str, StringConstraints(min_length=1, max_length=100)] = "loss"
    mode: Literal["min", "max"] | None = None

    @field_validator("metric")
    @classmethod
    def _on_validation(cls, value: str) -> str:
        if re.match(r"test[_./ -]", value):
            raise ValueError("test data never selects a checkpoint. Monitor loss or accuracy, on validation")
        return re.sub(r"^(?:validation|val)[_./](?=.)", "", value)

    @property
    def sign(self) -> int:
        """Multiply a value by this, and lower is better."""
        mode = self.mode or ("max" if _HIGHER_IS_BETTER.search(self.metric) else "min")
        return 1 if mode == "min" else -1


class MonitorSpec(Ranking):
    short_for = "metric"

    every_batches: Count | None = None


def find_metric(metric: str, reported: Iterable[str]) -> str | None:
    """The name under which a metric is reported, if it is."""
    names = set(reported)
    return next((name for name in (metric, f"val_{metric}", f"validation_{metric}") if name in names), None)


class DeterminedSpec(Section):
    """With it, `recipe.name` is a PyTorchTrial and `recipe.args` are its hyperparameters."""

    metric: Text = "loss"
    global_batch_size: Count = 64
    """For a trial that has no such hyperparameter."""
    aggregation_frequency: Count = 1
    config: dict[str, Any] = {}
    notes: Annotated[list[Text], Field(max_length=100)] = []
    """What had to be guessed. The run shows these as warnings."""

    @property
    def stem(self) -> str:
        """What `monitor` and `search` call the metric."""
        return stem(self.metric)


def stem(metric: str) -> str:
    """`validation_accuracy`, `val_acc` and `accuracy` have the same one."""
    bare = re.sub(r"^(?:(?:validation|valid|val|eval|test)[_./ -])+(?=.)", "", metric.lower())
    return "accuracy" if bare == "acc" else bare


def find_loosely(metric: str, reported: Iterable[str]) -> str | None:
    """Of several with its stem: the one named for validation, then a bare one, and one named for a test last."""
    names = sorted(
        reported, key=lambda name: (not name.lower().startswith("val"), name.lower().startswith("test"), name)
    )
    return metric if metric in names else next((name for name in names if stem(name) == stem(metric)), None)
