"""What users' code prints, on its way to the run's log."""

import contextlib
import os
import struct
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from steptrain.system.scratch import new_scratch_folder

# The most that is kept between two reads, which are a second or two apart.
_MAX_BYTES = 200_000
_OFFSET = struct.Struct("<Q")
_TEXT, _LOGGED = "output", "logged"


class Output:
    """Of work whose output is not captured."""

    folder: Path | None = None
    """Where `unlogged` finds the rest, if this process dies."""

    def drain(self) -> str:
        """Return the lines since the last call."""
        return ""

    def add(self, lines: str) -> None:
        """Add what another worker has printed."""

    def mark_logged(self) -> None:
        """Note that all that was drained is safe from this process's death."""


class _Captured(Output):
    def __init__(self, folder: Path, sink: BinaryIO, source: BinaryIO, logged: BinaryIO) -> None:
        self.folder, self._sink, self._source, self._logged = folder, sink, source, logged
        self._lock, self._last_end = threading.RLock(), 0

    def drain(self) -> str:
        with self._lock:
            sys.stderr.flush()
            start, end = self._source.tell(), os.fstat(self._source.fileno()).st_size
            data = self._source.read(min(end - start, _MAX_BYTES))
            whole = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
            # A line that has not grown since the last read may never be ended.
            if end == self._last_end:
                whole = data
            self._last_end = end
            if end - start <= _MAX_BYTES:
                self._source.seek(start + len(whole))
                return whole.decode(errors="replace")
            self._sink.truncate(0)
            self._source.seek(0)
            self.mark_logged()
            return whole.decode(errors="replace") + _left_out(end - start - len(whole))

    def add(self, lines: str) -> None:
        with contextlib.suppress(OSError):  # a full disk
            self._sink.write(f"\n{lines}".encode(errors="replace"))  # this worker's last line may be unfinished

    def mark_logged(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._logged.seek(0)
            self._logged.write(_OFFSET.pack(self._source.tell()))


@contextlib.contextmanager
def captured() -> Iterator[Output]:
    """Capture stdout and stderr.

    The descriptors are redirected, so C code and loader workers are captured too. They go to a file, since a
    pipe that fills while its reader waits for the GIL would deadlock, and since a file outlasts a crash.
    """
    folder, saved = new_scratch_folder(), os.dup(2)
    text, logged = folder / _TEXT, folder / _LOGGED
    with text.open("ab", buffering=0) as sink, text.open("rb") as source, logged.open("wb", buffering=0) as offset:
        output = _Captured(folder, sink, source, offset)
        output.mark_logged()
        for descriptor in (1, 2):
            os.dup2(sink.fileno(), descriptor)
        try:
            yield output
        finally:
            sys.stderr.flush()
            for descriptor in (1, 2):
                os.dup2(saved, descriptor)
            os.close(saved)
    with contextlib.suppress(OSError):
        logged.unlink()
        text.unlink()
        folder.rmdir()


def unlogged(folder: Path) -> str:
    """What a dead process had printed and not yet logged. Of a flood, only the end."""
    with contextlib.suppress(OSError, struct.error), (folder / _TEXT).open("rb") as source:
        (start,) = _OFFSET.unpack((folder / _LOGGED).read_bytes())
        source.seek(max(start, source.seek(0, os.SEEK_END) - _MAX_BYTES))
        if source.tell() > start:
            source.readline()  # half a line may hold half a secret, which would not be masked
        skipped = source.tell() - start
        return (_left_out(skipped) if skipped else "") + source.read(_MAX_BYTES).decode(errors="replace")
    return ""


def shown_lines(printed: str) -> list[str]:
    """The lines that are not empty. Of a progress bar that redraws itself, only the last state is of use."""
    return [shown for line in printed.split("\n") if (shown := line.rstrip().rpartition("\r")[2])]


def _left_out(size_bytes: int) -> str:
    return f"[{size_bytes:,} bytes of output left out]\n"
