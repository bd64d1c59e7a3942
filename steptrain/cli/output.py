"""All that the commands print: results on stdout, everything else on stderr."""

import io
import json
import os
import sys
import warnings
from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.text import Text

from steptrain.client.display import printable
from steptrain.errors import ConflictError, InputError, NotFoundError, SteptrainError

FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130


class Printer:
    def __init__(self) -> None:
        self.as_json = False
        self.stdout_closed = False
        self._json_printed = False

    def prepare(self, *, as_json: bool) -> None:
        self.as_json = as_json
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")  # the console's encoding may lack a name's letters
        warnings.showwarning = lambda message, *_where, **_how: self.warn(str(message))

    def result(self, value: object, *lines: RenderableType) -> None:
        """Print a command's result: `value` with --json, else `lines`."""
        if not self.as_json:
            self.print(*lines)
        elif not self._json_printed:
            self._json_printed = True
            self._write(json.dumps(value, indent=2) + "\n", stderr=False)

    def long_result(self, pieces: Iterable[str]) -> None:
        """Stream a result that may not fit in memory, and is already formatted."""
        self._json_printed = True
        for piece in pieces:
            self._write(piece, stderr=False)
            if self.stdout_closed:
                break

    def print(self, *lines: RenderableType, stderr: bool = False) -> None:
        """With --json everything printed here goes to stderr, so that stdout holds one value."""
        stderr = stderr or self.as_json
        console = Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
        with console.capture() as capture:
            for line in lines:
                console.print(printable(line) if isinstance(line, str) else line)
        self._write(capture.get(), stderr=stderr)

    def note(self, message: str) -> None:
        self.print(message, stderr=True)

    def warn(self, *messages: str) -> None:
        self.print(*(Text.assemble(("warning: ", "yellow"), printable(text)) for text in messages), stderr=True)

    def fail(self, error: SteptrainError) -> int:
        """Report an error, and return its exit code."""
        self.print(Text.assemble(("error: ", "bold red"), printable(error.message)), stderr=True)
        self.result({"error": {"code": error.code, "message": error.message, "field": error.field}})
        return BAD_INPUT if isinstance(error, InputError | NotFoundError | ConflictError) else FAILED

    def _write(self, text: str, *, stderr: bool) -> None:
        stream = sys.stderr if stderr else sys.stdout
        try:
            stream.write(text)
            stream.flush()
        except OSError as error:
            # Point the stream at nothing, or Python's own flush at exit would fail again, with a message.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            self.stdout_closed |= not stderr
            # A reader that closes the pipe early, like `head`, is not an error. Windows reports it as EINVAL.
            if not (stderr or isinstance(error, BrokenPipeError) or sys.platform == "win32"):
                raise


output = Printer()
