"""Refuses every connection and name look-up but those of loopback. For where no network namespace can be made.

It imports only the standard library, so that a copy can guard another Python from its start.
"""

import contextlib
import sys

_LOOPBACK = {"127.0.0.1", "::1", "localhost", None}
_guards = []


def _audit(event, arguments):
    if not _guards or event not in {"socket.connect", "socket.getaddrinfo"}:
        return
    if event == "socket.connect" and not isinstance(arguments[1], tuple):  # a Unix socket
        return
    host = arguments[1][0] if event == "socket.connect" else arguments[0]
    if host not in _LOOPBACK:
        _guards[-1].append(host)
        raise ConnectionRefusedError(f"tests stay on loopback, and {host} is not there")


def for_good():
    """Return the list that the refused hosts are added to."""
    sys.addaudithook(_audit)
    _guards.append([])
    return _guards[-1]


@contextlib.contextmanager
def guarded():
    """For every thread of this process. A hook cannot be removed, so it stays behind and does nothing."""
    refused = for_good()
    try:
        yield refused
    finally:
        _guards.pop()
