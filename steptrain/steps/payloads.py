"""What goes into and comes out of the activities.

Anyone who can start an orchestration can send any payload, so these are validated like all outside input.
"""

import base64
import binascii
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from steptrain.errors import DamagedError, SteptrainError, UnavailableError
from steptrain.runs.catalog import RUN_ID
from steptrain.runs.checkpoints import CHECKPOINT_ID, Digest, Frozen, Standing
from steptrain.runs.exactness import Witness
from steptrain.runs.lifecycle import Failure
from steptrain.runs.records import Record
from steptrain.runs.scores import ClassScore
from steptrain.spec import Spec, parse_spec
from steptrain.spec.changes import first_trial_spec
from steptrain.spec.fields import Count, Index
from steptrain.spec.schema import Arithmetic
from steptrain.spec.validation import Strict, parse_json, problem
from steptrain.store import Store
from steptrain.uploads import frozen
from steptrain.uploads.chunks import Hash, store_fetch

# In base64 this leaves a message under 1 MiB, the most that every Durable backend takes.
MAX_INLINE_BYTES = 750_000
# The characters of output that work without a log returns. This keeps its result well inside a message.
MAX_PRINTED = 2000

# The code of an attempt whose process ended by itself, as on a segfault.
CRASHED = "crashed"
# An error code between a step process and its executor, which repeats the request in a new process.
NEEDS_NEW_PROCESS = "needs_new_process"

_NONCE = r"[0-9a-f]{24}"
_SHA256 = r"[0-9a-f]{64}"
_STATE_KEY = rf"states/{_SHA256}|runs/{_NONCE}/payloads/{CHECKPOINT_ID}\.(?:model|optimizer)"


class State(Strict):
    """A model's or an optimizer's state: its bytes, or where they are in the store."""

    format: Literal[1, 2] = 1
    size: Index
    sha256: Annotated[str, Field(pattern=f"^{_SHA256}$")]
    inline: str | None = None
    key: Annotated[str, Field(pattern=f"^(?:{_STATE_KEY})$")] | None = None
    project: Annotated[str, Field(max_length=64)] | None = None
    """Which users' code it belongs to, so that it goes to a process that has imported no other."""
    arithmetic: Arithmetic = "native"
    frozen: Frozen | None = None
    """In format 2: the chunks that follow the bytes under `key`."""

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if (self.inline is None) == (self.key is None):
            raise problem("inline", "a state has either inline bytes or a key")
        if (self.format == 2) != (self.frozen is not None):
            raise problem("format", "is 2 if the state has frozen chunks, and otherwise 1")
        return self

    @model_serializer(mode="wrap")
    def _as_in_its_format(self, serialize: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        """The first release refuses keys that it does not know. A return type would replace the schema."""
        return {key: value for key, value in serialize(self).items() if key != "frozen" or self.frozen}

    def fetch(self, store: Store, name: str) -> Iterator[bytes]:
        """Yield the whole state's bytes. They are verified only once the last have been taken."""
        digest = Digest(size=self.size, sha256=self.sha256)
        if self.key is not None:
            yield from digest.stream(store, self.key, f"{name} ({self.key})")
        else:
            try:
                data = base64.b64decode(self.inline or "", validate=True)
            except (binascii.Error, ValueError):
                raise DamagedError(f"{name} is not valid base64") from None
            yield digest.verify(data, f"{name} (inline)")
        yield from frozen.stream(store, self.frozen)


def describe_states(parts: list[tuple[bytes, Digest, str]], spec: Spec, ending: Frozen | None = None) -> list[State]:
    """Build one message's states from (bytes, digest, key). They go inline, in order, while they fit together.

    `ending` is the frozen end of the first, which then stays in the store.
    """
    room, states = min(spec.checkpoint.inline_limit_bytes, MAX_INLINE_BYTES), list[State]()
    process: dict[str, Any] = {"project": spec.project, "arithmetic": spec.resources.arithmetic}
    for data, digest, key in parts:
        if ending is not None and not states:
            states.append(State(format=2, **digest.model_dump(), key=key, frozen=ending, **process))
            continue
        fits = digest.size <= room
        room -= digest.size if fits else 0
        inline = base64.b64encode(data).decode() if fits else None
        states.append(State(**digest.model_dump(), inline=inline, key=None if fits else key, **process))
    return states


class RunRef(Strict):
    id: Annotated[str, Field(pattern=f"^{RUN_ID}$")]
    nonce: Annotated[str, Field(pattern=f"^{_NONCE}$")]
    generation: Count


class Target(Strict):
    """Where a step ends, counted from the start of the run, so a duplicate cannot train too far."""

    epoch: Index
    batch: Index | None = None


class StepProgress(Record):
    epoch: int = 0
    batches_done: int = 0
    batches_total: int | None = None
    loss: float | None = None

    @classmethod
    def of(cls, standing: Standing) -> Self:
        return cls(
            epoch=standing.epoch,
            batches_done=standing.position.batch,
            batches_total=standing.batches_total,
            loss=standing.loss,
        )


class Estimate(Record):
    """What a dry run expects of the whole run."""

    total_seconds: float
    peak_memory_bytes: int | None
    peak_gpu_memory_bytes: int | None
    checkpoint_bytes: int
    frozen_bytes: int = 0
    batches: int
    steps: int
    batch_seconds: float
    batches_tried: int
    device: str
    threads: int
    warnings: list[str]


class StepResult(Record):
    """What any activity that does work can answer. Only the fields that were set are sent."""

    status: Literal["continue", "done", "stopped", "retry", "failed", "waiting"]
    """continue: call again. done: on to what follows. stopped: the run no longer wants this generation.

    waiting: a remote job is running. Send the same request again after `poll_seconds`.
    """
    result: dict[str, Any] | None = None
    """The orchestration's output, once there is one."""
    error: Failure | None = None
    raised_at: str | None = None
    """Where the training code raised. If the next attempt raises there too, the run fails."""
    shared_fault: bool | None = None
    """Set if the user's code cannot be imported, which would fail every trial of a search."""
    poll_seconds: float | None = None
    job: int | None = None
    """The number for the next request, now that this one's remote job is over."""

    @classmethod
    def of_error(cls, error: SteptrainError) -> Self:
        """Errors are returned and not raised, since their type would not reach the orchestrator."""
        return cls(status="retry" if isinstance(error, UnavailableError) else "failed", error=Failure.of(error))

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include=self.model_fields_set)


class TrainResult(StepResult):
    model_state: State | None = None
    optimizer_state: State | None = None
    final_loss: float | None = None
    weights_sha256: str | None = None
    progress: StepProgress | None = None


class EvaluateResult(StepResult):
    weights_sha256: str | None = None
    accuracy: float | None = None
    loss: float | None = None
    metrics: dict[str, Any] | None = None
    per_class: list[ClassScore] | None = None
    confusion_matrix: list[list[int]] | None = None
    evaluated_batches: int | None = None


class EstimateResult(StepResult):
    estimate: Estimate | None = None
    printed: str | None = None
    """The end of what users' code printed, since a dry run has no log."""


class Rehearsal(StepResult):
    """One process's part of `steptrain verify`."""

    model_state: State | None = None
    optimizer_state: State | None = None
    witnesses: list[Witness] = []
    notes: list[str] = []
    warnings: list[str] = []
    printed: str | None = None


class SearchResult(StepResult):
    wave: list[dict[str, Any]] | None = None
    """The plans of the trials to train next."""
    standing: dict[str, int] | None = None
    """The search's custom status."""


class RetryResult(Record):
    position: list[int] | None
    """The position of the run's newest checkpoint. None if the run is deleted."""


_RESULT_FIELDS = {
    name for kind in (TrainResult, EvaluateResult, EstimateResult, SearchResult) for name in kind.model_fields
}


class Request(Strict):
    run: RunRef | None = None
    raised_at: str | None = None
    job: Index = 0
    """Counts a generation's remote jobs. Requests with the same number share one."""

    @model_validator(mode="before")
    @classmethod
    def _allow_results(cls, value: object) -> object:
        """One activity's whole result may be passed on to the next."""
        if not isinstance(value, dict):
            return value
        spare = _RESULT_FIELDS - cls.model_fields.keys()
        return {key: item for key, item in value.items() if key not in spare}


class TrainRequest(Request):
    result_type: ClassVar = TrainResult

    model_state: State | None = None
    optimizer_state: State | None = None
    num_epochs: Count | None = None
    batch_size: Count | None = None
    spec: Spec | None = None
    target: Target | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.run is not None and self.target is None:
            raise problem("target", "is required in a run's step")
        if self.run is None and self.num_epochs is None:
            raise problem("num_epochs", "is required")
        if self.spec is not None and self.spec.search is not None:
            raise problem("spec.search", "a search is started by POST /api/runs")
        if self.spec is not None and self.spec.resources.is_remote:
            raise problem("spec.resources.executor", "only a run can wait for a job. Use POST /api/runs")
        if self.optimizer_state is not None and self.model_state is None:
            raise problem("model_state", "is required when optimizer_state is given")
        return self


class EvaluateRequest(Request):
    result_type: ClassVar = EvaluateResult

    model_state: State


class SpecRequest(Strict):
    """Work on a spec that has no run."""

    spec: Hash
    """The uploaded chunk that holds it."""

    def read_spec(self, store: Store) -> Spec:
        spec = parse_spec(parse_json(store_fetch(store)(self.spec)))
        return spec if spec.search is None else first_trial_spec(spec)


class EstimateRequest(SpecRequest):
    result_type: ClassVar = EstimateResult


class VerifyRequest(SpecRequest):
    """From the client to a step process of its own. No activity takes it."""

    result_type: ClassVar = Rehearsal

    model_state: State | None = None
    optimizer_state: State | None = None
    epoch_batches: Count
    """The first epoch is cut down to this many."""
    last_batch: Count


WorkRequest = TrainRequest | EvaluateRequest | EstimateRequest | VerifyRequest
WORK_KINDS: dict[str, type[WorkRequest]] = {
    "train": TrainRequest,
    "evaluate": EvaluateRequest,
    "estimate": EstimateRequest,
    "verify": VerifyRequest,
}


class RetryRequest(Strict):
    run: RunRef
    message: str


class GaveUp(RetryRequest):
    code: str | None = None
    """The error code of its attempts, if all had the same."""


class SearchRequest(Strict):
    run: RunRef
    gave_up: list[GaveUp] = []
    """The trials of the last wave whose orchestrations failed, with their errors."""
