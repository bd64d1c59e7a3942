"""Calls a host's HTTP API: once, repeatedly, or to move chunks. Every failure becomes one of steptrain's errors."""

import contextlib
import getpass
import io
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import requests
from rich.filesize import decimal
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    stop_after_attempt,
    stop_after_delay,
    wait_chain,
    wait_fixed,
)

from steptrain import errors
from steptrain.client.remote import Remote, choose_remote, with_home_key
from steptrain.embedded.launcher import Launcher, Need
from steptrain.errors import DamagedError, ForbiddenError, SteptrainError, UnavailableError
from steptrain.runs.records import sha256
from steptrain.system.network import explain
from steptrain.uploads.chunks import MAX_ASKED, MAX_CHUNK_BYTES

Json = dict[str, Any]

OUTAGE_LIMIT_SECONDS = 180

_BYTES = "application/octet-stream"
_CONNECT_SECONDS = 4
_RETRY_DELAYS_SECONDS = (0.1, 0.5)
_BUSY_STATUSES = (408, 429, 502, 503, 504)
_ERRORS = {
    kind.code: kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, SteptrainError)
}
T = TypeVar("T")

_CHUNK_SECONDS = 120
_COLD_START_SECONDS = 120
_OUTAGE_DELAYS_SECONDS = (0.5, 1, 2, 4, 8, 15, 30)


class NoConnectionError(UnavailableError):
    """The connection was refused or dropped. That fails fast, so it is cheap to retry."""


class NoAnswerError(UnavailableError):
    """The call was accepted, and steptrain did not answer it. That is how a host that is still starting looks."""


@dataclass(frozen=True)
class ApiCall:
    """A request. `expect` lists the keys that its response must have, which shows that steptrain sent it."""

    method: str
    path: str
    expect: tuple[str, ...]
    query: Mapping[str, str | int | None] = field(default_factory=dict)
    body: Json | bytes | None = None
    need: Need = Need.RECORDS
    timeout_seconds: float = 30
    patient: bool = False
    """The call is part of starting a run, so it waits for a cold host. It must be safe to repeat."""


def _retrying(kind: type[Exception], delays_seconds: Sequence[float]) -> Retrying:
    """Retry on `kind` once after each delay, and then raise it."""
    wait, stop = wait_chain(*map(wait_fixed, delays_seconds)), stop_after_attempt(len(delays_seconds) + 1)
    return Retrying(retry=retry_if_exception_type(kind), wait=wait, stop=stop, reraise=True)


def connect(host: str | None, key: str | None) -> "Connection":
    """Connect to the host that `choose_remote` picks, or else to the embedded one."""
    return Connection(choose_remote(host, key) or Launcher())


class Connection:
    def __init__(self, target: Remote | Launcher) -> None:
        self.target = target
        self._session = requests.Session()
        # A proxy could not reach this machine's loopback, and must not see the key.
        self._session.trust_env = isinstance(target, Remote) and not target.on_loopback
        with contextlib.suppress(OSError, KeyError, ImportError):  # a container's user may have no name
            self._session.headers["x-steptrain-owner"] = quote(getpass.getuser(), safe="", errors="replace")

    def send(self, call: ApiCall) -> Json:
        """Send a call, retrying if the connection fails. That is safe: a call that creates a run carries its id."""
        if call.patient:
            return self._send_patiently(call)
        return _retrying(NoConnectionError, _RETRY_DELAYS_SECONDS)(self.send_once, call)

    def _send_patiently(self, call: ApiCall) -> Json:
        """Keep trying once the host has looked cold. A wrong address or a broken store still fails quickly."""
        looked_cold = False

        def should_stop(state: RetryCallState) -> bool:
            nonlocal looked_cold
            assert state.outcome is not None
            looked_cold |= isinstance(state.outcome.exception(), NoAnswerError)
            if looked_cold:
                return stop_after_delay(OUTAGE_LIMIT_SECONDS)(state)
            return state.attempt_number > len(_RETRY_DELAYS_SECONDS)

        retrying = _retrying(UnavailableError, (*_RETRY_DELAYS_SECONDS, 1, 2, 5)).copy(stop=should_stop)
        answer = retrying(self.send_once, replace(call, timeout_seconds=max(call.timeout_seconds, _COLD_START_SECONDS)))
        if retrying.statistics["attempt_number"] > 1:  # the run that it found may be the one that it made
            answer.pop("existed", None)
        return answer

    def send_once(self, call: ApiCall) -> Json:
        with self._host(call) as host:
            response = self._exchange(host, call)
            answer = _json_or_none(response)
            if response.status_code < 300 and isinstance(answer, dict) and all(key in answer for key in call.expect):
                return answer
            raise _error_from(response, host, call)

    def download(self, call: ApiCall, media_type: str = _BYTES) -> bytes:
        """Like `send`, for a route that responds with bytes."""
        return _retrying(NoConnectionError, _RETRY_DELAYS_SECONDS)(self._download_once, call, media_type)

    def _download_once(self, call: ApiCall, media_type: str) -> bytes:
        with self._host(call) as host:
            response = self._exchange(host, call)
            if response.status_code == 200 and response.headers.get("Content-Type", "").startswith(media_type):
                return response.content
            raise _error_from(response, host, call)

    @contextlib.contextmanager
    def _host(self, call: ApiCall) -> Iterator[Remote]:
        """Yield the address to call. An embedded host is started if needed, and looked up again after an outage."""
        if isinstance(self.target, Remote):
            yield with_home_key(self.target)
            return
        live = self.target.connect(call.need)
        try:
            yield Remote(live.address.url, live.key)
        except UnavailableError:
            self.target.disconnect()
            raise

    def _exchange(self, host: Remote, call: ApiCall) -> requests.Response:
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
                timeout=(_CONNECT_SECONDS, call.timeout_seconds),
                allow_redirects=False,  # the key's header would follow a redirect anywhere
            )
        except requests.Timeout as error:
            kind = NoAnswerError if isinstance(error, requests.ReadTimeout) else UnavailableError
            raise kind(f"{host.url} does not answer. Check that the host is up.") from None
        except requests.exceptions.SSLError as error:
            advice = "If it speaks plain HTTP, start its address with http://."
            raise SteptrainError(f"There is no secure connection to {host.url}: {explain(error)}. {advice}") from None
        except requests.RequestException as error:
            advice = "Check the address, and that the host is running."
            raise NoConnectionError(f"{host.url} cannot be reached: {explain(error)}. {advice}") from None


def _json_or_none(response: requests.Response) -> object:
    try:
        return json.loads(response.content)
    except (ValueError, RecursionError):
        return None


def _error_from(response: requests.Response, host: Remote, call: ApiCall) -> SteptrainError:
    status = response.status_code
    if status == 401:
        problem = "refused the key" if host.key else "needs a key"
        own = " The key of `steptrain serve` is in the file `key` in its home." if host.on_loopback else ""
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
        return NoAnswerError(f"{host.url} answered HTTP {status}. Try again, or see the host's log.")
    if response.is_redirect:
        there = urlsplit(response.headers["Location"])
        place = f"{there.scheme}://{there.hostname}" if there.hostname else "another page"
        return SteptrainError(f"{host.url} redirects to {place}. Give the function app's own address.")
    return SteptrainError(
        f"{host.url} does not answer like a steptrain host (HTTP {status} for /api/{call.path}). Check the address."
    )


class Poller:
    """Repeats calls to a host for as long as a run takes."""

    def __init__(self, connection: Connection, timeout_seconds: float | None = None) -> None:
        self._connection = connection
        self._began = time.monotonic()
        self._deadline = math.inf if timeout_seconds is None else self._began + timeout_seconds
        target = connection.target
        self._stop_mark = target.home.stop_mark() if isinstance(target, Launcher) else ""

    @property
    def expired(self) -> bool:
        return time.monotonic() >= self._deadline

    def send(self, call: ApiCall) -> Json:
        """Send a call, retrying through an outage. An embedded host that died is restarted, unless it was stopped."""
        stop = stop_after_delay(min(OUTAGE_LIMIT_SECONDS, self._deadline - time.monotonic()))
        retry = retry_if_exception_type(UnavailableError)
        return Retrying(retry=retry, stop=stop, sleep=lambda _: self.sleep(), reraise=True)(self._send_once, call)

    def _send_once(self, call: ApiCall) -> Json:
        if isinstance(target := self._connection.target, Launcher):
            target.check_not_stopped(self._stop_mark)
        seconds = min(call.timeout_seconds, max(2, self._deadline - time.monotonic()))
        return self._connection.send_once(replace(call, timeout_seconds=seconds))

    def sleep(self) -> None:
        target, now = self._connection.target, time.monotonic()
        if isinstance(target, Launcher):
            target.wait_between_polls()
            return
        # On Azure each call is billed, so the interval grows from 2 s to 15 s.
        seconds = 0.5 if target.on_loopback else min(15, 2 + (now - self._began) / 30)
        time.sleep(max(0, min(seconds, self._deadline - now)))


class Transfer:
    """Uploads only the chunks that the store lacks, which also resumes an interrupted upload.

    Chunks are buffered until there are enough to ask about in one call, so the host is not called, or started,
    before there is something to send. `flush` sends the rest.
    """

    def __init__(self, connection: Connection) -> None:
        self.sent_bytes = 0
        self._connection = connection
        self._waiting: dict[str, bytes] = {}
        self._answered = False

    def put(self, data: bytes) -> str:
        digest = sha256(data)
        self._waiting[digest] = data
        if len(self._waiting) == MAX_ASKED or sum(map(len, self._waiting.values())) >= MAX_CHUNK_BYTES:
            self.flush()
        return digest

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, {}
        if not waiting:
            return
        missing = self._send("POST", "missing", "missing", {"chunks": list(waiting)})["missing"]
        for digest, data in waiting.items():
            if digest in missing:
                self._send("PUT", digest, "hash", data)
                self.sent_bytes += len(data)

    def describe_sent(self, before_bytes: int) -> str:
        sent_bytes = self.sent_bytes - before_bytes
        return f"uploaded {decimal(sent_bytes)}" if sent_bytes else "in the store already"

    def _send(self, method: str, path: str, expect: str, body: Json | bytes) -> Json:
        call = ApiCall(method, f"uploads/{path}", (expect,), {}, body, Need.NEW_RUN, _CHUNK_SECONDS)
        return self.with_retries(self._connection.send, replace(call, patient=not self._answered))

    def fetch(self, digest: str) -> bytes:
        call = ApiCall("GET", f"uploads/{digest}", (), timeout_seconds=_CHUNK_SECONDS)
        data = self.with_retries(self._connection.download, call)
        if sha256(data) != digest:
            raise DamagedError(f"the upload {digest[:12]} was damaged on its way here. Try again")
        return data

    def with_retries(self, send: Callable[[ApiCall], T], call: ApiCall) -> T:
        """Retry through an outage, unless the host has never responded: then the address is more likely wrong."""
        answer = _retrying(UnavailableError, _OUTAGE_DELAYS_SECONDS)(send, call) if self._answered else send(call)
        self._answered = True
        return answer
