"""Every key of a spec, with its default. docs/spec.md describes them for users."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import BeforeValidator, Field, StringConstraints, field_validator, model_validator

from steptrain.spec.fields import BelowOne, Count, Index, Location, NonNegative, Positive, Text, as_list, switch
from steptrain.spec.materials import DataSpec, ModelSpec, RecipeSpec, is_reference, split_entry
from steptrain.spec.monitor import TRAIN_LOSS, DeterminedSpec, MonitorSpec, find_loosely
from steptrain.spec.space import SearchSpec
from steptrain.spec.validation import Section, Strict, field_error, problem, suggestion

MAX_WORKERS = 1024

# A job takes most of a minute to start, so remote steps are long by default.
REMOTE_STEP: dict[str, Any] = {"epochs": None, "seconds": 3600}
# The keys of `resources` that say where the workers run, and not what they compute.
PLACEMENT = {"executor", "nodes", "compute"}

Arithmetic = Literal["native", "portable"]
_Workers = Annotated[Count, Field(le=MAX_WORKERS)]

DEFAULT_VALIDATION = 0.1

_ADDRESS_KEYS = {"uri", "url", "tracking_uri", "server", "host"}
_Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,199}$")]


class StepSpec(Section):
    epochs: Count | None = 3
    seconds: Positive | None = 240
    batches: Count | None = None


class ResourcesSpec(Section):
    executor: Literal["process", "ray", "azureml"] = "process"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    workers: _Workers = 1
    gpus: _Workers | None = None
    nodes: _Workers | None = None
    compute: Annotated[str, StringConstraints(pattern=r"^[A-Za-z][A-Za-z0-9-]{0,63}$")] | None = None
    threads: Annotated[Count, Field(le=1024)] | None = None
    layout: Literal["auto", "plain"] = "auto"
    arithmetic: Arithmetic = "native"

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.gpus and self.device == "cpu":
            raise problem("gpus", "cannot go with device: cpu")
        if self.arithmetic == "portable" and self.needs_gpus:
            raise problem("arithmetic", "portable is for x86-64 CPUs, and cannot go with a GPU")
        if self.gpus and self.workers not in (1, self.gpus):
            raise problem("workers", f"each worker takes one GPU, so leave this out or make it {self.gpus}")
        if self.nodes and self.processes % self.nodes:
            raise problem("nodes", f"{self.processes} workers cannot be shared evenly among {self.nodes} nodes")
        return self

    @property
    def is_remote(self) -> bool:
        return self.executor != "process"

    @property
    def processes(self) -> int:
        """The data-parallel workers. Unless `workers` gives their number, there is one for each GPU or node."""
        return self.workers if self.workers > 1 else self.gpus or self.nodes or 1

    @property
    def needs_gpus(self) -> bool:
        return self.gpus is not None or self.device == "cuda"


class OptimizerSpec(Section):
    short_for = "name"

    name: Literal["adam", "adamw", "sgd"] = "adam"
    lr: Positive = 0.001
    weight_decay: NonNegative | None = None
    betas: Annotated[list[BelowOne], Field(min_length=2, max_length=2)] | None = None
    eps: Positive | None = None
    momentum: BelowOne | None = None
    nesterov: bool | None = None

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        foreign = {"betas", "eps"} if self.name == "sgd" else {"momentum", "nesterov"}
        self._refuse_changes_to(foreign, f"does not apply to {self.name}")
        if self.nesterov and not self.momentum:
            raise problem("nesterov", "needs a momentum above 0")
        return self


class ScheduleSpec(Section):
    short_for = "name"

    name: Literal["constant", "step", "cosine", "one-cycle", "plateau"] = "constant"
    warmup_epochs: NonNegative | None = None
    gamma: Positive = 0.1
    every_epochs: Count | None = None
    milestones: Annotated[list[Count], Field(min_length=1, max_length=1000)] | None = None
    patience: Index = 2
    min_lr: NonNegative = 0.0

    @field_validator("name", mode="before")
    @classmethod
    def _one_spelling(cls, value: object) -> object:
        return "one-cycle" if value in ("one_cycle", "onecycle") else value

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        own = {
            "step": {"gamma", "every_epochs", "milestones"},
            "cosine": {"min_lr"},
            "plateau": {"gamma", "patience", "min_lr"},
        }.get(self.name, set())
        foreign = {"gamma", "every_epochs", "milestones", "patience", "min_lr"} - own
        self._refuse_changes_to(foreign, f"does not apply to the {self.name} schedule")
        if self.every_epochs and self.milestones:
            raise problem("milestones", "give either milestones or every_epochs")
        return self

    @property
    def has_fixed_length(self) -> bool:
        return self.name in {"cosine", "one-cycle"}


class EarlyStoppingSpec(Section):
    patience: Count = 3
    min_delta: NonNegative = 0.0


class CheckpointSpec(Section):
    every_seconds: Positive | None = 30
    every_batches: Count | None = None
    keep_last: Count = 3
    keep_best: Index = 1
    inline_limit_bytes: Index = 16384


class LimitsSpec(Section):
    compute_hours: Positive | None = None
    stall_seconds: Positive = 300
    setup_seconds: Positive = 1800
    queue_seconds: Annotated[Positive, Field(le=7 * 24 * 3600)] = 3600
    failures: Annotated[Count, Field(le=1000)] = 10


class TrackingSpec(Section):
    """Turns reporting on. The server's address comes from the host's settings, never from a spec."""

    short_for = "name"

    name: Literal["mlflow"] = "mlflow"
    experiment: Annotated[Text, Field(min_length=1, max_length=250)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _no_address(cls, value: object) -> object:
        """Reject an address here, because the default error would quote it with its password."""
        given = value if isinstance(value, dict) else {"name": value}
        if _ADDRESS_KEYS & given.keys() or "://" in str(given.get("name")):
            raise ValueError(
                "a spec names no server. Write `tracking: mlflow`, and set MLFLOW_TRACKING_URI on the host"
            )
        return value


class Spec(Strict):
    version: Literal[1] = 1
    name: Text | None = None
    tags: Annotated[
        dict[Text, Text], Field(max_length=100), BeforeValidator(lambda tags: {} if tags is None else tags)
    ] = {}
    model: ModelSpec = ModelSpec()
    recipe: RecipeSpec | None = None
    data: DataSpec = DataSpec()
    code: Location | None = None
    files: Annotated[dict[Text, Location], Field(max_length=100)] = {}
    requirements: Annotated[list[Text], Field(max_length=200), BeforeValidator(as_list)] = []
    secrets: Annotated[list[_Name], Field(max_length=100), BeforeValidator(as_list)] = []
    epochs: Count = 5
    batches: Count | None = None
    batch_size: Count = 64
    micro_batch_size: Count | None = None
    seed: Index = 0
    optimizer: OptimizerSpec = OptimizerSpec()
    schedule: ScheduleSpec | None = None
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    clip_norm: Positive | None = None
    monitor: MonitorSpec | None = None
    early_stopping: Annotated[EarlyStoppingSpec | None, switch({})] = None
    step: StepSpec = StepSpec()
    checkpoint: CheckpointSpec = CheckpointSpec()
    resources: ResourcesSpec = ResourcesSpec()
    limits: LimitsSpec = LimitsSpec()
    tracking: Annotated[TrackingSpec | None, switch({})] = None
    search: SearchSpec | None = None
    determined: DeterminedSpec | None = None

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, value: object) -> object:
        """Apply the defaults that depend on other keys."""
        if not isinstance(value, dict):
            return value
        spec, resources, search = dict(value), value.get("resources"), value.get("search")
        if spec.get("recipe") and isinstance(data := spec.get("data") or {}, dict):
            spec["data"] = {"source": None} | data  # a recipe builds its own
        step = {} if spec.get("step") is None else spec["step"]
        if isinstance(resources, dict) and resources.get("executor", "process") != "process" and isinstance(step, dict):
            spec["step"] = REMOTE_STEP | step
        monitor = {"metric": given} if isinstance(given := spec.get("monitor"), str) else given
        ranking = (
            {key: monitor[key] for key in ("metric", "mode") if key in monitor} if isinstance(monitor, dict) else {}
        )
        if isinstance(search, dict) and "metric" not in search and ranking.get("metric") != TRAIN_LOSS:
            spec["search"] = ranking | search
        return spec

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.recipe is not None:
            return self
        if self.data.source is None:
            raise problem("data.source", "is required, unless a recipe builds the data")
        known = ["loss", "accuracy", "f1", "balanced_accuracy", "auc", TRAIN_LOSS]
        for key, ranking in {"monitor": self.monitor, "search": self.search}.items():
            if ranking is not None and ranking.metric not in known:
                hint = suggestion(ranking.metric, known if key == "monitor" else known[:-1])
                raise problem(f"{key}.metric", f"no such metric is reported. {hint}")
        if self.determined is not None:
            raise problem("recipe", "is required with `determined`, to name the trial")
        if self.files:
            raise problem("files", "only a recipe is handed these. Set recipe, or give the path as data")
        return self

    @field_validator("files", mode="before")
    @classmethod
    def _named_after_their_paths(cls, value: object) -> object:
        paths = as_list(value)
        if not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
            return value
        named = {PurePosixPath(path.replace("\\", "/")).name: path for path in paths}
        if len(named) < len(paths):
            raise ValueError("two paths end in the same name. Write `name: path` for each")
        return named

    @field_validator("requirements")
    @classmethod
    def _check_requirements(cls, lines: list[str]) -> list[str]:
        for line in lines:
            try:
                Requirement(line)
            except InvalidRequirement:
                raise ValueError(f"{line!r} is not a requirement such as `transformers>=4.40`") from None
            if line.lower().endswith(".txt"):
                raise ValueError(f"list the packages themselves, not {line}")
        return lines

    @property
    def run_name(self) -> str:
        what = self.recipe.name if self.recipe else self.model.name
        data = f"-{self.data.source}" if self.data.is_builtin else ""
        return self.name or what.rpartition(":")[2] + data

    @property
    def entries(self) -> dict[str, str]:
        """The fields that name users' own code."""
        names = {"model.name": self.model.name, "recipe.name": self.recipe.name if self.recipe else ""}
        if self.recipe and self.recipe.datamodule:
            names["recipe.datamodule.name"] = self.recipe.datamodule.name
        return {field: name for field, name in names.items() if split_entry(name)}

    @property
    def project(self) -> str | None:
        """A hash of the user's code, or None without any. Specs with the same hash can share a step process."""
        files = [name.rpartition(":")[0] for name in self.entries.values()]
        identity: tuple[object, ...] = (self.code, files, sorted(self.secrets))  # its repr must never change
        if self.determined:
            identity += ("determined",)
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:16] if self.entries else None

    def uploads(self) -> dict[str, str]:
        return {field: place for field, place in self._locations().items() if is_reference(place)}

    def local_paths(self) -> dict[str, str]:
        """The paths that the client must still upload, by field. Without `code`, that includes the entries."""
        unpacked = {} if self.code else self.entries
        return unpacked | {field: place for field, place in self._locations().items() if not is_reference(place)}

    def _locations(self) -> dict[str, str]:
        places = {
            "code": self.code,
            "model.weights": self.model.weights,
            "data.source": None if self.data.is_builtin else self.data.source,
            "data.validation": self.data.validation,
            "data.test": self.data.test,
        } | {f"files.{name}": path for name, path in self.files.items()}
        return {field: place for field, place in places.items() if isinstance(place, str)}

    @property
    def length(self) -> int:
        """How long the run is, in `length_unit`."""
        return self.batches or self.epochs

    @property
    def length_unit(self) -> Literal["epochs", "batches"]:
        return "batches" if self.batches else "epochs"

    def reported_name(self, metric: str, reported: Iterable[str]) -> str | None:
        """Return the name under which one of the spec's metrics is reported, or None."""
        if self.determined is not None and metric == self.determined.stem:
            return find_loosely(self.determined.metric, reported)
        names = set(reported)
        prefixes = ("", *(split + mark for mark in "_/." for split in ("val", "validation")), "valid_", "valid/")
        return next((prefix + metric for prefix in prefixes if prefix + metric in names), None)

    def accuracy(self, metrics: Mapping[str, Any]) -> Any:
        """Pick the accuracy from one split's metrics, or None."""
        return metrics.get((self.determined and find_loosely("accuracy", metrics)) or "accuracy")

    def check_workers(self) -> None:
        if self.determined is not None and self.resources.processes > 1:
            reason = "a Determined trial makes its updates itself, so it runs on one worker"
            remedy = "For more, write it as a steptrain.Recipe with a loss method"
            raise field_error("resources.workers", f"{reason}. {remedy}")

    @property
    def notes(self) -> list[str]:
        """Warnings that come with the spec, such as the guesses made while translating a config."""
        if self.determined:
            return self.determined.notes
        rankings = {"monitor": self.monitor, "search": self.search}
        return [
            f"It is not known whether a higher {ranking.metric} is better, so the lowest counts as the best. "
            f"Set {key}.mode to min or max."
            for key, ranking in rankings.items()
            if ranking is not None and not ranking.has_known_direction
        ][-1:]

    @property
    def searching(self) -> SearchSpec:
        """The `search` section of a spec that is known to have one."""
        assert self.search is not None
        return self.search

    @property
    def space_sets_keys(self) -> bool:
        """True if the search space holds keys of the spec. Otherwise it holds the recipe's arguments."""
        return self.determined is None

    @property
    def monitored(self) -> MonitorSpec | None:
        """The monitor in effect. Early stopping and the plateau schedule imply the default one."""
        plateau = self.schedule is not None and self.schedule.name == "plateau"
        return self.monitor or (MonitorSpec() if plateau or self.early_stopping else None)

    @property
    def validation_fraction(self) -> float | None:
        """The share of the training data to hold out, if the data has no validation split of its own."""
        needed = self.search is not None or (self.monitored is not None and self.monitored.metric != TRAIN_LOSS)
        asked = self.data.validation if isinstance(self.data.validation, float) else None
        return asked or (DEFAULT_VALIDATION if needed else None)
