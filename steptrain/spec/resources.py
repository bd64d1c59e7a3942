"""Where a run's steps compute, and how long they are."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from steptrain.spec.validation import Count, Positive, Section, problem

MAX_WORKERS = 1024

# A job takes most of a minute to start, so remote steps are long by default.
REMOTE_STEP: dict[str, Any] = {"epochs": None, "seconds": 3600}
# The keys of `resources` that say where the workers run, and not what they compute.
PLACEMENT = {"executor", "nodes", "compute"}

_Workers = Annotated[Count, Field(le=MAX_WORKERS)]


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

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.gpus and self.device == "cpu":
            raise problem("gpus", "cannot go with device: cpu")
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
