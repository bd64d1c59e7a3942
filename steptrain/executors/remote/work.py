"""What each worker of a remote job runs. The first one reports to the store."""

import contextlib
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from steptrain.errors import SettingError, SteptrainError, UnavailableError
from steptrain.executors import step_process
from steptrain.executors.guardian import Guardian
from steptrain.executors.remote import package
from steptrain.executors.remote.refusals import refusal
from steptrain.runs import lifecycle
from steptrain.runs.records import RunFolder
from steptrain.settings import Settings, current_settings
from steptrain.spec import Spec
from steptrain.steps import limits, output, tickets
from steptrain.steps.attempt import StepContext
from steptrain.steps.payloads import EvaluateRequest, StepResult, TrainRequest, TrainResult
from steptrain.steps.tickets import Ticket

if TYPE_CHECKING:
    from steptrain.training.work.warm import Warm

_WATCHDOG_SECONDS = 0.5


def work(rank: int) -> None:
    """Run the job's ticket. Raises SystemExit if the store cannot be used, after printing why."""
    try:
        settings = _settings()
        nonce, _, key = os.environ[package.JOB].partition("/")
        run = RunFolder(settings.store, nonce)
        if (transition := lifecycle.current(run)) is None:
            raise SettingError(
                "STEPTRAIN_STORE: the job's workers do not find the run there. A folder must be mounted at the same "
                "path on every node. Otherwise use Blob Storage, as in STEPTRAIN_STORE=blob:steptrain"
            )
        if (ticket := tickets.read(run, key)) is not None:  # else the host is stopping this job
            settings = replace(settings, function_timeout_seconds=ticket.timeout_seconds)
            _Worker(settings, run, ticket, transition.spec, rank).run()
    except SteptrainError as error:
        print(refusal(error.code, error.message), file=sys.stderr, flush=True)
        raise SystemExit(1) from None


def _settings() -> Settings:
    """Read the settings. Built-in data is in the node's folder if it names one, else in the host's if shared."""
    shared = os.environ.get(package.HOST_DATA_DIR, "")
    own = shared if shared and Path(shared).is_dir() else str(Path(tempfile.gettempdir()) / "steptrain-data")
    os.environ.setdefault("STEPTRAIN_DATA_DIR", own)
    return current_settings()


@contextlib.contextmanager
def _guarded_output() -> Iterator[output.Output]:
    """Capture the output. After a crash its end goes to the job's own, which the host copies to the run's log."""
    with contextlib.closing(Guardian()) as guardian, output.captured() as printed:
        assert printed.folder is not None
        guardian.print_after_crash(printed.folder)
        yield printed


class _Worker:
    def __init__(self, settings: Settings, run: RunFolder, ticket: Ticket, spec: Spec, rank: int) -> None:
        self._settings, self._run, self._ticket, self._spec, self._rank = settings, run, ticket, spec, rank
        self._started_at = time.time()

    def run(self) -> None:
        self._report(None)
        # Late, since importing torch takes seconds.
        from steptrain.training.runtime import Runtime
        from steptrain.training.work.warm import Warm

        kind = EvaluateRequest if self._ticket.key.endswith("evaluate") else TrainRequest
        request, warm = kind.model_validate(self._ticket.request), Warm(Runtime(StepContext(self._settings)))
        try:
            result = self._execute(request, warm)
            if isinstance(result, TrainResult) and result.status == "done" and result.model_state:
                # Another job would take a minute to start. EvaluateActivity finishes whatever is left.
                self._execute(EvaluateRequest(run=request.run, model_state=result.model_state), warm)
        finally:
            warm.drop()
        self._report(result)

    def _execute(self, request: TrainRequest | EvaluateRequest, warm: "Warm") -> StepResult:
        from steptrain.training.work import entry

        project = self._spec.project
        step_process.enable_info_logging()
        with _guarded_output() if project else contextlib.nullcontext(output.Output()) as printed:
            context = StepContext(
                self._settings, waited_seconds=time.time() - self._started_at, project=project, output=printed
            )
            finished = threading.Event()
            if self._rank == 0:
                threading.Thread(target=self._exit_on_stall, args=(context, finished), daemon=True).start()
            try:
                with contextlib.redirect_stdout(sys.stderr):  # stderr is not buffered
                    return entry.execute(context, request, warm)
            finally:
                finished.set()

    def _report(self, result: StepResult | None) -> None:
        if self._rank == 0 and lifecycle.current(self._run) is not None:  # a deleted run is not brought back
            tickets.report(self._run, self._ticket.key, result, self._started_at)

    def _exit_on_stall(self, context: StepContext, finished: threading.Event) -> None:
        """End the job if it stalls. If another worker hangs, this one soon stalls too."""
        ticks, since = context.ticks, time.monotonic()
        while not finished.wait(_WATCHDOG_SECONDS):
            limit, problem = limits.stall_limit(self._spec.limits.stall_seconds, context.set_up)
            if context.ticks != ticks:
                ticks, since = context.ticks, time.monotonic()
            elif time.monotonic() > since + limit:
                message = f"the job {problem} and was ended"
                with contextlib.suppress(SteptrainError):
                    self._report(StepResult.of_error(UnavailableError(message)))
                os._exit(1)
