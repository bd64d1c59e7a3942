"""What an activity does for a remote step: submit its job if that is still to do, look at it once, and return.

The orchestrator sends the same request again after a durable timer, until the answer is the job's own. All that is
known of a job is in the store, so each call may run on another instance, and any call may run twice.
"""

import contextlib
import time

from steptrain.errors import SettingError, SteptrainError, UnavailableError
from steptrain.executors.remote import environment, package
from steptrain.executors.remote.backend import Backend, JobStatus, Submission, open_backend
from steptrain.executors.remote.refusals import find_refusal
from steptrain.runs import catalog, heartbeat, lifecycle, logs
from steptrain.runs.catalog import RunRecord
from steptrain.runs.lifecycle import Failure, Transition
from steptrain.runs.records import RunFolder
from steptrain.search.control import open_trials
from steptrain.settings import Settings
from steptrain.spec import Spec
from steptrain.steps import outcome, permissions, tickets
from steptrain.steps.payloads import EvaluateRequest, StepResult, TrainRequest
from steptrain.steps.tickets import JobReport, Ticket

# How long a job with nothing more to do gets to end by itself, and a service to answer again.
GRACE_SECONDS = 120.0
_MAX_POLL_SECONDS = 30.0
_LONGEST_STEP_SECONDS = 24 * 3600
_SET_UP_SECONDS = 900
_OUTPUT_LINES = 60


def timeout_seconds(spec: Spec) -> float:
    """A step stops itself at four fifths of this, as it does under functionTimeout."""
    return (min(spec.step.seconds or _LONGEST_STEP_SECONDS, 7 * _LONGEST_STEP_SECONDS) + _SET_UP_SECONDS) / 0.8


def advance(settings: Settings, request: TrainRequest | EvaluateRequest, now: Transition) -> StepResult:
    watch = _Watch(settings, request, now)
    result = watch.look()
    if result.status == "failed" and result.error is not None:
        lifecycle.end(watch.run, watch.ref.generation, "failed", error=result.error)
    latest = lifecycle.current(watch.run)
    if latest is None and watch.record() is None:  # deleted meanwhile, so take back what this call did
        stop_jobs(settings, watch.run)
        watch.run.clear()
    elif latest is not None and (result.status == "waiting" or outcome.wanted(latest, watch.ref)):
        return result
    return outcome.of(latest, watch.ref)


def stop_jobs(settings: Settings, run: RunFolder, *, spare_working: bool = False) -> None:
    """As far as their services answer. A job that is missed finds in the store that it is not wanted."""
    with contextlib.suppress(SteptrainError):
        for ticket in tickets.open_tickets(run):
            if not (spare_working and heartbeat.is_working(run)):
                with contextlib.suppress(SteptrainError):  # the next may be on another service
                    _stop_job(settings, run, ticket)


def _stop_job(settings: Settings, run: RunFolder, ticket: Ticket) -> None:
    open_backend(ticket.executor, settings).stop(tickets.job_name(run, ticket.key))
    report = tickets.read_report(run, ticket.key)
    if report is None or report.result is None:
        tickets.report(run, ticket.key, _retry("its job was stopped"))
    tickets.close(run, ticket.key)


def abandon_jobs(settings: Settings, run: RunFolder) -> None:
    """For a run that has moved to local processes. A service is asked only once, since it may be gone for good."""
    if left := tickets.open_tickets(run):
        stop_jobs(settings, run)
        for ticket in left:
            tickets.close(run, ticket.key)


class _Watch:
    def __init__(self, settings: Settings, request: TrainRequest | EvaluateRequest, now: Transition) -> None:
        assert request.run is not None
        self._settings, self._request, self._spec, self.ref = settings, request, now.spec, request.run
        self._wanted = outcome.wanted(now, self.ref)
        self.run, self._key = RunFolder(settings.store, self.ref.nonce), tickets.key_of(request)
        self._name = tickets.job_name(self.run, self._key)

    def look(self) -> StepResult:
        ticket = tickets.read(self.run, self._key)
        if ticket is None and ((ended := self._reported()) or not self._wanted):
            return ended or StepResult(status="stopped")
        try:
            backend = open_backend(ticket.executor if ticket else self._spec.resources.executor, self._settings)
            return self._look_at(backend, ticket or self._open_ticket())
        except UnavailableError as error:
            return self._ride_out(error)
        except SteptrainError as error:
            return StepResult(status="failed", error=Failure.of(error))

    def record(self) -> RunRecord | None:
        record = catalog.find(self.run.store, self.ref.id)
        return record if record is not None and record.nonce == self.ref.nonce else None

    def _open_ticket(self) -> Ticket:
        stop_jobs(self._settings, self.run)  # those of an orchestration that was replaced
        ticket = Ticket(
            key=self._key,
            executor=self._spec.resources.executor,
            request=self._request.to_json(),
            created_at=time.time(),
            timeout_seconds=timeout_seconds(self._spec),
        )
        return tickets.write(self.run, ticket)

    def _look_at(self, backend: Backend, ticket: Ticket) -> StepResult:
        # In this order: a job reports before it ends.
        status, report = backend.status(self._name), tickets.read_report(self.run, self._key)
        if status.state == "absent" and not ticket.submitted and report is None and self._wanted:
            self._submit(backend, ticket)
            if not self._is_still_wanted():  # a cancel meanwhile found no job to stop, and ended the orchestration
                backend.stop(self._name)
                return self._close(_retry("its job was stopped"), report)
        elif status.state != "live":
            return self._close(self._reported() or self._post_mortem(backend, status), report)
        elif self._wanted and (report is None or report.result is None):
            if verdict := self._overdue(backend, ticket, status, report):
                backend.stop(self._name)
                return self._close(verdict, report)
        elif report is None or time.time() > (ticket.over_since or time.time()) + GRACE_SECONDS:
            backend.stop(self._name)
            return self._close(self._reported() or _retry("its job was stopped"), report)
        elif ticket.over_since is None:
            ticket = tickets.write(self.run, ticket, over_since=time.time())
        if not ticket.submitted or ticket.unreachable_since is not None:
            tickets.write(self.run, ticket, submitted=True, unreachable_since=None)
        return self._waiting(backend.poll_seconds, ticket.over_since or ticket.created_at)

    def _is_still_wanted(self) -> bool:
        latest = lifecycle.current(self.run)
        return latest is not None and outcome.wanted(latest, self.ref)

    def _submit(self, backend: Backend, ticket: Ticket) -> None:
        spec, queue_seconds = self._spec, self._spec.limits.queue_seconds
        permissions.check_allowed(spec, self._settings)  # the host's settings may have changed since the run began
        lifetime = queue_seconds + ticket.timeout_seconds + _SET_UP_SECONDS
        submission = Submission(
            name=self._name,
            run_id=self.ref.id,
            run_name=spec.run_name,
            resources=spec.resources,
            requirements=[*package.REQUIREMENTS, *spec.requirements],
            environment=environment.for_job(self._settings, spec, f"{self.run.nonce}/{self._key}", lifetime),
            queue_seconds=queue_seconds,
            timeout_seconds=ticket.timeout_seconds,
        )
        backend.submit(submission)
        logs.write(self.run, [logs.line("info", f"Job {self._name} is submitted to {backend.title}.")])

    def _overdue(
        self, backend: Backend, ticket: Ticket, status: JobStatus, report: JobReport | None
    ) -> StepResult | None:
        limits = self._spec.limits
        if report is None:
            if time.time() < ticket.created_at + limits.queue_seconds:
                return None
            if self._other_trials_worked(since=ticket.created_at):  # a new job, since this one's deadlines are set
                return self._waiting(backend.poll_seconds, time.time())
            message = (
                f"limits.queue_seconds: job {self._name} had not started after {limits.queue_seconds:g} s "
                f"({backend.title} says: {status.detail}), and was stopped. See whether the cluster has the machines "
                "and the quota, or raise the limit. Then resume"
            )
            return StepResult(status="failed", error=Failure(code="queue_timeout", message=self._masked(message)))
        beat = heartbeat.read(self.run)
        silence = time.time() - max(report.started_at, beat.at if beat else 0)
        if silence > limits.stall_seconds + GRACE_SECONDS:
            return _retry(f"job {self._name} gave no sign of life for {silence:.0f} s, and was stopped")
        return None

    def _other_trials_worked(self, since: float) -> bool:
        """A trial that waits for its own search's machines is not stuck."""
        record = self.record()
        search = record and record.search and catalog.find(self.run.store, record.search)
        beats = (heartbeat.read(trial.folder) for trial in open_trials(self.run.store, search)) if search else ()
        return any(beat is not None and beat.at > since for beat in beats)

    def _post_mortem(self, backend: Backend, status: JobStatus) -> StepResult:
        """For a job that left no result."""
        if status.state == "absent" or not self._wanted:
            return _retry(f"{backend.title} has lost job {self._name}")
        printed = ""
        with contextlib.suppress(SteptrainError):
            printed = self._masked(backend.output(self._name))
        if lines := [line[:2000] for line in printed.splitlines() if line.strip()][-_OUTPUT_LINES:]:
            logs.write(self.run, [logs.line("output", line) for line in lines])
        message = self._masked(f"job {self._name} ended without a result ({status.detail[:800]})")
        code, message = find_refusal(printed) or (SettingError.code if status.hopeless else None, message)
        if code in (None, UnavailableError.code):
            return _retry(message)
        return StepResult(status="failed", error=Failure(code=str(code), message=message))

    def _ride_out(self, error: UnavailableError) -> StepResult:
        """A job goes on while its service cannot be asked. Unless it is given up, the next call has the same one."""
        ticket = tickets.read(self.run, self._key)
        if ended := self._reported():
            return ended
        if ticket is None or not ticket.submitted or not self._wanted:
            return _retry(error.message)
        if ticket.unreachable_since is None:
            ticket = tickets.write(self.run, ticket, unreachable_since=time.time())
        since = ticket.unreachable_since or 0
        if time.time() < since + GRACE_SECONDS or heartbeat.is_working(self.run):
            return self._waiting(2, since)
        return _retry(error.message)

    def _close(self, result: StepResult, report: JobReport | None) -> StepResult:
        """The result is recorded first, so that a duplicate of this call gives the same answer and submits nothing."""
        if result.job is None:
            tickets.report(self.run, self._key, result, report.started_at if report else None)
        tickets.close(self.run, self._key)
        return self._reported() or result

    def _reported(self) -> StepResult | None:
        report = tickets.read_report(self.run, self._key)
        if report is None or report.result is None:
            return None
        return self._request.result_type.model_validate(report.result | {"job": self._request.job + 1})

    def _waiting(self, least_seconds: float, since: float) -> StepResult:
        """Each look is a billed call, so they grow rarer, and no job is noticed more than a tenth too late."""
        seconds = min(max(least_seconds, (time.time() - since) / 10), _MAX_POLL_SECONDS)
        return StepResult(status="waiting", poll_seconds=round(seconds, 1))

    def _masked(self, text: str) -> str:
        return self._settings.mask(environment.without_credentials(text))


def _retry(message: str) -> StepResult:
    return StepResult(status="retry", error=Failure(code=UnavailableError.code, message=message))
