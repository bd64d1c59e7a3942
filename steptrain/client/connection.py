"""Calls to a host's HTTP API, with every way that they fail turned into one of steptrain's errors."""

import contextlib
import functools
import getpass
import io
import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import requests

from steptrain import errors
from steptrain.client.remote import Remote, with_home_key
from steptrain.embedded.launcher import Launcher, Need
from steptrain.errors import ForbiddenError, SteptrainError, UnavailableError

Json = dict[str, Any]
T = TypeVar("T")

_BYTES = "application/octet-stream"
_CONNECT_SECONDS = 4
_RETRY_DELAYS_SECONDS = (0.1, 0.5)
_BUSY_STATUSES = (408, 429, 502, 503, 504)
_ERRORS = {
    kind.code: kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, SteptrainError)
}


class NoConnectionError(UnavailableError):
    """The connection was refused or cut, which is quick to find out and so worth another try."""


@dataclass(frozen=True)
class Call:
    """A request, and the keys that show its answer to be steptrain's."""

    method: str
    path: str
    expect: tuple[str, ...]
    query: Mapping[str, str | int | None] = field(default_factory=dict)
    body: Json | bytes | None = None
    need: Need = Need.RECORDS
    answer_seconds: float = 30  # room for a cold start on Azure


class Connection:
    def __init__(self, target: Remote | Launcher) -> None:
        self.target = target
        self._session = requests.Session()
        # A proxy could not reach this machine's loopback, and must not see the key.
        self._session.trust_env = isinstance(target, Remote) and not target.on_loopback
        with contextlib.suppress(OSError, KeyError, ImportError):  # a container's user may have no name
            self._session.headers["x-steptrain-owner"] = quote(getpass.getuser(), safe="", errors="replace")

    def send(self, call: Call) -> Json:
        """Every call is safe to repeat, since those that make a run carry its id."""
        return self._send(call, _read_answer)

    def send_once(self, call: Call) -> Json:
        return self._send_once(call, _read_answer)

    def download(self, call: Call, media_type: str = _BYTES) -> bytes:
        """Like `send`, for a route that answers with bytes."""
        return self._send(call, functools.partial(_read_bytes, media_type))

    def _send(self, call: Call, read: Callable[[requests.Response, Remote, Call], T]) -> T:
        for delay in _RETRY_DELAYS_SECONDS:
            with contextlib.suppress(NoConnectionError):
                return self._send_once(call, read)
            time.sleep(delay)
        return self._send_once(call, read)

    def _send_once(self, call: Call, read: Callable[[requests.Response, Remote, Call], T]) -> T:
        if isinstance(self.target, Remote):
            host = with_home_key(self.target)
            return read(self._exchange(host, call), host, call)
        live = self.target.connect(call.need)
        host = Remote(live.address.url, live.key)
        try:
            return read(self._exchange(host, call), host, call)
        except UnavailableError:
            self.target.disconnect()
            raise

    def _exchange(self, host: Remote, call: Call) -> requests.Response:
        headers = {"x-functions-key": host.key} if host.key else {}
        data: io.BytesIO | str | None = None
        if isinstance(call.body, bytes):
            # A file is sent in small blocks, so that the timeout bounds a stall and not the whole of a slow upload.
            data, headers["Content-Type"] = io.BytesIO(call.body), _BYTES
        elif call.body is not None:
            data, headers["Content-Type"] = json.dumps(call.body, separators=(",", ":")), "application/json"
        try:
            return self._session.request(
                call.method,
                f"{host.url}/api/{call.path}",
                params=call.query,
                data=data,
                headers=headers,
                timeout=(_CONNECT_SECONDS, call.answer_seconds),
                allow_redirects=False,  # the key's header would follow a redirect anywhere
            )
        except requests.Timeout:
            raise UnavailableError(f"{host.url} does not answer. Check that the host is up.") from None
        except requests.exceptions.SSLError as error:
            raise SteptrainError(
                f"There is no secure connection to {host.url}: {_root_cause(error)}. "
                "If it speaks plain HTTP, start its address with http://."
            ) from None
        except requests.RequestException as error:
            raise NoConnectionError(
                f"{host.url} cannot be reached: {_root_cause(error)}. Check the address, and that the host is running."
            ) from None


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return (error.strerror if isinstance(error, OSError) else None) or type(error).__name__


def _json_or_none(response: requests.Response) -> object:
    try:
        return json.loads(response.content)
    except (ValueError, RecursionError):
        return None


def _read_answer(response: requests.Response, host: Remote, call: Call) -> Json:
    answer = _json_or_none(response)
    if response.status_code < 300 and isinstance(answer, dict) and all(key in answer for key in call.expect):
        return answer
    raise _refusal(response, host, call)


def _read_bytes(media_type: str, response: requests.Response, host: Remote, call: Call) -> bytes:
    if response.status_code == 200 and response.headers.get("Content-Type", "").startswith(media_type):
        return response.content
    raise _refusal(response, host, call)


def _refusal(response: requests.Response, host: Remote, call: Call) -> SteptrainError:
    status = response.status_code
    if status == 401:
        problem = "refused the key" if host.key else "needs a key"
        own = " That of `steptrain serve` is in the file `key` in its home." if host.on_loopback else ""
        return ForbiddenError(
            f"{host.url} {problem}. Give its key (on Azure a host key, under App keys) with `steptrain login`, "
            f"--key or STEPTRAIN_KEY.{own}",
            field="key",
        )
    match _json_or_none(response):
        case {"error": {"code": str(code), "message": str(message)} as error} if status >= 400:
            unknown = UnavailableError if status in _BUSY_STATUSES else SteptrainError
            return _ERRORS.get(code, unknown)(message, field=error.get("field"))
    if status in _BUSY_STATUSES or status == 500:
        return UnavailableError(f"{host.url} answered HTTP {status}. Try again, or see the host's log.")
    if response.is_redirect:
        there = urlsplit(response.headers["Location"])
        place = f"{there.scheme}://{there.hostname}" if there.hostname else "another page"
        return SteptrainError(f"{host.url} redirects to {place}. Give the function app's own address.")
    return SteptrainError(
        f"{host.url} does not answer like a steptrain host (HTTP {status} for /api/{call.path}). Check the address."
    )


OUTAGE_LIMIT_SECONDS = 180


class Watch:
    def __init__(self, connection: Connection, timeout_seconds: float | None = None) -> None:
        self._connection = connection
        self._began = time.monotonic()
        self._deadline = math.inf if timeout_seconds is None else self._began + timeout_seconds
        target = connection.target
        self._stop_mark = target.home.stop_mark() if isinstance(target, Launcher) else ""

    @property
    def expired(self) -> bool:
        return time.monotonic() >= self._deadline

    def ask(self, call: Call) -> Json:
        """Ride out outages. An embedded host that died is started again, but not one that was stopped."""
        target = self._connection.target
        give_up = min(self._deadline, time.monotonic() + OUTAGE_LIMIT_SECONDS)
        while True:
            if isinstance(target, Launcher):
                target.check_not_stopped(self._stop_mark)
            seconds = min(call.answer_seconds, max(2, self._deadline - time.monotonic()))
            try:
                return self._connection.send_once(replace(call, answer_seconds=seconds))
            except UnavailableError:
                if time.monotonic() >= give_up:
                    raise
            self.rest()

    def rest(self) -> None:
        target, now = self._connection.target, time.monotonic()
        if isinstance(target, Launcher):
            target.rest()
            return
        # On Azure each call is billed, and the longer a run has taken, the less a few seconds matter.
        seconds = 0.5 if target.on_loopback else min(15, 2 + (now - self._began) / 30)
        time.sleep(max(0, min(seconds, self._deadline - now)))
