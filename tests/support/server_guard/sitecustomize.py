"""Refuses to start a server while the environment variable PYTEST_REFUSED_SERVERS names a file, and logs there.

The fast tier imports this into pytest, and puts this folder on PYTHONPATH so that every Python child imports it too.
A Python process is stopped when it listens on a socket. Other programs cannot be hooked, so they are known by name.
"""

import os
import socket
import sys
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


def _check_program(event, arguments):
    if event == "subprocess.Popen" and arguments[0]:
        program = Path(os.fsdecode(arguments[0])).name
        if program in SERVER_PROGRAMS:
            _refuse(f"process {os.getpid()} tried to run {program}")


# Python has no audit event for listen(), and a socket that is only bound is not a server.
socket.socket.listen = _listen
sys.addaudithook(_check_program)
