"""What an activity does for a remote step: submit its job if needed, poll it once, and return.

The orchestrator repeats the request after a durable timer, until the job has a result. Everything about a job is
kept in the store, so each call may run on another instance, and any call may run twice.
"""

import contextlib
import time

from steptrain.errors import SettingError, SteptrainError, UnavailableError
from steptrain.executors.remote import package
from steptrain.executors.remote.backend import Backend, JobStatus, Submission, open_backend
from steptrain.executors.remote.refusals import find_refusal
from steptrain.runs import catalog, heartbeat, lifecycle, logs
from steptrain.runs.catalog import RunRecord
from steptrain.runs.lifecycle import Failure, Transition
from steptrain.runs.records import RunFolder
from steptrain.search.trial_runs import open_trials
from steptrain.settings import Settings
from steptrain.spec import Spec
from steptrain.steps import generations, limits, tickets
from steptrain.steps.payloads import EvaluateRequest, StepResult, TrainRequest
from steptrain.steps.tickets import JobReport, Ticket

# How long a finished job gets to end by itself, and an unreachable service to answer again.
GRACE_SECONDS = 120.0
_LONGEST_STEP_SECONDS = 24 * 3600
_SET_UP_SECONDS = 900
_OUTPUT_LINES = 60


def timeout_seconds(spec: Spec) -> float:
    """Return the job's timeout. A step stops itself at four fifths of it, as it does under functionTimeout."""
    return (min(spec.step.seconds or _LONGEST_STEP_SECONDS, 7 * _LONGEST_STEP_SECONDS) + _SET_UP_SECONDS) / 0.8


def advance(settings: Settings, request: TrainRequest | EvaluateRequest, transition: Transition) -> StepResult:
    step = _RemoteStep(settings, request, transition)
    result = step.poll()
    if result.status == "failed" and result.error is not None:
        lifecycle.end(step.run, step.ref.generation, "failed", error=result.error)
    current = lifecycle.current(step.run)
    if current is None and step.record() is None:  # deleted meanwhile, so undo what this call did
        stop_jobs(settings, step.run)
        step.run.clear()
    elif current is not None and (result.status == "waiting" or generations.is_wanted(current, step.ref)):
        return result
    return generations.last_result(current, step.ref)


def stop_jobs(settings: Settings, run: RunFolder, *, spare_working: bool = False) -> None:
    """Stop the run's jobs, ignoring errors. A job that is missed sees in the store that it is not wanted."""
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
    """Stop the jobs of a run that has moved to local processes. Try only once: a service may be gone for good."""
    if left := tickets.open_tickets(run):
        stop_jobs(settings, run)
        for ticket in left:
            tickets.close(run, ticket.key)


class _RemoteStep:
    def __init__(self, settings: Settings, request: TrainRequest | EvaluateRequest, transition: Transition) -> None:
        assert request.run is not None
        self._settings, self._request, self._spec, self.ref = settings, request, transition.spec, request.run
        self._wanted = generations.is_wanted(transition, self.ref)
        self.run, self._key = RunFolder(settings.store, self.ref.nonce), tickets.key_of(request)
        self._name = tickets.job_name(self.run, self._key)

    def poll(self) -> StepResult:
        ticket = tickets.read(self.run, self._key)
        if ticket is None and ((ended := self._reported()) or not self._wanted):
            return ended or StepResult(status="stopped")
        try:
            backend = open_backend(ticket.executor if ticket else self._spec.resources.executor, self._settings)
            return self._poll_job(backend, ticket or self._open_ticket())
        except UnavailableError as error:
            return self._handle_outage(error)
        except SteptrainError as error:
            return StepResult.of_error(error)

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

    def _poll_job(self, backend: Backend, ticket: Ticket) -> StepResult:
        # Status first: a job writes its report before it ends, so an ended job's report is never missed.
        status, report = backend.status(self._name), tickets.read_report(self.run, self._key)
        if status.phase == "absent" and not ticket.submitted and report is None and self._wanted:
            self._submit(backend, ticket)
            # A cancel meanwhile found no job to stop, and ended the orchestration.
            if (transition := lifecycle.current(self.run)) is None or not generations.is_wanted(transition, self.ref):
                backend.stop(self._name)
                return self._close(_retry("its job was stopped"), report)
        elif status.phase != "live":
            return self._close(self._reported() or self._explain_failure(backend, status), report)
        elif self._wanted and (report is None or report.result is None):
            if result := self._check_deadlines(backend, ticket, status, report):
                backend.stop(self._name)
                return self._close(result, report)
        elif report is None or time.time() > (ticket.over_since or time.time()) + GRACE_SECONDS:
            backend.stop(self._name)
            return self._close(self._reported() or _retry("its job was stopped"), report)
        elif ticket.over_since is None:
            ticket = tickets.write(self.run, ticket, over_since=time.time())
        if not ticket.submitted or ticket.unreachable_since is not None:
            tickets.write(self.run, ticket, submitted=True, unreachable_since=None)
        return self._waiting(backend.poll_seconds, ticket.over_since or ticket.created_at)

    def _submit(self, backend: Backend, ticket: Ticket) -> None:
        spec, queue_seconds = self._spec, self._spec.limits.queue_seconds
        limits.check_allowed(spec, self._settings)  # the host's settings may have changed since the run began
        lifetime = queue_seconds + ticket.timeout_seconds + _SET_UP_SECONDS
        submission = Submission(
            name=self._name,
            run_id=self.ref.id,
            run_name=spec.run_name,
            resources=spec.resources,
            requirements=[*package.REQUIREMENTS, *spec.requirements],
            environment=package.environment(self._settings, spec, f"{self.run.nonce}/{self._key}", lifetime),
            queue_seconds=queue_seconds,
            timeout_seconds=ticket.timeout_seconds,
        )
        backend.submit(submission)
        logs.write(self.run, [logs.line("info", f"Job {self._name} is submitted to {backend.title}.")])

    def _check_deadlines(
        self, backend: Backend, ticket: Ticket, status: JobStatus, report: JobReport | None
    ) -> StepResult | None:
        queue_seconds, stall_seconds = self._spec.limits.queue_seconds, self._spec.limits.stall_seconds
        if report is None:
            if time.time() < ticket.created_at + queue_seconds:
                return None
            if self._other_trials_worked(since=ticket.created_at):  # a new job, since this one's deadlines are set
                return self._waiting(backend.poll_seconds, time.time())
            message = (
                f"limits.queue_seconds: job {self._name} had not started after {queue_seconds:g} s "
                f"({backend.title} says: {status.detail}), and was stopped. See whether the cluster has the machines "
                "and the quota, or raise the limit. Then resume"
            )
            return StepResult(status="failed", error=Failure(code="queue_timeout", message=self._masked(message)))
        beat = heartbeat.read(self.run)
        silence = time.time() - max(report.started_at, beat.at if beat else 0)
        if silence > stall_seconds + GRACE_SECONDS:
            return _retry(f"job {self._name} gave no sign of life for {silence:.0f} s, and was stopped")
        return None

    def _other_trials_worked(self, since: float) -> bool:
        """Whether other trials of the same search have trained since then. If so, this one is waiting its turn."""
        record = self.record()
        search = record and record.search and catalog.find(self.run.store, record.search)
        beats = (heartbeat.read(trial.folder) for trial in open_trials(self.run.store, search)) if search else ()
        return any(beat is not None and beat.at > since for beat in beats)

    def _explain_failure(self, backend: Backend, status: JobStatus) -> StepResult:
        """Log the output of a job that ended without a result, and decide whether a retry can help."""
        if status.phase == "absent" or not self._wanted:
            return _retry(f"{backend.title} has lost job {self._name}")
        printed = ""
        with contextlib.suppress(SteptrainError):
            printed = backend.output(self._name)
        if lines := [line[:2000] for line in self._masked(printed).splitlines() if line.strip()][-_OUTPUT_LINES:]:
            logs.write(self.run, [logs.line("output", line) for line in lines])
        code = SettingError.code if status.permanent else UnavailableError.code
        message = f"job {self._name} ended without a result ({status.detail[:800]})"
        code, message = find_refusal(printed) or (code, message)  # before masking, which could alter the code
        failure = Failure(code=code, message=self._masked(message))
        return StepResult(status="retry" if code == UnavailableError.code else "failed", error=failure)

    def _handle_outage(self, error: UnavailableError) -> StepResult:
        """Keep waiting through an outage of the service, for a grace period or while the job's heartbeat is fresh."""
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
        """Close the ticket. The result is recorded first, so that a duplicate call gets it and submits nothing."""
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
        """Poll at 10% of the elapsed time, at most 30 s. Each poll is billed."""
        seconds = min(max(least_seconds, (time.time() - since) / 10), tickets.MAX_POLL_SECONDS)
        return StepResult(status="waiting", poll_seconds=round(seconds, 1))

    def _masked(self, text: str) -> str:
        return self._settings.mask(package.without_credentials(text))


def _retry(message: str) -> StepResult:
    return StepResult.of_error(UnavailableError(message))
