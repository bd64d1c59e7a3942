"""Refuses to start a server while the environment variable PYTEST_REFUSED_SERVERS names a file, and logs there.

The fast tier installs this in pytest, and through sitecustomize.py in every Python child.
A Python process is stopped when it listens on a socket. Other programs cannot be hooked, so they are known by name.
"""

import functools
import os
import socket
import subprocess
from pathlib import Path

LOG_VARIABLE = "PYTEST_REFUSED_SERVERS"
# Azurite and Playwright run on Node.js.
SERVER_PROGRAMS = {"node", "chromium"}


def _refuse(attempt):
    if log := os.environ.get(LOG_VARIABLE):
        with Path(log).open("a", encoding="utf-8") as file:
            print(attempt, file=file)
        raise RuntimeError(f"the fast tier starts no servers, but {attempt}")


def _listen(self, *backlog):
    if self.family in (socket.AF_INET, socket.AF_INET6):  # a loader worker hands tensors over through a Unix socket
        _refuse(f"process {os.getpid()} tried to listen on {self.getsockname()}")
    super(socket.socket, self).listen(*backlog)


def install():
    """Not by an audit hook, which Python would call for every `id()`. A socket that is only bound is not a server."""
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def checked_start(self, args, *others, **options):
        program = Path(os.fsdecode(args if isinstance(args, str | bytes | os.PathLike) else args[0])).name
        if program in SERVER_PROGRAMS:
            _refuse(f"process {os.getpid()} tried to run {program}")
        start(self, args, *others, **options)

    socket.socket.listen, subprocess.Popen.__init__ = _listen, checked_start
