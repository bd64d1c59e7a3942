"""Reports runs to MLflow from a background thread of the Functions worker.

The step process would be the wrong place: MLflow would compete with training for the interpreter, and its retries
draw from `random`, which the run's code may depend on. Only the store is read, so steps may compute anywhere.
"""

import atexit
import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator
from datetime import datetime

from steptrain.errors import ConflictError, SettingError, SteptrainError, UnavailableError
from steptrain.runs import catalog, lifecycle, logs
from steptrain.runs.catalog import RunRecord
from steptrain.runs.records import Record, RunFolder
from steptrain.settings import Settings
from steptrain.tracking.mirror import Link, MirrorGroup, has_stopped
from steptrain.tracking.server import check_usable

INTERVAL_SECONDS = 5.0
# How long the last points may delay the end of an activity, and of the process. Training is over by then.
LAST_POINTS_SECONDS = 15.0
_EXIT_SECONDS = 5.0
_MAX_INTERVAL_SECONDS = 60.0
# How long a run is still reported after its last activity here. On Azure, the next one may run on another instance.
_LINGER_SECONDS = 900.0
_CATCH_UP_SECONDS = 100.0

_lock = threading.Condition()
_reporters: dict[tuple[str, str | None], "_Reporter"] = {}


class _Reporter:
    """The one thread in this process that reports a run. `_lock` guards its shared fields."""

    def __init__(self, settings: Settings, record: RunRecord) -> None:
        self.settings, self.record, self.run = settings, record, RunFolder(settings.store, record.nonce)
        self.key = (record.nonce, settings.tracking_uri)
        self.mirrors: MirrorGroup | None = None
        self.error: SteptrainError | None = None
        self.activities = 0
        self.stalled = False
        """The server is slow, so callers should not wait for this thread."""
        self._requested, self._completed, self.released_at = 0, 0, time.monotonic()
        threading.Thread(target=self._loop, name="mlflow", daemon=True).start()

    def request_update(self, wait_seconds: float) -> bool:
        """Wake the thread, and return whether it finished an update in time."""
        with _lock:
            number = self._requested = self._requested + 1
            _lock.notify_all()
            self.stalled = not _lock.wait_for(lambda: self._completed >= number, wait_seconds)
            return not self.stalled

    def wait_for_last_points(self) -> None:
        """If the run has stopped, wait until it is reported. Azure may remove an instance that runs no function."""
        with contextlib.suppress(SteptrainError):
            transition = lifecycle.current(self.run)
            seconds = 0 if self.stalled else LAST_POINTS_SECONDS
            if transition is not None and has_stopped(transition) and not self.request_update(seconds):
                self.warn("the server is slow to answer")

    def _loop(self) -> None:
        pause = INTERVAL_SECONDS
        while True:
            with _lock:
                number = self._requested
            needed = self.activities or self.error or number > self._completed or self._stopped_a_while_ago()
            finished = needed and self._update()
            pause = min(2 * pause, _MAX_INTERVAL_SECONDS) if self.error else INTERVAL_SECONDS
            with _lock:
                self._completed = number
                _lock.notify_all()
                expired = time.monotonic() > self.released_at + _LINGER_SECONDS
                if (finished or expired) and not self.activities and self._requested == number:
                    self._completed = sys.maxsize  # later requests return at once
                    del _reporters[self.key]
                    return
                _lock.wait_for(lambda: self._requested > self._completed, pause)

    def _stopped_a_while_ago(self) -> bool:
        """Whether the run has stopped, and any activity on another instance has had time to report that."""
        with contextlib.suppress(SteptrainError):
            if (transition := lifecycle.current(self.run)) is None:
                return True
            age_seconds = time.time() - datetime.fromisoformat(transition.at).timestamp()
            return has_stopped(transition) and age_seconds > LAST_POINTS_SECONDS
        return False

    def _update(self) -> bool:
        """Send what is new. Return True if the run has stopped or is deleted, so that nothing more will come."""
        began = time.monotonic()
        try:
            self.mirrors = self.mirrors or MirrorGroup(self.settings, self.record)
            transition = self.mirrors.update()
        except SteptrainError as error:
            self.error = error
        except Exception as error:
            if not threading.main_thread().is_alive():  # an interpreter that is ending starts no more threads
                return True
            logging.getLogger(__name__).exception("Reporting run %s failed", self.record.id)
            self.error = SteptrainError(f"unexpected {type(error).__name__}; see the host's log")
        else:
            self.error, self.stalled = None, False
            return transition is None or has_stopped(transition)
        self.stalled = time.monotonic() > began + LAST_POINTS_SECONDS
        with contextlib.suppress(SteptrainError):
            if lifecycle.current(self.run) is None:
                return True
            self.warn(self.error.message)
        return False

    def warn(self, reason: str) -> None:
        """Add a warning to the run, only once even if the reason changes."""
        if self.run.create("mlflow/warned", Record()):
            logs.warn(
                self.run,
                f"Reporting to MLflow was interrupted: {reason}. Training is not affected, and the points follow "
                f"when it answers. If the run has ended by then, `steptrain track {self.record.id}` sends them.",
            )


@contextlib.contextmanager
def reporting(settings: Settings, run_id: str) -> Iterator[None]:
    """Report the run during this block and for a while after, if its spec asks for that. This never raises."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(SteptrainError):
            record = catalog.find(settings.store, run_id)
            if record and _is_reported(settings, record := _search_or_run(settings, record)):
                stack.callback(stack.enter_context(_reporter(settings, record)).wait_for_last_points)
        yield


def catch_up(settings: Settings, record: RunRecord) -> Link:
    """Report the run now, even if its spec does not ask for tracking."""
    try:
        check_usable(settings)
    except SettingError as error:  # tracking is optional, so this must not be answered as a server error
        raise ConflictError(f"run {record.id} cannot be reported: {error.message}", field=error.field) from None
    with _reporter(settings, _search_or_run(settings, record)) as reporter:
        if not reporter.request_update(_CATCH_UP_SECONDS):
            raise UnavailableError(f"the host is still sending run {record.id} to MLflow. Ask again in a while")
    if (failure := reporter.error) is not None:
        raise UnavailableError(f"run {record.id} was not reported to MLflow: {failure.message}")
    if reporter.mirrors is None or (link := reporter.mirrors.link(record.id)) is None:
        raise catalog.no_such_run(record.id)
    return link


def _search_or_run(settings: Settings, record: RunRecord) -> RunRecord:
    return record if record.search is None else catalog.get(settings.store, record.search)


def _is_reported(settings: Settings, record: RunRecord) -> bool:
    run = RunFolder(settings.store, record.nonce)
    transition = lifecycle.current(run)
    if transition is None or transition.spec.tracking is None:
        return False
    try:
        check_usable(settings)
    except SettingError as error:
        remedy = f"Once that is fixed, `steptrain track {record.id}` sends what was missed."
        logs.warn(run, f"The run is not reported to MLflow: {error.message}. {remedy}")
        return False
    return True


@contextlib.contextmanager
def _reporter(settings: Settings, record: RunRecord) -> Iterator[_Reporter]:
    """Find or start the run's reporter, and keep it running during this block."""
    key = (record.nonce, settings.tracking_uri)
    with _lock:
        if key not in _reporters:
            _reporters[key] = _Reporter(settings, record)
            atexit.unregister(_send_last_points)
            atexit.register(_send_last_points)
        reporter = _reporters[key]
        reporter.activities += 1
    try:
        yield reporter
    finally:
        with _lock:
            reporter.activities, reporter.released_at = reporter.activities - 1, time.monotonic()


def _send_last_points() -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    for reporter in list(_reporters.values()):
        if not reporter.stalled:
            reporter.request_update(max(0, deadline - time.monotonic()))
