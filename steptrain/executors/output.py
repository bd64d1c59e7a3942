"""Catching what users' code prints, so that it reaches the run's log."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator

from steptrain.system.scratch import new_scratch_folder

# Of what is printed between two looks, a second apart, no more than this is kept.
_MAX_BYTES = 200_000


@contextlib.contextmanager
def captured() -> Iterator[Callable[[], str]]:
    """Gives a function that returns the whole lines printed since it was last called.

    The descriptors are redirected, so C code and loader workers are heard too. They go to a file, since a
    pipe that fills while its reader waits for the GIL would block for good.
    """
    file, lock = new_scratch_folder() / "output", threading.Lock()
    saved, last_end = os.dup(2), 0
    with file.open("ab") as sink, file.open("rb") as source:

        def drain() -> str:
            nonlocal last_end
            with lock:
                sys.stderr.flush()
                start, end = source.tell(), file.stat().st_size
                data = source.read(min(end - start, _MAX_BYTES))
                whole = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
                # A line that has not grown since the last look may never be ended.
                whole, last_end = data if end == last_end else whole, end
                if end - start <= _MAX_BYTES:
                    source.seek(start + len(whole))
                    return whole.decode(errors="replace")
                sink.truncate(0)
                source.seek(0)
                return f"{whole.decode(errors='replace')}[{end - start - len(whole):,} bytes of output left out]\n"

        for descriptor in (1, 2):
            os.dup2(sink.fileno(), descriptor)
        try:
            yield drain
        finally:
            sys.stderr.flush()
            for descriptor in (1, 2):
                os.dup2(saved, descriptor)
            os.close(saved)
    with contextlib.suppress(OSError):
        file.unlink()
        file.parent.rmdir()


def let_logging_through() -> None:
    """Show INFO without a handler of ours, so that users who add their own see no line twice."""
    assert logging.lastResort is not None
    logging.lastResort.setLevel(logging.INFO)
    logging.root.setLevel(logging.INFO)
    for chatty in ("azure", "filelock", "msal", "urllib3"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
