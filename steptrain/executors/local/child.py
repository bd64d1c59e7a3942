"""The step process. It takes one request at a time from its parent, and stays warm between them.

Both pipes carry one JSON value to a line. In: `{"kind", "request", "waited_seconds", "project"}` or `{"stop": cause}`.
Out: `{"output", "set_up"}` after any progress, `{"committing": true}` again and again while a checkpoint is being
written, then `{"result": ..., "reusable": bool}`.
"""

import contextlib
import faulthandler
import gc
import io
import json
import os
import queue
import signal
import sys
import threading
import time
from types import FrameType
from typing import TYPE_CHECKING, Any, BinaryIO

from steptrain.executors.guardian import Guardian
from steptrain.system.scratch import remove_scratch

if TYPE_CHECKING:
    from steptrain.steps.attempt import StepContext

# Set if the process is one of several workers.
RENDEZVOUS_FILE = "STEP_WORKERS_MEETING_FILE"
# As JSON: the id of the host's process, and the seconds by which this one may outlive it.
HOST_PROCESS = "STEP_HOST_PROCESS"

_PROGRESS_SECONDS = 0.1


class Child:
    def __init__(self, commands: BinaryIO, replies: BinaryIO) -> None:
        self._commands, self._replies = commands, replies
        self._reply_lock = threading.Lock()
        self._requests: queue.SimpleQueue[tuple[dict[str, Any], float]] = queue.SimpleQueue()
        self._context: StepContext | None = None

    def serve(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        threading.Thread(target=self._listen, daemon=True).start()
        guardian = Guardian()
        if host := os.environ.pop(HOST_PROCESS, None):  # a host that was started before an upgrade may not set it
            guardian.kill_after_host(*json.loads(host))

        gc.disable()  # importing makes no garbage, and collecting would take a seventh of the time
        # Imported only now, so that a parent's death during these seconds is seen at once.
        from steptrain.executors import step_process
        from steptrain.settings import current_settings
        from steptrain.steps import output
        from steptrain.steps.attempt import StepContext
        from steptrain.steps.payloads import WORK_KINDS, SpecRequest
        from steptrain.training import workers
        from steptrain.training.runtime import Runtime
        from steptrain.training.work import entry
        from steptrain.training.work.warm import Warm

        gc.freeze()
        gc.enable()
        if rendezvous_file := os.environ.pop(RENDEZVOUS_FILE, None):
            workers.join_on_this_machine(rendezvous_file)
        step_process.enable_info_logging()
        settings = current_settings()
        warm = Warm(Runtime(StepContext(settings)))
        threading.Thread(target=self._send_progress, daemon=True).start()
        while True:
            command, received = self._requests.get()
            request = WORK_KINDS[command["kind"]].model_validate(command["request"])
            waited = command["waited_seconds"] + time.monotonic() - received
            project = command["project"]
            capture = project is not None and (isinstance(request, SpecRequest) or request.run is not None)
            with output.captured() if capture else contextlib.nullcontext(output.Output()) as printed:
                context = self._context = StepContext(settings, waited_seconds=waited, project=project, output=printed)
                self._report_progress(context)
                result = entry.execute(context, request, warm)
            self._context = None
            if has_leftovers := project is not None and guardian.has_leftovers():
                warm.drop()  # whose objects may end them
            reusable = entry.is_reusable(warm, result)
            # They are not ended here, since a library may count on its helper for as long as this process lives.
            if has_leftovers and guardian.has_leftovers():
                reusable = False
            self._reply({"result": result.to_json(), "reusable": reusable})
            if not reusable:
                _exit()

    def _listen(self) -> None:
        for line in self._commands:
            if not line.endswith(b"\n"):
                break
            command = json.loads(line)
            if "stop" in command:
                self._interrupt(command["stop"])
            else:
                self._requests.put((command, time.monotonic()))
        self._interrupt("parent_died")

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        self._interrupt("interrupt" if number == signal.SIGINT else "sigterm")

    def _interrupt(self, cause: str) -> None:
        context = self._context
        if context is None:
            _exit()
        elif context.interruption is None:
            context.interruption = cause

    def _send_progress(self) -> None:
        seen = None
        while True:
            time.sleep(_PROGRESS_SECONDS)
            if (context := self._context) is not None and (context.started, context.ticks) != seen:
                seen = (context.started, context.ticks)
                self._report_progress(context)
            elif context is not None and context.committing:
                self._reply({"committing": True})

    def _report_progress(self, context: "StepContext") -> None:
        folder = context.output.folder
        self._reply({"output": folder and str(folder), "set_up": context.set_up})

    def _reply(self, message: dict[str, Any]) -> None:
        with self._reply_lock, contextlib.suppress(OSError):  # the parent may be gone
            self._replies.write(json.dumps(message, allow_nan=False).encode() + b"\n")
            self._replies.flush()


def _exit() -> None:
    """Exit without finalizers: nothing here needs them, and torch's take most of a second."""
    remove_scratch()
    os._exit(0)


def _detach_fork(*pipes: BinaryIO) -> None:
    """Close the pipes in a forked loader worker. If it held them, the parent would not see the step process die."""
    for pipe in pipes:
        os.dup2(os.open(os.devnull, os.O_RDWR), pipe.fileno(), inheritable=False)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    if isinstance(sys.stderr, io.TextIOWrapper):  # whole lines, so that those of two workers do not mix
        sys.stderr.reconfigure(line_buffering=True, write_through=False)


def main() -> None:
    # The pipes move to private descriptors, so that nothing which prints or reads input can touch them.
    commands, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    faulthandler.enable()  # a segfault prints where it happened
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: _detach_fork(commands, replies))
    Child(commands, replies).serve()
