"""A small process that outlives a step process, and ends the processes that users' code has started there.

It also kills a step process that outlives its host. It is a process of its own because the step may crash, be killed
together with its host, or hang with the GIL held.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from steptrain.executors import step_process

_POLL_SECONDS = 1.0
# Between SIGTERM and SIGKILL. In this time multiprocessing's resource tracker frees shared memory.
_EXIT_SECONDS = 2.0


class Guardian:
    """The step process's end of it. The guardian acts when the pipe between them closes."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            step_process.command(__name__),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdin is not None
        self._pipe = self._process.stdin
        self._tell(step=os.getpid())
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._pipe.close)

    def print_after_crash(self, output_folder: Path) -> None:
        """For a remote job, whose own output the host reads: print there what has not reached the run's log."""
        self._tell(output=str(output_folder))

    def kill_after_host(self, host_pid: int, grace_seconds: float) -> None:
        """Once that process is gone, this one has the grace to commit a checkpoint and exit."""
        self._tell(host=host_pid, grace_seconds=grace_seconds)

    def has_leftovers(self) -> bool:
        """True if a process that the work has started is still running. It ends when this process does."""
        left = (_family(os.getpid()) | _in_session(os.getpid())) - _family(self._process.pid) - {psutil.Process()}
        pids = [each.pid for each in left if _is_alive(each)]
        self._tell(pids=pids)
        return bool(pids)

    def close(self) -> None:
        """End the guardian before it acts."""
        self._process.kill()
        self._process.wait()
        self._pipe.close()

    def _tell(self, **message: object) -> None:
        with contextlib.suppress(OSError):  # it may have been killed
            self._pipe.write(json.dumps(message).encode() + b"\n")


def _in_session(leader_pid: int) -> set[psutil.Process]:
    """The processes in the session that a step process leads, even those whose parents have exited."""
    found: set[psutil.Process] = set()
    if sys.platform != "win32":
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if pid and os.getsid(pid) == leader_pid:
                    found |= _family(pid)
    return found


def _family(pid: int) -> set[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        return {process, *process.children(recursive=True)}
    return set()


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _end(processes: set[psutil.Process]) -> None:
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.Error):  # psutil also refuses an id that has been reused
                end(process)
        psutil.wait_procs(filter(_is_alive, processes), _EXIT_SECONDS)


def _kill_after_host(step_pid: int, host_pid: int, grace_seconds: float) -> None:
    with contextlib.suppress(psutil.Error):
        step = psutil.Process(step_pid)
        with contextlib.suppress(psutil.NoSuchProcess):
            host = psutil.Process(host_pid)
            while _is_alive(host):
                time.sleep(_POLL_SECONDS)
        time.sleep(max(0, grace_seconds - _POLL_SECONDS))
        step.kill()


def _print_unlogged(folder: Path) -> None:
    from steptrain.settings import current_settings  # late, since they are large and seldom needed
    from steptrain.steps import output

    print(current_settings().mask(output.unlogged(folder)), file=sys.stderr, flush=True)


def main() -> None:
    messages = map(json.loads, sys.stdin)
    if (first := next(messages, None)) is None:  # the step process was ended as it began, and has started nothing
        return
    step_pid, outputs = first["step"], list[Path]()
    # A process that has left the session, and any on Windows, can be traced only while its parent lives.
    known: set[psutil.Process] = set()
    own = {psutil.Process(), *psutil.Process().parents()}

    def listen() -> None:
        for message in messages:
            known.update(*map(_family, message.get("pids", [])))
            if "output" in message:
                outputs.append(Path(message["output"]))
            if "host" in message:
                watched = step_pid, message["host"], message["grace_seconds"]
                threading.Thread(target=_kill_after_host, args=watched, daemon=True).start()

    listener = threading.Thread(target=listen)
    listener.start()
    while listener.is_alive():
        known.difference_update([each for each in list(known) if not each.is_running()])
        known.update(_family(step_pid))
        listener.join(_POLL_SECONDS)
    try:
        for folder in outputs:
            _print_unlogged(folder)
    finally:
        _end((known | _in_session(step_pid)) - own)
