"""The metric that decides which checkpoint or trial is best, and how its name is matched to those reported."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints, field_validator

from steptrain.spec.fields import Count, Text
from steptrain.spec.validation import Section

TRAIN_LOSS = "train_loss"

_HIGHER_IS_BETTER = re.compile(
    r"(?<![a-z])(?:acc|accuracy|ap|auc|auprc|auroc|bleu|chrf|cider|corr|correlation|dice|exact.?match|f1|f1.?score"
    r"|fbeta|iou|jaccard|kappa|map|mcc|meteor|miou|mrr|ndcg|pearsonr?|precision|psnr|r2|recall|reward|rouge(?:l|lsum)?"
    r"|sacrebleu|sensitivity|spearmanr?|specificity|ssim|top\d+)(?![a-z])(?!.(?:loss|err))",
    re.IGNORECASE,
)
_LOWER_IS_BETTER = re.compile(
    r"loss|(?<![a-z])(?:bce|bpc|brier|ce|cer|distance|ece|entropy|err|error|fid|kl|l1|l2|lpips|mae|mape|mse|nll"
    r"|perplexity|ppl|rmse|wer)(?![a-z])",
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
    def direction(self) -> Literal["min", "max"]:
        return self.mode or ("max" if _HIGHER_IS_BETTER.search(self.metric) else "min")

    @property
    def has_known_direction(self) -> bool:
        return bool(self.mode or _HIGHER_IS_BETTER.search(self.metric) or _LOWER_IS_BETTER.search(self.metric))

    @property
    def sign(self) -> int:
        """1 if lower values are better, and -1 if higher ones are."""
        return 1 if self.direction == "min" else -1


class MonitorSpec(Ranking):
    short_for = "metric"

    every_batches: Count | None = None


class DeterminedSpec(Section):
    """What is kept of a Determined config. `recipe.name` is then a PyTorchTrial, with `recipe.args` as hparams."""

    metric: Text = "loss"
    global_batch_size: Count = 64
    """Used if the trial has no hyperparameter of this name."""
    aggregation_frequency: Count = 1
    config: dict[str, Any] = {}
    notes: Annotated[list[Text], Field(max_length=100)] = []
    """The guesses made while translating the config. The run shows them as warnings."""

    @property
    def stem(self) -> str:
        """The metric's name in `monitor` and `search`."""
        return stem(self.metric)


def stem(metric: str) -> str:
    """Strip the split from a metric's name: `validation_accuracy` and `val_acc` both give `accuracy`."""
    bare = re.sub(r"^(?:(?:validation|valid|val|eval|test)[_./ -])+(?=.)", "", metric.lower())
    return "accuracy" if bare == "acc" else bare


def find_loosely(metric: str, reported: Iterable[str]) -> str | None:
    """Find a reported metric with the same stem. Prefer a validation metric, then a bare name, then a test metric."""
    names = sorted(
        reported, key=lambda name: (not name.lower().startswith("val"), name.lower().startswith("test"), name)
    )
    return metric if metric in names else next((name for name in names if stem(name) == stem(metric)), None)
