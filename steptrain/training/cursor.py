"""Where a run is and what it has seen: all training state that is neither the model's nor the optimizer's."""

import math
from dataclasses import dataclass, field
from typing import Any

from steptrain.runs.checkpoints import Position, Score
from steptrain.spec import Spec


@dataclass
class Mean:
    total: float = 0.0
    samples: int | float = 0
    """Or whatever else the recipe's loss_weight counts."""

    def add(self, mean: float, samples: float) -> None:
        self.total += mean * samples
        self.samples += samples

    @property
    def value(self) -> float | None:
        return self.total / self.samples if self.samples else None


@dataclass
class Patience:
    """Counts the epochs since a value last improved. Lower is better, and NaN never is."""

    best: float = math.inf
    stale_epochs: int = 0

    def observe(self, value: float, margin: float) -> None:
        if value < self.best - margin:
            self.best, self.stale_epochs = value, 0
        else:
            self.stale_epochs += 1


@dataclass
class Watch:
    """What follows from the monitored metric: the best epochs, early stopping and plateaus."""

    metric: str = ""
    sign: int = 1
    best: list[tuple[float, int, tuple[int, int]]] = field(default_factory=list)
    """(value, epoch, position), best first. Of equal values the earlier epoch wins."""
    stopping: Patience = field(default_factory=Patience)
    plateau: Patience = field(default_factory=Patience)

    def observe(self, spec: Spec, value: float, epoch: int, position: Position) -> bool:
        """Take an epoch's value. True if a plateau schedule should now lower the learning rate."""
        self.rank(spec, value, epoch, position)
        signed = self.sign * value if math.isfinite(value) else math.nan
        self.stopping.observe(signed, spec.early_stopping.min_delta if spec.early_stopping else 0.0)
        # The relative threshold of torch's ReduceLROnPlateau.
        self.plateau.observe(signed, 1e-4 * abs(self.plateau.best) if math.isfinite(self.plateau.best) else 0.0)
        schedule = spec.schedule
        if schedule and schedule.name == "plateau" and self.plateau.stale_epochs > schedule.patience:
            self.plateau.stale_epochs = 0
            return True
        return False

    def rank(self, spec: Spec, value: float, epoch: int, position: Position) -> None:
        """Update the best checkpoints. A value from inside an epoch does only this, as patience counts epochs."""
        if math.isfinite(value):
            ranked = sorted([*self.best, (value, epoch, (position.batch, position.validated))], key=self._rank)
            self.best = ranked[: max(1, spec.checkpoint.keep_best)]

    def scores(self) -> list[Score]:
        return [
            Score(metric=self.metric, value=value, epoch=epoch, position=Position(*position))
            for value, epoch, position in self.best
        ]

    def _rank(self, entry: tuple[float, int, tuple[int, int]]) -> tuple[float, int]:
        return self.sign * entry[0], entry[1]


@dataclass
class Scoring:
    """An evaluation in progress, of one split after another. Only `batches` and `finished` count all of them."""

    batches: int = 0
    samples: int = 0
    sums: dict[str, float] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    """What each sum is to be divided by, where that is not the samples."""
    collected: list[dict[str, Any]] = field(default_factory=list)
    """What each batch gave for the metrics of the whole split."""
    tallies: list[dict[str, Any]] = field(default_factory=list)
    """Each batch's states of torchmetrics objects."""
    finished: dict[str, dict[str, float]] = field(default_factory=dict)
    """The metrics of the splits that are done."""

    def __add__(self, other: "Scoring") -> "Scoring":
        sums = self.sums | {name: self.sums.get(name, 0.0) + total for name, total in other.sums.items()}
        weights = {name: self._weight(name) + other._weight(name) for name in self.weights | other.weights}
        parts = self.collected + other.collected, self.tallies + other.tallies
        return Scoring(self.batches + other.batches, self.samples + other.samples, sums, weights, *parts, self.finished)

    def results(self) -> dict[str, float]:
        """Of a finished validation. The metrics of `validation_NAME` are named `NAME/metric`."""
        if not self.finished:  # as the first release left it
            return self.means()
        return {
            f"{split.partition('_')[2]}/{name}".lstrip("/"): value
            for split, metrics in self.finished.items()
            for name, value in metrics.items()
        }

    def means(self) -> dict[str, float]:
        # Rounded so that 9,912 of 10,000 reads 0.9912, however the batches divided it.
        return {name: float(f"{self.sums[name] / (self._weight(name) or math.nan):.12g}") for name in sorted(self.sums)}

    def _weight(self, name: str) -> float:
        return self.weights.get(name, self.samples)


@dataclass
class FileTally:
    """The images and files that have been logged, and the names of those at the last batch that had any."""

    count: int = 0
    size_bytes: int = 0
    batch: int = -1
    names: list[str] = field(default_factory=list)


@dataclass
class Cursor:
    epoch: int = 0
    """Epochs finished, validation included."""
    batch: int = 0
    offset: int = 0
    """Samples of this epoch's order that have been trained on."""
    validating: bool = False
    validation: Scoring = field(default_factory=Scoring)
    epoch_loss: Mean = field(default_factory=Mean)
    recent_loss: Mean = field(default_factory=Mean)
    final_loss: float | None = None
    lr: float | None = None
    plateaus: int = 0
    watch: Watch = field(default_factory=Watch)
    stopped: bool = False
    """The recipe has asked to end the run."""
    batch_in_epoch: int = 0
    epoch_begun: bool = False
    """The recipe's on_epoch_start has been called."""
    order: Any = None
    """Where this epoch's samples come from, unless that can be derived: see learner/epochs.py."""
    epoch_logged: dict[str, Mean] = field(default_factory=dict)
    recent_logged: dict[str, Mean] = field(default_factory=dict)
    logged_names: list[str] = field(default_factory=list)
    files: FileTally = field(default_factory=FileTally)

    def begin_next_epoch(self) -> None:
        self.epoch, self.offset, self.epoch_loss = self.epoch + 1, 0, Mean()
        self.batch_in_epoch, self.epoch_begun, self.order, self.epoch_logged = 0, False, None, {}

    @property
    def position(self) -> Position:
        return Position(self.batch, self.validation.batches)

    @property
    def next_place(self) -> str:
        """The batch that comes next, as an error names it."""
        if self.validating:
            return f"validation batch {self.validation.batches + 1} after batch {self.batch}"
        return f"batch {self.batch + 1}"
