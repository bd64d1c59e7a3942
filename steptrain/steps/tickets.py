"""A run's remote jobs in the store. A ticket exists while its job may be live, and a report has its result."""

import time

from steptrain.runs.records import Record, RunFolder
from steptrain.steps.payloads import EvaluateRequest, StepResult, TrainRequest

# The longest timer between two polls of a job.
MAX_POLL_SECONDS = 30.0


class Ticket(Record):
    key: str
    executor: str
    request: dict[str, object]
    created_at: float
    timeout_seconds: float
    submitted: bool = False
    unreachable_since: float | None = None
    over_since: float | None = None
    """When the job was first seen to have nothing more to do."""


class JobReport(Record):
    started_at: float
    result: dict[str, object] | None = None


def key_of(request: TrainRequest | EvaluateRequest) -> str:
    """A request that is delivered again, or repeated to poll, has the same key and so the same job."""
    assert request.run is not None
    return f"g{request.run.generation}-{request.job}-{'train' if isinstance(request, TrainRequest) else 'evaluate'}"


def job_name(run: RunFolder, key: str) -> str:
    return f"steptrain-{run.nonce}-{key}"


def next_number(run: RunFolder, generation: int) -> int:
    """Return an unused job number, so that a new orchestration never reads a lost one's results."""
    keys = [key.split("-") for key in (*run.names("jobs"), *run.names("job-reports"))]
    return max((int(key[1]) + 1 for key in keys if key[0] == f"g{generation}"), default=0)


def read(run: RunFolder, key: str) -> Ticket | None:
    return run.read_intact(Ticket, f"jobs/{key}")  # a damaged one is made again, and its job is found by name


def open_tickets(run: RunFolder) -> list[Ticket]:
    return [ticket for key in run.names("jobs") if (ticket := read(run, key))]


def write(run: RunFolder, ticket: Ticket, **changes: object) -> Ticket:
    ticket = ticket.model_copy(update=changes)
    run.write(f"jobs/{ticket.key}", ticket)
    return ticket


def close(run: RunFolder, key: str) -> None:
    run.store.delete(run.key(f"jobs/{key}"))


def read_report(run: RunFolder, key: str) -> JobReport | None:
    return run.read_intact(JobReport, f"job-reports/{key}")  # if damaged, the job counts as lost, and is replaced


def report(run: RunFolder, key: str, result: StepResult | None = None, started_at: float | None = None) -> None:
    record = JobReport(started_at=started_at or time.time(), result=result.to_json() if result else None)
    run.write(f"job-reports/{key}", record)
