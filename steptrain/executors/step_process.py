"""What every process that computes a step needs, local or remote: its environment, and the capture of its output."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping

from steptrain.steps.arithmetic import PORTABLE_ENVIRONMENT
from steptrain.system.scratch import new_scratch_folder

_DEFAULTS = {
    # Otherwise glibc maps and unmaps every large activation, which costs a third of a small model's time.
    "MALLOC_MMAP_THRESHOLD_": str(256 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "PYTHONIOENCODING": "utf-8",
}

# The most output that is kept between two reads, which are a second apart.
_MAX_BYTES = 200_000


def environment(inherited: Mapping[str, str], arithmetic: str = "native") -> dict[str, str]:
    """What is inherited may overrule the defaults, but not what the weights depend on."""
    # With this seed a set of words, and a vocabulary made from it, has the same order in every step process.
    required = {"PYTHONHASHSEED": "0"} | (PORTABLE_ENVIRONMENT if arithmetic == "portable" else {})
    return _DEFAULTS | dict(inherited) | required


@contextlib.contextmanager
def captured_output() -> Iterator[Callable[[], str]]:
    """Capture stdout and stderr for the run's log. Yields a function that returns the lines since its last call.

    The descriptors are redirected, so C code and loader workers are captured too. They go to a file, since a
    pipe that fills while its reader waits for the GIL would deadlock.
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
                # A line that has not grown since the last read may never be ended.
                if end == last_end:
                    whole = data
                last_end = end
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


def enable_info_logging() -> None:
    """Show INFO without a handler of ours, so that users who add their own see no line twice."""
    assert logging.lastResort is not None
    logging.lastResort.setLevel(logging.INFO)
    logging.root.setLevel(logging.INFO)
    for name in ("azure", "filelock", "msal", "urllib3"):
        logging.getLogger(name).setLevel(logging.ERROR)
