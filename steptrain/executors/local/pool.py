"""The process executor: runs each request in a child process that is kept warm, and never imports torch itself."""

import atexit
import contextlib
import json
import math
import os
import queue
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from steptrain.errors import InputError, UnavailableError
from steptrain.executors import step_process
from steptrain.executors.local.child import HOST_PROCESS, RENDEZVOUS_FILE
from steptrain.runs import heartbeat
from steptrain.settings import MLFLOW_DEFAULTS, relevant
from steptrain.steps import limits, output
from steptrain.steps.payloads import CRASHED, NEEDS_NEW_PROCESS, WORK_KINDS, Request, StepResult, WorkRequest
from steptrain.system.machine import usable_memory_bytes
from steptrain.system.scratch import new_scratch_folder

IDLE_SECONDS = 120
_START_SECONDS = 300
_SHUTDOWN_SECONDS = 20
_KILL_SECONDS = 2
_FAULTS = {signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL}
# The least memory that a process takes once it has imported torch, beyond the pages that it shares.
_WORKER_BYTES = 200 * 2**20


class StepDiedError(UnavailableError):
    code = "died"

    def __init__(self, message: str, printed: str) -> None:
        super().__init__(message)
        self.printed = printed
        """What users' code had printed that is not in the run's log. Secrets are not masked yet."""


class StepCrashedError(StepDiedError):
    """The code that it ran ended the process. Nothing outside killed it."""

    code = CRASHED


class StepProcess:
    """One child or, for data-parallel steps, one for each worker. If one dies, all are killed."""

    def __init__(self, workers: int = 1, arithmetic: str = "native", environ: Mapping[str, str] = os.environ) -> None:
        self.workers, self.started_for = workers, (relevant(environ), workers, arithmetic)
        # The reporter's MLflow settings are left out, so that users' code gets MLflow's own defaults.
        self._environment = step_process.environment(dict(environ.items() - MLFLOW_DEFAULTS.items()), arithmetic)
        self.project: str | None = None
        """Once it has imported a user's code, it serves only that project."""
        self.nonce: str | None = None
        """Of the run that it served last, whose objects it may still hold."""
        self._warm = False
        self._replies: queue.SimpleQueue[tuple[int, dict[str, Any] | None]] = queue.SimpleQueue()
        self._children: list[subprocess.Popen[bytes]] = []
        self._progress: dict[int, dict[str, Any]] = {}
        """Each worker's last report."""
        self._rendezvous = new_scratch_folder() if workers > 1 else None
        try:
            for rank in range(workers):
                self._start(rank)
        except OSError:
            self._kill()
            raise

    @property
    def alive(self) -> bool:
        return all(child.poll() is None for child in self._children)

    def run(
        self,
        request: WorkRequest,
        project: str | None,
        stall_seconds: float,
        waited_seconds: float = 0,
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> tuple[dict[str, Any], bool]:
        """Return the result, and whether the process can take another request."""
        self.project, self.nonce, self._progress = project, _nonce(request), {}
        kind = next(name for name, known in WORK_KINDS.items() if isinstance(request, known))
        self._send({"kind": kind, "request": request.to_json(), "waited_seconds": waited_seconds, "project": project})
        answers: dict[int, dict[str, Any]] = {}
        while len(answers) < self.workers:
            limit = stall_seconds if self._warm else max(stall_seconds, _START_SECONDS)
            rank, reply = self._next_reply(limit, is_wanted)
            if reply is not None:
                self._warm = True
                (answers if "result" in reply else self._progress)[rank] = reply
            elif rank not in answers:
                which = f"of worker {rank} " if self.workers > 1 else ""
                exit_code = self._children[rank].wait()
                # On Windows a kill has an exit code like any other.
                crashed = self._warm and os.name == "posix" and (exit_code >= 0 or -exit_code in _FAULTS)
                message = f"the step process {which}{_describe_exit(exit_code)}"
                raise self._abort(message, StepCrashedError if crashed else StepDiedError)
        return answers[0]["result"], all(each["reusable"] for each in answers.values())

    def stop(self) -> None:
        """Ask it to exit. If it is training, it commits a checkpoint first."""
        self._send({"stop": "shutdown"})

    def wait(self, deadline: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            for child in self._children:
                child.wait(max(0, deadline - time.monotonic()))

    def _next_reply(self, stall_seconds: float, is_wanted: Callable[[], bool]) -> tuple[int, dict[str, Any] | None]:
        """Wait for progress. The run is watched from here, since code that hangs may hold the child's GIL."""
        began = asked_at = time.monotonic()
        unwanted_at = math.inf
        set_up = next((report["set_up"] for report in self._progress.values() if report["set_up"]), None)
        limit, problem = limits.stall_limit(stall_seconds, set_up)
        while True:
            committing = False
            with contextlib.suppress(queue.Empty):
                rank, reply = self._replies.get(timeout=min(stall_seconds, heartbeat.INTERVAL_SECONDS))
                if not (committing := reply == {"committing": True}):
                    return rank, reply
            now = time.monotonic()
            if now - began >= limit:
                raise self._abort(f"the step process {problem} and was killed")
            if committing:
                asked_at, unwanted_at = now, math.inf
            elif now - asked_at >= heartbeat.GRACE_SECONDS / 4:  # seldom, since each look is billed
                asked_at, unwanted_at = now, math.inf if is_wanted() else min(unwanted_at, now)
            if now - unwanted_at >= heartbeat.GRACE_SECONDS and self._replies.empty():
                raise self._abort(f"the step process did not stop within {heartbeat.GRACE_SECONDS:g} s and was killed")

    def _abort(self, message: str, kind: type[StepDiedError] = StepDiedError) -> StepDiedError:
        """Kill all workers, and collect their last output."""
        self._kill()
        self.wait(time.monotonic() + _KILL_SECONDS)
        lines = []
        for rank, report in sorted(self._progress.items()):
            if report["output"]:
                printed = output.unlogged(Path(report["output"]))
                lines += [f"[worker {rank}] {line}" if rank else line for line in output.shown_lines(printed)]
        return kind(message, "\n".join(lines))

    def _start(self, rank: int) -> None:
        environment = self._environment | {HOST_PROCESS: json.dumps([os.getpid(), heartbeat.GRACE_SECONDS])}
        if self._rendezvous is not None:
            environment |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(self.workers))
            environment[RENDEZVOUS_FILE] = str(self._rendezvous / "rendezvous")
        # In a group of its own, so that Ctrl-C reaches only the host, which decides what it means.
        child = subprocess.Popen(
            step_process.command("steptrain.executors.local.child"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._children.append(child)
        threading.Thread(target=self._read, args=(rank, child), name="step-process", daemon=True).start()

    def _kill(self) -> None:
        for child in self._children:
            child.kill()

    def _send(self, message: dict[str, Any]) -> None:
        for child in self._children:
            assert child.stdin is not None
            with contextlib.suppress(OSError, ValueError):  # its death is reported by the other pipe
                child.stdin.write(json.dumps(message).encode() + b"\n")
                child.stdin.flush()

    def _read(self, rank: int, child: subprocess.Popen[bytes]) -> None:
        assert child.stdout is not None
        with contextlib.suppress(OSError), child:
            for line in child.stdout:
                if line.endswith(b"\n"):
                    self._replies.put((rank, json.loads(line)))
        self._replies.put((rank, None))
        if self._rendezvous is not None and all(each.poll() is not None for each in self._children):
            shutil.rmtree(self._rendezvous, ignore_errors=True)


class ProcessExecutor:
    """A pool of step processes, at most one for each activity slot. Idle ones are stopped after a while."""

    def __init__(self, idle_seconds: float = IDLE_SECONDS) -> None:
        self._idle_seconds = idle_seconds
        self._lock = threading.Lock()
        self._idle: dict[StepProcess, threading.Timer] = {}
        self._busy: set[StepProcess] = set()

    def run(
        self,
        request: WorkRequest,
        project: str | None,
        *,
        slots: int,
        stall_seconds: float,
        waited_seconds: float = 0,
        fresh: bool = False,
        workers: int = 1,
        arithmetic: str = "native",
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> StepResult:
        """Run the request, in a new process if `fresh`.

        Raise StepDiedError if the process dies, stalls, or hangs once the work is no longer wanted.
        """
        _check_memory(workers)
        while True:
            process, reusable = self._acquire(project, slots, fresh, workers, arithmetic, _nonce(request)), False
            try:
                answer, reusable = process.run(request, project, stall_seconds, waited_seconds, is_wanted)
                result: StepResult = request.result_type.model_validate(answer)
                if fresh or result.error is None or result.error.code != NEEDS_NEW_PROCESS:
                    return result
                fresh = True
            finally:
                has_room = len(self._busy) + len(self._idle) <= slots
                self._release(process, reusable and has_room)

    def warm_up(self) -> None:
        """Start a process ahead of the first request."""
        self._release(self._acquire(None, 1, fresh=False), keep=True)

    def shutdown(self) -> None:
        with self._lock:
            processes = [*self._idle, *self._busy]
        for process in processes:
            process.stop()
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        for process in processes:
            process.wait(deadline)

    def _acquire(
        self,
        project: str | None,
        slots: int,
        fresh: bool,
        workers: int = 1,
        arithmetic: str = "native",
        nonce: str | None = None,
    ) -> StepProcess:
        wanted_for = relevant(os.environ), workers, arithmetic
        with self._lock:
            usable = [idle for idle in self._idle if idle.alive and idle.started_for == wanted_for]
            fitting = [idle for wanted in (project, None) for idle in usable if idle.project == wanted]
            if fitting and not fresh:
                process = next((idle for idle in fitting if nonce and idle.nonce == nonce), fitting[0])
                self._idle.pop(process).cancel()
            else:
                while self._idle and len(self._idle) + len(self._busy) >= slots:
                    oldest = next(iter(self._idle))
                    self._idle.pop(oldest).cancel()
                    oldest.stop()
                try:
                    process = StepProcess(workers, arithmetic)
                except OSError as error:
                    raise UnavailableError(f"the step process could not be started: {error}") from error
                atexit.unregister(self.shutdown)
                atexit.register(self.shutdown)
            self._busy.add(process)
            return process

    def _release(self, process: StepProcess, keep: bool) -> None:
        with self._lock:
            self._busy.discard(process)
            if not keep:
                process.stop()
                return
            timer = self._idle[process] = threading.Timer(self._idle_seconds, self._expire, [process])
            timer.daemon = True
            timer.start()

    def _expire(self, process: StepProcess) -> None:
        with self._lock:
            if self._idle.pop(process, None) is not None:
                process.stop()


def _nonce(request: WorkRequest) -> str | None:
    return request.run.nonce if isinstance(request, Request) and request.run else None


def _check_memory(workers: int) -> None:
    if workers > 1 and workers * _WORKER_BYTES > (usable := usable_memory_bytes()):
        raise InputError(
            f"resources.workers, resources.gpus: {workers} workers do not fit this host's {usable / 1e9:,.1f} GB of "
            "memory. Ask for fewer, or use another executor",
            field="resources.workers",
        )


def _describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with code {exit_code}; the run's log or the host's may say why"
    name = next((known.name for known in signal.Signals if known == -exit_code), f"signal {-exit_code}")
    return f"was killed by {name}" + (", as when memory runs out" if name == "SIGKILL" else "")
