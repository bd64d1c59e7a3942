"""`steptrain serve` for specs that nobody has read. Every route is real, but a step waits for ever to begin.

So nothing is built, trained or downloaded. The host ends at once if it is about to connect beyond loopback.
"""

import os
import sys
import threading

from steptrain.cli import main
from steptrain.executors.local.pool import ProcessExecutor


def stay_on_loopback(event, arguments):
    if event in {"socket.getaddrinfo", "socket.connect"}:
        address = arguments if event == "socket.getaddrinfo" else arguments[1]
        if isinstance(address, tuple) and address[0] not in {"127.0.0.1", "::1", "localhost"}:
            print(f"The host was about to connect to {address[0]}", file=sys.stderr, flush=True)
            os._exit(1)


if __name__ == "__main__":
    sys.addaudithook(stay_on_loopback)
    ProcessExecutor.run = lambda *_, **__: threading.Event().wait()
    ProcessExecutor.warm_up = lambda _: None
    main()
