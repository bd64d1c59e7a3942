"""A stand-in for `python -c` that has some modules loaded already, for processes that are killed often. Linux only.

Imports are most of what a kill costs. So a server imports them once, and forks a process for each call. The stand-in
only hands over its arguments, environment and pipes, and waits. If it is killed, the kernel sends SIGKILL to the fork.
"""

import contextlib
import fcntl
import gc
import importlib
import json
import os
import random
import shlex
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NoReturn


@contextlib.contextmanager
def preloaded_python(
    executable: Path, modules: list[str], environ: Mapping[str, str], cold_share: float
) -> Iterator[Path]:
    """Write the stand-in to `executable`. With the chance `cold_share`, a call of it starts the real Python."""
    address = f"{executable}.socket"
    command = [sys.executable, "-I", "-S", __file__, "hand-over", address, str(cold_share), sys.executable]
    executable.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    executable.chmod(0o700)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        server = subprocess.Popen([sys.executable, "-P", __file__, "serve", *modules], stdin=listener, env=environ)
    with server:
        try:
            yield executable
        finally:
            server.kill()


def _hand_over(address: str, cold_share: str, *command: str) -> None:
    if random.random() < float(cold_share):
        os.execv(command[0], command)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"!"], [0, 1, 2])
        connection.sendall(json.dumps([command[2], command[3:], dict(os.environ), str(Path.cwd())]).encode() + b"\n")
        os.closerange(0, 3)
        connection.recv(1)


def _serve(*modules: str) -> NoReturn:
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    listener = socket.socket(fileno=os.dup(0))
    while True:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                try:
                    listener.close()
                    _run(connection)
                except Exception:
                    traceback.print_exc()
                finally:
                    os._exit(0)


def _run(connection: socket.socket) -> None:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for target, descriptor in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(descriptor, target)
        os.close(descriptor)
    if not (line := connection.makefile("rb").readline()).endswith(b"\n"):
        return
    code, arguments, environ, folder = json.loads(line)
    # Nothing more is sent, so the only event on this socket is the death of the host's child.
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        connection.recv(1)
        return  # it has died already
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environ)
    sys.argv = ["-c", *arguments]
    exec(code, {"__name__": "__main__"})


if __name__ == "__main__":
    (_serve if sys.argv[1] == "serve" else _hand_over)(*sys.argv[2:])
