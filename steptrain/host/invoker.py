"""Calls one of the app's functions: an `async def` on the host's loop, a plain `def` on a thread."""

import asyncio
import concurrent.futures
import inspect
import re
import threading
import traceback
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steptrain.host.app import Function

_KEY_IN_URL = re.compile(r"(?<=[?&]code=)[^&\s'\"]+")
# Anything shorter would also match ordinary words.
_SHORTEST_SECRET = 8


class FunctionTimeoutError(Exception):
    """A function exceeded its time limit. Its thread cannot be stopped, so it keeps running and its result is lost."""


@dataclass(frozen=True)
class InvocationContext:
    """What a function's `context` parameter receives: the part of func.Context that applies to this host."""

    invocation_id: str
    function_name: str
    function_directory: str


@dataclass(frozen=True)
class Invoker:
    app_root: Path
    client_binding: str
    timeout_seconds: float | None
    secrets: tuple[str, ...]

    async def call(self, function: Function, argument: object) -> Any:
        arguments = {function.trigger_parameter: argument}
        arguments.update(dict.fromkeys(function.client_parameters, self.client_binding))
        if function.takes_context:
            arguments["context"] = InvocationContext(str(uuid.uuid4()), function.name, str(self.app_root))
        try:
            async with asyncio.timeout(self.timeout_seconds) as timeout:
                if inspect.iscoroutinefunction(function.code):
                    return await function.code(**arguments)
                return await _on_own_thread(function.name, lambda: function.code(**arguments))
        except TimeoutError:
            if not timeout.expired():
                raise
            raise FunctionTimeoutError(
                f"{function.name} exceeded functionTimeout ({self.timeout_seconds:g} s)"
            ) from None
        except (SystemExit, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) is not None and task.cancelling():
                raise
            raise RuntimeError(f"{function.name} raised {error!r}") from error

    def redact(self, text: str) -> str:
        """Mask the host's keys, which end up in exceptions that quote a URL."""
        for secret in self.secrets:
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        return _KEY_IN_URL.sub("***", text)

    def traceback(self, error: BaseException) -> str:
        return self.redact("".join(traceback.format_exception(error)))


def _on_own_thread(name: str, call: Callable[[], Any]) -> asyncio.Future[Any]:
    # No pool: long or abandoned activities would fill it and starve the rest, and Python joins a pool's
    # threads at exit.
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            # Unless they are wrapped, these would end the event loop or look like a cancellation.
            if isinstance(error, StopIteration | concurrent.futures.CancelledError) or not isinstance(error, Exception):
                cause, error = error, RuntimeError(f"{name} raised {error!r}")
                error.__cause__ = cause
            outcome.set_exception(error)

    future = asyncio.wrap_future(outcome)
    threading.Thread(target=run, name=f"function-{name}", daemon=True).start()
    return future
