"""What each worker of a remote job runs. The first one reports to the store."""

import contextlib
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from steptrain.errors import SettingError, SteptrainError
from steptrain.executors import output
from steptrain.executors.remote import environment
from steptrain.executors.remote.refusals import refusal
from steptrain.runs import lifecycle
from steptrain.runs.lifecycle import Failure
from steptrain.runs.records import RunFolder
from steptrain.settings import Settings, current_settings
from steptrain.spec import Spec
from steptrain.steps import tickets
from steptrain.steps.context import StepContext
from steptrain.steps.payloads import EvaluateRequest, StepResult, TrainRequest, TrainResult
from steptrain.steps.tickets import Ticket

_WATCH_SECONDS = 0.5


def work(rank: int) -> None:
    """Raises SystemExit if the store cannot be used, after printing why."""
    try:
        settings = _settings()
        nonce, _, key = os.environ[environment.JOB].partition("/")
        run = RunFolder(settings.store, nonce)
        if (now := lifecycle.current(run)) is None:
            raise SettingError(
                "STEPTRAIN_STORE: the job's workers do not find the run there. A folder must be mounted at the same "
                "path on every node. Otherwise use Blob Storage, as in STEPTRAIN_STORE=blob:steptrain"
            )
        if (ticket := tickets.read(run, key)) is not None:  # else it has been given up, and is being stopped
            _Worker(
                replace(settings, function_timeout_seconds=ticket.timeout_seconds), run, ticket, now.spec, rank
            ).go()
    except SteptrainError as error:
        print(refusal(error.code, error.message), file=sys.stderr, flush=True)
        raise SystemExit(1) from None


def _settings() -> Settings:
    """Built-in data is looked for where the node says, else in the host's folder if that is shared."""
    shared = os.environ.get(environment.HOST_DATA_DIR, "")
    own = shared if shared and Path(shared).is_dir() else str(Path(tempfile.gettempdir()) / "steptrain-data")
    os.environ.setdefault("STEPTRAIN_DATA_DIR", own)
    return current_settings()


class _Worker:
    def __init__(self, settings: Settings, run: RunFolder, ticket: Ticket, spec: Spec, rank: int) -> None:
        self._settings, self._run, self._ticket, self._spec, self._rank = settings, run, ticket, spec, rank
        self._started_at = time.time()

    def go(self) -> None:
        self._report(None)
        if self._ticket.key.endswith("evaluate"):
            self._report(self._execute(EvaluateRequest.model_validate(self._ticket.request)))
            return
        request = TrainRequest.model_validate(self._ticket.request)
        result = self._execute(request)
        if isinstance(result, TrainResult) and result.status == "done" and result.model_state is not None:
            # Another job would take a minute to start. Whatever is left of this, EvaluateActivity does.
            self._execute(EvaluateRequest(run=request.run, model_state=result.model_state))
        self._report(result)

    def _execute(self, request: TrainRequest | EvaluateRequest) -> StepResult:
        from steptrain.training.work import entry  # only now, since importing torch takes seconds

        project = self._spec.project
        output.let_logging_through()
        with output.captured() if project else contextlib.nullcontext(str) as printed:
            job = StepContext(
                self._settings, waited_seconds=time.time() - self._started_at, project=project, printed=printed
            )
            watched = self._watched(job) if self._rank == 0 else contextlib.nullcontext()
            with watched, contextlib.redirect_stdout(sys.stderr):  # which is not buffered
                return entry.execute(job, request)

    def _report(self, result: StepResult | None) -> None:
        if self._rank == 0 and lifecycle.current(self._run) is not None:  # a deleted run is not brought back
            tickets.report(self._run, self._ticket.key, result, self._started_at)

    @contextlib.contextmanager
    def _watched(self, job: StepContext) -> Iterator[None]:
        """In place of the parent that a local step process has. If another worker hangs, this one soon waits too."""
        over = threading.Event()
        threading.Thread(target=self._watch, args=(job, over.wait), daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def _watch(self, job: StepContext, is_over: Callable[[float], bool]) -> None:
        ticks, since, patience = job.ticks, time.monotonic(), self._spec.limits.stall_seconds
        while not is_over(_WATCH_SECONDS):
            if job.ticks != ticks:
                ticks, since = job.ticks, time.monotonic()
            elif time.monotonic() > since + patience:
                message = f"the job made no progress for {patience:g} s (limits.stall_seconds) and was ended"
                with contextlib.suppress(SteptrainError):
                    self._report(StepResult(status="retry", error=Failure(code="unavailable", message=message)))
                os._exit(1)
